"""Syncing every attached source for as long as the server runs, each in a thread of its own.

With several workers, a large first read is split into shares that any of them can take. The store's
cursor is noted before any share is read, and becomes the source's only when all are done. So a
kill costs the share in hand, and later changes are left to ordinary sync.
"""

import logging
import threading
import time
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property

from django.db import DatabaseError, Error, connection, transaction
from django.db.models import Q, QuerySet, Sum
from django.utils import timezone

from timetravel.archive.leases import LeaseLock
from timetravel.errors import SourceError, TimetravelError, first_line
from timetravel.models import Share, Source
from timetravel.models.kinds import kinds_where

from .agent_servers.connection import ServerError
from .backends import open_source
from .backends.base import Store
from .sync import Progress, Stopping, Sync, note_failure

log = logging.getLogger(__name__)

INTERVAL = 0.25
RETRY_INTERVAL = 2.0
# An overloaded server is left alone for twice as long each time, or for as long as it asks.
LONGEST_RETRY, LONGEST_ASKED = 60.0, 3600.0
# Each kind of scan is followed by a rest this many times as long as it took. Together they keep
# scanning under a tenth of the time: 1/17 (`Store.rest_after`) + 1/34 + 1/111.
GLANCE_REST_FACTOR = 33
CENSUS_REST_FACTOR = 110
CENSUS_INTERVAL = 5.0
SAVE_INTERVAL = 5.0
SHARE_CHECKPOINTS = 1000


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
    leases: dict[int, LeaseLock] = {}
    watchers: dict[int, tuple[threading.Thread, threading.Event]] = {}
    while not stop.is_set():
        try:
            active = set(_active().values_list("pk", flat=True))
            for key in leases.keys() - active:
                leases.pop(key).release()
            for key in active:
                watcher, lost = watchers.get(key, (None, threading.Event()))
                if not leases.setdefault(key, LeaseLock(f"source:{key}", party)).keep():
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
    for lease in leases.values():
        lease.release()
    connection.close()


def help_reading(stop: threading.Event, party: str) -> None:
    """Join any large first read. A store's faults are left to its watcher to report."""
    for source in _active().filter(shares__done=False).distinct():
        with suppress(Stopping, SourceError), open_source(source) as store:
            ShareReader(source, store, party, _checker(source.pk, stop)).read_free()


def _active() -> QuerySet[Source]:
    return Source.objects.filter(kind__in=kinds_where(lambda kind: kind.synced), paused=False)


def _checker(key: int, stop: threading.Event) -> Progress:
    def check(done: int, total: int) -> None:
        if stop.is_set() or (done < total and not _active().filter(pk=key).exists()):
            raise Stopping

    return check


def watch(key: int, stop: threading.Event, party: str = "") -> None:
    """Sync one source until it is paused or removed. Any failure is shown, and tried again.

    `party` names this worker, where there are several.
    """
    reported, wait = "", 0.0
    try:
        while not stop.is_set():
            began = time.monotonic()
            try:
                _follow(key, stop, party)
                return
            except Stopping:
                return
            except Exception as error:
                known = isinstance(error, TimetravelError)
                message = str(error) if known else first_line(error)
                if message != reported:
                    log.warning("Sync failed: %s", message, exc_info=not known)
                reported = message
                connection.close()
                note_failure(key, error)
                recovered = time.monotonic() - began > LONGEST_RETRY
                stop.wait(wait := _wait_after(error, 0 if recovered else wait))
    except DatabaseError as error:
        log.warning("The archive cannot be reached: %s", first_line(error))
    finally:
        connection.close()


def _wait_after(error: Exception, last_wait: float) -> float:
    if not (isinstance(error, ServerError) and error.is_overload):
        return RETRY_INTERVAL
    doubled = min(max(last_wait * 2, RETRY_INTERVAL), LONGEST_RETRY)
    return max(doubled, min(error.retry_after or 0, LONGEST_ASKED))


def _follow(key: int, stop: threading.Event, party: str) -> None:
    if (source := _active().filter(pk=key).first()) is None:
        return
    with open_source(source) as store:
        sync = Sync(source, store, check := _checker(key, stop))
        if party:
            lead_first_read(sync, party, check, stop)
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
            scanned = result.scan_seconds
            _rest(sync, stop, until=began + scanned + store.rest_after(scanned))


def _location(source: Source) -> tuple[str, ...]:
    return source.address, source.schema, source.secret, source.url_env, source.server_headers


def _rest(sync: Sync, stop: threading.Event, until: float) -> None:
    """Wait for the next scan. Glances meanwhile keep a large store's new pauses prompt."""
    pause = INTERVAL
    while not stop.wait(pause) and (began := time.monotonic()) < until:
        rested = began + sync.glance().scan_seconds * (GLANCE_REST_FACTOR + 1)
        pause = max(INTERVAL, min(rested - time.monotonic(), sync.store.longest_pause))


def _number(thread_id: str, shares: int) -> int:
    return zlib.crc32(thread_id.encode(errors="surrogatepass")) % shares


class ShareReader:
    """One party's work on the shares that exist now. `party` names it in the leases."""

    def __init__(self, source: Source, store: Store, party: str, check: Progress) -> None:
        self.source, self.store, self.party, self.check = source, store, party, check
        self.plan = list(source.shares.values_list("pk", flat=True))
        self.shares = source.shares.filter(pk__in=self.plan)

    @cached_property
    def threads(self) -> dict[int, list[tuple[str, int]]]:
        """Each share's threads. Listed after the plan, so none from before its cursor is missed."""
        found = defaultdict(list)
        for thread in self.store.changed_threads(None):
            found[_number(thread[0], len(self.plan))].append(thread)
        return found

    def read_free(self) -> None:
        """Read shares until the rest are done or in other hands."""
        for key in self.shares.filter(done=False).order_by("number").values_list("pk", flat=True):
            lease = LeaseLock(f"share:{key}", self.party)
            try:
                if lease.keep() and (share := self.shares.filter(pk=key, done=False).first()):
                    self._read(share, lease)
            finally:
                lease.release()

    def _read(self, share: Share, lease: LeaseLock) -> None:
        def check(done: int, total: int) -> None:
            self.check(done, total)
            if not lease.keep():
                raise Stopping

        sync = Sync(self.source, self.store, check)
        sync.read_whole(self.threads[share.number])
        self.shares.filter(pk=share.pk).update(done=True, faulty=bool(sync.skipped))
        read = Sum("checkpoints", filter=Q(done=True), default=0)
        sums = self.shares.aggregate(read=read, total=Sum("checkpoints", default=0))
        progress = [sums["read"], sums["total"]] if sums["read"] < sums["total"] else []
        Source.objects.filter(pk=self.source.pk).update(progress=progress, error="")


def _plan(source: Source, store: Store) -> None:
    cursor = store.scan_range({}).cursor
    threads = list(store.changed_threads(None))
    total = sum(count for _, count in threads)
    if (wanted := min(total // SHARE_CHECKPOINTS, len(threads))) < 2:
        return
    sizes: Counter[int] = Counter()
    for thread_id, count in threads:
        sizes[_number(thread_id, wanted)] += count
    with transaction.atomic():
        if Source.objects.filter(pk=source.pk).update(progress=[0, total]):  # also its lock
            shares = [
                Share(source=source, number=number, checkpoints=sizes[number], cursor=cursor)
                for number in range(wanted)
            ]
            Share.objects.bulk_create([] if source.shares.exists() else shares)


def lead_first_read(sync: Sync, party: str, check: Progress, stop: threading.Event) -> None:
    """The watcher's part: plan a first read if it is large, join in, and see it to its end."""
    source = sync.source
    if not sync.cursor and not source.shares.exists():
        _plan(source, sync.store)
    reader = ShareReader(source, sync.store, party, check)
    if not sync.cursor and reader.plan:
        reader.read_free()
        while reader.shares.filter(done=False).exists():
            stop.wait(INTERVAL)
            check(0, 1)
            reader.read_free()
        for share in list(reader.shares):
            if share.faulty:
                sync.read_whole(reader.threads[share.number])
            sync.cursor = share.cursor
        sync.save(source.synced_at)
    reader.shares.delete()
