"""Trimming or deleting finished threads in the application's own store."""

from collections import Counter
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace

import xxhash
from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.archive import tombstones
from timetravel.archive.changes import Slot, slot_of
from timetravel.archive.recipes import Rebuilder
from timetravel.archive.removal import delta_names, metadata_of
from timetravel.archive.status import lock_threads
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.conf import StoreRetention
from timetravel.errors import Conflict, Invalid, SourceError, TimetravelError
from timetravel.formats.rows import OVERSIZE, CheckpointRow, Key, Row
from timetravel.models import Source, Thread, Trim
from timetravel.runs.served.limits import why_behind_its_server
from timetravel.runs.store_jobs import Trimmer, open_trimmer
from timetravel.sources.backends import address_of, open_source
from timetravel.sources.backends.base import Damaged, Store
from timetravel.sources.sync import Sync

from .holds import FROM_TRIMMING, days_ago, finished, why_spared, without_spared
from .reports import RetentionCounts, RetentionReport

NOT_ARCHIVED = "The archive does not hold all its rows yet."
_TOO_LARGE = "It has a value that is too large for the archive."

_RETRY_DAYS = 1
_CHANGED = "It changed meanwhile."
USES_DELTAS = "It uses a DeltaChannel, which its saver cannot trim."
_MAY_BE_PAUSED = "It was written by LangGraph 0.1 or 0.2, where a pause can read as done."
_SERVERS = (
    "An Agent Server or Aegra keeps it, and nothing is removed behind that server's back. Delete "
    "threads through the server, or give them a TTL there."
)
_ONLY_DELETES = (
    "The saver of {} cannot trim. It can only delete, which ends the conversation: "
    'set action = "delete" if that is what you want.'
)


def why_untouchable(source: Source) -> str:
    """Why nothing may be removed from this source's store, if so."""
    if not source.capabilities.synced:
        return f"{source} has no attached store."
    if source.server_url or source.owner:
        return _SERVERS
    if not source.capabilities.can_erase:
        return f"timetravel cannot delete from the store of {source}. Use its own tools for that."
    if conf.read_only() or source.read_only:
        return f"{'timetravel' if conf.read_only() else source} is read-only."
    return f"{source} is paused." if source.paused else ""


def why_thread_untouchable(thread: Thread) -> str:
    """As `why_untouchable`, for one thread: its own checkpoints may show that a server runs it."""
    try:
        return why_untouchable(thread.source) or (_SERVERS if why_behind_its_server(thread) else "")
    except KeyError:  # one of its head's items is gone
        return NOT_ARCHIVED


def trimmer_for(source: Source) -> AbstractContextManager[Trimmer]:
    open_source(source).close()  # notes an owner, if the source was not read since an upgrade
    if source.owner:
        raise Conflict(_SERVERS)
    return open_trimmer(address_of(source).target, source.schema)


def trim_source(actor: Actor, source: Source, report: RetentionReport, *, retry: bool) -> None:
    """Trim a source's store. With `retry`, a thread that failed is tried before its day is up."""
    policy = conf.current().retention.stores[source.name]
    tally = report.begin(source.name, policy.action)
    try:
        if reason := why_untouchable(source):
            raise Invalid(reason)
        if not source.capabilities.can_trim and policy.action == "trim":
            raise Invalid(_ONLY_DELETES.format(source.capabilities.label))
        due = without_spared(_due(source, policy, retry), FROM_TRIMMING, tally)
        order = F("trim__at").asc(nulls_first=True), "updated_at"
        if keys := list(due.order_by(*order).values_list("pk", flat=True)):
            with ExitStack() as stack:
                store = stack.enter_context(open_source(source))
                saver = None if report.dry_run else stack.enter_context(trimmer_for(source))
                trimming = _Trimming(actor, source, policy, store, saver, tally)
                for key in keys:
                    if report.may_go_on():
                        trimming.trim(key)
    except TimetravelError as error:
        tally.error = str(error)


def _due(source: Source, policy: StoreRetention, retry: bool) -> QuerySet[Thread]:
    resting = Q(state=Trim.State.DONE)
    if not retry:
        resting |= Q(state=Trim.State.FAILED, at__gt=days_ago(_RETRY_DAYS))
    tried = Trim.objects.filter(resting, thread=OuterRef("pk"), head_id=OuterRef("head_id"))
    threads = finished(source, policy.after_days).filter(deleted_at=None)
    return threads.exclude(Exists(tried.filter(action=policy.action)))


class _Proof:
    """Shows that the archive has each of a thread's rows in the store, or else its tombstone.

    Making it raises `Conflict` unless every row is rebuilt byte for byte.
    """

    def __init__(self, thread: Thread, store: Store) -> None:
        self._thread, self._store = thread, store
        self._cursor = store.scan_range({}).cursor
        self._digests: dict[Slot, bytes] = {}
        self.checkpoints: set[Key] = set()
        self.writes: Counter[Key] = Counter()
        self._sizes: Counter[Key] = Counter()
        # Postgres keeps a value once for all the checkpoints that have it.
        self._blobs: dict[Key, set[tuple[str, str, int, int]]] = {}
        self._compare()

    def _compare(self) -> None:
        thread, rebuilder = self._thread, Rebuilder(self._thread)
        points = {slot_of(stored): stored for stored in thread.checkpoint_set.all()}
        writes = {slot_of(stored): stored for stored in thread.write_set.all()}
        absent: set[Key] = set()
        with closing(self._store.rows([thread.thread_id], None)) as rows:
            for row in rows:
                self._count(row)
                try:
                    if (slot := slot_of(row)) in writes:
                        same = rebuilder.writes([writes[slot]]) == [row]
                    elif isinstance(row, CheckpointRow) and slot in points:
                        # An earlier trim has unlinked the checkpoint that it kept.
                        archived = rebuilder.checkpoint(points[slot])
                        same = archived == replace(
                            row, parent_id=row.parent_id or archived.parent_id
                        )
                    else:
                        absent.add(row.key)
                        same = row.key not in points
                except KeyError:  # one of its items is gone
                    same = False
                if not same:
                    raise Conflict(NOT_ARCHIVED)
        if absent - tombstones.gaps_at(thread, absent).keys():
            raise Conflict(NOT_ARCHIVED)

    def _count(self, row: Row) -> None:
        self._digests[slot_of(row)] = row.digest()
        if isinstance(row, CheckpointRow):
            values = [row.body, row.metadata, *row.blobs.values()]
            self.checkpoints.add(row.key)
            self._sizes[row.key] += len(row.body.data) + len(row.metadata.data)
            self._blobs[row.key] = {
                (row.ns, name, xxhash.xxh3_64_intdigest(blob.data), len(blob.data))
                for name, blob in row.blobs.items()
            }
        else:
            values = [row.value]
            self.writes[row.key] += 1
            self._sizes[row.key] += row.size
        if any(value.codec == OVERSIZE for value in values):
            raise Conflict(_TOO_LARGE)

    def size_of(self, leaving: set[Key]) -> int:
        freed = {blob for key in leaving for blob in self._blobs[key]}
        freed -= {blob for key in self.checkpoints - leaving for blob in self._blobs[key]}
        return sum(self._sizes[key] for key in leaving) + sum(blob[-1] for blob in freed)

    def confirm(self) -> None:
        """Raise if the store has gained a row since. It asks nothing of the archive."""
        scan = self._store.scan_range(self._cursor)
        if scan.unchanged:
            return
        since = None if scan.may_have_lost else scan.since
        with closing(self._store.rows([self._thread.thread_id], since)) as rows:
            if any(self._digests.get(slot_of(row)) != row.digest() for row in rows):
                raise Conflict(NOT_ARCHIVED)


@dataclass
class _Trimming:
    """One round over one store's threads. With no saver, it is a dry run."""

    actor: Actor
    source: Source
    policy: StoreRetention
    store: Store
    saver: Trimmer | None
    tally: RetentionCounts
    _planned: int = 0  # the thread for which this job last recorded a plan

    @property
    def whole(self) -> bool:
        return self.policy.action == "delete"

    def trim(self, key: int) -> None:
        if not (thread := _due(self.source, self.policy, True).filter(pk=key).first()):
            return
        try:
            self._check(thread)
            proof = _Proof(thread, self.store)
            if thread.head not in proof.checkpoints:
                raise Conflict(_CHANGED)
            leaving = proof.checkpoints - (set() if self.whole else _latest(proof.checkpoints))
            if leaving and self.saver:
                self._carry_out(thread, self.saver, proof, leaving)
            else:
                self._note(thread, Trim.State.DONE)
        except (Conflict, Damaged) as error:
            reason = NOT_ARCHIVED if isinstance(error, Damaged) else str(error)
            self.tally.spared[reason] += 1
            self._note(thread, Trim.State.FAILED, reason)
            return
        if leaving:
            writes = sum(proof.writes[key] for key in leaving)
            self.tally.add(len(leaving), writes, proof.size_of(leaving))

    def _check(self, thread: Thread) -> None:
        if reason := why_thread_untouchable(thread):
            raise Conflict(reason)
        if self.whole and any(shape.get("legacy") for shape in thread.shapes.values()):
            raise Conflict(_MAY_BE_PAUSED)
        if not self.whole and delta_names(metadata_of(thread)):
            raise Conflict(USES_DELTAS)

    def _carry_out(self, thread: Thread, saver: Trimmer, proof: _Proof, leaving: set[Key]) -> None:
        details: dict[str, object] = {"action": self.policy.action}
        listed = {} if self.whole else {"checkpoints": [list(key) for key in sorted(leaving)]}
        with transaction.atomic():
            self._lock(thread)
            self._note(thread, Trim.State.PLANNED)
            planned = details | listed
            record(Event.STORE_TRIM_PLANNED, actor=self.actor, thread=thread, details=planned)
        self._planned = thread.pk
        # After any failure but a Conflict the store may have committed, so the plan stands.
        with transaction.atomic():
            self._lock(thread)
            saver.remove(thread.thread_id, whole=self.whole, confirm=proof.confirm)
            self._note(thread, Trim.State.DONE)
            details |= {"removed": len(leaving), "bytes": proof.size_of(leaving)}
            record(Event.STORE_TRIMMED, actor=self.actor, thread=thread, details=details)
        with suppress(SourceError):  # the next census finds it then
            Sync(self.source, self.store).thread(thread.thread_id, full=True)

    def _lock(self, thread: Thread) -> None:
        """Lock the thread and check it again. No run can start or hold be placed meanwhile."""
        if not lock_threads(Thread.objects.filter(pk=thread.pk, generation=thread.generation)):
            raise Conflict(_CHANGED)
        if reason := why_untouchable(Source.objects.get(pk=self.source.pk)):
            raise Invalid(reason)
        if reason := why_spared(thread, FROM_TRIMMING):
            raise Conflict(reason)

    @transaction.atomic
    def _note(self, thread: Thread, state: Trim.State, error: str = "") -> None:
        unchanged = Thread.objects.filter(pk=thread.pk, generation=thread.generation)
        if self.saver is None or not lock_threads(unchanged):
            return
        earlier = Trim.objects.filter(thread=thread, head_id=thread.head_id).first()
        if earlier and earlier.state == Trim.State.DONE and earlier.action == self.policy.action:
            return  # another server was first
        # An earlier deletion may have gone through, and sync must not come to follow it.
        deleting = earlier and earlier.action == Trim.Action.DELETE and not earlier.error
        undone = earlier and earlier.state == Trim.State.PLANNED and self._planned == thread.pk
        if error and deleting and not undone:
            return
        values = {"action": self.policy.action, "head_id": thread.head_id, "at": timezone.now()}
        values |= {"state": state, "error": error}
        Trim.objects.update_or_create(thread=thread, defaults=values)


def _latest(keys: set[Key]) -> set[Key]:
    """The checkpoints that a trim keeps of a finished thread."""
    return set({key.ns: key for key in sorted(keys) if ":" not in key.ns}.values())
