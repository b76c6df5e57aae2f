"""What reviews ask for and what was decided, in the words of lists.

Nothing here queries the archive: a request is a derived column, and a verdict is read from its
decision and the review's own copy of the question.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from timetravel import conf
from timetravel.accounts.masking import masks_for
from timetravel.archive.mask_versions import stamp_of
from timetravel.formats.english import tally
from timetravel.formats.excerpts import MAX_EXCERPTS, Excerpt, excerpt_of
from timetravel.formats.masks import Masks
from timetravel.formats.review_shapes import ReviewShape, read_calls
from timetravel.formats.tasks import Interrupt
from timetravel.formats.values import one_line, plain, same
from timetravel.models import Decision, Review
from timetravel.models.fields import Locked

_DONE = {"approve": "approved", "edit": "edited", "reject": "rejected", "respond": "replied to"}


@dataclass(frozen=True, slots=True)
class Summary:
    """A heading, and a few excerpts. `more` counts those that are left out."""

    heading: str
    excerpts: list[Excerpt] = field(default_factory=list)
    more: int = 0


def request_of(review: Review) -> Summary:
    """What is to be approved. It has no values that other masks or an earlier state gave."""
    stored = review.request or {}
    moved = review.status in Review.WAITING and stored.get("at") != review.checkpoint_id
    if moved or stored.get("rules") != stamp_of(review.thread.source):
        return Summary(review.title)
    excerpts = [Excerpt(*excerpt) for excerpt in stored["excerpts"]]
    return Summary(stored["heading"] or review.title, excerpts, stored["more"])


def verdict_of(decision: Decision, review: Review) -> Summary:
    """What was decided. The heading reads well before "by" and a name."""
    masks = masks_for(review.thread.source)
    changes = [(decision.edits, "set"), (decision.argument_edits, "sent")]
    edits = [excerpt_of(masks.value(new), label=label) for new, label in changes if new]
    if decision.action == Decision.Action.REJECT:
        verdict = Summary("Rejected")
    elif decision.action == Decision.Action.SAVE:
        return Summary("Edited", edits)
    elif review.kind == Review.Kind.BREAKPOINT:
        verdict = Summary("Approved")
    elif isinstance(decision.answer, Locked):
        verdict = Summary("Answered", [Excerpt("", "", [("", str(decision.answer))])])
    elif asked := read_calls(review.interrupt):
        verdict = _on_calls(asked, review.interrupt, decision.answer, masks)
    else:
        verdict = _on_question(review, decision.answer, masks)
    if any(new or isinstance(new, Locked) for new, _ in changes):
        heading = f"{verdict.heading} with edits"
        return replace(verdict, heading=heading, excerpts=verdict.excerpts + edits)
    return verdict


def _on_question(review: Review, answer: Any, masks: Masks) -> Summary:
    graphs = "", review.thread.graph or review.thread.source.graph
    for button in conf.current().buttons:
        applies = button.node in ("", review.node) and button.graph in graphs
        if applies and same(button.answer, answer):
            return Summary(f"Answered “{button.label}”")
    if isinstance(answer, bool):
        return Summary("Answered “Yes”" if answer else "Answered “No”")
    said = excerpt_of(masks.value(answer))
    match said:
        case Excerpt(parts=[("", text)], cut=False) if len(text) <= 40:
            return Summary(f"Answered “{text}”")
    return Summary("Answered", [said])


def _on_calls(asked: ReviewShape, interrupt: Interrupt, answer: Any, masks: Masks) -> Summary:
    """Which arguments changed is told from the stored values, and they show as masked."""
    decided = asked.decided(answer)
    shown = read_calls(replace(interrupt, value=masks.value(interrupt.value)))
    kinds = Counter(_DONE.get(decision.kind, "answered") for _, decision in decided)
    pairs = zip(decided, shown.decided(plain(masks.value(answer))) if shown else (), strict=False)
    excerpts = []
    for (call, decision), (shown_call, said) in pairs:
        label = _DONE.get(decision.kind, "answered") if len(kinds) > 1 else ""
        told: Any = said.message or {}
        if decision.kind == "edit":
            args = masks.value(said.args)
            names = call.changed_by(decision) if decision.name == call.name else decision.args
            told = {name: new for name, new in args.items() if name in names}
            told |= {n: "(removed)" for n in shown_call.args if n in names and n not in args}
            label = (
                "set" if decision.name == call.name else f"replaced by {one_line(said.name, 64)}"
            )
        if told or label:
            excerpts.append(excerpt_of(told, tool=shown_call.name, label=label))
    if kinds.keys() == {"edited"}:
        heading = "Edited and approved"
    elif len(kinds) == 1:
        heading = next(iter(kinds)).capitalize()
    else:
        heading = tally(kinds.elements()).capitalize() or "Answered"
    return Summary(heading, excerpts[:MAX_EXCERPTS], len(excerpts[MAX_EXCERPTS:]))
