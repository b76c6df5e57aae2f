"""Checking threads' rows, in the archive and in their stores, against their seals."""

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
from timetravel.archive.changes import Slot, slot_of
from timetravel.audit.events import Event
from timetravel.errors import SourceError
from timetravel.formats import channels
from timetravel.formats.english import counted
from timetravel.formats.outline import read_outline
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.models import AuditEntry, Checkpoint, Seal, Source, Thread, Watermark, Write
from timetravel.sources.backends import open_source
from timetravel.sources.backends.base import Store

from . import digests
from .digests import CHECKPOINT, WRITE, ChangeContext, RowDigest, RowVersion, SealRecord, name_of

_TRIES = 5
Progress = Callable[[int, int], object]


@dataclass(frozen=True, slots=True, order=True)
class SealProblem:
    """A change to a sealed row. `seq` is the entry whose seal is broken.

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
class SealReport:
    """What a check found. The counts are of rows, but for `threads` and `compared`."""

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
    unchecked: list[str] = field(default_factory=list)  # what was not looked at, and why

    def add(self, other: "SealReport") -> None:
        for name in (part.name for part in fields(SealReport)):
            total = getattr(self, name)
            total += getattr(other, name)
            setattr(self, name, total)

    @property
    def summary(self) -> str:
        intact = f"{counted(self.intact, 'sealed row')} of {counted(self.threads, 'thread')}"
        parts = [f"{intact} {'is' if self.intact == 1 else 'are'} intact in the archive"]
        if self.compared:
            parts.append(f"{counted(self.compared, 'thread')} compared with the source's own store")
        for number, words in (
            (self.revised, "revised in place by LangGraph"),
            (self.deleted, "deleted as recorded or expected"),
            (self.unsealed, "not sealed yet"),
        ):
            if number:
                parts.append(f"{number:,} {words}")
        if self.left_store:
            threads = counted(len({found.thread_key for found in self.left_store}), "thread")
            left = f"{counted(len(self.left_store), 'checkpoint')} of {threads}"
            parts.append(f"{left} deleted at the source, and kept in the archive")
        if self.acknowledged:
            parts.append(f"{counted(len(self.acknowledged), 'change')} acknowledged on the trail")
        return "; ".join(parts) + "."

    def failing(self, *, strict: bool) -> list[SealProblem]:
        return sorted([*self.findings, *self.left_store]) if strict else self.findings


def check_thread(thread: Thread, *, stores: bool = True) -> SealReport:
    records = digests.seal_records_in(digests.seal_entries(thread))
    return check_threads([thread.pk], records, stores=stores)


def open_findings(thread: Thread) -> list[SealProblem]:
    """A thread's unacknowledged findings, quickly: it reads no store and only its own seals."""
    entries = digests.seal_entries().filter(seq__in=thread.seals.values("seq"))
    return check_threads([thread.pk], digests.seal_records_in(entries), stores=False).findings


def check_everything(*, stores: bool = True, progress: Progress | None = None) -> SealReport:
    """Check every thread that the trail or the table of seals names. Verify the chain first."""
    records = digests.seal_records_in(digests.seal_entries())
    keys = {*records, *Seal.objects.values_list("thread_id", flat=True).distinct()}
    return check_threads(sorted(keys), records, stores=stores, progress=progress)


def check_recent(entries: QuerySet[AuditEntry], limit: int) -> tuple[SealReport, int]:
    """Check the threads that these entries sealed last. Also returns how many they sealed."""
    records = digests.seal_records_in(entries.filter(event=Event.SEALED))
    keys = sorted(records, key=lambda key: -records[key][-1].seq)
    return check_threads(keys[:limit], records, stores=True), len(keys)


def check_threads(
    keys: list[int],
    records: dict[int, list[SealRecord]],
    *,
    stores: bool,
    progress: Progress | None = None,
) -> SealReport:
    with _Checker(stores) as checker:
        for done, key in enumerate(keys, 1):
            checker.check(key, records.get(key, []))
            if progress:
                progress(done, len(keys))
    checker.report.findings.sort()
    checker.report.acknowledged.sort()
    return checker.report


def describe_problems(findings: Iterable[SealProblem]) -> list[str]:
    findings = list(findings)
    threads = Thread.objects.filter(pk__in={finding.thread_key for finding in findings})
    names = {key: repr(name[:80]) for key, name in threads.values_list("pk", "thread_id")}
    return [
        f"Entry {found.seq}, thread {names.get(found.thread_key, f'#{found.thread_key}')}: "
        f"{found.text} [{found.id}]"
        for found in findings
    ]


class _Checker(ExitStack):
    """Checks thread after thread into one report, and opens each store once."""

    def __init__(self, stores: bool) -> None:
        super().__init__()
        self.report, self._read_stores = SealReport(), stores
        self._stores: dict[int, Store | None] = {}

    def check(self, key: int, records: list[SealRecord]) -> None:
        """Check one thread.

        A finding has to repeat, since it may come of reading during a write.
        """
        threads, before = Thread.objects.filter(pk=key).select_related("source"), None
        for _ in range(_TRIES):
            if (thread := threads.first()) is None:
                self._missing(key, records)
                return
            if before is not None:
                records = digests.seal_records_in(digests.seal_entries(thread)).get(key, [])
            counts = self._inspect(thread, records)
            lasting = {*counts.findings} & {*(before or ())}
            steady = threads.filter(generation=thread.generation).exists()
            if not counts.findings or (steady and counts.findings == before):
                break
            before = counts.findings
        else:
            counts.findings = sorted(lasting)
        self._add(counts)

    def _add(self, counts: SealReport) -> None:
        for kind in (counts.findings, counts.left_store):
            marked = [replace(f, acknowledged_in=self._acknowledged.get(f.mark, 0)) for f in kind]
            kind[:] = [found for found in marked if not found.acknowledged_in]
            counts.acknowledged += [found for found in marked if found.acknowledged_in]
        self.report.add(counts)

    @cached_property
    def _acknowledged(self) -> dict[str, int]:
        return digests.acknowledged_marks()

    def _missing(self, key: int, records: list[SealRecord]) -> None:
        if records and not digests.may_be_missing(key, records[-1]):
            text = "It was removed from the archive, and no erasure says so."
            mark = hashlib.sha256(f"missing {key} {records[-1].root}".encode()).hexdigest()
            self._add(SealReport(findings=[SealProblem(records[0].seq, key, text, mark=mark)]))

    def _inspect(self, thread: Thread, records: list[SealRecord]) -> SealReport:
        inspection = _Inspection(thread, records)
        inspection.check_archive()
        if store := self._store(thread.source):
            try:
                with closing(store.rows([thread.thread_id], None)) as rows:
                    inspection.check_source(rows)
                inspection.counts.compared = 1
                return inspection.counts
            except SourceError as error:
                self._give_up(thread.source, str(error))
        inspection.check_source(None)
        return inspection.counts

    def _store(self, source: Source) -> Store | None:
        if self._read_stores and not source.capabilities.lossless and source.pk not in self._stores:
            self._give_up(source, "Its API gives JSON, and not the stored bytes.")
        if self._read_stores and source.capabilities.can_verify and source.pk not in self._stores:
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


class _Inspection:
    """One check of one thread. It takes no lock, so it is true only if the thread stood still."""

    def __init__(self, thread: Thread, records: list[SealRecord]) -> None:
        self.thread, self.counts = thread, SealReport(threads=1)
        self._last = records[-1].seq if records else 0
        marks = Watermark.objects.filter(thread=thread, sealed=thread.generation)
        caught_up = marks.exists()
        self._salt = ""
        self._sealed = self._open_seals(records)
        self._complete = caught_up and not self.counts.findings
        self._rows, self._deletions = digests.RowVersions(thread), digests.deletions_of(thread)
        self._versions: dict[Slot, list[RowVersion]] = defaultdict(list)
        for version in self._rows:
            self._versions[version.slot].append(version)
        self._absent = {version.key for version in self._rows if version.gone}

    def _report(self, seq: float, text: str, *facts: object, in_archive: bool = True) -> None:
        self.counts.findings.append(self._finding(seq, text, facts, in_archive))

    def _finding(self, seq: float, text: str, facts: object, in_archive: bool) -> SealProblem:
        """Make a finding. Its mark is salted, since a row's digest could betray a short secret."""
        mark = hashlib.sha256(ascii([self._salt, self.thread.pk, facts]).encode()).hexdigest()
        at = self._last if seq == inf else int(seq)
        return SealProblem(at, self.thread.pk, f"{text[0].upper()}{text[1:]}.", in_archive, mark)

    def _seq(self, version: RowVersion) -> float:
        return self._sealed.get(version.leaf, inf)

    def _open_seals(self, records: list[SealRecord]) -> dict[RowDigest, int]:
        thread, sealed = self.thread, dict[RowDigest, int]()
        seals = {seal.seq: seal for seal in thread.seals.all()}
        self._salt = seals[min(seals)].salt if seals else ""
        for entry in records:
            seal = seals.pop(entry.seq, None)
            root = seal and digests.root_of(thread.thread_id, seal.salt, seal.leaves)
            if seal is None or root != entry.root:
                text = "its seal was altered or removed, or its ID was changed"
                self._report(entry.seq, text, "seal", entry.seq, root)
                continue
            if entry.source_key != thread.source_id:
                text = "it was moved to another source"
                self._report(entry.seq, text, "moved", entry.seq, thread.source_id)
            for leaf in digests.unpack(seal.leaves):
                sealed.setdefault(leaf, entry.seq)
        for seq in seals:
            self._report(inf, f"it has a seal that entry {seq} does not hold", "stray", seq)
        return sealed

    def check_archive(self) -> None:
        for version in self._rows:
            if self._rows.rebuild(version) is None:
                facts = "altered", version.leaf, self._rows.as_it_is(version)
                self._report(self._seq(version), f"{version} was altered in the archive", *facts)
            elif version.leaf in self._sealed:
                self.counts.intact += 1
            elif self._complete:
                self._report(
                    inf, f"{version} was put into the archive, and not by ingest", version.leaf
                )
            else:
                self.counts.unsealed += 1
        names = {version.leaf.place: name_of(version.key) for version in self._rows}
        for leaf in self._sealed.keys() - {version.leaf for version in self._rows}:
            if leaf.place in self._deletions.pruned:
                self.counts.deleted += 1
                continue
            name = names.get(leaf.place, "a checkpoint")
            name = name if leaf.kind == CHECKPOINT else f"a write at {name}"
            text = f"{name} was removed or replaced in the archive"
            self._report(self._sealed[leaf], text, "removed", leaf)

    def check_source(self, store_rows: Iterable[Row] | None) -> None:
        """Judge what sync saw change in the store and, given its rows, what sync has not seen."""
        newest = {slot: versions[-1] for slot, versions in self._versions.items()}
        lost = {slot for slot, version in newest.items() if version.gone or version.replaced}
        differing = []
        if store_rows is not None:
            lost, thinned = set(newest), defaultdict(list)
            for row in store_rows:
                lost.discard(slot := slot_of(row))
                if slot in newest and row.digest() != newest[slot].digest:
                    differing.append((newest[slot], row))
                elif slot not in newest and digests.place_of(*row.key) in self._deletions.pruned:
                    leaf = digests.leaf_of(row)
                    thinned[row.key].append((leaf, _is_final(row), _has_no_parent(row)))
            self._absent = {Key(*slot) for slot in lost if len(slot) == 2}
            self._judge_thinned(thinned)
        for versions in self._versions.values():
            for old, new in pairwise(versions):
                self._judge(old, self._rows.rebuild(new), self._seq(new))
        for old, row in differing:
            self._judge(old, row, inf)
        for version in (version for slot, version in newest.items() if slot in lost):
            # A checkpoint's writes go with it, and are not told of again.
            if isinstance(version.stored, Checkpoint) or version.key not in self._absent:
                self._judge_deletion(version)

    def _judge(self, old: RowVersion, new: Row | None, came: float) -> None:
        before = self._rows.rebuild(old)
        if before is None or new is None or before == new or self._seq(old) == inf:
            return
        # A server renders an unfinished step anew, with whatever it has been given since.
        rendered = self._was_json(old, came)
        if rendered or digests.is_langgraph_change(before, new, self._context(old, came)):
            self.counts.revised += 1
        else:
            text, facts = f"{old} was changed at the source", (old.digest, new.digest())
            self._report(self._seq(old), text, "changed", *facts, in_archive=False)

    def _was_json(self, version: RowVersion, seq: float) -> bool:
        """Whether the row's checkpoint was read through a server's API, up to the seal `seq`.

        Once the source has that server's store too, the stored bytes replace the JSON.
        """
        source = self.thread.source
        if not (source.server_url and source.capabilities.lossless):
            return not source.capabilities.lossless
        versions = self._versions.get(version.key, [])
        stored = [one for one in versions if not _is_json(self._rows.rebuild(one))]
        if isinstance(version.stored, Checkpoint):
            return all(one is not version for one in stored)
        return len(stored) < len(versions) and seq <= (self._seq(stored[0]) if stored else inf)

    def _judge_thinned(self, stored: dict[Key, list[tuple[RowDigest, bool, bool]]]) -> None:
        """Compare the store's rows with the digests that are left of thinned checkpoints."""
        sealed = defaultdict(set)
        for leaf in self._sealed if stored else ():
            sealed[leaf.kind, leaf.place].add(leaf)
        # Pruning the store cuts the parent link of what it keeps.
        cut = self._absent or self._deletions.pruned - {digests.place_of(*key) for key in stored}
        for key, rows in stored.items():
            for kind, name in ((CHECKPOINT, name_of(key)), (WRITE, f"a write at {name_of(key)}")):
                was = sealed[kind, digests.place_of(*key)]
                now = {leaf: (final, orphan) for leaf, final, orphan in rows if leaf.kind == kind}
                missing, new = was - now.keys(), sorted(now.keys() - was)
                odd = all(now[leaf][0] and not (cut and now[leaf][1]) for leaf in new)
                if missing and new and odd:
                    seq, text = min(map(self._sealed.__getitem__, missing)), "changed at the source"
                    self._report(seq, f"{name} was {text}", "changed", new, in_archive=False)

    def _context(self, old: RowVersion, came: float) -> ChangeContext:
        row = old.stored
        if isinstance(row, Write):
            task = [
                (version, version.stored.channel)
                for version in self._rows
                if isinstance(version.stored, Write) and version.slot[:3] == old.slot[:3]
            ]
            ends = [version for version, channel in task if channel not in channels.CONTROL_WRITES]
            failed = any(channel == channels.ERROR for _, channel in task)
            return ChangeContext(
                any(self._seq(version) < came for version in ends), task_failed=failed
            )
        ends = [
            version
            for version in self._rows
            if isinstance(version.stored, Checkpoint)
            and (version.key.ns, version.stored.parent_id) == old.key
        ]
        parent = Key(row.ns, row.parent_id)
        recorded = self._deletions.trimmed | self._deletions.pruned
        deleted = parent in self._absent or digests.place_of(*parent) in recorded
        return ChangeContext(
            any(self._seq(version) < came for version in ends), parent_deleted=deleted
        )

    def _judge_deletion(self, version: RowVersion) -> None:
        source, seq, deletions = self.thread.source, self._seq(version), self._deletions
        if seq == inf or not source.capabilities.live:
            return
        expected = source.name in conf.current().audit.expect_deletions
        # The application may use the ID again, and what it then writes is not to leave the store.
        row, emptied_at = version.stored, deletions.emptied_at
        emptied = (
            isinstance(row, Checkpoint) and emptied_at and (row.time or emptied_at) <= emptied_at
        )
        if expected or emptied or version.leaf.place in deletions.trimmed:
            self.counts.deleted += 1
        elif isinstance(row, Write) and self._was_json(version, seq):
            self.counts.revised += 1
        else:
            # No saver takes a write from a checkpoint that stays, and that changes what runs next.
            kind = self.counts.left_store if isinstance(row, Checkpoint) else self.counts.findings
            text = f"{version} was deleted at the source"
            kind.append(self._finding(seq, text, ("deleted", version.slot), in_archive=False))


def _is_json(row: Row | None) -> bool:
    return isinstance(row, CheckpointRow) and read_outline(row).listing is not None


def _is_final(row: Row) -> bool:
    """Whether a row is written only once. Questions, answers and errors are revised in place."""
    return not isinstance(row, WriteRow) or row.idx >= 0


def _has_no_parent(row: Row) -> bool:
    return isinstance(row, CheckpointRow) and not row.parent_id
