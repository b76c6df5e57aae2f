"""Checking one thread's rows, in the archive and in its store, against their seals."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from math import inf

from timetravel import conf
from timetravel.archive.writer import Slot, slot_of
from timetravel.formats import channels
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.models import Checkpoint, Source, Thread, Write
from timetravel.models.evidence import Watermark

from .accounts import Claim, deletions_of
from .findings import Finding, Tally
from .leaves import CHECKPOINT, WRITE, Leaf, place_of, root_of, unpack
from .revisions import Setting, is_langgraphs
from .rows import Held, HeldRows, leaf_of, name_of


class Inspection:
    """It reads without a lock, so its findings hold only if the thread did not change meanwhile."""

    def __init__(self, thread: Thread, claims: list[Claim]) -> None:
        self.thread, self.tally = thread, Tally(threads=1)
        self._last = claims[-1].seq if claims else 0
        marks = Watermark.objects.filter(thread=thread, sealed=thread.generation)
        caught_up = marks.exists()
        self._salt = ""
        self._sealed = self._open_seals(claims)
        self._complete = caught_up and not self.tally.findings
        self._rows, self._deletions = HeldRows(thread), deletions_of(thread)
        self._versions: dict[Slot, list[Held]] = defaultdict(list)
        for held in self._rows:
            self._versions[held.slot].append(held)
        self._absent = {held.key for held in self._rows if held.gone}

    def _report(self, seq: float, text: str, *facts: object, in_archive: bool = True) -> None:
        self.tally.findings.append(self._finding(seq, text, facts, in_archive))

    def _finding(self, seq: float, text: str, facts: object, in_archive: bool) -> Finding:
        """The mark is salted, since a short secret could be guessed from its row's digest."""
        mark = hashlib.sha256(ascii([self._salt, self.thread.pk, facts]).encode()).hexdigest()
        at = self._last if seq == inf else int(seq)
        return Finding(at, self.thread.pk, f"{text[0].upper()}{text[1:]}.", in_archive, mark)

    def _seq(self, held: Held) -> float:
        return self._sealed.get(held.leaf, inf)

    def _open_seals(self, claims: list[Claim]) -> dict[Leaf, int]:
        thread, sealed = self.thread, dict[Leaf, int]()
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

    def _judge(self, old: Held, new: Row | None, came: float) -> None:
        before = self._rows.rebuild(old)
        if before is None or new is None or before == new or self._seq(old) == inf:
            return
        if is_langgraphs(before, new, self._setting(old, came)):
            self.tally.revised += 1
        else:
            text, facts = f"{old} was changed at the source", (old.digest, new.digest())
            self._report(self._seq(old), text, "changed", *facts, in_archive=False)

    def _judge_thinned(self, stored: dict[Key, list[tuple[Leaf, bool, bool]]]) -> None:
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

    def _setting(self, old: Held, came: float) -> Setting:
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

    def _judge_deletion(self, held: Held) -> None:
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
