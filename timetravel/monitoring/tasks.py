"""Periodic work: emptying the outbox, collecting the health figures, and raising alarms.

A message may arrive twice, with the same ID, but is never dropped.
"""

import datetime as dt
import logging
import random
import threading

from django.db import connection, transaction
from django.db.models import Max
from django.utils import timezone

from timetravel import conf
from timetravel.errors import Invalid, TimetravelError
from timetravel.models import Delivery, FeedEntry, FeedHead, Run, Source
from timetravel.models.kinds import experiment_kinds
from timetravel.monitoring.health.thresholds import watch
from timetravel.monitoring.notifications.channels import endpoints
from timetravel.monitoring.notifications.feed import number_entries
from timetravel.monitoring.notifications.messages import Notification

from .health import collector

log = logging.getLogger(__name__)

Status = Delivery.Status
_FIRST_DELAY, _LONGEST_DELAY = 5, 4 * 3600
_PAGE = 500
# An SMTP exchange has about this many steps, and each may take the whole timeout.
_STEPS = 12

_senders: dict[str, threading.Thread] = {}
_starting = threading.Lock()


def _after(seconds: float) -> dt.datetime:
    return timezone.now() + dt.timedelta(seconds=seconds)


def send_due() -> list[threading.Thread]:
    """Start a sender for each endpoint that has none, so that a dead one delays only itself."""
    names = list(Delivery.objects.due().values_list("endpoint", flat=True).distinct())
    with _starting:
        for name in names:
            if name not in _senders or not _senders[name].is_alive():
                _senders[name] = threading.Thread(target=_serve, args=[name], daemon=True)
                _senders[name].start()
        return [_senders[name] for name in names]


def _serve(endpoint: str) -> None:
    try:
        drain(endpoint)
    except Exception:
        log.exception("Sending to %s hit a fault, and will be tried again.", endpoint)
    finally:
        connection.close()


def drain(endpoint: str) -> None:
    """Try each of an endpoint's due deliveries, oldest first, unless another sender takes it."""
    due = Delivery.objects.due().filter(endpoint=endpoint).select_related("entry").order_by("pk")
    while delivery := due.first():
        mine = {"attempts": delivery.attempts + 1}
        until = _after(_STEPS * conf.current().delivery.timeout)
        if due.filter(pk=delivery.pk, attempts=delivery.attempts).update(**mine, due_at=until):
            delivery.attempts += 1
            _try_once(delivery, until)


def _try_once(delivery: Delivery, until: dt.datetime) -> None:
    row = Delivery.objects.filter(pk=delivery.pk)
    try:
        if (channel := endpoints().get(delivery.endpoint)) is None:
            raise Invalid(f"timetravel.toml has no [delivery.{delivery.endpoint}].")
        channel.check_ready()
        channel.send(Notification(delivery))
    except Exception as error:
        # The text of an unforeseen error may hold the address, and so a credential.
        cause = str(error) if isinstance(error, TimetravelError) else type(error).__name__
        log.warning("Delivery %s to %s failed: %s", delivery.pk, delivery.endpoint, cause)
        spent = delivery.attempts >= conf.current().delivery.attempts
        delay = _FIRST_DELAY * 2 ** min(delivery.attempts - 1, 20) * random.uniform(1, 1.2)
        delay = min(max(delay, getattr(error, "retry_after", 0)), _LONGEST_DELAY)
        row.filter(status=Status.WAITING, due_at=until).update(
            status=Status.FAILED if spent else Status.WAITING, error=cause, due_at=_after(delay)
        )
    else:
        row.update(status=Status.SENT, error="", sent_at=timezone.now())


def forget_old() -> None:
    """Delete what is older than `keep_days`, unless it is still to be sent or carried out."""
    cutoff = timezone.now() - dt.timedelta(days=min(conf.current().delivery.keep_days, 36500))
    Delivery.objects.filter(created_at__lt=cutoff).exclude(status=Status.WAITING).delete()
    number_entries()
    old = FeedEntry.objects.filter(created_at__lt=cutoff, position__isnull=False)
    old = old.exclude(run__status__in=Run.UNSETTLED).exclude(deliveries__status=Status.WAITING)
    while keys := list(old.values_list("pk", flat=True)[:_PAGE]):
        with transaction.atomic():
            page = FeedEntry.objects.filter(pk__in=keys)
            last = page.aggregate(last=Max("position"))["last"] or 0
            FeedHead.objects.filter(expired_through__lt=last).update(expired_through=last)
            page.defer("data").delete()


def take_stock() -> None:
    if (lock := collector.CollectorLock.take()) is None:
        return
    with lock.working():
        sources = list(Source.objects.exclude(kind__in=experiment_kinds()))
        try:
            collector.count_runs(lock)
            collector.count_threads(lock, sources)
        finally:  # a fault in counting must not silence the alarms
            collector.sample_levels(lock, sources)
            watch(lock, sources)


TASKS = [(0.5, send_due), (3600, forget_old), (5, take_stock)]
