"""The review page's answer and edits, which are kept as typed until they are accepted."""

from dataclasses import replace
from functools import partial
from typing import Any

from timetravel.accounts.masking import restore_masked
from timetravel.errors import Conflict
from timetravel.formats.diffs import diff_fields
from timetravel.formats.messages import as_message
from timetravel.formats.values import Typed, plain, same
from timetravel.models import Decision, Review
from timetravel.reviews.context import ReviewContext, StateField
from timetravel.reviews.history import CHANGED, Earlier, as_earlier
from timetravel.reviews.policies import may_edit
from timetravel.reviews.validation import NO_ANSWER, Proposal

from .answers import AnswerForm, describe_tool_decisions
from .builder import inputs_for
from .widgets import Data, Input, MessagesInput, edits_of


def answer_form_for(
    context: ReviewContext, data: Data, earlier: Earlier | None, prefix: str = ""
) -> AnswerForm:
    return AnswerForm(
        context.review.interrupt,
        data,
        source=context.thread.source,
        prefix=prefix,
        node=context.review.node,
        named=context.expected if context.buttons else None,
        may_edit=partial(may_edit, context.review),
        earlier=earlier.proposal.answer if earlier else NO_ANSWER,
        sends=data.get("action") != Decision.Action.SAVE,
    )


class DecisionForm:
    """The answer to one review, and the edits of its state and of its task's argument.

    It starts from the `earlier` decision, whose edits it sends too unless they are changed.
    """

    def __init__(
        self, context: ReviewContext, data: Data | None = None, earlier: Earlier | None = None
    ) -> None:
        data, source = data or {}, context.thread.source
        self._context = context
        self._source, self._start = source, earlier.proposal if earlier else Proposal()
        self.asks = context.review.kind == Review.Kind.INTERRUPT
        self.answer = answer_form_for(context, data, earlier) if self.asks else None
        fields = _with_edits(context.fields, self._start.edits)
        argument = _with_edits(context.argument, self._start.argument_edits)
        self.inputs = inputs_for("edits", fields, data, source, self._may_edit)
        self.argument = inputs_for(
            "argument_edits", argument, data, source, partial(self._may_edit, argument=True)
        )

    def _may_edit(self, name: str, *, argument: bool = False) -> bool:
        obstacle = self._context.why_not_editable(name, argument=argument)
        return may_edit(self._context.review, name) and not obstacle

    @property
    def editable(self) -> bool:
        return any(not found.locked for found in (*self.inputs, *self.argument))

    @property
    def _retyped(self) -> bool:
        return any(found.touched for found in (*self.inputs, *self.argument))

    @property
    def edited(self) -> bool:
        return self._retyped or self._start.edited

    @property
    def touched(self) -> bool:
        return self._retyped or bool(self.answer and self.answer.touched)

    def draft(self) -> Proposal:
        """The proposal for a preview, in which the answer may be half written."""
        answer = self.answer.draft() if self.answer else NO_ANSWER
        return self._proposal(Decision.Action.RESUME, answer, self._start)

    def proposal(self, action: str) -> Proposal:
        if action == Decision.Action.REJECT:
            return self._proposal(action, NO_ANSWER, Proposal())
        answer = self.answer.answer() if self.answer else NO_ANSWER
        return self._proposal(action, answer, self._start)

    def _proposal(self, action: str, answer: Any, start: Proposal) -> Proposal:
        edits = self._edits(self.inputs, start.edits)
        return Proposal(action, answer, edits, self._edits(self.argument, start.argument_edits))

    def _edits(self, inputs: list[Input], earlier: dict[str, Any]) -> dict[str, Any]:
        typed = edits_of(inputs)
        again = {name: typed[name] for name in typed.keys() & earlier.keys()}
        return earlier | typed | dict(restore_masked(again, earlier, self._source))

    def as_typed(self, reason: str) -> dict[str, Any]:
        """What the person entered, for showing back to them when the form itself is of no use."""
        inputs: list[Input] = []
        for found in (*self.inputs, *self.argument):
            inputs += found.parts if isinstance(found, MessagesInput) else [found]
        said = {"answer": self.answer and self.answer.as_typed(), "reason": reason}
        edited = {found.label: found.as_typed() for found in inputs if found.touched}
        return edited | {name: text for name, text in said.items() if text not in (None, "")}


def named_in(data: Data, review: Review, prefix: str = "") -> Earlier | None:
    """What a submitted form started from, whether or not that still stands."""
    for kind, records in (("approval", review.approvals), ("attempt", review.decisions)):
        if key := data.get(prefix + kind):
            for record in records.all():
                if str(record.pk) == key:
                    return as_earlier(record, review)
            raise Conflict(CHANGED)
    return None


def described(context: ReviewContext, earlier: Earlier | None) -> dict[str, Any] | None:
    """An earlier decision as `reviews/_correction.html` shows it."""
    if earlier is None:
        return None
    proposal = earlier.proposal
    return effect_of(context, proposal.edits, proposal.argument_edits) | {
        "kind": earlier.kind,
        "name": earlier.name,
        "record": earlier.record,
        "answers": proposal.answer is not NO_ANSWER,
        "tool_decisions": describe_tool_decisions(context.calls, proposal.answer),
    }


def effect_of(
    context: ReviewContext, edits: dict[str, Any], sent: dict[str, Any]
) -> dict[str, Any]:
    """What edits change in the state and in the task's argument, and the state after them."""
    before, argument = context.state.values, {n: f.value for n, f in context.argument.items()}
    after = before | typed_like(before, edits)
    return {
        "changes": diff_fields(before, after),
        "argument_changes": diff_fields(argument, argument | typed_like(argument, sent)),
        "after": after,
    }


def _with_edits(fields: dict[str, StateField], edits: dict[str, Any]) -> list[StateField]:
    """The fields as somebody else's edits would leave them."""
    return [
        replace(field, is_set=True, value=typed_like(field.value, edits[name]))
        if name in edits
        else field
        for name, field in fields.items()
    ]


def typed_like(old: Any, new: Any) -> Any:
    """Plain data with the type labels of the value that it replaces, as the runner keeps them."""
    if same(plain(old), new):
        return old
    if isinstance(old, Typed) and type(plain(old)) is type(new):
        return replace(old, value=typed_like(old.value, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: typed_like(old.get(name), item) for name, item in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        # Items move when one is removed, so each looks first for its own ID.
        by_id = {found.id: item for item in old if (found := as_message(item)) and found.id}
        ids = [found and found.id for found in map(as_message, new)]
        twins = [
            by_id.get(key or "", old[at] if at < len(old) else None) for at, key in enumerate(ids)
        ]
        return list(map(typed_like, twins, new))
    return new
