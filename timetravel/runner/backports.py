"""What LangGraph 1.3 does for a live run, done here on the versions that do not.

They cannot stop between steps, or stop where work would be repeated. And all the questions of one
task have one ID, so only the number of stored answers tells which question the next one reaches.
`patches` calls this for each step and each task of a run that has `Backports` in its config.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import PregelExecutableTask

from timetravel.formats.channels import CONTROL_WRITES, RESUME
from timetravel.formats.decoder import decode
from timetravel.formats.status import Question
from timetravel.formats.tasks import interrupt_id
from timetravel.formats.values import unwrap

from . import compat
from .compat import GraphDrained, PregelLoop, RunControl, RunningTask
from .pauses import Paused

BACKPORTS = "__timetravel_backports"  # in `configurable`


@dataclass(slots=True)
class Backports:
    """One live run's workarounds. `answered` is the ID of the question that it answers, if any."""

    control: RunControl
    answered: str
    one_id: bool  # the thread's application gives all of a task's questions one ID
    # The task that was given the answer, and its question's number. A store that keeps no task
    # paths cannot tell an `@task` from its caller, which repeats the question.
    receiver: tuple[str, int] | None = field(default=None, init=False)
    _stopped_in: set[str] = field(default_factory=set, init=False)  # the namespaces of tasks

    @property
    def needed(self) -> bool:
        return self.one_id or compat.HAS_OLD_LOOP

    def before_step(self, loop: PregelLoop) -> None:
        """Stop if asked to. That comes after any breakpoint, which going on would pass.

        A subgraph that does not save its steps goes on to its end, or it would later start again.
        """
        saves = loop.checkpointer is not None and loop.durability != "exit"
        if self.control.drain_requested and saves:
            self._stopped_in.add(_task_ns(loop.config))
            raise GraphDrained

    @contextmanager
    def running(self, task: PregelExecutableTask) -> Iterator[PregelExecutableTask]:
        """The task to run in place of this one. Its writes are corrected as it ends."""
        running = RunningTask(task.config)
        earlier = len(running.answers)  # those that were stored before this run
        if earlier and self.answered in (running.question_id(0), running.question_id(earlier - 1)):
            earlier -= 1
            self.receiver = task.id, earlier
        try:
            yield compat.counting_anew(task)
        except GraphInterrupt as pause:
            _keep_used_answers(running, earlier)
            if self.one_id and pause.args[0]:
                own, first = running.question_id(len(running.answers)), running.question_id(0)
                pause.args = ([replace(q, id=first) if q.id == own else q for q in pause.args[0]],)
            raise
        except Exception:
            # Without the new answer, the error would seem to have come of the one before it.
            if self.one_id and running.answers and (earlier or running.next_question()):
                running.write([(RESUME, running.answers)])
            raise
        if self._has_swallowed_stop(task):
            raise GraphDrained
        _keep_used_answers(running, earlier)
        if all(channel in CONTROL_WRITES for channel, _ in task.writes):
            running.write([(compat.NO_WRITES, None)])  # or it would count as unfinished

    def _has_swallowed_stop(self, task: PregelExecutableTask) -> bool:
        """Whether a tool's subgraph was stopped, which older middleware takes for a failure."""
        stopped = any(ns.startswith(_task_ns(task.config)) for ns in tuple(self._stopped_in))
        return stopped and any(map(compat.is_tool_node, getattr(task.proc, "steps", ())))


def _task_ns(config: RunnableConfig) -> str:
    """The namespace of the task that this config was given to."""
    return str(config.get("metadata", {}).get("langgraph_checkpoint_ns", ""))


def _keep_used_answers(running: RunningTask, earlier: int) -> None:
    """Store the new answer only if a question took it, since a later one would.

    Older versions store it once any answer is taken, and the first releases of 0.6 never do.
    """
    reached = running.next_question()
    del running.answers[max(earlier, reached) :]  # their writes hold this same list
    if reached and running.answers:
        running.write([(RESUME, running.answers)])


def backports_in(config: RunnableConfig) -> Backports | None:
    found: Backports | None = config.get("configurable", {}).get(BACKPORTS)
    return found


def has_one_id(paused: Paused) -> bool:
    """Whether this LangGraph, or the one that asked the thread's questions, has one ID a task."""
    return not compat.COUNTS_QUESTIONS or any(map(_is_uncounted, paused.standing.questions))


def _is_uncounted(question: Question) -> bool:
    key, task, stored = question.key, question.task, decode(question.stored)
    fields = unwrap(stored[question.position] if isinstance(stored, list) else stored)
    if isinstance(fields, dict) and "response_schema" not in fields:
        return True
    first = interrupt_id(key.ns, task.name or "", task.id or "", 0)
    return question.number > 0 and question.interrupt.id == first
