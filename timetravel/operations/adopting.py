"""Which experiments may become a thread's live head."""

from timetravel.errors import Conflict, Invalid
from timetravel.executor.position import Position
from timetravel.models import Run, Thread
from timetravel.models.experiments import Experiment


def first_experiment(experiment: Experiment) -> Experiment:
    """The one that started from a live thread, since an experiment can be forked again."""
    while earlier := Experiment.objects.filter(thread=experiment.origin_id).first():
        experiment = earlier
    return experiment


def require_adoptable(experiment: Experiment, position: Position) -> None:
    """An unfinished one could have been taken past a question, with the payment still to run."""
    first, thread = first_experiment(experiment), experiment.thread
    if first.origin_id != position.thread.pk:
        raise Invalid("That experiment started from another thread.", field="experiment")
    if thread.standing != Thread.Standing.DONE or thread.runs.filter(status__in=Run.ACTIVE):
        raise Conflict("The experiment has not finished, so it has no result to adopt.")
    live = position.thread.checkpoint_set.filter(ns="", checkpoint_id=thread.head_id)
    if not thread.head_id or live.exists():
        raise Conflict("The experiment made no step of its own. Roll back to that step instead.")
    if getattr(first, "origin_head", "") != position.thread.head_id:
        raise Conflict(
            "The live thread has moved since the experiment began, and adopting would lose that. "
            "Fork it again."
        )
