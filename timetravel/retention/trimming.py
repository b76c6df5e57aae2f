"""Trimming or deleting finished threads in the application's own store."""

from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING

from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.archive.needs import delta_names, metadata_of
from timetravel.archive.settling import lock_threads
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.conf.retention import StoreRetention
from timetravel.errors import Conflict, Invalid, SourceError, TimetravelError
from timetravel.formats.rows import Key
from timetravel.models import Source, Thread
from timetravel.models.retention import Trim
from timetravel.sources.opening import address_of, open_source
from timetravel.sources.stores import Damaged, Store
from timetravel.sources.sync import Sync

from .proving import NOT_HELD, Proof
from .reports import Report, Tally
from .sparing import FROM_TRIMMING, days_ago, finished, why_spared, without_spared

if TYPE_CHECKING:
    from timetravel.graphs.trimming import Trimmer

RETRY_DAYS = 1
CHANGED = "It changed meanwhile."
USES_DELTAS = "It uses a DeltaChannel, which its saver cannot trim."
MAY_BE_PAUSED = "It was written by LangGraph 0.1 or 0.2, where a pause can read as done."
ONLY_DELETES = (
    "SqliteSaver cannot trim. It can only delete, which ends the conversation: "
    'set action = "delete" if that is what you want.'
)


def why_untouchable(source: Source) -> str:
    """Why nothing may be removed from this source's store, if so."""
    if source.kind not in Source.ATTACHED:
        return f"{source} has no attached store."
    if conf.read_only() or source.read_only:
        return f"{'timetravel' if conf.read_only() else source} is read-only."
    return f"{source} is paused." if source.paused else ""


def trimmer_for(source: Source) -> AbstractContextManager["Trimmer"]:
    from timetravel.graphs.trimming import open_trimmer  # LangGraph takes a second to import

    return open_trimmer(address_of(source).target, source.schema)


def trim_source(actor: Actor, source: Source, report: Report, *, retry: bool) -> None:
    """With `retry`, a thread that failed is tried again before its day is up."""
    policy = conf.current().retention.stores[source.name]
    tally = report.begin(source.name, policy.action)
    try:
        if reason := why_untouchable(source):
            raise Invalid(reason)
        if source.kind == Source.Kind.SQLITE and policy.action == Trim.Action.TRIM:
            raise Invalid(ONLY_DELETES)
        due = without_spared(_due(source, policy, retry), FROM_TRIMMING, tally)
        order = F("trim__at").asc(nulls_first=True), "updated_at"
        if keys := list(due.order_by(*order).values_list("pk", flat=True)):
            with ExitStack() as stack:
                store = stack.enter_context(open_source(source))
                saver = None if report.dry_run else stack.enter_context(trimmer_for(source))
                job = _Job(actor, source, policy, store, saver, tally)
                for key in keys:
                    if report.may_go_on():
                        job.attempt(key)
    except TimetravelError as error:
        tally.error = str(error)


def _due(source: Source, policy: StoreRetention, retry: bool) -> QuerySet[Thread]:
    settled = Q(state=Trim.State.DONE)
    if not retry:
        settled |= Q(state=Trim.State.FAILED, at__gt=days_ago(RETRY_DAYS))
    tried = Trim.objects.filter(settled, thread=OuterRef("pk"), head_id=OuterRef("head_id"))
    threads = finished(source, policy.after_days).filter(deleted_at=None)
    return threads.exclude(Exists(tried.filter(action=policy.action)))


class _Job:
    """With no saver, it is a dry run."""

    def __init__(
        self,
        actor: Actor,
        source: Source,
        policy: StoreRetention,
        store: Store,
        saver: "Trimmer | None",
        tally: Tally,
    ) -> None:
        self.actor, self.source, self.policy, self.tally = actor, source, policy, tally
        self.store, self.saver = store, saver
        self._planned = 0  # the thread for which this job last recorded a plan
        self.whole = policy.action == Trim.Action.DELETE

    def attempt(self, key: int) -> None:
        if not (thread := _due(self.source, self.policy, True).filter(pk=key).first()):
            return
        try:
            self._check(thread)
            proof = Proof(thread, self.store)
            if thread.head not in proof.checkpoints:
                raise Conflict(CHANGED)
            leaving = proof.checkpoints - (set() if self.whole else _latest(proof.checkpoints))
            if leaving and self.saver:
                self._carry_out(thread, self.saver, proof, leaving)
            else:
                self._note(thread, Trim.State.DONE)
        except (Conflict, Damaged) as error:
            reason = NOT_HELD if isinstance(error, Damaged) else str(error)
            self.tally.spared[reason] += 1
            self._note(thread, Trim.State.FAILED, reason)
            return
        if leaving:
            writes = sum(proof.writes[key] for key in leaving)
            self.tally.add(len(leaving), writes, proof.size_of(leaving))

    def _check(self, thread: Thread) -> None:
        if self.whole and any(shape.get("legacy") for shape in thread.shapes.values()):
            raise Conflict(MAY_BE_PAUSED)
        if not self.whole and delta_names(metadata_of(thread)):
            raise Conflict(USES_DELTAS)

    def _carry_out(self, thread: Thread, saver: "Trimmer", proof: Proof, leaving: set[Key]) -> None:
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
        """No run can start, and no hold be placed, while this is held."""
        if not lock_threads(Thread.objects.filter(pk=thread.pk, generation=thread.generation)):
            raise Conflict(CHANGED)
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
    """What the saver keeps of a finished thread: a subgraph's call goes with its caller."""
    return set({key.ns: key for key in sorted(keys) if ":" not in key.ns}.values())
