"""Checking many threads against their seals."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from math import inf
from typing import Any

from django.db.models import QuerySet

from timetravel import conf
from timetravel.archive.writer import Slot, slot_of
from timetravel.audit.events import Event
from timetravel.audit.verification import count
from timetravel.errors import SourceError
from timetravel.formats import channels
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.models import AuditEntry, Checkpoint, Source, Thread, Write
from timetravel.models.audit import Seal, Watermark
from timetravel.sources.backends import open_source
from timetravel.sources.backends.base import Store

from .digests import (
    CHECKPOINT,
    WRITE,
    RowDigest,
    RowVersion,
    RowVersions,
    Setting,
    is_langgraphs,
    leaf_of,
    name_of,
    place_of,
    root_of,
    unpack,
)
from .history import (
    SealRecord,
    acknowledged_marks,
    deletions_of,
    may_be_missing,
    seal_entries,
    seal_records_in,
)

# MERGED: What checking seals finds, and its counts.


@dataclass(frozen=True, slots=True, order=True)
class SealProblem:
    """`seq` is the entry whose seal is broken.

    `mark` is a digest of the change itself, so another change to the same row is another finding.
    """

    seq: int
    thread_key: int
    text: str
    in_archive: bool = True
    mark: str = ""
    acknowledged_in: int = 0  # the number of an entry

    @property
    def id(self) -> str:
        return f"{self.thread_key}-{self.mark[:10]}"

    def as_json(self) -> dict[str, Any]:
        found = {"id": self.id, "entry": self.seq, "text": self.text, "in_archive": self.in_archive}
        return found | {"acknowledged_in": self.acknowledged_in or None}


@dataclass(slots=True)
class SealCounts:
    """Counts of rows, but for `threads`, and those `compared` with their store."""

    threads: int = 0
    compared: int = 0
    intact: int = 0
    unsealed: int = 0
    revised: int = 0  # in place, as LangGraph does
    deleted: int = 0  # as the trail records, or as the configuration expects
    findings: list[SealProblem] = field(default_factory=list)
    # Checkpoints that only the archive still has. Applications delete and prune their threads.
    left_store: list[SealProblem] = field(default_factory=list)
    acknowledged: list[SealProblem] = field(default_factory=list)

    def add(self, other: "SealCounts") -> None:
        for name in (part.name for part in fields(SealCounts)):
            total = getattr(self, name)
            total += getattr(other, name)
            setattr(self, name, total)


# MERGED: Checking one thread's rows, in the archive and in its store, against their seals.


class Inspection:
    """It reads without a lock, so its findings hold only if the thread did not change meanwhile."""

    def __init__(self, thread: Thread, claims: list[SealRecord]) -> None:
        self.thread, self.tally = thread, SealCounts(threads=1)
        self._last = claims[-1].seq if claims else 0
        marks = Watermark.objects.filter(thread=thread, sealed=thread.generation)
        caught_up = marks.exists()
        self._salt = ""
        self._sealed = self._open_seals(claims)
        self._complete = caught_up and not self.tally.findings
        self._rows, self._deletions = RowVersions(thread), deletions_of(thread)
        self._versions: dict[Slot, list[RowVersion]] = defaultdict(list)
        for held in self._rows:
            self._versions[held.slot].append(held)
        self._absent = {held.key for held in self._rows if held.gone}

    def _report(self, seq: float, text: str, *facts: object, in_archive: bool = True) -> None:
        self.tally.findings.append(self._finding(seq, text, facts, in_archive))

    def _finding(self, seq: float, text: str, facts: object, in_archive: bool) -> SealProblem:
        """The mark is salted, since a short secret could be guessed from its row's digest."""
        mark = hashlib.sha256(ascii([self._salt, self.thread.pk, facts]).encode()).hexdigest()
        at = self._last if seq == inf else int(seq)
        return SealProblem(at, self.thread.pk, f"{text[0].upper()}{text[1:]}.", in_archive, mark)

    def _seq(self, held: RowVersion) -> float:
        return self._sealed.get(held.leaf, inf)

    def _open_seals(self, claims: list[SealRecord]) -> dict[RowDigest, int]:
        thread, sealed = self.thread, dict[RowDigest, int]()
        seals = {seal.seq: seal for seal in thread.seals.all()}
        self._salt = seals[min(seals)].salt if seals else ""
        for claim in claims:
            seal = seals.pop(claim.seq, None)
            root = seal and root_of(thread.thread_id, seal.salt, seal.leaves)
            if seal is None or root != claim.root:
                text = "its seal was altered or removed, or its ID was changed"
                self._report(claim.seq, text, "seal", claim.seq, root)
                continue
            if claim.source_key != thread.source_id:
                text = "it was moved to another source"
                self._report(claim.seq, text, "moved", claim.seq, thread.source_id)
            for leaf in unpack(seal.leaves):
                sealed.setdefault(leaf, claim.seq)
        for seq in seals:
            self._report(inf, f"it has a seal that entry {seq} does not hold", "stray", seq)
        return sealed

    def check_archive(self) -> None:
        for held in self._rows:
            if self._rows.rebuild(held) is None:
                facts = "altered", held.leaf, self._rows.as_it_is(held)
                self._report(self._seq(held), f"{held} was altered in the archive", *facts)
            elif held.leaf in self._sealed:
                self.tally.intact += 1
            elif self._complete:
                self._report(inf, f"{held} was put into the archive, and not by ingest", held.leaf)
            else:
                self.tally.unsealed += 1
        names = {held.leaf.place: name_of(held.key) for held in self._rows}
        for leaf in self._sealed.keys() - {held.leaf for held in self._rows}:
            if leaf.place in self._deletions.pruned:
                self.tally.deleted += 1
                continue
            name = names.get(leaf.place, "a checkpoint")
            name = name if leaf.kind == CHECKPOINT else f"a write at {name}"
            text = f"{name} was removed or replaced in the archive"
            self._report(self._sealed[leaf], text, "removed", leaf)

    def check_source(self, store_rows: Iterable[Row] | None) -> None:
        """What sync saw change there and, given the store's rows, what it has not seen."""
        newest = {slot: versions[-1] for slot, versions in self._versions.items()}
        lost = {slot for slot, held in newest.items() if held.gone or held.replaced}
        differing = []
        if store_rows is not None:
            lost, thinned = set(newest), defaultdict(list)
            for row in store_rows:
                lost.discard(slot := slot_of(row))
                if slot in newest and row.digest() != newest[slot].digest:
                    differing.append((newest[slot], row))
                elif slot not in newest and place_of(*row.key) in self._deletions.pruned:
                    thinned[row.key].append((leaf_of(row), _is_final(row), _has_no_parent(row)))
            self._absent = {Key(*slot) for slot in lost if len(slot) == 2}
            self._judge_thinned(thinned)
        for versions in self._versions.values():
            for old, new in pairwise(versions):
                self._judge(old, self._rows.rebuild(new), self._seq(new))
        for old, row in differing:
            self._judge(old, row, inf)
        for held in (held for slot, held in newest.items() if slot in lost):
            # A checkpoint's writes go with it, and are not told of again.
            if isinstance(held.stored, Checkpoint) or held.key not in self._absent:
                self._judge_deletion(held)

    def _judge(self, old: RowVersion, new: Row | None, came: float) -> None:
        before = self._rows.rebuild(old)
        if before is None or new is None or before == new or self._seq(old) == inf:
            return
        if is_langgraphs(before, new, self._setting(old, came)):
            self.tally.revised += 1
        else:
            text, facts = f"{old} was changed at the source", (old.digest, new.digest())
            self._report(self._seq(old), text, "changed", *facts, in_archive=False)

    def _judge_thinned(self, stored: dict[Key, list[tuple[RowDigest, bool, bool]]]) -> None:
        """The archive has let these rows go, so there are only digests to compare them with."""
        sealed = defaultdict(set)
        for leaf in self._sealed if stored else ():
            sealed[leaf.kind, leaf.place].add(leaf)
        # Pruning the store cuts the parent link of what it keeps.
        cut = self._absent or self._deletions.pruned - {place_of(*key) for key in stored}
        for key, rows in stored.items():
            for kind, name in ((CHECKPOINT, name_of(key)), (WRITE, f"a write at {name_of(key)}")):
                was = sealed[kind, place_of(*key)]
                now = {leaf: (final, orphan) for leaf, final, orphan in rows if leaf.kind == kind}
                missing, new = was - now.keys(), sorted(now.keys() - was)
                odd = all(now[leaf][0] and not (cut and now[leaf][1]) for leaf in new)
                if missing and new and odd:
                    seq, text = min(map(self._sealed.__getitem__, missing)), "changed at the source"
                    self._report(seq, f"{name} was {text}", "changed", new, in_archive=False)

    def _setting(self, old: RowVersion, came: float) -> Setting:
        row = old.stored
        if isinstance(row, Write):
            task = [
                (held, held.stored.channel)
                for held in self._rows
                if isinstance(held.stored, Write) and held.slot[:3] == old.slot[:3]
            ]
            ends = [held for held, channel in task if channel not in channels.CONTROL_WRITES]
            failed = any(channel == channels.ERROR for _, channel in task)
            return Setting(any(self._seq(held) < came for held in ends), task_failed=failed)
        ends = [
            held
            for held in self._rows
            if isinstance(held.stored, Checkpoint)
            and (held.key.ns, held.stored.parent_id) == old.key
        ]
        parent = Key(row.ns, row.parent_id)
        recorded = self._deletions.trimmed | self._deletions.pruned
        deleted = parent in self._absent or place_of(*parent) in recorded
        return Setting(any(self._seq(held) < came for held in ends), parent_deleted=deleted)

    def _judge_deletion(self, held: RowVersion) -> None:
        source, seq, deletions = self.thread.source, self._seq(held), self._deletions
        if seq == inf or source.kind == Source.Kind.UPLOAD:
            return
        expected = source.name in conf.current().audit.expect_deletions
        # The application may use the ID again, and what it then writes is not to leave the store.
        row, emptied_at = held.stored, deletions.emptied_at
        emptied = (
            isinstance(row, Checkpoint) and emptied_at and (row.time or emptied_at) <= emptied_at
        )
        if expected or emptied or held.leaf.place in deletions.trimmed:
            self.tally.deleted += 1
        else:
            # No saver takes a write from a checkpoint that stays, and that changes what runs next.
            kind = self.tally.left_store if isinstance(row, Checkpoint) else self.tally.findings
            text = f"{held} was deleted at the source"
            kind.append(self._finding(seq, text, ("deleted", held.slot), in_archive=False))


def _is_final(row: Row) -> bool:
    """Questions, answers and errors are revised in place."""
    return not isinstance(row, WriteRow) or row.idx >= 0


def _has_no_parent(row: Row) -> bool:
    return isinstance(row, CheckpointRow) and not row.parent_id


_ATTEMPTS = 5
Progress = Callable[[int, int], object]


@dataclass(slots=True)
class SealReport(SealCounts):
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

    def failing(self, *, strict: bool) -> list[SealProblem]:
        return sorted([*self.findings, *self.left_store]) if strict else self.findings


def check_thread(thread: Thread, *, stores: bool = True) -> SealReport:
    claims = seal_records_in(seal_entries(thread))
    return check_threads([thread.pk], claims, stores=stores)


def open_findings(thread: Thread) -> list[SealProblem]:
    """Quick enough for each thread of a round: it reads no store, and only its own seals."""
    claims = seal_records_in(seal_entries().filter(seq__in=thread.seals.values("seq")))
    return check_threads([thread.pk], claims, stores=False).findings


def check_everything(*, stores: bool = True, progress: Progress | None = None) -> SealReport:
    """Every thread that the trail or the table of seals names. Verify the chain first."""
    claims = seal_records_in(seal_entries())
    keys = {*claims, *Seal.objects.values_list("thread_id", flat=True).distinct()}
    return check_threads(sorted(keys), claims, stores=stores, progress=progress)


def check_recent(entries: QuerySet[AuditEntry], limit: int) -> tuple[SealReport, int]:
    """The threads that these entries sealed last, and how many they sealed in all."""
    claims = seal_records_in(entries.filter(event=Event.SEALED))
    keys = sorted(claims, key=lambda key: -claims[key][-1].seq)
    return check_threads(keys[:limit], claims, stores=True), len(keys)


def check_threads(
    keys: list[int],
    claims: dict[int, list[SealRecord]],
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


def describe(findings: Iterable[SealProblem]) -> list[str]:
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

    def check(self, key: int, claims: list[SealRecord]) -> None:
        """A finding may come of reading while ingest or a sealer wrote, so it has to repeat."""
        threads, before = Thread.objects.filter(pk=key).select_related("source"), None
        for _ in range(_ATTEMPTS):
            if (thread := threads.first()) is None:
                self._missing(key, claims)
                return
            if before is not None:
                claims = seal_records_in(seal_entries(thread)).get(key, [])
            tally = self._inspect(thread, claims)
            lasting = {*tally.findings} & {*(before or ())}
            steady = threads.filter(generation=thread.generation).exists()
            if not tally.findings or (steady and tally.findings == before):
                break
            before = tally.findings
        else:
            tally.findings = sorted(lasting)
        self._add(tally)

    def _add(self, tally: SealCounts) -> None:
        for kind in (tally.findings, tally.left_store):
            marked = [replace(f, acknowledged_in=self._acknowledged.get(f.mark, 0)) for f in kind]
            kind[:] = [found for found in marked if not found.acknowledged_in]
            tally.acknowledged += [found for found in marked if found.acknowledged_in]
        self.report.add(tally)

    @cached_property
    def _acknowledged(self) -> dict[str, int]:
        return acknowledged_marks()

    def _missing(self, key: int, claims: list[SealRecord]) -> None:
        if claims and not may_be_missing(key, claims[-1]):
            text = "It was removed from the archive, and no erasure says so."
            mark = hashlib.sha256(f"missing {key} {claims[-1].root}".encode()).hexdigest()
            self._add(SealCounts(findings=[SealProblem(claims[0].seq, key, text, mark=mark)]))

    def _inspect(self, thread: Thread, claims: list[SealRecord]) -> SealCounts:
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
