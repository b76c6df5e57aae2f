"""Where a thread stands: what is waiting, failed or pending at its live head."""

from dataclasses import dataclass, field

from . import channels
from .history import History, calling_task
from .outline import Listing, Outline
from .rows import Encoded, Key
from .tasks import Interrupt, Kind, Task, interrupt_id
from .values import Unreadable

MAX_SUBGRAPH_DEPTH = 50


@dataclass(frozen=True, slots=True)
class Question:
    """One `interrupt()`, at the innermost task that raised it."""

    key: Key
    task: Task
    number: int  # how many of the node's questions were answered before this one
    interrupt: Interrupt
    stored: Encoded
    position: int  # within `stored`, which is the whole write
    crashed: bool  # it was answered, and the node then raised
    # It may be left over from a node that took its answer and ended: see `_may_have_ended`.
    may_have_ended: bool = False


@dataclass(frozen=True, slots=True)
class Stop:
    """A checkpoint whose tasks have not started, as far as the store shows."""

    key: Key
    before: list[str]
    after: list[str]
    listing: Listing | None = None


@dataclass(slots=True)
class Standing:
    """Where a thread stands. `heads` is the root's head, then those of the awaited subgraphs."""

    heads: list[Key] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    failures: list[tuple[Key, Task]] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    # Unfinished tasks that neither wait for an answer nor failed: running, or never started.
    busy: list[tuple[Key, Task]] = field(default_factory=list)
    unapplied: bool = False
    problem: Unreadable | None = None

    @property
    def waiting(self) -> list[Question]:
        return [question for question in self.questions if not question.crashed]

    @property
    def status(self) -> str:
        """The thread's status. `pending` is running or paused: time or a breakpoint tells which."""
        if self.waiting:
            return "interrupted"
        if self.failures:
            return "failed"
        if self.problem:
            return "unreadable"
        return "pending" if self.busy or self.unapplied else "done"


def read_standing(history: History, head: Key) -> Standing:
    standing = Standing()
    _visit(history, head, standing, 0)
    return standing


def _visit(history: History, key: Key, standing: Standing, depth: int) -> None:
    outline = history.outline(key)
    if outline is None or key in standing.heads or depth > MAX_SUBGRAPH_DEPTH:
        return
    standing.heads.append(key)
    standing.problem = standing.problem or outline.problem
    tasks = [task for task in history.tasks(key) if task.kind != Kind.OUTSIDE]
    unfinished = [task for task in tasks if not task.finished]
    standing.unapplied |= not unfinished and any(task.scheduled for task in tasks)
    subgraphs = history.subgraph_heads(key) if unfinished else []
    for task in sorted(unfinished, key=_innermost_first):
        if _is_among_unknown(task, unfinished):
            continue
        before = len(standing.questions), len(standing.failures), len(standing.busy)
        inner = [head for head in subgraphs if _called_by(head, key, task)]
        for head in inner:
            if _tells_its_standing(history, head):
                _visit(history, head, standing, depth + 1)
        if inner and _waits_itself(key, task):
            del standing.failures[before[1] :]  # the node caught its subgraph's error
        if before == (len(standing.questions), len(standing.failures), len(standing.busy)):
            _read_task(key, task, standing, tasks, _left_behind(history, task, tasks, inner))
    untouched = not subgraphs and not any(task.writes for task in tasks)
    if untouched and unfinished and outline.origin != "input":
        after = _last_nodes(history, outline)
        standing.stops.append(Stop(key, history.next_nodes(key), after, outline.listing))


def _tells_its_standing(history: History, head: Key) -> bool:
    """False for a graph that a server shows only in part, unless that part has its question."""
    outline = history.outline(head)
    if not (outline and outline.listing and outline.listing.partial):
        return True
    return any(task.interrupts and not task.finished for task in history.tasks(head))


def _innermost_first(task: Task) -> tuple[bool, int, int]:
    """Tasks, deepest first: callers repeat an @task's question, but only it has the answers.

    Where the store records no paths, those answers are all that tells the two apart.
    """
    if task.scheduled:
        return True, 0, 0
    depth = max((write.task_path.count(channels.PUSH) for write in task.writes), default=0)
    return False, -depth, -len(task.answers)


def _is_among_unknown(task: Task, unfinished: list[Task]) -> bool:
    """Whether it is an entrypoint whose rows cannot be told from those of its `@task` that asks.

    That is so in a thread's first run, where the store records no paths.
    """
    if task.id or task.name != channels.START:
        return False
    asked = [q.id for other in unfinished if other.kind == Kind.UNKNOWN for q in other.interrupts]
    return len(set(asked)) < len(asked)


def _called_by(inner: Key, outer: Key, task: Task) -> bool:
    node, task_id = calling_task(inner)
    if task_id and task.id:
        return task_id == task.id
    return node == task.name and inner.ns != outer.ns


def _waits_itself(key: Key, task: Task) -> bool:
    """Whether the task has an unanswered question that is not the repeat of a subgraph's."""
    own = interrupt_id(key.ns, task.name or "", task.id or "", len(task.answers))
    return any(interrupt.id == own for interrupt in task.interrupts)


def _left_behind(history: History, task: Task, siblings: list[Task], inner: list[Key]) -> set[str]:
    """The IDs of questions that the task's @task calls and ended subgraphs are past.

    A caller keeps its copy of such a question, with no answer, for as long as it is unfinished.
    """
    if not task.write_to(channels.INTERRUPT):
        return set()
    past = [other for other in siblings if other.finished and not other.scheduled]
    for head in inner:
        call = history.outline(head)
        for outline in history.ancestry(head):
            if call and outline.enclosing != call.enclosing:
                break
            past += [t for t in history.tasks(outline.key) if t.finished or outline is not call]
    return {interrupt.id for other in past for interrupt in other.interrupts if interrupt.id}


def _read_task(
    key: Key, task: Task, standing: Standing, siblings: list[Task], stale: set[str]
) -> None:
    write, error = task.write_to(channels.INTERRUPT), task.error
    answered = len(task.answers)
    waits = False
    for position, interrupt in enumerate(task.interrupts):
        if interrupt.id in stale:
            continue
        asked = _answers_before(key, task, interrupt, answered)
        crashed = error is not None and answered > asked
        earlier = [q for q in standing.questions if interrupt.id and q.interrupt.id == interrupt.id]
        if write and not earlier:
            number = answered - 1 if crashed else answered
            ended = not crashed and _may_have_ended(key, task, interrupt, siblings)
            found = Question(key, task, number, interrupt, write.value, position, crashed, ended)
            standing.questions.append(found)
        waits |= not (earlier[0].crashed if earlier else crashed)
    if waits:
        return
    if error is None:
        standing.busy.append((key, task))
    elif not task.write_to(channels.HANDLED):
        standing.failures.append((key, task))
    else:
        # Its error handler decides what becomes of the thread, once that has written anything.
        handlers = [other for other in siblings if other.kind == Kind.HANDLER]
        failed = [other for other in siblings if other.write_to(channels.HANDLED)]
        if len(handlers) < len(failed) or all(handler.finished for handler in handlers):
            standing.busy.append((key, task))


def _may_have_ended(key: Key, task: Task, interrupt: Interrupt, siblings: list[Task]) -> bool:
    """Whether the task's rows could as well be those of one that has finished.

    Where all of a task's questions have one ID, an answered node that writes nothing leaves the
    same rows as one that asked again. Its step outlasts it only if another task is unfinished.
    """
    if not (task.scheduled and task.answers):
        return False
    first = interrupt_id(key.ns, task.name or "", task.id or "", 0)
    others = (other for other in siblings if other.scheduled and other is not task)
    return interrupt.id == first and not all(other.finished for other in others)


def _answers_before(key: Key, task: Task, interrupt: Interrupt, answered: int) -> int:
    """How many answers preceded this question, going by the count that its ID hashes."""
    for count in range(answered, 0, -1):
        if interrupt.id == interrupt_id(key.ns, task.name or "", task.id or "", count):
            return count
    return 0


def _last_nodes(history: History, outline: Outline) -> list[str]:
    """The nodes that ran last, looking back past edits."""
    for earlier in history.ancestry(outline.key):
        if earlier.origin not in ("update", "fork"):
            return history.producers(earlier)
    return []
