"""A first approval or an earlier attempt, as the pages show it and their forms name it."""

from collections.abc import Mapping
from typing import Any

from timetravel.errors import Conflict
from timetravel.formats.diffing import diff_fields
from timetravel.models import Review
from timetravel.reviews.checking import NO_ANSWER
from timetravel.reviews.corrections import CHANGED, Earlier, as_earlier
from timetravel.reviews.situation import Situation

from .fields import typed_like
from .verdicts import verdicts_of


def named_in(data: Mapping[str, Any], review: Review, prefix: str = "") -> Earlier | None:
    """What a submitted form started from, whether or not that still stands."""
    for kind, records in (("approval", review.approvals), ("attempt", review.decisions)):
        if key := data.get(prefix + kind):
            for record in records.all():
                if str(record.pk) == key:
                    return as_earlier(record, review)
            raise Conflict(CHANGED)
    return None


def described(situation: Situation, earlier: Earlier | None) -> dict[str, Any] | None:
    """For `reviews/_correction.html`."""
    if earlier is None:
        return None
    proposal = earlier.proposal
    return effect_of(situation, proposal.edits, proposal.argument_edits) | {
        "kind": earlier.kind,
        "name": earlier.name,
        "record": earlier.record,
        "answers": proposal.answer is not NO_ANSWER,
        "verdicts": verdicts_of(situation.calls, proposal.answer),
    }


def effect_of(situation: Situation, edits: dict[str, Any], sent: dict[str, Any]) -> dict[str, Any]:
    before, argument = situation.state.values, {n: f.value for n, f in situation.argument.items()}
    after = before | typed_like(before, edits)
    return {
        "changes": diff_fields(before, after),
        "argument_changes": diff_fields(argument, argument | typed_like(argument, sent)),
        "after": after,
    }
