"""Copying what changed in a store into the archive."""

import logging
import mmap
import multiprocessing
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from django.db import InterfaceError, OperationalError, connection, connections
from django.db.models import Count
from django.utils import timezone

from timetravel.archive.changes import Slot, slot_of
from timetravel.archive.erasure import follow_deletions
from timetravel.archive.queries import batches
from timetravel.archive.status import unfinished_threads
from timetravel.archive.writer import Overtaken, read_generations, write_rows
from timetravel.errors import SourceError, TimetravelError, first_line
from timetravel.formats.rows import CheckpointRow, Row
from timetravel.formats.served import is_scratch
from timetravel.models import Checkpoint, Source, Thread, Write

from .agent_servers.graphs import GraphWatch
from .backends import open_source
from .backends.base import Cursor, Damaged, Disturbed, Diverged, Gone, Store

log = logging.getLogger(__name__)

GROUP_THREADS = 200
GROUP_CHECKPOINTS = 500
BATCH_ROWS = 2500
BATCH_BYTES = 16 * 2**20
# How many of the running threads a glance follows, newest first.
GLANCED = 50
_TRIES = 20
_WORTH_GROUPS = 4
_NICENESS = 10
_FREE, _TAKEN, _DONE = range(3)

# Told how much was read so far, and how much there is to read, in `Source.progress_unit`s.
Progress = Callable[[int, int], None]
# Copies one group of threads, and gives the numbers of new checkpoints and writes.
Copy = Callable[[Sequence[str]], tuple[int, int]]
# Opens the store in the second process, and is given a function to call between batches.
Opener = Callable[[Callable[..., None]], AbstractContextManager[Copy]]


class Stopping(BaseException):
    """Raised by `Progress` to end a sync. An Exception would count as the fault of a thread."""


@dataclass(slots=True)
class Synced:
    """What one sync copied, and what finding changes and deletions cost the store."""

    checkpoints: int = 0
    writes: int = 0
    unchanged: bool = False
    scan_seconds: float = 0
    census_seconds: float = 0


class Sync:
    """One source and its open store.

    The cursor moves only once all before it is archived, or belongs to a thread in `skipped`.
    Those are reported as the source's error, and read in full at each census until that works.
    """

    def __init__(
        self,
        source: Source,
        store: Store,
        progress: Progress | None = None,
        *,
        may_fork: bool = False,
    ) -> None:
        self.source, self.store, self._may_fork = source, store, may_fork
        self._second: SecondReader | None = None
        self.cursor: Cursor = dict(source.cursor)
        self.skipped: dict[str, str] = self.cursor.pop("skipped", {})
        self._since: Any = None
        # Whether the last scan saw a sign that the store was put back to an earlier state.
        self._restored = False
        # The store's count for each thread that the archive lacked at the last census. Those that
        # it still lacks were erased, and need no second read. This is never saved: it names them.
        self._unarchived: dict[str, int] = {}
        self._progress = progress or (lambda done, total: None)
        self._graphs = GraphWatch()
        self._result = Synced()
        self._read = self._total = 0

    def run(self, *, census: bool = True, full: bool = False) -> Synced:
        """Copy what changed. `census` also looks for deletions, and `full` rereads every row."""
        self._result = result = Synced()
        began = time.monotonic()
        scan = self.store.scan_range({} if full else self.cursor)
        result.unchanged = scan.unchanged
        while not scan.unchanged and self.store.is_scanning(scan.since):
            self._glance()
        changed = [] if scan.unchanged else list(self.store.changed_threads(scan.since))
        result.scan_seconds = time.monotonic() - began
        self._restored = scan.may_be_older or self.store.was_replaced(self.cursor, scan.cursor)
        self._copy_all(changed, scan.since)
        self._graphs.follow(self.source, changed=bool(changed))
        reread = scan.since is None and not scan.unchanged
        suspect = [] if scan.unchanged else self.store.suspect_threads(scan.since)
        if census or reread or suspect or scan.may_have_lost:
            differing, unarchived = self._differing()
            doubtful = dict.fromkeys([*self.skipped, *suspect], 0) | differing
            doubtful |= {t: n for t, n in unarchived.items() if self._unarchived.get(t) != n}
            if scan.may_be_older:
                waiting = unfinished_threads().filter(source=self.source)
                doubtful |= dict(waiting.values_list("thread_id", "checkpoint_count"))
            self._copy_all(list(doubtful.items()), None)
            self._unarchived = unarchived
            replaced = self.store.was_replaced(self.cursor, scan.cursor)
            follow_deletions(self.source, replaced=replaced)
        self.cursor = scan.cursor
        if not scan.unchanged:
            self._since = scan.since
        return result

    def glance(self) -> Synced:
        """Between runs, copy what is cheap to find. The cursor stays, so nothing depends on it."""
        self._result = Synced()
        self._glance()
        return self._result

    def _glance(self) -> None:
        running = self.source.threads.filter(standing=Thread.Standing.PENDING)
        names = list(running.order_by("-updated_at").values_list("thread_id", flat=True)[:GLANCED])
        began = time.monotonic()
        changed = self.store.glance(names)
        self._result.scan_seconds = time.monotonic() - began
        self._copy_all([(thread_id, 0) for thread_id in changed], self._since)

    @property
    def error(self) -> str:
        if not self.skipped:
            return ""
        thread_id, cause = min(self.skipped.items())
        others = f" and {len(self.skipped) - 1:,} more" if len(self.skipped) > 1 else ""
        return f"Thread {thread_id[:100]!r}{others} could not be archived. {cause}"

    def save(self, as_of: Any) -> None:
        cursor = self.cursor | ({"skipped": self.skipped} if self.skipped else {})
        # If the source was moved meanwhile, this cursor means nothing in its new store.
        place = {"address": self.source.address, "schema": self.source.schema}
        source = Source.objects.filter(pk=self.source.pk, **place)
        source.update(cursor=cursor, synced_at=as_of, error=self.error, progress=[])

    def thread(self, thread_id: str, *, full: bool = False) -> None:
        """Bring one thread up to date now, without moving the cursor."""
        scan = self.store.scan_range({} if full or thread_id in self.skipped else self.cursor)
        if not (scan.unchanged and self.store.exact):
            self.skipped = {}
            self._copy_or_skip([thread_id], None if scan.may_have_lost else scan.since)
            if self.skipped:
                raise SourceError(self.error)

    def read_whole(self, threads: list[tuple[str, int]]) -> None:
        """Copy all rows of these threads, given with their counts, without moving the cursor."""
        self._read, self._total = 0, sum(count for _, count in threads)
        for group in self._groups(threads):
            self._copy_or_skip(group, None)

    def _groups(self, threads: list[tuple[str, int]]) -> list[list[str]]:
        threads = [thread for thread in threads if not is_scratch(thread[0])]
        return list(batches(threads, GROUP_THREADS if self.store.exact else 1, GROUP_CHECKPOINTS))

    def _differing(self) -> tuple[dict[str, int], dict[str, int]]:
        """The store's counts: where the archive counts otherwise, and where it has no thread."""
        began = time.monotonic()
        counts = dict(self.store.census())
        self._result.census_seconds = time.monotonic() - began
        live = Checkpoint.objects.filter(thread__source=self.source, gone=False)
        archived = dict(live.values_list("thread_id").annotate(count=Count("pk")).order_by())
        threads = self.source.threads.values_list("pk", "thread_id", "thinning__withheld")
        differing = {}
        for key, thread_id, withheld in threads.iterator():
            ours = archived.get(key, 0) + (withheld or 0)
            if (count := counts.pop(thread_id, 0)) != (ours if self.store.exact else min(ours, 1)):
                differing[thread_id] = count
        return differing, counts

    def _copy_all(self, threads: list[tuple[str, int]], since: Any) -> None:
        self._read, self._total = 0, sum(count for _, count in threads)
        for thread_id in [thread_id for thread_id, _ in threads if thread_id in self.skipped]:
            self._copy_or_skip([thread_id], None)
        others = [thread for thread in threads if thread[0] not in self.skipped]
        groups = self._groups(others)
        if not (self._may_fork and self.store.exact and since is None and can_fork(groups)):
            self._copy_groups(groups, since)
            return
        self._second = second = SecondReader(groups, self._open_copier)
        with closing(second.rest()) as rest:
            self._copy_groups(rest, None)
        self._second = None
        self._result.checkpoints += sum(second.checkpoints)
        self._result.writes += sum(second.writes)
        self._progress(self._total, self._total)

    def _copy_groups(self, groups: Iterable[Sequence[str]], since: Any) -> None:
        for group in groups:
            self._copy_or_skip(group, since)
            if self._total > GROUP_CHECKPOINTS:
                progress = [self._done, self._total] if self._done < self._total else []
                Source.objects.filter(pk=self.source.pk).update(progress=progress)

    @property
    def _done(self) -> int:
        return min(self._read + (sum(self._second.checkpoints) if self._second else 0), self._total)

    @contextmanager
    def _open_copier(self, check: Progress) -> Iterator[Copy]:
        with open_source(self.source) as store:

            def copy(thread_ids: Sequence[str]) -> tuple[int, int]:
                (sync := Sync(self.source, store, check))._copy(thread_ids, None)
                return sync._result.checkpoints, sync._result.writes

            yield copy

    def _copy_or_skip(self, thread_ids: Sequence[str], since: Any) -> None:
        """Copy these threads, and skip any that cannot be read or stored."""
        try:
            self._copy(thread_ids, since)
        except Exception as error:
            if _is_outage(error):
                raise
            cause = str(error) if isinstance(error, Damaged) else first_line(error)
        else:
            for thread_id in thread_ids:
                self.skipped.pop(thread_id, None)
            return
        if len(thread_ids) > 1:
            for thread_id in thread_ids:
                self._copy_or_skip([thread_id], since)
            return
        if thread_ids[0] not in self.skipped:
            log.warning("Thread %.100r could not be archived. %s", thread_ids[0], cause)
        self.skipped[thread_ids[0]] = cause

    def _copy(self, thread_ids: Sequence[str], since: Any) -> None:
        for _ in range(_TRIES):
            try:
                with suppress(Overtaken, Disturbed):
                    return self._copy_once(thread_ids, None if self.store.shallow else since)
            except Diverged:
                since = None
        raise SourceError(f"Other processes keep syncing or changing {self.source} as it is read.")

    def _copy_once(self, thread_ids: Sequence[str], since: Any) -> None:
        expected = read_generations(self.source, thread_ids)
        keys = self.store.outside_keys(thread_ids)
        present: dict[str, set[Slot]] = defaultdict(set, {name: set() for name in thread_ids})
        batch: list[Row] = []
        size = 0

        def flush(last: bool) -> None:
            written = write_rows(
                self.source,
                batch,
                whole=thread_ids if last else (),
                expected=expected,
                present=present if last and since is None else None,
                keys=keys if last else None,
            )
            expected.update(written.generations)
            self._result.checkpoints += written.checkpoints
            self._result.writes += written.writes
            if self.store.exact:
                self._read += sum(1 for row in batch if isinstance(row, CheckpointRow))
            elif last:
                self._read += len(thread_ids)
            self._progress(self._done, self._total)

        with closing(self.store.rows(thread_ids, since)) as rows:
            for row in rows:
                if len(batch) >= BATCH_ROWS or size >= BATCH_BYTES:
                    flush(last=False)
                    batch, size = [], 0
                batch.append(row)
                size += row.size
                present[row.thread_id].add(slot_of(row))
        if since is None and not self._restored and self.store.loses_writes():
            for thread_id, slot in self._archived_writes(thread_ids):
                present[thread_id].add(slot)
        flush(last=True)

    def _archived_writes(self, thread_ids: Sequence[str]) -> Iterator[tuple[str, Slot]]:
        threads = self.source.threads.filter(digest__in=list(map(Thread.digest_of, thread_ids)))
        columns = "thread__thread_id", "ns", "checkpoint_id", "task_id", "idx"
        for found in Write.objects.filter(thread__in=threads).values_list(*columns):
            yield found[0], found[1:]


def _is_outage(error: Exception) -> bool:
    """Whether the store or the archive is at fault as a whole, and not the rows at hand."""
    if isinstance(error, OperationalError):
        past_a_limit = (getattr(error.__cause__, "sqlstate", None) or "").startswith("54")
        return not past_a_limit
    return isinstance(error, SourceError | InterfaceError) and not isinstance(error, Damaged)


def note_failure(key: int, error: Exception) -> None:
    """Keep why a source cannot be synced, until a sync succeeds."""
    message = str(error) if isinstance(error, TimetravelError) else first_line(error)
    if isinstance(error, Gone):
        message = f"{Source.GONE} {message}"
    Source.objects.filter(pk=key).update(error=message)


def sync_source(
    source: Source, *, progress: Progress | None = None, full: bool = False, may_fork: bool = False
) -> Synced:
    """Sync once. A failure is raised, and kept as the source's last error.

    With `may_fork`, a large read may fork a second process. That is for commands to allow.
    """
    began = timezone.now()
    source.refresh_from_db()
    try:
        with open_source(source) as store:
            sync = Sync(source, store, progress, may_fork=may_fork)
            result = sync.run(full=full)
    except SourceError as error:
        note_failure(source.pk, error)
        raise
    sync.save(began)
    return result


def sync_thread(thread: Thread, *, full: bool = False) -> None:
    """Re-read one thread from its store, if it has one."""
    source = Source.objects.get(pk=thread.source_id)
    if source.capabilities.synced:
        with open_source(source) as store:
            Sync(source, store).thread(thread.thread_id, full=full)


def can_fork(groups: Sequence[Sequence[str]]) -> bool:
    """Whether forking pays and is safe: on Linux, with no other thread or open transaction."""
    if len(groups) < _WORTH_GROUPS or sys.platform != "linux" or threading.active_count() > 1:
        return False
    private = connection.vendor == "sqlite" and connection.is_in_memory_db()  # type: ignore[attr-defined]
    return len(os.sched_getaffinity(0)) > 1 and not (private or connection.in_atomic_block)


class SecondReader:
    """A process that copies groups from the last one backwards, until it meets its parent.

    A large first read starts one, since one Python process can use only one core.
    Nothing depends on it. What it did not finish, for whatever reason, is left to the parent, which
    also reports the faults. If both take one group, the second finds its rows archived.
    """

    def __init__(self, groups: Sequence[Sequence[str]], opened: Opener) -> None:
        self._groups, self._opened, self._parent = groups, opened, os.getpid()
        shared, size = memoryview(mmap.mmap(-1, 3 * 8 * len(groups))).cast("q"), len(groups)
        # For each group, in shared memory: its state, and how many rows the second process added.
        self._states, self.checkpoints, self.writes = (
            shared[at * size : (at + 1) * size] for at in range(3)
        )

    def rest(self) -> Generator[Sequence[str], None, None]:
        """Start it, and give the groups that are the parent's to copy. Close this when done."""
        connections.close_all()  # a connection must not cross a fork
        process = multiprocessing.get_context("fork").Process(
            target=self._copy_backwards, daemon=True
        )
        try:
            process.start()
        except OSError:  # no memory or process is to be had
            yield from self._groups
            return
        try:
            taken = 0
            while taken < len(self._groups) and self._take(taken):
                yield self._groups[taken]
                taken += 1
            process.join()
        finally:
            process.kill()
            process.join()
        for at in range(taken, len(self._groups)):
            if self._states[at] != _DONE:
                yield self._groups[at]

    def _take(self, at: int) -> bool:
        if free := self._states[at] == _FREE:
            self._states[at] = _TAKEN
        return free

    def _end_if_orphaned(self, *progress: int) -> None:
        if os.getppid() != self._parent:
            sys.exit()

    def _copy_backwards(self) -> None:
        # Pages come first. But on SQLite a slow reader would keep every other writer waiting.
        if connection.vendor == "postgresql":
            with suppress(OSError):
                os.nice(_NICENESS)
        with suppress(BaseException), self._opened(self._end_if_orphaned) as copy:
            for at in reversed(range(len(self._groups))):
                if not self._take(at):
                    break
                self.checkpoints[at], self.writes[at] = copy(self._groups[at])
                self._states[at] = _DONE
        connections.close_all()
