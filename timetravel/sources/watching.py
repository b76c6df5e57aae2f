"""Syncing every attached source for as long as the server runs, each in a thread of its own."""

import logging
import threading
import time

from django.db import DatabaseError, connection
from django.db.models import QuerySet
from django.utils import timezone

from timetravel.errors import TimetravelError, first_line
from timetravel.models import Source

from .opening import open_source
from .sync import Progress, Sync

log = logging.getLogger(__name__)

INTERVAL = 0.25
RETRY_INTERVAL = 2.0
# Each kind of scan is followed by a rest this many times as long as it took. Together they keep
# scanning under a tenth of the time: 1/17 + 1/34 + 1/111.
REST_FACTOR = 16
GLANCE_REST_FACTOR = 33
CENSUS_REST_FACTOR = 110
CENSUS_INTERVAL = 5.0
SAVE_INTERVAL = 5.0


class _Stopping(BaseException):
    """Not an Exception, which sync would take for the fault of a thread."""


def watch_sources(stop: threading.Event) -> None:
    """Start a watcher for each source as it is attached or resumed."""
    watchers: dict[int, threading.Thread] = {}
    while not stop.is_set():
        try:
            for key in _active().values_list("pk", flat=True):
                if key not in watchers or not watchers[key].is_alive():
                    watchers[key] = threading.Thread(target=watch, args=(key, stop), daemon=True)
                    watchers[key].start()
        except DatabaseError as error:
            log.warning("The archive cannot be reached: %s", first_line(error))
            connection.close()
        stop.wait(0.5)
    for watcher in watchers.values():
        watcher.join(5)
    connection.close()


def _active() -> QuerySet[Source]:
    return Source.objects.filter(kind__in=Source.ATTACHED, paused=False)


def watch(key: int, stop: threading.Event) -> None:
    """Sync one source until it is paused or removed. Any failure is shown, and tried again."""
    reported = ""

    def check(done: int, total: int) -> None:
        if stop.is_set() or (done < total and not _active().filter(pk=key).exists()):
            raise _Stopping

    try:
        while not stop.is_set():
            try:
                return _follow(key, stop, check)
            except _Stopping:
                return None
            except Exception as error:
                known = isinstance(error, TimetravelError)
                message = str(error) if known else first_line(error)
                if message != reported:
                    log.warning("Sync failed: %s", message, exc_info=not known)
                reported = message
                connection.close()
                Source.objects.filter(pk=key).update(error=message)
                stop.wait(RETRY_INTERVAL)
    except DatabaseError as error:
        log.warning("The archive cannot be reached: %s", first_line(error))
    finally:
        connection.close()
    return None


def _follow(key: int, stop: threading.Event, progress: Progress) -> None:
    if (source := _active().filter(pk=key).first()) is None:
        return
    with open_source(source) as store:
        sync = Sync(source, store, progress)
        next_census = next_save = 0.0
        uncounted = True
        while not stop.is_set() and (current := _active().filter(pk=key).first()):
            if (current.secret, current.address) != (source.secret, source.address):
                return  # attached again with new credentials; the next watcher uses them
            sync.source, began, as_of = current, time.monotonic(), timezone.now()
            census = uncounted and began >= next_census
            result = sync.run(census=census)
            now = time.monotonic()
            uncounted = not result.unchanged or (uncounted and not census)
            if census:
                next_census = now + max(CENSUS_INTERVAL, result.census_seconds * CENSUS_REST_FACTOR)
            # Saving at every turn would itself be a change, where archive and store share a server.
            if result.checkpoints or result.writes or now >= next_save:
                sync.save(as_of)
                next_save = now + SAVE_INTERVAL
            _rest(sync, stop, until=began + result.scan_seconds * (REST_FACTOR + 1))


def _rest(sync: Sync, stop: threading.Event, until: float) -> None:
    """While a large store rests from a scan, glances keep new pauses prompt."""
    pause = INTERVAL
    while not stop.wait(pause) and (began := time.monotonic()) < until:
        rested = began + sync.glance().scan_seconds * (GLANCE_REST_FACTOR + 1)
        pause = max(INTERVAL, rested - time.monotonic())
