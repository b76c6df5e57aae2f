"""Choosing the checkpoints of a finished thread that stay."""

from timetravel.archive.needs import with_needs
from timetravel.archive.steps import Step, Steps
from timetravel.formats.rows import Key
from timetravel.models import Decision, Thread
from timetravel.models.retention import Thinning


def to_keep(thread: Thread, steps: Steps, stage: Thinning.Stage, referred: set[Key]) -> set[Key]:
    wanted = _heads(steps) | referred
    if stage == Thinning.Stage.KEY and (line := _live_line(thread, steps)):
        wanted.add(next(key for key in steps if not key.ns))
        if between := [step for step in line if step.key not in wanted - referred]:
            wanted.add(max(between, key=_weight).key)
    return with_needs(thread, wanted)


def referred_to(thread: Thread) -> set[Key]:
    """By decisions, experiments and live actions. An edit gives a review a second place."""
    decisions = Decision.objects.filter(review__thread=thread)
    found = (
        decisions.values_list("review__ns", "checkpoint_id"),
        decisions.values_list("review__ns", "review__checkpoint_id"),
        thread.experiments.values_list(*Key._fields),
        thread.operations.filter(run__live=True).values_list(*Key._fields),
    )
    return {Key(*place) for places in found for place in places}


def _heads(steps: Steps) -> set[Key]:
    """The root's, and those of `checkpointer=True` subgraphs, whose state outlives each call."""
    ordered = sorted(steps.values(), key=lambda step: not step.gone)
    return set({step.ns: step.key for step in ordered if ":" not in step.ns}.values())


def _live_line(thread: Thread, steps: Steps) -> list[Step]:
    line: dict[Key, Step] = {}
    key = Key("", thread.head_id)
    while key in steps and key not in line:
        line[key] = steps[key]
        key = Key("", steps[key].ancestor_id)
    return list(line.values())


def _weight(step: Step) -> tuple[bool, bool, bool, int, str]:
    """The last error, or else question, or else edit, or else the step that changed most fields."""
    raised, asked = bool(step.summary.get("raised")), bool(step.summary.get("asked"))
    marks = raised, asked and not raised, step.origin == "update" and not (raised or asked)
    ordinary = step.origin == "loop" and step.step != 0 and not any(marks)
    return *marks, len(step.summary.get("changed", ())) * ordinary, step.checkpoint_id
