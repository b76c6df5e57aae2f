"""Changes to the outbox: queueing a message, sending some again, and sending a test."""

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel.accounts.permissions import Permission, require, require_somewhere, visible
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Invalid
from timetravel.models import Delivery

from .channels import endpoints

TEST = "test"


def enqueue(endpoint: str, kind: str, **fields: object) -> None:
    """Queue a delivery for each of the endpoint's recipients.

    One for an unknown endpoint fails where an admin sees it, and goes once the table is there.
    """
    channel = endpoints().get(endpoint)
    for recipient in channel.recipients if channel else [""]:
        Delivery.objects.create(endpoint=endpoint, mailbox=recipient, kind=kind, **fields)


def deliveries_of(actor: Actor) -> QuerySet[Delivery]:
    return visible(actor, Delivery.objects.all(), "thread__source", Permission.ADMINISTER)


@transaction.atomic
def send_again(*, actor: Actor, deliveries: QuerySet[Delivery]) -> int:
    """Make deliveries due now, with all their attempts. A receiver sees the same message IDs."""
    require_somewhere(actor, Permission.ADMINISTER)
    chosen = deliveries_of(actor).filter(pk__in=deliveries.values("pk"))
    names = sorted(chosen.values_list("endpoint", flat=True).distinct())
    first = chosen.select_related("thread__source").first()
    count = chosen.update(
        status=Delivery.Status.WAITING, attempts=0, due_at=timezone.now(), sent_at=None, error=""
    )
    if first and count:
        thread, details = first.thread if count == 1 else None, {"count": count, "to": names}
        record(Event.DELIVERY_RETRIED, actor=actor, thread=thread, details=details)
    return count


def send_test(*, actor: Actor, endpoint: str) -> None:
    require(actor, Permission.ADMINISTER)
    if endpoint not in endpoints():
        raise Invalid("That endpoint is not in timetravel.toml.")
    enqueue(endpoint, TEST)
