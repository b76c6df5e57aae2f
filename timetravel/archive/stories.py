"""Keeping each step's story, and what the thread list shows of them, in derived columns.

A thread's story has its `opening` and `closing` lines, what it `stands` at, and the stamp of the
masking `rules` that made it. Under any other rules, neither it nor its steps' stories are shown.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from django.db.models import Max, Min, Q, Sum

from timetravel.accounts.masking import masks_for
from timetravel.formats import channels, story
from timetravel.formats.outline import Outline
from timetravel.formats.story import Line, Story
from timetravel.models import Thread
from timetravel.models.fields import Confidential

from .history import ArchivedHistory
from .mask_versions import stamp_of
from .sql import Columns

_MAX_STOPS = 3
# An opening of fewer characters is a greeting, so the next turns' words are added to it.
_GREETING, _OPENING_TURNS = 14, 3
_STOPS = (channels.ERROR, channels.INTERRUPT)
_ROOT = Q(ns="")
_TOLD, _SPOKEN = _ROOT & Q(story__isnull=False), _ROOT & Q(turns__isnull=False)
# What `recount` needs to know of a thread's checkpoints.
TOTALS = {
    "all_turns": Sum("turns", default=0),
    "all_tool_errors": Sum("tool_errors", default=0),
    "first_told": Min("checkpoint_id", filter=_TOLD),
    "last_told": Max("checkpoint_id", filter=_TOLD),
    "last_spoken": Max("checkpoint_id", filter=_SPOKEN),
}
_ENDS = ("first_told", "last_told", "last_spoken")


def lines_in(stored: dict[str, Any] | None, part: str = "lines") -> list[Line]:
    return [Line(*line) for line in stored.get(part, ())] if stored else []


def is_current(thread: Thread) -> bool:
    """Whether the stories of a thread and its steps were masked by today's rules."""
    return bool(thread.story and thread.story.get("rules") == stamp_of(thread.source))


def read_story(history: ArchivedHistory, outline: Outline) -> Story:
    """A step's story. Each new write asks again, so what its messages say is remembered."""
    base = history.predecessor(outline)
    if base is None and outline.parent:  # retention removed it
        base = history.outline(history.previous(outline.key))
    written = len(history.writes(base.key)) if base and (outline.deltas or base.deltas) else 0
    basis, told = history.stories.get(outline.key, (None, None))
    if told is None or basis != (base and base.key, written):
        told = story.read_changes(history, outline, base, masks_for(history.thread.source))
        history.stories[outline.key] = (base and base.key, written), told
    if not any(write.channel in _STOPS for write in history.writes(outline.key)):
        return told
    stops = story.read_stops(history, outline.key, masks_for(history.thread.source))
    return Story(told.lines + stops.lines, told.turns, told.tools, told.failures + stops.failures)


def story_columns(history: ArchivedHistory, outline: Outline) -> Columns:
    told = read_story(history, outline)
    return {
        "turns": told.turns,
        "tool_errors": len(told.failures) or None,
        "story": _to_store(history.thread, {"lines": told.lines}) if told.lines else None,
    }


def _to_store(thread: Thread, value: dict[str, Any]) -> dict[str, Any]:
    has_lines = any(part for part in value.values() if isinstance(part, list))
    return Confidential(value) if thread.encrypted and has_lines else value


def begin(thread: Thread) -> None:
    """Start a thread's story afresh. That of each of its steps must be derived after this."""
    thread.turns = thread.tool_errors = 0
    thread.story = {"rules": stamp_of(thread.source)}


def _revise(thread: Thread, **parts: list[Line]) -> None:
    """A thread that an older release archived has no story until it is derived again."""
    if thread.story:
        rules = thread.story["rules"] if is_current(thread) else None
        thread.story = _to_store(thread, {**thread.story, **parts, "rules": rules})


def add_steps(thread: Thread, steps: Iterable[Mapping[str, Any]]) -> None:
    """Take in the columns of new checkpoints, oldest first. Each also has its `ns`."""
    opening, closing = lines_in(thread.story, "opening"), lines_in(thread.story, "closing")
    for step in steps:
        early = thread.turns < _OPENING_TURNS
        thread.turns += step["turns"] or 0
        thread.tool_errors += step["tool_errors"] or 0
        if step["ns"] or not (lines := lines_in(step["story"])):
            continue
        values = [line for line in lines if line.kind == story.VALUE]
        spoken = [line for line in lines if line.kind in story.SPOKEN]
        asked = [line for line in opening if line.kind == story.HUMAN]
        if step["turns"] and early and all(len(line.text) < _GREETING for line in asked):
            opening = asked + [line for line in spoken if line.kind == story.HUMAN][:1] or opening
        opening = opening or values
        if step["turns"] is not None:
            closing = spoken[-1:]
        elif not closing or closing[0].kind == story.VALUE:
            closing = values
    _revise(thread, opening=opening, closing=closing)


def recount(thread: Thread, totals: dict[str, Any]) -> None:
    """Work a thread's story out from its stored steps, given their `TOTALS`."""
    _revise(thread, opening=[], closing=[])
    thread.turns = 0
    if ends := {totals[name] for name in _ENDS} - {None}:
        steps = thread.checkpoint_set.filter(_ROOT).order_by("checkpoint_id")
        first = steps.filter(turns__gt=0).values("pk")[:_OPENING_TURNS]
        chosen = steps.filter(Q(checkpoint_id__in=ends) | Q(pk__in=first))
        add_steps(thread, chosen.values("ns", "turns", "tool_errors", "story"))
    thread.turns, thread.tool_errors = totals["all_turns"], totals["all_tool_errors"]


def note_standing(history: ArchivedHistory) -> None:
    """Note the questions that a thread waits at, or else the errors that stopped it."""
    thread, standing = history.thread, history.standing
    lines: list[Line] = []
    if waiting := standing.waiting:
        masks = masks_for(thread.source)
        lines = [line for q in waiting for line in story.question_lines(q.interrupt, masks)]
    elif standing.failures:
        masks = masks_for(thread.source)
        errors = (story.failure_line(history, key, task, masks) for key, task in standing.failures)
        lines = list(dict.fromkeys(filter(None, errors)))
    if lines or (thread.story and thread.story.get("stands")):
        _revise(thread, stands=story.at_most(lines, _MAX_STOPS))
