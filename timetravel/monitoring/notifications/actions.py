"""What an admin can do with deliveries, and how long they are kept."""

import datetime as dt

from django.db import transaction
from django.db.models import Max, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, require, require_somewhere, visible
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Invalid
from timetravel.models import Run
from timetravel.models.notifications import Delivery, FeedEntry, FeedHead

from .channels import TEST
from .endpoints import endpoints
from .feed import number_entries

_PAGE = 500


def deliveries_of(actor: Actor) -> QuerySet[Delivery]:
    return visible(actor, Delivery.objects.all(), "thread__source", Permission.ADMINISTER)


@transaction.atomic
def send_again(*, actor: Actor, deliveries: QuerySet[Delivery]) -> int:
    """Make them due now, with all their attempts. A receiver sees the same message IDs."""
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
    if (found := endpoints().get(endpoint)) is None:
        raise Invalid("That endpoint is not in timetravel.toml.")
    found.queue(kind=TEST)


def forget_old() -> None:
    """A decision that still waits for its application stays, as does anything still being sent."""
    cutoff = timezone.now() - dt.timedelta(days=min(conf.current().delivery.keep_days, 36500))
    waiting = Delivery.Status.WAITING
    Delivery.objects.filter(created_at__lt=cutoff).exclude(status=waiting).delete()
    number_entries()
    old = FeedEntry.objects.filter(created_at__lt=cutoff, position__isnull=False)
    old = old.exclude(run__status__in=Run.UNSETTLED).exclude(deliveries__status=waiting)
    while keys := list(old.values_list("pk", flat=True)[:_PAGE]):
        with transaction.atomic():
            page = FeedEntry.objects.filter(pk__in=keys)
            last = page.aggregate(last=Max("position"))["last"] or 0
            FeedHead.objects.filter(expired_through__lt=last).update(expired_through=last)
            page.defer("data").delete()
