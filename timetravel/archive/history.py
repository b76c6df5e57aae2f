"""A thread's archived history: in full, as light steps, or the part that a branch starts with."""

import datetime as dt
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from itertools import starmap
from typing import Any

from django.db.models import Max
from django.utils import timezone

from timetravel.formats import channels
from timetravel.formats.history import History, State, inherited_writes, open_levels, read_state
from timetravel.formats.outline import Contents
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.formats.status import Standing, read_standing
from timetravel.formats.story import Story
from timetravel.formats.tasks import Shape
from timetravel.models import Checkpoint, Thread, Write
from timetravel.models.fields import stored_text

from . import sql
from .recipes import Rebuilder
from .tombstones import Gap, gaps_at

CHECKPOINTS, WRITES = sql.Table(Checkpoint), sql.Table(Write)
_WALK = 100
# Each rebuilt row holds a whole state, so only the last few are kept, and pages are short.
_KEPT_ROWS, _PAGE = 4, 20
_WORTH_KEEPING = 500


def rows_at(table: sql.Table[sql.M], thread: Thread, ids: Collection[str]) -> list[sql.M]:
    """A thread's checkpoints or writes that have one of these checkpoint IDs."""
    where = f"WHERE thread_id = %s AND checkpoint_id IN {sql.marks(ids)}"
    return table.select(where, [thread.pk, *map(stored_text, ids)]) if ids else []


class ArchivedHistory(History):
    """An archived thread's history. It caches, so make a new one after the thread changes."""

    def __init__(self, thread: Thread) -> None:
        super().__init__({path: Shape.load(data) for path, data in thread.shapes.items()})
        self.thread = thread
        # What `derived.learn` last took the thread's business keys from.
        self.last_keys: object = None
        # What `stories.read_story` has read of each checkpoint, after what it was compared with.
        self.stories: dict[Key, tuple[object, Story]] = {}
        self._rebuilder = Rebuilder(thread)
        self._offered: dict[Key, CheckpointRow] = {}
        self._recent: dict[Key, CheckpointRow] = {}
        self._contents: dict[Key, Contents] = {}
        self._stored: dict[Key, Checkpoint | None] = {}
        self._writes: dict[Key, list[WriteRow]] = {}

    def offer(self, rows: Iterable[CheckpointRow]) -> None:
        """Use rows that the caller has at hand, in place of rebuilding them."""
        self._offered.update((row.key, row) for row in rows)

    def stored(self, key: Key) -> Checkpoint | None:
        if key not in self._stored:
            self._stored[key] = next(iter(self._select("= %s", key)), None)
        return self._stored[key]

    def _select(self, comparison: str, key: Key) -> list[Checkpoint]:
        """The checkpoints of a key's namespace whose IDs compare so with its own."""
        where = f"WHERE thread_id = %s AND ns = %s AND checkpoint_id {comparison}"
        found = CHECKPOINTS.select(where, [self.thread.pk, *map(stored_text, key)])
        for checkpoint in found:
            checkpoint.thread = self.thread
        return found

    def find(self, checkpoint_id: str | None, ns: str | None) -> Checkpoint | None:
        """Find a checkpoint: by default the head, in the outermost namespace that has the ID."""
        found = self.thread.checkpoint_set.all()
        if not checkpoint_id and not ns and self.thread.head:
            return self.stored(self.thread.head)
        if ns is not None:
            found = found.filter(ns=ns)
        if checkpoint_id:
            found = found.filter(checkpoint_id=checkpoint_id)
        return found.order_by("gone", "-checkpoint_id", "ns").first()

    def row(self, key: Key) -> CheckpointRow | None:
        row = self._offered.get(key) or self._recent.get(key)
        if row is None and (stored := self.stored(key)):
            if len(self._recent) >= _KEPT_ROWS:
                del self._recent[oldest := next(iter(self._recent))]
                self._contents.pop(oldest, None)
            row = self._recent[key] = self._rebuilder.checkpoint(stored)
        return row

    def contents(self, key: Key) -> Contents | None:
        if key not in self._contents and (row := self.row(key)):
            self._contents[key] = Contents(row)
        return self._contents.get(key)

    def writes(self, key: Key) -> Sequence[WriteRow]:
        if key not in self._writes:
            self.preload_writes([key])
        return self._writes[key]

    def preload(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Fetch the writes of many checkpoints in one query."""
        self._stored.update((checkpoint.key, checkpoint) for checkpoint in checkpoints)
        self.preload_writes([checkpoint.key for checkpoint in checkpoints])

    def previous(self, key: Key) -> Key | None:
        ids = [each.checkpoint_id for each in self._offered if each.ns == key.ns and each < key]
        if self.thread.checkpoint_count:
            older = self.thread.checkpoint_set.filter(
                ns=key.ns, checkpoint_id__lt=key.checkpoint_id
            )
            ids += older.order_by("-checkpoint_id").values_list("checkpoint_id", flat=True)[:1]
        return Key(key.ns, max(ids)) if ids else None

    def expect_walk(self, key: Key) -> None:
        if key not in self._stored and key not in self._offered:
            self.preload(self._select(f"<= %s ORDER BY checkpoint_id DESC LIMIT {_WALK}", key))

    def preload_writes(self, keys: list[Key]) -> None:
        if not (keys := [key for key in keys if key not in self._writes]):
            return
        stored = rows_at(WRITES, self.thread, {key.checkpoint_id for key in keys})
        found = defaultdict(list)
        for write in self._rebuilder.writes(stored):
            found[write.key].append(write)
        self._writes.update((key, found[key]) for key in keys)

    def subgraph_heads(self, key: Key) -> list[Key]:
        if self.shapes.keys() <= {""}:
            return []
        inside = self.thread.checkpoint_set.filter(
            enclosing_ns=key.ns, enclosing_id=key.checkpoint_id, gone=False
        )
        heads = inside.values_list("ns").annotate(head=Max("checkpoint_id")).order_by("ns")
        return [Key(ns, head) for ns, head in heads]

    def state(self, key: Key) -> State:
        return read_state(self, key)

    @cached_property
    def standing(self) -> Standing:
        head = self.thread.head
        return read_standing(self, head) if head else Standing(unapplied=True)


def aware(time: dt.datetime) -> dt.datetime:
    """A time with its zone. A project without `USE_TZ` reads naive ones from the database."""
    return time if time.tzinfo else timezone.make_aware(time, timezone.get_default_timezone())


@dataclass(slots=True)
class Step:
    pk: int
    ns: str
    checkpoint_id: str
    parent_id: str
    enclosing_ns: str
    enclosing_id: str
    origin: str
    time: dt.datetime | None
    step: int | None
    gone: bool
    summary: dict[str, Any]
    turns: int | None
    tool_errors: int | None
    key: Key = field(init=False)
    parent: Key = field(init=False)
    # Set if its parent was removed by retention or by an erasure, or if the store names none.
    gap: Gap | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.key, self.parent = Key(self.ns, self.checkpoint_id), Key(self.ns, self.parent_id)

    @property
    def ancestor_id(self) -> str:
        """A step's parent or, across a gap, the nearest ancestor that was kept."""
        return self.gap.after_id if self.gap else self.parent_id


_STEP_COLUMNS = [column.name for column in fields(Step) if column.init]


class Steps(dict[Key, Step]):
    """A thread's steps, oldest first."""

    def __init__(self, thread: Thread) -> None:
        stored = thread.checkpoint_set.order_by("checkpoint_id", "ns").values_list(*_STEP_COLUMNS)
        super().__init__((step.key, step) for step in starmap(Step, stored))
        self._results: dict[Key, Key] = {}
        parents = {step.parent for step in self.values() if step.parent_id}
        gaps = gaps_at(thread, parents - self.keys())
        newest: dict[str, Step] = {}
        for step in self.values():
            step.gap = gaps.get(step.parent) or _unseen_between(newest.get(step.ns), step)
            newest[step.ns] = step
            if step.origin == "loop":
                self._results.setdefault(step.parent, step.key)

    def result_of(self, key: Key) -> Key:
        """The step that the tasks of this checkpoint made, or the checkpoint itself if none."""
        return self._results.get(key, key)

    def seconds(self, step: Step) -> float | None:
        """How long after its parent a step was saved."""
        parent = self.get(step.parent)
        if parent and parent.time and step.time:
            return (step.time - parent.time).total_seconds()
        return None


def _unseen_between(previous: Step | None, step: Step) -> Gap | None:
    """The gap before a later step that has no parent, as `prune` and a shallow saver leave one.

    It is taken to follow the newest checkpoint before it, which was the head at the time.
    """
    if step.parent_id or previous is None or previous.step is None or step.step is None:
        return None
    length = step.step - previous.step - 1
    return Gap(False, length, previous.checkpoint_id, unseen=True) if length >= 0 else None


def before_unseen(thread: Thread, key: Key) -> Key | None:
    """The checkpoint that one with no parent follows all the same, if any."""
    step = steps_of(thread).get(key)
    return Key(key.ns, step.gap.after_id) if step and step.gap and step.gap.unseen else None


def steps_of(thread: Thread) -> Steps:
    """A thread's steps. A long thread's are cached until it changes, for playback."""
    if thread.checkpoint_count < _WORTH_KEEPING:
        return Steps(thread)
    return _kept(thread, thread.head_id, thread.generation)


@lru_cache(maxsize=4)
def _kept(thread: Thread, head_id: str, generation: int) -> Steps:
    return Steps(thread)


def lineage(history: ArchivedHistory, start: Key | None) -> dict[Key, Key]:
    """What came before a checkpoint on its branch, oldest first, each with its enclosing one.

    That is its ancestors, those of the checkpoints around it, and the subgraphs that they called.
    With no checkpoint, it is the whole thread.
    """
    stored = history.thread.checkpoint_set.order_by("checkpoint_id")
    if start:
        stored = stored.filter(checkpoint_id__lte=start.checkpoint_id)
    columns = "ns", "checkpoint_id", "parent_id", "enclosing_ns", "enclosing_id"
    rows = {
        Key(ns, own): (Key(ns, parent), Key(*outer))
        for ns, own, parent, *outer in stored.values_list(*columns)
    }
    levels = open_levels(history, start) if start else []
    kept: set[Key] = set() if start else set(rows)
    for key in levels:
        while key in rows and key not in kept:
            kept.add(key)
            key = rows[key][0]
    followed = {key.ns for key in levels}
    for key, (_, outer) in rows.items():
        if key.ns not in followed and outer in kept and outer != start:
            kept.add(key)
    return {key: outer for key, (_, outer) in rows.items() if key in kept}


def rows_for(
    history: ArchivedHistory, start: Key | None
) -> tuple[list[CheckpointRow], list[WriteRow]]:
    """The fewest rows from which a graph can run on: from a checkpoint, or else from the head."""
    known = lineage(history, start)
    keys = open_levels(history, start) if start else list(history.standing.heads)
    heads = {key.ns: key for key in known} | {key.ns: key for key in keys}
    for head in sorted(heads.values(), key=lambda key: len(key.ns)):
        # A subgraph with `checkpointer=True` has one namespace, and keeps its state between calls.
        if head not in keys and (":" not in head.ns or known[head] in keys):
            keys.append(head)
    for key in list(keys):
        outline = history.outline(key)
        keys += delta_ancestors(history, key) if outline else []
        if outline and outline.sends is None and outline.parent:
            keys.append(outline.parent)
    rows = [row for key in dict.fromkeys(keys) if (row := history.row(key))]
    return rows, [write for row in rows for write in history.writes(row.key)]


def inherited_rows(history: ArchivedHistory, start: Key, thread_id: str) -> Iterator[Sequence[Row]]:
    """The history that a branch shares with its origin, in pages, under the branch's thread ID."""
    keys, levels = list(lineage(history, start)), open_levels(history, start)
    for at in range(0, len(keys), _PAGE):
        page = keys[at : at + _PAGE]
        history.preload_writes(page)
        rows: list[Row] = [row for key in page if (row := history.row(key))]
        rows += [write for key in page for write in inherited_writes(history, levels, key)]
        yield [replace(row, thread_id=thread_id) for row in rows]


def delta_ancestors(history: ArchivedHistory, head: Key) -> list[Key]:
    """Back to a snapshot of each DeltaChannel, whose value would otherwise load as empty."""
    ancestry = history.ancestry(head)
    missing, keys = set(next(ancestry).deltas), []
    while missing and (outline := next(ancestry, None)):
        keys.append(outline.key)
        missing = (missing - outline.fields.keys()) & outline.versions.keys()
    return keys


def turn_metadata(history: ArchivedHistory, head: Key) -> dict[str, Any]:
    """The metadata of the call that made a checkpoint, gathered back to its latest input."""
    found: dict[str, Any] = {}
    for outline in history.ancestry(open_levels(history, head)[-1]):
        found = channels.application_metadata(outline.metadata) | found
        if outline.origin == "input":
            break
    return found
