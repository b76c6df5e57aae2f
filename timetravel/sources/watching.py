"""Syncing every attached source for as long as the server runs, each in a thread of its own."""

import logging
import threading
import time
from contextlib import suppress

from django.db import DatabaseError, Error, connection
from django.db.models import QuerySet
from django.utils import timezone

from timetravel.archive.holding import Hold
from timetravel.errors import SourceError, TimetravelError, first_line
from timetravel.models import Source

from . import backfill
from .opening import open_source
from .sync import Progress, Stopping, Sync, note_failure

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


def share_sources(stop: threading.Event, party: str) -> None:
    """Like `watch_sources`, for one of several workers: it watches those that no other does."""
    holds: dict[int, Hold] = {}
    watchers: dict[int, tuple[threading.Thread, threading.Event]] = {}
    while not stop.is_set():
        try:
            active = set(_active().values_list("pk", flat=True))
            for key in holds.keys() - active:
                holds.pop(key).release()
            for key in active:
                watcher, lost = watchers.get(key, (None, threading.Event()))
                if not holds.setdefault(key, Hold(f"source:{key}", party)).keep():
                    lost.set()
                elif not (watcher and watcher.is_alive()):
                    lost = threading.Event()
                    watcher = threading.Thread(target=watch, args=(key, lost, party), daemon=True)
                    watchers[key] = watcher, lost
                    watcher.start()
        except Error as error:
            log.warning("The archive cannot be reached: %s", first_line(error))
            connection.close()
            stop.wait(RETRY_INTERVAL)
        stop.wait(0.5)
    for _, lost in watchers.values():
        lost.set()
    for watcher, _ in watchers.values():
        watcher.join(5)
    for hold in holds.values():
        hold.release()
    connection.close()


def help_reading(stop: threading.Event, party: str) -> None:
    """Join any large first read. A store's faults are left to its watcher to report."""
    for source in _active().filter(shares__done=False).distinct():
        with suppress(Stopping, SourceError), open_source(source) as store:
            backfill.Reader(source, store, party, _checker(source.pk, stop)).read_free()


def _active() -> QuerySet[Source]:
    return Source.objects.filter(kind__in=Source.ATTACHED, paused=False)


def _checker(key: int, stop: threading.Event) -> Progress:
    def check(done: int, total: int) -> None:
        if stop.is_set() or (done < total and not _active().filter(pk=key).exists()):
            raise Stopping

    return check


def watch(key: int, stop: threading.Event, party: str = "") -> None:
    """Sync one source until it is paused or removed. Any failure is shown, and tried again.

    `party` names this worker, where there are several.
    """
    reported = ""
    try:
        while not stop.is_set():
            try:
                return _follow(key, stop, party)
            except Stopping:
                return None
            except Exception as error:
                known = isinstance(error, TimetravelError)
                message = str(error) if known else first_line(error)
                if message != reported:
                    log.warning("Sync failed: %s", message, exc_info=not known)
                reported = message
                connection.close()
                note_failure(key, error)
                stop.wait(RETRY_INTERVAL)
    except DatabaseError as error:
        log.warning("The archive cannot be reached: %s", first_line(error))
    finally:
        connection.close()
    return None


def _follow(key: int, stop: threading.Event, party: str) -> None:
    if (source := _active().filter(pk=key).first()) is None:
        return
    with open_source(source) as store:
        sync = Sync(source, store, check := _checker(key, stop))
        if party:
            backfill.lead(sync, party, check, stop)
        next_census = next_save = 0.0
        uncounted = True
        while not stop.is_set() and (current := _active().filter(pk=key).first()):
            if _location(current) != _location(source):
                return  # moved, or given new credentials; the next watcher uses them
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


def _location(source: Source) -> tuple[str, ...]:
    return source.address, source.schema, source.secret, source.url_env


def _rest(sync: Sync, stop: threading.Event, until: float) -> None:
    """While a large store rests from a scan, glances keep new pauses prompt."""
    pause = INTERVAL
    while not stop.wait(pause) and (began := time.monotonic()) < until:
        rested = began + sync.glance().scan_seconds * (GLANCE_REST_FACTOR + 1)
        pause = max(INTERVAL, rested - time.monotonic())
