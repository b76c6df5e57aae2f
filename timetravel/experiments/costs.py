"""What some steps of a branch cost, in tokens and in time."""

from dataclasses import dataclass
from typing import Any

from timetravel.archive.catalog import Catalog
from timetravel.archive.steps import Step
from timetravel.formats import channels
from timetravel.formats.decoding import decode
from timetravel.formats.rows import Key
from timetravel.formats.standing import Stop
from timetravel.insights import chat
from timetravel.insights.usage import Usage, add_up

from .branches import Branch

MAX_STEPS = 300


@dataclass(frozen=True, slots=True)
class Time:
    """`pauses` counts the steps left out, as their work cannot be told from the wait before it."""

    seconds: float = 0
    pauses: int = 0


def tokens_of(branch: Branch, steps: list[Step], parting: Step | None) -> Usage:
    """Of the messages that these steps wrote, even if a later step removed them."""
    history, written = branch.history, []
    starts = [step.parent for step in steps[:MAX_STEPS] if step.origin == "loop"]
    history.preload_writes(starts)
    for write in (write for key in starts for write in history.writes(key)):
        if channels.is_state(write.channel):
            value = decode(write.value)
            written += value if isinstance(value, list) else [value]
    earlier = _messages(history.state(parting.key).values) if parting else []
    # A subgraph returns the messages that it was given, and a store may keep no writes at all.
    found = [*earlier, *_messages(branch.state.values), *written]
    whole, before = add_up(found), add_up(earlier)
    return Usage(
        whole.input - before.input,
        whole.output - before.output,
        whole.replies - before.replies,
        complete=len(steps) <= MAX_STEPS,
    )


def _messages(values: dict[str, Any]) -> list[Any]:
    return [message for value in values.values() if chat.is_chat(value) for message in value]


def time_of(branch: Branch, steps: list[Step], catalog: Catalog) -> Time:
    """A step that called subgraphs counts by their steps, so that a pause inside is left out."""
    every, seconds, pauses = branch.all_steps, 0.0, 0
    callers = {Key(step.enclosing_ns, step.enclosing_id) for step in branch.steps}
    for step in steps:
        parent = every.get(step.parent)
        if step.origin != "loop" or parent is None or parent.key in callers:
            continue
        before = parent.summary
        stop = Stop(parent.key, before.get("next", []), before.get("nodes", []))
        gated = branch.experiment is None and catalog.breakpoint_at(branch.thread, stop)
        continued = before.get("run") != step.summary.get("run")
        if gated or continued or "asked" in before or "raised" in before:
            pauses += 1
        else:
            seconds += every.seconds(step) or 0
    return Time(seconds, pauses)
