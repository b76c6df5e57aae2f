"""Reading one thread: its tasks, its ancestry, and states with their DeltaChannels rebuilt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import channels
from .chat import fields_of, is_chat, read_message, spelled_out
from .decoder import SNAPSHOT, decode
from .messages import REMOVE_ALL, as_message, has_messages
from .outline import Contents, Outline, read_outline
from .rows import CheckpointRow, Key, WriteRow
from .tasks import Kind, Shape, Task, read_tasks
from .values import Typed, Unreadable, same, unwrap

RECONSTRUCTED = (
    "Reconstructed from earlier writes. The reducer is not stored, so this assumes that it "
    "appends, and merges messages by ID."
)
INCOMPLETE = "Reconstructed in part: some earlier checkpoints or writes that it needs are missing."
_UNSET: Any = object()


class History(ABC):
    """A thread's rows, wherever they are kept. Subclasses fetch; this class interprets."""

    def __init__(self, shapes: dict[str, Shape]) -> None:
        self.shapes = shapes
        self._outlines: dict[Key, Outline | None] = {}
        self._tasks: dict[Key, list[Task]] = {}

    @abstractmethod
    def row(self, key: Key) -> CheckpointRow | None: ...

    @abstractmethod
    def writes(self, key: Key) -> Sequence[WriteRow]: ...

    @abstractmethod
    def subgraph_heads(self, key: Key) -> list[Key]:
        """The newest checkpoint of each subgraph that this checkpoint's tasks called."""

    def expect_walk(self, key: Key) -> None:  # noqa: B027
        """A hint that the ancestors of this checkpoint are about to be read."""

    def previous(self, key: Key) -> Key | None:
        """The newest earlier checkpoint of the same namespace, if any is known."""
        return None

    def predecessor(self, outline: Outline) -> Outline | None:
        """A checkpoint's parent or, where pruning left it none, the head before it."""
        if outline.parent or outline.key.ns or outline.step is None or outline.step < 0:
            return self.outline(outline.parent)
        found = self.outline(self.previous(outline.key))
        if found is None or found.problem or found.step is None:
            return None
        return found if found.step < outline.step else None

    def contents(self, key: Key) -> Contents | None:
        row = self.row(key)
        return Contents(row) if row else None

    def outline(self, key: Key | None) -> Outline | None:
        if key is None:
            return None
        if key not in self._outlines:
            row = self.row(key)
            self._outlines[key] = read_outline(row, self.contents(key)) if row else None
        return self._outlines[key]

    def shape(self, ns: str) -> Shape:
        if (path := channels.graph_path(ns)) not in self.shapes:
            self.shapes[path] = Shape()
        return self.shapes[path]

    def ancestry(self, key: Key) -> Iterator[Outline]:
        """The checkpoint and its ancestors, newest first, as far as they are stored."""
        visited = set()
        outline = self.outline(key)
        while outline and outline.key not in visited:
            visited.add(outline.key)
            yield outline
            if outline.parent and outline.parent not in self._outlines:
                self.expect_walk(outline.parent)
            outline = self.outline(outline.parent)

    def tasks(self, key: Key) -> list[Task]:
        if key not in self._tasks:
            outline = self.outline(key)
            self._tasks[key] = (
                read_tasks(outline, self._sends(outline), self.writes(key), self.shape(key.ns))
                if outline
                else []
            )
        return self._tasks[key]

    def next_nodes(self, key: Key) -> list[str]:
        return sorted([task.name or "?" for task in self.tasks(key) if task.scheduled])

    def producers(self, outline: Outline) -> list[str]:
        """The nodes whose results this checkpoint is the first to hold."""
        if outline.origin not in ("loop", ""):
            return []
        parent = self.outline(outline.parent)
        if parent and not _skips_steps(parent, outline):
            tasks = self.tasks(parent.key)
            if names := [task.name for task in tasks if task.scheduled and task.name]:
                return sorted(names)
        earlier = before.seen if (before := self.predecessor(outline)) else {}
        ran = [node for node, seen in outline.seen.items() if earlier.get(node) != seen]
        return sorted(set(ran) - {channels.START}) or ran

    def producing_tasks(self, outline: Outline) -> list[Task]:
        """The tasks at the parent whose writes led to this checkpoint."""
        parent = self.outline(outline.parent)
        if parent is None or outline.origin not in ("loop", "") or _skips_steps(parent, outline):
            return []
        tasks = self.tasks(parent.key)
        return [
            task for task in tasks if task.kind != Kind.OUTSIDE or task.id == channels.NULL_TASK
        ]

    def _sends(self, outline: Outline) -> list[object]:
        if outline.sends is not None or outline.parent is None:
            return outline.sends or []
        writes = sorted(self.writes(outline.parent), key=lambda write: write.order)
        return [decode(write.value) for write in writes if write.channel == channels.SENDS]


def _skips_steps(parent: Outline, child: Outline) -> bool:
    """Whether steps are missing, as with durability="exit", which stores one per call."""
    return parent.step is not None and child.step is not None and child.step > parent.step + 1


class RowHistory(History):
    """Some of a thread's rows, all at hand."""

    def __init__(self, checkpoints: Iterable[CheckpointRow], writes: Iterable[WriteRow]) -> None:
        super().__init__({})
        self.rows = {row.key: row for row in checkpoints}
        self._writes: dict[Key, list[WriteRow]] = {}
        for write in writes:
            self._writes.setdefault(write.key, []).append(write)
        for outline in filter(None, map(self.outline, sorted(self.rows))):
            self.shape(outline.key.ns).learn(outline)

    def row(self, key: Key) -> CheckpointRow | None:
        return self.rows.get(key)

    def writes(self, key: Key) -> Sequence[WriteRow]:
        return self._writes.get(key, [])

    def subgraph_heads(self, key: Key) -> list[Key]:
        outlines = filter(None, map(self.outline, sorted(self.rows)))
        return list({o.key.ns: o.key for o in outlines if o.enclosing == key}.values())


def open_levels(history: History, start: Key) -> list[Key]:
    """The checkpoint, and those whose tasks it is inside of, innermost first."""
    found = [start]
    while (outline := history.outline(found[-1])) and outline.enclosing not in (None, *found):
        found.append(outline.enclosing or start)
    return found


def calling_task(inner: Key) -> tuple[str, str]:
    """The node and the ID of the task that called a subgraph. The ID may be unknown."""
    step = next((step for step in reversed(inner.ns.split("|")) if not step.isdigit()), "")
    node, _, task_id = step.partition(":")
    return node, task_id


def inherited_writes(history: History, levels: list[Key], key: Key) -> list[WriteRow]:
    """The start's step runs again whole. Around it, only the siblings that finished are kept."""
    if key not in levels:
        return list(history.writes(key))
    if key == levels[0]:
        return []
    node, task_id = calling_task(levels[levels.index(key) - 1])
    tasks = history.tasks(key)
    callers = [t for t in tasks if (t.id == task_id if task_id else t.name == node)]
    # The caller of an @task is unfinished for as long as the @task is.
    inside_call = any(task.kind == Kind.CALL for task in callers)
    return [
        write
        for task in tasks
        if not any(task is caller for caller in callers) and not (inside_call and task.scheduled)
        for write in task.writes
        if write.channel not in channels.CONTROL_WRITES
    ]


@dataclass(frozen=True, slots=True)
class State:
    """A checkpoint's values. `notes` names those not as stored; `input` is a run's raw input.

    `partial` is as in `Listing`. `saved` is what an entrypoint has kept for its next call, if that
    is not just its result. It is no field, and cannot be edited.
    """

    values: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    input: Any = None
    problem: Unreadable | None = None
    partial: bool = False
    saved: Any = None

    @property
    def shown(self) -> dict[str, Any]:
        """The values, with what is saved."""
        return self.values if self.saved is None else self.values | {channels.SAVED: self.saved}


def read_state(
    history: History, key: Key, read: Callable[[Contents, str], Any] = Contents.value
) -> State:
    row, outline = history.row(key), history.outline(key)
    if row is None or outline is None:
        return State(problem=Unreadable("not in the archive"))
    contents = Contents(row)
    if contents.problem:
        return State(problem=contents.problem)
    values: dict[str, Any] = {}
    for name in contents.names:
        if channels.is_state(name) and name not in outline.triggers:
            value = without_snapshot(read(contents, name))
            if name == channels.ROOT and isinstance(value, dict):
                values |= {str(inner): item for inner, item in value.items()}
            else:
                values[name] = value
    notes = {}
    for name in sorted(outline.deltas):
        values[name], notes[name] = _rebuild(history, outline, name)
    partial = bool(outline.listing and outline.listing.partial)
    saved = read(contents, channels.SAVED) if channels.SAVED in contents.names else None
    if same(saved, values.get("__end__")):
        saved = None
    return State(values, notes, contents.value(channels.START), partial=partial, saved=saved)


@dataclass(frozen=True, slots=True)
class Chat:
    """A list of messages, not yet masked. `path` is the one by which masks know it."""

    path: tuple[str, ...]
    items: list[Any]

    @property
    def is_field(self) -> bool:
        return self.path[0] != channels.SAVED


def chats_in(history: History, key: Key, state: State) -> dict[str, Chat]:
    """The lists of messages in a checkpoint's state by name, the main one first.

    An entrypoint's is what it has saved, and then the input of a call that has not ended.
    """
    found = {name: Chat((name,), value) for name, value in state.values.items() if is_chat(value)}
    saved = unwrap(state.saved)
    for name, value in saved.items() if isinstance(saved, dict) else [("messages", saved)]:
        if is_chat(value):
            found.setdefault(str(name), Chat((channels.SAVED, str(name)), value))
    found = dict(sorted(found.items(), key=lambda entry: (entry[0] != "messages", entry[0])))
    if state.input is None or not is_entrypoint_call(history, key):
        return found
    name, kept = next(iter(found.items()), ("messages", Chat(("messages",), [])))
    given = fields_of(state.input).get("messages", state.input)
    if read_message(given) or (kept.items and isinstance(given, str)):
        given = spelled_out([given])
    if is_chat(given):
        resent = _words(given[: len(kept.items)]) == _words(kept.items)
        items = given if resent and len(given) > len(kept.items) else kept.items + given
        found[name] = Chat((channels.SAVED, kept.path[-1]), items)
    return found


def is_entrypoint_call(history: History, key: Key) -> bool:
    """Whether a checkpoint has the input of a functional-API call, which no field takes in."""
    outline = history.outline(key)
    if outline is None or outline.origin != "input" or outline.listing:
        return False
    return not outline.fields.keys() - {"__end__"} and channels.START not in history.next_nodes(key)


def _words(items: list[Any]) -> list[Any]:
    return [message and message.content for message in map(read_message, items)]


def without_snapshot(value: Any) -> Any:
    return value.value if isinstance(value, Typed) and value.label == SNAPSHOT else value


def _rebuild(history: History, outline: Outline, name: str) -> tuple[Any, str]:
    """The nearest snapshot, then every write since, oldest first."""
    value, steps, oldest = _UNSET, [], outline
    only_input = True
    for oldest in history.ancestry(outline.key):
        if oldest is outline:
            continue
        writes = [write for write in history.writes(oldest.key) if write.channel == name]
        steps.append(sorted(writes, key=lambda write: write.order))
        only_input &= not writes or oldest.origin == "input"
        if name in oldest.fields and (row := history.row(oldest.key)):
            value = without_snapshot(Contents(row).value(name))
            break
        if oldest.problem or name not in oldest.versions:
            break
    complete = value is not _UNSET or not (oldest.problem or name in oldest.versions)
    for writes in reversed(steps):
        for update in (decode(write.value) for write in writes):
            if (replacement := _overwritten(update)) is not _UNSET:
                value, complete = replacement, True
            elif read_message(update) and (name == "messages" or has_messages(value)):
                value = _reduce(value, [update])  # a lone (role, text) pair is stored as a list
            else:
                value = _reduce(value, update)
    complete &= sum(map(len, steps)) >= _updates_since_snapshot(outline, name)
    if value is _UNSET:
        return Unreadable("a DeltaChannel whose earlier writes are not stored"), INCOMPLETE
    # Writes keep input as it was given, whereas a reducer of messages makes messages of it.
    if has_messages(value) or (name == "messages" and only_input and isinstance(value, list)):
        value = spelled_out(value)
    return value, RECONSTRUCTED if complete else INCOMPLETE


def _updates_since_snapshot(outline: Outline, name: str) -> int:
    match outline.metadata["counters_since_delta_snapshot"].get(name):
        case [int(updates), *_]:
            return updates
    return 0


def _overwritten(update: Any) -> Any:
    if isinstance(update, Typed) and update.name == "Overwrite" and isinstance(update.value, dict):
        return update.value.get("value")
    if isinstance(update, dict) and update.keys() == {"__overwrite__"}:
        return update["__overwrite__"]
    return _UNSET


def _reduce(value: Any, update: Any) -> Any:
    if isinstance(update, dict) and not as_message(update) and not isinstance(value, list):
        merged = {**(value if isinstance(value, dict) else {}), **update}
        return {key: item for key, item in merged.items() if update.get(key, True) is not None}
    if type(value) is type(update) and type(update) in (int, float, str):
        return value + update
    items = [] if value is _UNSET or value is None else value
    items = list(items) if isinstance(items, list) else [items]
    for item in update if isinstance(update, list) else [update]:
        message = as_message(item)
        if not (message and message.id):
            items.append(item)
            continue
        ids = [found and found.id for found in map(as_message, items)]
        if message.role == "remove":
            pairs = zip(items, ids, strict=True)
            items = [kept for kept, kept_id in pairs if message.id not in (kept_id, REMOVE_ALL)]
        elif message.id in ids:
            items[ids.index(message.id)] = item
        else:
            items.append(item)
    return items
