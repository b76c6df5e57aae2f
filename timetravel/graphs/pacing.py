"""Stopping an experiment between steps: before a node, after each step, or at its limit."""

from dataclasses import dataclass, field

from langgraph.errors import GraphInterrupt
from langgraph.pregel._loop import PregelLoop
from langgraph.types import PregelExecutableTask

from timetravel.formats import channels

from .bench import Bench
from .forks import Ending, ForkJob, names_node


def path_of(task: PregelExecutableTask) -> str:
    """The node's name, after those of the nodes whose subgraphs it is in."""
    return channels.graph_path(task.config["configurable"]["checkpoint_ns"])


def is_kept(loop: PregelLoop) -> bool:
    """Whether its steps are saved with the experiment, so that it can go on after a stop."""
    return isinstance(loop.checkpointer, Bench)


@dataclass(slots=True)
class Pace:
    """Steps are counted in subgraphs too, or an agent inside a node could loop for ever."""

    job: ForkJob
    passed: list[str]  # the tasks that it has already stopped before
    steps: int = 0
    stopped: Ending | None = None
    _counts: dict[int, int] = field(default_factory=dict)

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
        chosen = [task.id for task in tasks if names_node(fork.stop_before, path_of(task))]
        if new := [task_id for task_id in chosen if task_id not in self.passed]:
            self.passed += new
            return "stop"
        return "step" if fork.stepwise and self.steps else None

    def after_step(self, loop: PregelLoop) -> None:
        """A step that only took input, or only ran a subgraph's steps, is not one more."""
        ran = any(task.name != channels.START for task in loop.tasks.values())
        if self._counts.pop(id(loop), None) == self.steps and ran:
            self.steps += 1
