"""The tasks that start from a checkpoint, matched with the writes that they left."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import product
from typing import Any

from . import channels, task_ids
from .channels import PULL, PUSH
from .decoding import decode
from .interrupts import Interrupt, read_interrupts
from .outline import Outline
from .rows import WriteRow
from .shape import Shape
from .values import one_line, unwrap

_HANDLER = "node_error_handler"


class Kind(StrEnum):
    NODE = "node"
    SEND = "send"
    CALL = "call"  # an @task call of the functional API
    HANDLER = "handler"  # a node's error handler
    OUTSIDE = "outside"  # update_state, a Command or new input
    UNKNOWN = "unknown"


_SCHEDULED = (Kind.NODE, Kind.SEND)


@dataclass(slots=True)
class Task:
    """`path` names the task alike at every checkpoint that schedules it, unlike its `id`."""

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
        error = unwrap(decode(write.value))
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

    tasks = [
        claim(_node_task(node), _pull_ids(outline, node, fired, shape))
        for node, fired in sorted(_triggered(outline, shape).items())
    ]
    for position, send in enumerate(sends):
        node, argument = read_send(send)
        task = Task(node, Kind.SEND, f"{PUSH}, {position:010}", argument=argument)
        tasks.append(claim(task, task_ids.possible_ids(outline, node, PUSH, [str(position)])))

    # A join's channel names its nodes, and may be the only mention of one that never finished.
    joins = [write.channel.split(":") for write in writes if write.channel.startswith("join:")]
    if joins:
        shape = replace(shape, nodes=shape.nodes.union(*(join[1].split("+") for join in joins)))
    if unclaimed:
        tasks = _merge(tasks, [_identify(task, outline, shape) for task in unclaimed.values()])
    _name_handlers(tasks, outline)
    return tasks


def _name_handlers(tasks: list[Task], outline: Outline) -> None:
    """An error handler's ID is derived from that of the task that failed."""
    for failed in tasks:
        if failed.id and failed.write_to(channels.HANDLED):
            name = f"__error_handler__{failed.name}"
            inside = task_ids.task_ns(outline.key.ns, f"{failed.name}:{failed.id}")
            ids = set(task_ids.possible_ids(outline, name, PUSH, [_HANDLER, failed.id], inside))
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
            callers.append((task_ids.task_ns(outline.key.ns, f"{task.name}:{task.id}"), place))
    while callers and left:
        inside, outer = callers.pop(0)
        path = channels.graph_path(inside)
        for name, number in product(names_in(path), numbers):
            ids = task_ids.possible_ids(outline, name, PUSH, [outer, number], inside)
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


def _node_task(node: str) -> Task:
    return Task(node, Kind.NODE, f"{PULL}, {node}")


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
        yield from task_ids.possible_ids(outline, node, PULL, sorted(triggers))


def _identify(task: Task, outline: Outline, shape: Shape) -> Task:
    """Name a task whose ID was not the expected one, from its path or its writes."""
    path = next((write.task_path for write in task.writes if write.task_path), "")
    outside = [task_ids.outside_id(outline, label) for label in (channels.INTERRUPT, "__input__")]
    name: str | None = None
    if path.startswith(("~~", f"~{channels.INTERRUPT}")) or task.id in (
        channels.NULL_TASK,
        *outside,
    ):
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
    for interrupt in task.interrupts:
        for step in interrupt.place[: len(outline.key.ns.split("|")) + bool(outline.key.ns)]:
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
