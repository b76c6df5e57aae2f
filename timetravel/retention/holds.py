"""Legal holds. A thread may have several, one for each matter."""

from django.db import transaction
from django.db.models import QuerySet

from timetravel.access.permissions import Permission, require, visible
from timetravel.archive.settling import lock_thread
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Invalid
from timetravel.models import Thread
from timetravel.models.retention import Hold

MAX_REASON = 2000


def check_reason(reason: str) -> str:
    if len(reason := reason.strip()) > MAX_REASON:
        raise Invalid(f"A reason is limited to {MAX_REASON:,} characters.", field="reason")
    return reason


def holds_of(actor: Actor) -> QuerySet[Hold]:
    holds = Hold.objects.select_related("thread__source").order_by("-pk")
    return visible(actor, holds, "thread__source", Permission.HOLD)


@transaction.atomic
def place_hold(*, actor: Actor, thread: Thread, reason: str) -> Hold:
    """Placing it again for the same reason returns the hold that is there."""
    require(actor, Permission.HOLD, thread.source)
    if not (reason := check_reason(reason)):
        raise Invalid("Say what the hold is for, such as a case number.", field="reason")
    lock_thread(thread.pk)
    by = {"actor": actor.key, "actor_name": actor.name}
    hold, new = Hold.objects.get_or_create(thread=thread, reason=reason, defaults=by)
    if new:
        details = {"hold": hold.pk, "reason": reason}
        record(Event.HOLD_PLACED, actor=actor, thread=thread, details=details)
    return hold


@transaction.atomic
def lift_hold(*, actor: Actor, hold: Hold, reason: str = "") -> None:
    require(actor, Permission.HOLD, hold.thread.source)
    details = {"hold": hold.pk, "placed_for": hold.reason, "reason": check_reason(reason)}
    lock_thread(hold.thread_id)
    if not Hold.objects.filter(pk=hold.pk).delete()[0]:
        raise Conflict("This hold was lifted already.")
    record(Event.HOLD_LIFTED, actor=actor, thread=hold.thread, details=details)
