"""Stopping an experiment between steps: before a node, after each step, or at its limit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from langgraph.errors import GraphInterrupt
from langgraph.pregel._loop import PregelLoop
from langgraph.types import PregelExecutableTask

from timetravel.formats import channels
from timetravel.formats.branches import RowHistory

from .bench import Bench
from .forks import Ending, ForkJob, names_node


def path_of(task: PregelExecutableTask) -> str:
    """The node's name, after those of the nodes whose subgraphs it is in."""
    return channels.graph_path(task.config["configurable"]["checkpoint_ns"])


def is_kept(loop: PregelLoop) -> bool:
    """Whether its steps are saved with the experiment, so that it can go on after a stop."""
    return isinstance(loop.checkpointer, Bench)


def _breaks(breakpoints: Sequence[str], nodes: list[str]) -> bool:
    return any(breakpoints == "*" or node in breakpoints for node in nodes)


@dataclass(slots=True)
class Pace:
    """Steps are counted in subgraphs too, or an agent inside a node could loop for ever."""

    job: ForkJob
    passed: list[str]  # the tasks that it has already stopped before
    steps: int = 0
    stopped: Ending | None = None
    _counts: dict[int, int] = field(default_factory=dict)
    _left_start: bool = False

    def before_step(self, loop: PregelLoop) -> None:
        self._counts[id(loop)] = self.steps
        if ending := self._reason_to_stop(loop):
            self.stopped = self.stopped or ending
            loop.status = "interrupt_before"
            raise GraphInterrupt

    def _reason_to_stop(self, loop: PregelLoop) -> Ending | None:
        fork, tasks = self.job.fork, [task for task in loop.tasks.values() if not task.writes]
        if self.steps >= self.job.step_limit:
            return "step_limit"
        if not is_kept(loop):
            return None  # it would have to start again
        if self._is_routed_to_breakpoint(loop):
            return "breakpoint"
        chosen = [task.id for task in tasks if names_node(fork.stop_before, path_of(task))]
        if new := [task_id for task_id in chosen if task_id not in self.passed]:
            self.passed += new
            return "stop"
        return "step" if fork.stepwise and self.steps else None

    def _is_routed_to_breakpoint(self, loop: PregelLoop) -> bool:
        """LangGraph passes any breakpoint at a run's first step. A fork that chose another route
        may pass only the one at which the original stood."""
        job, ns = self.job, loop.checkpoint_config["configurable"]["checkpoint_ns"]
        if job.start is None or job.start.ns != ns or self._left_start:
            return False
        self._left_start = True
        if not (job.fork.as_node or job.fork.goto):
            return False
        pending = RowHistory(job.checkpoints, job.writes).next_nodes(job.start)
        new = [task.name for task in loop.tasks.values() if task.name not in pending]
        stood_in_for = [job.fork.as_node] if job.fork.as_node in pending else []
        return _breaks(loop.interrupt_before, new) or _breaks(loop.interrupt_after, stood_in_for)

    def after_step(self, loop: PregelLoop) -> None:
        """A step that only took input, or only ran a subgraph's steps, is not one more."""
        ran = any(task.name != channels.START for task in loop.tasks.values())
        if self._counts.pop(id(loop), None) == self.steps and ran:
            self.steps += 1
