"""Checking many threads against their seals."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property

from django.db.models import QuerySet

from timetravel.audit.events import Event
from timetravel.errors import SourceError
from timetravel.models import AuditEntry, Source, Thread
from timetravel.models.evidence import Seal
from timetravel.sources.opening import open_source
from timetravel.sources.stores import Store

from .accounts import Claim, acknowledged_marks, claims_in, may_be_missing, seal_entries
from .findings import Finding, Tally
from .inspecting import Inspection
from .verdicts import count

_ATTEMPTS = 5
Progress = Callable[[int, int], object]


@dataclass(slots=True)
class SealReport(Tally):
    """`unchecked` says what could not be looked at, and why."""

    unchecked: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        intact = f"{count(self.intact, 'sealed row')} of {count(self.threads, 'thread')}"
        parts = [f"{intact} {'is' if self.intact == 1 else 'are'} intact in the archive"]
        if self.compared:
            parts.append(f"{count(self.compared, 'thread')} compared with the source's own store")
        for number, words in (
            (self.revised, "revised in place by LangGraph"),
            (self.deleted, "deleted as recorded or expected"),
            (self.unsealed, "not sealed yet"),
        ):
            parts += [f"{number:,} {words}"] * bool(number)
        if self.left_store:
            threads = count(len({found.thread_key for found in self.left_store}), "thread")
            left = f"{count(len(self.left_store), 'checkpoint')} of {threads}"
            parts.append(f"{left} deleted at the source, and kept in the archive")
        if self.acknowledged:
            parts.append(f"{count(len(self.acknowledged), 'change')} acknowledged on the trail")
        return "; ".join(parts) + "."

    def failing(self, *, strict: bool) -> list[Finding]:
        return sorted([*self.findings, *self.left_store]) if strict else self.findings


def check_thread(thread: Thread, *, stores: bool = True) -> SealReport:
    claims = claims_in(seal_entries(thread))
    return check_threads([thread.pk], claims, stores=stores)


def open_findings(thread: Thread) -> list[Finding]:
    """Quick enough for each thread of a round: it reads no store, and only its own seals."""
    claims = claims_in(seal_entries().filter(seq__in=thread.seals.values("seq")))
    return check_threads([thread.pk], claims, stores=False).findings


def check_everything(*, stores: bool = True, progress: Progress | None = None) -> SealReport:
    """Every thread that the trail or the table of seals names. Verify the chain first."""
    claims = claims_in(seal_entries())
    keys = {*claims, *Seal.objects.values_list("thread_id", flat=True).distinct()}
    return check_threads(sorted(keys), claims, stores=stores, progress=progress)


def check_recent(entries: QuerySet[AuditEntry], limit: int) -> tuple[SealReport, int]:
    """The threads that these entries sealed last, and how many they sealed in all."""
    claims = claims_in(entries.filter(event=Event.SEALED))
    keys = sorted(claims, key=lambda key: -claims[key][-1].seq)
    return check_threads(keys[:limit], claims, stores=True), len(keys)


def check_threads(
    keys: list[int],
    claims: dict[int, list[Claim]],
    *,
    stores: bool,
    progress: Progress | None = None,
) -> SealReport:
    with _Checker(stores) as checker:
        for done, key in enumerate(keys, 1):
            checker.check(key, claims.get(key, []))
            if progress:
                progress(done, len(keys))
    checker.report.findings.sort()
    checker.report.acknowledged.sort()
    return checker.report


def describe(findings: Iterable[Finding]) -> list[str]:
    findings = list(findings)
    threads = Thread.objects.filter(pk__in={finding.thread_key for finding in findings})
    names = {key: repr(name[:80]) for key, name in threads.values_list("pk", "thread_id")}
    return [
        f"Entry {found.seq}, thread {names.get(found.thread_key, f'#{found.thread_key}')}: "
        f"{found.text} [{found.id}]"
        for found in findings
    ]


class _Checker(ExitStack):
    def __init__(self, stores: bool) -> None:
        super().__init__()
        self.report, self._read_stores = SealReport(), stores
        self._stores: dict[int, Store | None] = {}

    def check(self, key: int, claims: list[Claim]) -> None:
        """A finding may come of reading while ingest or a sealer wrote, so it has to repeat."""
        threads, before = Thread.objects.filter(pk=key).select_related("source"), None
        for _ in range(_ATTEMPTS):
            if (thread := threads.first()) is None:
                self._missing(key, claims)
                return
            if before is not None:
                claims = claims_in(seal_entries(thread)).get(key, [])
            tally = self._inspect(thread, claims)
            lasting = {*tally.findings} & {*(before or ())}
            steady = threads.filter(generation=thread.generation).exists()
            if not tally.findings or (steady and tally.findings == before):
                break
            before = tally.findings
        else:
            tally.findings = sorted(lasting)
        self._add(tally)

    def _add(self, tally: Tally) -> None:
        for kind in (tally.findings, tally.left_store):
            marked = [replace(f, acknowledged_in=self._acknowledged.get(f.mark, 0)) for f in kind]
            kind[:] = [found for found in marked if not found.acknowledged_in]
            tally.acknowledged += [found for found in marked if found.acknowledged_in]
        self.report.add(tally)

    @cached_property
    def _acknowledged(self) -> dict[str, int]:
        return acknowledged_marks()

    def _missing(self, key: int, claims: list[Claim]) -> None:
        if claims and not may_be_missing(key, claims[-1]):
            text = "It was removed from the archive, and no erasure says so."
            mark = hashlib.sha256(f"missing {key} {claims[-1].root}".encode()).hexdigest()
            self._add(Tally(findings=[Finding(claims[0].seq, key, text, mark=mark)]))

    def _inspect(self, thread: Thread, claims: list[Claim]) -> Tally:
        inspection = Inspection(thread, claims)
        inspection.check_archive()
        if store := self._store(thread.source):
            try:
                with closing(store.rows([thread.thread_id], None)) as rows:
                    inspection.check_source(rows)
                inspection.tally.compared = 1
                return inspection.tally
            except SourceError as error:
                self._give_up(thread.source, str(error))
        inspection.check_source(None)
        return inspection.tally

    def _store(self, source: Source) -> Store | None:
        if self._read_stores and source.kind in Source.ATTACHED and source.pk not in self._stores:
            try:
                if source.paused:
                    raise SourceError("It is paused.")
                self._stores[source.pk] = self.enter_context(open_source(source))
            except SourceError as error:
                self._give_up(source, str(error))
        return self._stores.get(source.pk)

    def _give_up(self, source: Source, reason: str) -> None:
        self._stores[source.pk] = None
        self.report.unchecked.append(f"The store of {source} was not compared. {reason}")
