"""Finding the step that somebody asks to go to."""

from collections.abc import Callable

from timetravel.archive.steps import Step, Steps
from timetravel.formats import channels
from timetravel.formats.rows import Key


def nodes_in(steps: Steps) -> list[str]:
    found = {node for step in steps.values() for node in step.summary.get("next", ())}
    return sorted(found - {channels.START})


def before_each(steps: Steps, node: str) -> list[Key]:
    return _where(steps, lambda step: node in step.summary.get("next", ()))


def before_node(steps: Steps, node: str, start: Key | None = None) -> Key | None:
    """The next time after `start` that the node was about to run, wrapping round to the first."""
    found = before_each(steps, node)
    later = [key for key in found if start and key.checkpoint_id > start.checkpoint_id]
    return next(iter(later or found), None)


def first_error(steps: Steps) -> Key | None:
    """Inside the subgraph that raised it, if one did."""
    found = _where(steps, lambda step: bool(step.summary.get("raised")))
    first = found[0] if found else None
    for key in found:
        if (steps[key].enclosing_ns, steps[key].enclosing_id) == first:
            first = key
    return first


def _where(steps: Steps, test: Callable[[Step], bool]) -> list[Key]:
    return [key for key, step in steps.items() if test(step)]
