"""The tasks that start from a checkpoint, with their IDs, their writes and their interrupts.

Each LangGraph version derives the IDs in its own way, so a task is matched by trying them.
"""

import hashlib
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import product
from typing import Any

import xxhash

from . import channels
from .channels import PULL, PUSH
from .decoder import UNTOLD, decode
from .outline import Outline
from .rows import Encoded, WriteRow, pack
from .values import one_line, plain, types_in, unwrap

_HANDLER = "node_error_handler"
_UNTOLD = decode(Encoded("msgpack", pack(UNTOLD)))


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _as_uuid(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


def _uuid_bytes(text: str) -> bytes | None:
    try:
        quick = bytes.fromhex(text.replace("-", "")) if len(text) == 36 else b""
        return quick if len(quick) == 16 else uuid.UUID(text).bytes
    except ValueError:
        return None


def task_ns(ns: str, node: str) -> str:
    return f"{ns}|{node}" if ns else node


def possible_ids(
    outline: Outline, node: str, kind: str, tail: Sequence[str], inside: str = ""
) -> Iterator[str]:
    """The task's ID by the current scheme, then by those of LangGraph 0.2 and LangGraph.js.

    `tail` is the node's triggers for a PULL task, and the Send's position for a PUSH task.
    `inside` is the namespace of the task that started this one, if one did.
    """
    base, step = _uuid_bytes(outline.key.checkpoint_id), outline.step
    if base is None or step is None:
        return
    head = [task_ns(inside or outline.key.ns, node), str(step + 1), node, kind]
    text = base + _bytes("".join([*head, *tail]))
    yield _as_uuid(xxhash.xxh3_128_hexdigest(text))
    yield _as_uuid(hashlib.sha1(text, usedforsecurity=False).hexdigest())
    parts = [*head, list(tail) if kind == PULL else "".join(tail)]
    listed = _bytes(json.dumps(parts, separators=(",", ":"), ensure_ascii=False))
    yield str(uuid.uuid5(uuid.UUID(bytes=base), listed.decode()))


def outside_id(outline: Outline, label: str) -> str:
    """The ID under which `update_state` ("__interrupt__") or input ("__input__") writes."""
    base = _uuid_bytes(outline.key.checkpoint_id)
    return str(uuid.uuid5(uuid.UUID(bytes=base), label)) if base else ""


def interrupt_id(ns: str, node: str, task_id: str, answered: int) -> str:
    place = f"{task_ns(ns, node)}:{task_id}"
    return id_of_place(f"{place}|{answered}" if answered else place)


def id_of_place(place: str) -> str:
    return xxhash.xxh3_128_hexdigest(_bytes(place))


@dataclass(slots=True)
class Shape:
    """One graph or subgraph. It is learnt per thread, since a store may hold several graphs."""

    nodes: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=set)
    joins: set[str] = field(default_factory=set)
    # Plain edges, which before format 3 show only once their target has run.
    edges: set[tuple[str, str]] = field(default_factory=set)
    entrypoints: set[str] = field(default_factory=set)
    legacy: bool = False

    def learn(self, outline: Outline) -> None:
        self.legacy |= 0 < outline.version < 3
        # @task calls and error handlers are listed there too, but nothing triggers them.
        self.nodes.update(node for node, triggers in outline.seen.items() if triggers)
        self.fields.update(outline.deltas, outline.fields.keys() & outline.versions.keys())
        if outline.listing:
            self.nodes.update(node for _, node, _ in outline.listing.tasks)
        for name in outline.versions:
            if channels.is_trigger(name):
                self.nodes.add(name.rpartition(":")[2])
            if name.startswith("join:"):
                self.joins.add(name)
                self.nodes.update(name.split(":")[1].split("+"))
        for node, triggers in outline.seen.items():
            if channels.START in triggers and node != channels.START:
                self.entrypoints.add(node)
            if outline.version < 3:
                self.edges.update((name, node) for name in triggers if channels.is_state(name))
        self.nodes -= {channels.START, "__end__"}

    @property
    def bearing(self) -> tuple[int, ...]:
        """Changes when what was learnt could alter the reading of earlier checkpoints."""
        guessed = len(self.nodes) if self.legacy else 0
        return len(self.joins), len(self.edges), len(self.entrypoints), guessed

    def dump(self) -> dict[str, Any]:
        names = ("nodes", "fields", "joins", "edges", "entrypoints")
        found = {name: sorted(getattr(self, name)) for name in names} | {"legacy": self.legacy}
        return {name: value for name, value in found.items() if value}

    @classmethod
    def load(cls, data: dict[str, Any]) -> "Shape":
        return cls(
            nodes=set(data.get("nodes", ())),
            fields=set(data.get("fields", ())),
            joins=set(data.get("joins", ())),
            edges={(source, target) for source, target in data.get("edges", ())},
            entrypoints=set(data.get("entrypoints", ())),
            legacy=bool(data.get("legacy")),
        )


@dataclass(frozen=True, slots=True)
class Interrupt:
    """One stored interrupt. `place` is its path, which LangGraph stored before it had IDs."""

    value: Any
    id: str | None = None
    schema: Any = None
    place: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        """Changes when the question does."""
        parts = [plain(self.value), dict(types_in(self.value)), plain(self.schema)]
        text = json.dumps(parts, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


def read_interrupts(stored: Encoded) -> list[Interrupt]:
    """A write holds a list of interrupts or, in older versions and LangGraph.js, a single one."""
    value = decode(stored)
    return [_interrupt(item) for item in (value if isinstance(value, list) else [value])]


def _interrupt(item: Any) -> Interrupt:
    fields = unwrap(item)
    if not isinstance(fields, dict):
        return Interrupt(fields)
    ns = fields.get("ns")
    place = tuple(map(str, ns)) if isinstance(ns, list) else ()
    stored_id = fields.get("id") or fields.get("interrupt_id")
    derived_id = id_of_place("|".join(place)) if place else None
    return Interrupt(
        value=fields.get("value"),
        id=stored_id if isinstance(stored_id, str) else derived_id,
        schema=fields.get("response_schema"),
        place=place,
    )


class Kind(str, Enum):
    __str__ = str.__str__

    NODE = "node"
    SEND = "send"
    CALL = "call"  # an @task call of the functional API
    HANDLER = "handler"  # a node's error handler
    OUTSIDE = "outside"  # update_state, a Command or new input
    UNKNOWN = "unknown"


_SCHEDULED = (Kind.NODE, Kind.SEND)


@dataclass(slots=True)
class Task:
    """One task of a step. Unlike `id`, `path` is the same at each checkpoint that schedules it."""

    name: str | None
    kind: Kind
    path: str
    id: str | None = None
    argument: Any = None
    writes: list[WriteRow] = field(default_factory=list)

    @property
    def scheduled(self) -> bool:
        """Whether LangGraph lists it among the checkpoint's next tasks."""
        return self.kind in _SCHEDULED

    @property
    def finished(self) -> bool:
        """Error, interrupt and answer rows outlive a retry, so only an output proves this."""
        return any(write.channel not in channels.CONTROL_WRITES for write in self.writes)

    def write_to(self, channel: str) -> WriteRow | None:
        for write in self.writes:
            if write.channel == channel:
                return write
        return None

    @property
    def error(self) -> str | None:
        if (write := self.write_to(channels.ERROR)) is None:
            return None
        if (error := unwrap(decode(write.value))) is None:
            return None  # a run from here has cleared it: see `runner.backports`
        if isinstance(error, dict) and isinstance(error.get("message"), str):
            error = error["message"]
        return error if isinstance(error, str) else one_line(error, width=2000)

    @property
    def interrupts(self) -> list[Interrupt]:
        write = self.write_to(channels.INTERRUPT)
        return read_interrupts(write.value) if write else []

    @property
    def answers(self) -> list[Any]:
        """An unreadable list counts as one answer, since it proves that there was one."""
        write = self.write_to(channels.RESUME)
        answers = decode(write.value) if write else []
        return answers if isinstance(answers, list) else [answers]


def read_tasks(
    outline: Outline, sends: list[Any], writes: Sequence[WriteRow], shape: Shape
) -> list[Task]:
    """The scheduled tasks first, then whatever else wrote to the checkpoint."""
    by_id: dict[str, list[WriteRow]] = defaultdict(list)
    for write in sorted(writes, key=lambda write: write.order):
        if write.channel not in channels.OWN_WRITES:
            by_id[write.task_id].append(write)
    unclaimed = {
        task_id: Task(None, Kind.UNKNOWN, task_id, task_id, writes=rows)
        for task_id, rows in by_id.items()
    }

    def claim(task: Task, ids: Iterator[str]) -> Task:
        task.id = next(filter(unclaimed.__contains__, ids), None) if unclaimed else None
        if task.id:
            task.writes = unclaimed.pop(task.id).writes
        return task

    if outline.listing:
        listed = [_listed(*entry) for entry in outline.listing.tasks]
        for task in listed:
            if found := unclaimed.pop(task.id or "", None):
                task.writes = found.writes
        listed.sort(key=lambda task: task.path)
        return listed + [_identify(task, outline, shape) for task in unclaimed.values()]

    tasks = [
        claim(Task(node, Kind.NODE, f"{PULL}, {node}"), _pull_ids(outline, node, fired, shape))
        for node, fired in sorted(_triggered(outline, shape).items())
    ]
    for position, send in enumerate(sends):
        node, argument = read_send(send)
        task = Task(node, Kind.SEND, f"{PUSH}, {position:010}", argument=argument)
        tasks.append(claim(task, possible_ids(outline, node, PUSH, [str(position)])))

    # A join's channel names its nodes, and may be the only mention of one that never finished.
    joins = [write.channel.split(":") for write in writes if write.channel.startswith("join:")]
    if joins:
        shape = replace(shape, nodes=shape.nodes.union(*(join[1].split("+") for join in joins)))
    if unclaimed:
        tasks = _merge(tasks, [_identify(task, outline, shape) for task in unclaimed.values()])
    _name_handlers(tasks, outline)
    return tasks


def _listed(task_id: str, node: str, position: int | None) -> Task:
    if position is None:
        return Task(node, Kind.NODE, f"{PULL}, {node}", task_id)
    return Task(node, Kind.SEND, f"{PUSH}, {position:010}", task_id, _UNTOLD)


def _name_handlers(tasks: list[Task], outline: Outline) -> None:
    """Name the error handlers, whose IDs are derived from those of the tasks that failed."""
    for failed in tasks:
        if failed.id and failed.write_to(channels.HANDLED):
            name = f"__error_handler__{failed.name}"
            inside = task_ns(outline.key.ns, f"{failed.name}:{failed.id}")
            ids = set(possible_ids(outline, name, PUSH, [_HANDLER, failed.id], inside))
            for task in tasks:
                if task.id in ids:
                    task.name, task.kind = name, Kind.HANDLER


def named_calls(
    outline: Outline, tasks: list[Task], names_in: Callable[[str], Iterable[str]]
) -> Iterator[tuple[str, str, Task]]:
    """The finished `@task` calls whose names can be told: each one's path, its place, and itself.

    A call's ID is derived from its name and its place, which counts the calls of its caller.
    `names_in` gives the names that the node or task with a path is known to call.
    """
    left = {task.id: task for task in tasks if task.kind == Kind.CALL}
    # A call that was still running left no row, but has a number.
    numbers = [str(number) for number in range(2 * len(tasks) + 10)]
    callers = []
    for task in tasks:
        if task.scheduled and task.id:
            place = f"~{task.path}, {False:010}" if task.kind == Kind.SEND else f"~{task.path}"
            callers.append((task_ns(outline.key.ns, f"{task.name}:{task.id}"), place))
    while callers and left:
        inside, outer = callers.pop(0)
        path = channels.graph_path(inside)
        for name, number in product(names_in(path), numbers):
            ids = possible_ids(outline, name, PUSH, [outer, number], inside)
            if call := left.pop(next(ids, ""), None):
                place = f"~{PUSH}, {outer}, {number:0>10}, {True:010}"
                callers.append((f"{inside}|{name}:{call.id}", place))
                if call.write_to(channels.RETURN):
                    yield f"{path}|{name}", place, call


def read_send(send: Any) -> tuple[str, Any]:
    """The node that a Send addresses, and its argument."""
    fields = unwrap(send)
    if isinstance(fields, list) and len(fields) >= 2:
        return str(fields[0]), fields[1]
    if isinstance(fields, dict):
        return str(fields.get("node")), fields.get("arg", fields.get("args"))
    return "?", fields


def _triggered(outline: Outline, shape: Shape) -> dict[str, list[str]]:
    """Each node that runs next, with the channels that trigger it."""
    fired: dict[str, list[str]] = defaultdict(list)
    for channel, value in outline.triggers.items():
        if channel == channels.START:
            targets = sorted(shape.entrypoints)[:1] or [channel]
        elif channels.is_trigger(channel):
            targets = [channel.rpartition(":")[2]] if _released(channel, value) else []
        else:
            targets = [target for source, target in shape.edges if source == channel]
        for node in targets:
            seen = outline.seen.get(node, {}).get(channel, -1)
            if outline.versions.get(channel, 0) > seen and node != "__end__":
                fired[node].append(channel)
    return fired


def _released(channel: str, value: Any) -> bool:
    """False while a deferred node or a join still waits."""
    if isinstance(value, list) and len(value) == 2 and isinstance(value[1], bool):
        value, released = value
        if not released:
            return False
    if not channel.startswith("join:"):
        return True
    arrived = unwrap(value)
    names = "+".join(map(str, arrived)).split("+") if isinstance(arrived, list) else []
    return set(names) == set(channel.split(":")[1].split("+"))


def _pull_ids(outline: Outline, node: str, fired: list[str], shape: Shape) -> Iterator[str]:
    """Current versions hash all of a node's triggers; older ones, only those that fired."""
    joins = [name for name in shape.joins if name.endswith(f":{node}")]
    for triggers in ([f"branch:to:{node}", *joins], fired, *([name] for name in fired)):
        yield from possible_ids(outline, node, PULL, sorted(triggers))


def _identify(task: Task, outline: Outline, shape: Shape) -> Task:
    """Name a task whose ID was not the expected one, from its path or its writes."""
    path = next((write.task_path for write in task.writes if write.task_path), "")
    outside = [outside_id(outline, label) for label in (channels.INTERRUPT, "__input__")]
    name: str | None = None
    outside.append(channels.NULL_TASK)
    if path.startswith(("~~", f"~{channels.INTERRUPT}")) or task.id in outside:
        task.kind = Kind.OUTSIDE
    elif _HANDLER in path:
        task.kind = Kind.HANDLER
    elif path.startswith(f"~{PUSH}, ~") or task.write_to(channels.RETURN):
        task.kind = Kind.CALL
    elif path.startswith(f"~{PUSH}, "):
        task.kind, task.path = Kind.SEND, path[1:].rpartition(", ")[0]
    elif path.startswith(f"~{PULL}, "):
        name = path.removeprefix(f"~{PULL}, ")
    else:
        name = next(_names_from_clues(task, outline, shape), None)
    if name:
        task.name, task.kind, task.path = name, Kind.NODE, f"{PULL}, {name}"
    return task


def _names_from_clues(task: Task, outline: Outline, shape: Shape) -> Iterator[str]:
    callers = outline.key.ns.split("|") if outline.key.ns else []
    for interrupt in task.interrupts:
        for step in interrupt.place[: len(callers) + 1]:
            if step.endswith(f":{task.id}"):
                yield step.partition(":")[0]
    if outline.version >= 3:
        return
    for write in task.writes:
        if write.channel in shape.nodes or write.channel.startswith("join:"):
            name = decode(write.value)
            if name == write.channel or (write.channel.startswith("join:") and name):
                yield str(name)
    fired = [name for name in outline.triggers if channels.is_state(name)]
    for node in sorted(shape.nodes) if fired else ():
        if task.id in set(_pull_ids(outline, node, fired, shape)):
            yield node


def _merge(tasks: list[Task], others: list[Task]) -> list[Task]:
    """Give scheduled tasks that found no writes those of the tasks identified another way."""
    rest = []
    for other in others:
        idle = [task for task in tasks if task.id is None]
        twin = next((task for task in idle if task.path == other.path), None)
        if not twin and other.kind == Kind.NODE:
            # A functional entrypoint has no name in the checkpoint until it has finished once.
            twin = next((task for task in idle if task.name == channels.START), None)
        if twin:
            twin.id, twin.writes = other.id, other.writes
            twin.name, twin.path = other.name or twin.name, other.path
        elif other.kind == Kind.NODE and all(task.path != other.path for task in tasks):
            tasks.append(other)
        else:
            other.kind = Kind.UNKNOWN if other.scheduled else other.kind
            rest.append(other)
    idle = [task for task in tasks if task.id is None]
    unknown = [task for task in rest if task.kind == Kind.UNKNOWN and task.name is None]
    if len(idle) == len(unknown) == 1:
        idle[0].id, idle[0].writes = unknown[0].id, unknown[0].writes
        rest.remove(unknown[0])
    return tasks + rest
