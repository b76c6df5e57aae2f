"""Which experiments may become a thread's live head, and what their guarded calls did."""

from django.db.models import QuerySet

from timetravel.errors import Conflict, Invalid
from timetravel.models import Run, Thread
from timetravel.models.experiments import Experiment


def _line_of(experiment: Experiment) -> list[Experiment]:
    """It and those that it was forked from, back to the one that started from the live thread."""
    line = [experiment]
    while earlier := Experiment.objects.filter(thread=line[-1].origin_id).first():
        line.append(earlier)
    return line


def require_adoptable(experiment: Experiment, thread: Thread) -> None:
    """An unfinished one could have been taken past a question, with the payment still to run."""
    if experiment.real_thread.pk != thread.pk:
        raise Invalid("That experiment started from another thread.", field="experiment")
    if experiment.status != Experiment.Status.DONE:
        raise Conflict("The experiment has not finished, so it has no result to adopt.")
    # A subgraph moves on without moving the root's head.
    began = _line_of(experiment)[-1].created_at
    if experiment.origin_head != thread.head_id or thread.updated_at > began:
        raise Conflict(
            "The live thread has moved since the experiment began, and adopting would lose that. "
            "Fork it again."
        )


def pretended(experiment: Experiment) -> list[str]:
    """The guarded nodes and tools that were given a result, and did not run."""
    runs = Run.objects.filter(thread__in=[one.thread_id for one in _line_of(experiment)])
    return _calls(runs, "recorded", "result")


def really_ran(thread: Thread) -> list[str]:
    """The guarded nodes and tools that a person let run in one of the thread's experiments."""
    return _calls(Run.objects.filter(thread__experiment__root=thread), "run")


def _calls(runs: QuerySet[Run], *actions: str) -> list[str]:
    results = runs.values_list("result", flat=True)
    effects = [effect for result in results for effect in result.get("effects", ())]
    return sorted({effect["name"] for effect in effects if effect["action"] in actions})
