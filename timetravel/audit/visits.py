"""Recording who looked at a thread, and who looked behind its masks."""

import datetime as dt
from typing import Any

from django.db import transaction
from django.utils import timezone

from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission, require
from timetravel.errors import Invalid
from timetravel.models import AuditEntry, AuditHead, Thread

from .events import Actor, Event
from .log import record

VISIT = dt.timedelta(minutes=30)
# A page that was left open keeps updating itself, which is still the same visit.
OPEN_PAGE = dt.timedelta(hours=24)
MAX_REASON = 500


def record_view(*, actor: Actor, thread: Thread, via: str, visit: dt.timedelta = VISIT) -> None:
    """Record that the actor looked at the thread, at most once within `visit`."""
    recorded = AuditEntry.objects.filter(
        thread_key=thread.pk,
        event=Event.THREAD_VIEWED,
        actor=actor.key,
        at__gt=timezone.now() - visit,
    )
    if recorded.exists():
        return
    with transaction.atomic():
        AuditHead.objects.select_for_update().get()  # a visit's first requests can come at once
        if not recorded.exists():
            record(Event.THREAD_VIEWED, actor=actor, thread=thread, details={"via": via})


def allow_reveal(*, actor: Actor, thread: Thread, reason: str, **details: Any) -> None:
    """Check and record a reveal. Call this before showing anything without its masks."""
    require(actor, Permission.UNMASK, thread.source)
    reason = reason.strip()
    if not reason or len(reason) > MAX_REASON:
        raise Invalid(
            f"Say why you need to see masked values, in 1 to {MAX_REASON} characters.",
            field="reason",
        )
    details = {"reason": masked_text(reason, thread.source), **details}
    record(Event.UNMASKED, actor=actor, thread=thread, details=details)
