"""Finding the reviewed question or breakpoint in a job's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from timetravel.errors import Invalid
from timetravel.formats.history import History
from timetravel.formats.outline import Outline
from timetravel.formats.rows import CheckpointRow, Key, WriteRow
from timetravel.formats.status import Question, Standing, read_standing
from timetravel.formats.tasks import Task

from .error_codes import invalid
from .protocol.jobs import LiveJob, Pause


class JobHistory(History):
    """A job's rows, read as a thread. Raises Invalid if a head cannot be continued from here."""

    def __init__(self, job: LiveJob) -> None:
        super().__init__({})
        self._job = job
        self._rows = {row.key: row for row in job.checkpoints}
        self.heads = [self._head(Key(*head)) for head in job.heads.items()]
        for outline in self.heads:
            self.shape(outline.key.ns).learn(outline)

    def _head(self, key: Key) -> Outline:
        if (outline := self.outline(key)) is None:
            raise invalid("moved")
        if outline.problem:
            raise Invalid(f"The thread cannot be continued, as it is {outline.problem.reason}.")
        if outline.version < 4:
            raise Invalid(
                f"The thread is in checkpoint format {outline.version}, and its application could "
                "not read it after a write from here: continue it there, or upgrade its LangGraph."
            )
        if self._rows[key].body.codec == "json":
            raise Invalid("LangGraph.js wrote this thread: continue it from its application.")
        return outline

    def row(self, key: Key) -> CheckpointRow | None:
        return self._rows.get(key)

    def writes(self, key: Key) -> Sequence[WriteRow]:
        return [write for write in self._job.writes if write.key == key]

    def subgraph_heads(self, key: Key) -> list[Key]:
        return [head.key for head in self.heads if head.enclosing == key]


@dataclass(frozen=True, slots=True)
class Paused:
    """Where a job stands in its rows: its head, and the question that it answers, if any."""

    job: LiveJob
    history: JobHistory
    standing: Standing
    key: Key
    question: Question | None

    @property
    def tasks(self) -> list[Task]:
        return self.history.tasks(self.key)

    @property
    def released(self) -> list[Task]:
        """The tasks that the decision is about."""
        return [self.question.task] if self.question else [t for t in self.tasks if t.scheduled]


class _Unreviewed(Paused):
    """A head at which nothing is decided, so every task keeps its answers and its error."""

    __slots__ = ()

    @property
    def released(self) -> list[Task]:
        return []


def find_head(job: LiveJob) -> Paused:
    """The head that the job names, whether or not anything waits there."""
    key = job.key
    if "" not in job.heads or job.heads.get(key.ns) != key.checkpoint_id:
        raise invalid("moved")
    history = JobHistory(job)
    standing = read_standing(history, Key("", job.heads[""]))
    if key not in standing.heads:
        raise invalid("moved")
    return _Unreviewed(job, history, standing, key, None)


def find_pause(job: LiveJob) -> Paused:
    """The question or breakpoint that the job names. Raises Invalid if it no longer waits."""
    pause, head = job.at, find_head(job)
    assert isinstance(pause, Pause)
    history, standing, key = head.history, head.standing, head.key
    if pause.kind == "breakpoint":
        _require_breakpoint(history, key)
        return Paused(job, history, standing, key, None)
    reviewed = (key, pause.interrupt_id, pause.number, pause.digest, pause.crashed)
    for asked in standing.questions:
        found = (asked.key, asked.interrupt.id, asked.number, asked.interrupt.digest, asked.crashed)
        if found == reviewed:
            return Paused(job, history, standing, key, asked)
    raise Invalid("The question is no longer the one reviewed: reload the thread and decide again.")


def _require_breakpoint(history: JobHistory, key: Key) -> None:
    """Raise unless nothing has started here, or what did start has raised and may be retried."""
    tasks = [task for task in history.tasks(key) if task.scheduled]
    unfinished = [task for task in tasks if not task.finished]
    retry = any(task.error is not None for task in unfinished)
    started = any(task.writes for task in tasks) or history.subgraph_heads(key)
    asking = any(task.interrupts for task in unfinished)
    if not unfinished or asking or (started and not retry):
        raise Invalid("The run has already passed this breakpoint: reload the thread.")
