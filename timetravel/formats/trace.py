"""What a run did from one checkpoint on. The original and its replay are read in the same way."""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import channels
from .decoder import decode
from .history import History, open_levels, read_state
from .outline import Outline
from .rows import Key
from .status import Stop
from .tasks import Kind, Task, interrupt_id
from .values import plain

ENDINGS = {
    "done": "reaches its end",
    "question": "asks a question",
    "breakpoint": "stops at a breakpoint",
    "error": "fails",
    "unfinished": "stops short of its end",
}


@dataclass(slots=True)
class Trace:
    """A run up to the end of its turn, or its first pause. Values are plain, and the root's."""

    path: list[str] | None = field(default_factory=list)  # None if its steps were not all stored
    ending: str = "done"
    values: dict[str, Any] = field(default_factory=dict)
    questions: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    began: str = ""
    ended: str = ""


class Lineage(NamedTuple):
    key: Key
    parent: Key | None
    enclosing: Key | None


def trace_from(
    history: History,
    links: Iterable[Lineage],
    start: Key,
    is_breakpoint: Callable[[Stop], bool] = lambda stop: False,
) -> Trace:
    walk, levels = _Walk(history, links, start, is_breakpoint), open_levels(history, start)
    path, last = walk.follow(start)
    for outer in levels[1:]:
        last = outer
        if walk.trace.ending == "done" and (after := walk.successor(outer)):
            further, last = walk.follow(after.key)
            path += further
        elif walk.trace.ending == "done":
            walk.trace.ending = "unfinished"
    trace = walk.trace
    trace.path, trace.values = path if walk.whole else None, written_values(history, last)
    if walk.times:
        trace.began, trace.ended = min(walk.times).isoformat(), max(walk.times).isoformat()
    return trace


def written_values(history: History, key: Key) -> dict[str, Any]:
    """Only some savers keep a reducer's field that was never written."""
    outline, values = history.outline(key), read_state(history, key).values
    if outline and channels.ROOT not in outline.versions:
        values = {name: value for name, value in values.items() if name in outline.versions}
    return dict(plain(values))


def _first_questions(key: Key, task: Task, step: list[Task]) -> list[Any]:
    """A node's later question is stored over its first, which is then None: not known."""
    counts = range(1, len(task.answers) + 2)
    later = {interrupt_id(key.ns, task.name or "", task.id or "", count) for count in counts}
    hidden = _asked_again(task, step)
    questions = [None if hidden or q.id in later else plain(q.value) for q in task.interrupts]
    return questions or [None]


def _asked_again(task: Task, step: list[Task]) -> bool:
    """Whether a task put a second question. Old versions give all of its questions one ID.

    Its last answer may not be stored with it. But each one takes a place before its outputs, or
    in the oldest versions is found among the `step`'s writes of no task.
    """
    if not task.finished:
        return len(task.answers) > (task.error is not None)
    outputs = [write.idx for write in task.writes if write.channel not in channels.CONTROL_WRITES]
    if max(len(task.answers), min(outputs)) > 1:
        return True
    given = (t.write_to(channels.RESUME) for t in step if t.id == channels.NULL_TASK)
    last = next((plain(decode(write.value)) for write in given if write), None)
    alone = sum(bool(other.interrupts) for other in step) == 1
    return alone and last is not None and any(plain(answer) != last for answer in task.answers)


class _Walk:
    def __init__(
        self,
        history: History,
        links: Iterable[Lineage],
        start: Key,
        is_breakpoint: Callable[[Stop], bool],
    ) -> None:
        self.history, self.start, self.is_breakpoint = history, start, is_breakpoint
        self.trace, self.whole = Trace(), True
        self.times: list[dt.datetime] = []
        self.children: dict[Key | None, list[Key]] = defaultdict(list)
        self.called: dict[Key | None, dict[str, Key]] = defaultdict(dict)
        for key, parent, enclosing in sorted(links, key=lambda link: link.key.checkpoint_id):
            self.children[parent].append(key)
            self.called[enclosing].setdefault(key.ns, key)

    def _child(self, key: Key, *origins: str) -> Outline | None:
        later = (c for c in self.children[key] if c.checkpoint_id > key.checkpoint_id)
        outlines = filter(None, map(self.history.outline, later))
        return next((outline for outline in outlines if outline.origin in origins), None)

    def successor(self, key: Key) -> Outline | None:
        """The first run from a checkpoint is the original; any other came of a later fork."""
        return self._child(key, "loop", "")

    def follow(self, key: Key) -> tuple[list[str], Key]:
        """The nodes that ran in the checkpoint's namespace and below, and where they stopped."""
        path: list[str] = []
        exempt = key == self.start  # a run does not stop at the breakpoint that it starts from
        while outline := self.history.outline(key):
            self.times += [outline.time] if outline.time else []
            tasks = [t for t in self.history.tasks(key) if t.scheduled or t.kind == Kind.HANDLER]
            after = self.successor(key)
            ran = after or any(task.writes for task in tasks)
            if not ran and (copy := self._child(key, "fork")):
                key = copy.key
                continue
            if not tasks:
                break
            stop = Stop(key, self.history.next_nodes(key), self.history.producers(outline))
            if not exempt and self.is_breakpoint(stop):
                self._end("breakpoint")
                break
            step, stopped = self._step(key, tasks, after is not None)
            path += step
            if stopped or after is None:
                self._end("unfinished")
                break
            if None not in (outline.step, after.step):
                self.whole &= after.step == (outline.step or 0) + 1
            key, exempt = after.key, False
        return path, key

    def _end(self, ending: str) -> None:
        order = list(ENDINGS)
        current = self.trace.ending
        self.trace.ending = ending if current == "done" else min(current, ending, key=order.index)

    def _step(self, key: Key, tasks: list[Task], went_on: bool) -> tuple[list[str], bool]:
        """Tasks that ran side by side are put in the order of their names."""
        trace, prefix = self.trace, f"{channels.graph_path(key.ns)}|" if key.ns else ""
        before, trace.ending = trace.ending, "done"
        told = len(trace.questions), len(trace.errors)
        runs = [self.follow(first)[0] for first in self.called[key].values()]
        called = {channels.graph_path(ns) for ns in self.called[key]}
        if went_on and trace.ending == "unfinished":  # a subgraph may jump out to its parent
            trace.ending = "done"
        inside = told != (len(trace.questions), len(trace.errors))
        for task in tasks:
            name = f"{prefix}{task.name or '?'}"
            if task.name != channels.START and (went_on or task.writes or name in called):
                runs.append([name])
            if inside and name in called:
                continue  # what stopped its subgraph is stored on the task as well
            if task.interrupts or task.answers:
                trace.questions += _first_questions(key, task, self.history.tasks(key))
                self._end("question")
            elif task.error is not None and not went_on and not task.write_to(channels.HANDLED):
                trace.errors += [] if task.error.startswith("CancelledError") else [task.error]
                self._end("error")
        if went_on and trace.ending == "error":  # a retry or a handler dealt with it
            trace.ending, trace.errors = "done", trace.errors[: told[1]]
        stopped = trace.ending != "done"
        if before != "done":
            self._end(before)
        return [name for run in sorted(runs) for name in run], stopped
