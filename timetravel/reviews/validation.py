"""A proposed decision, and its checks that need no graph code. The dry run makes the rest."""

import copy
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from timetravel.accounts.masking import masked_text, restore_masked
from timetravel.archive.history import turn_metadata
from timetravel.errors import Invalid
from timetravel.formats import tool_calls
from timetravel.formats.masks import has_mask
from timetravel.formats.questions import expected_answer
from timetravel.formats.review_shapes import ReviewShape, edits_in_answer, read_calls
from timetravel.formats.tasks import Interrupt
from timetravel.formats.tool_calls import NUL_ANSWER, EditedCall
from timetravel.formats.validation import argument_problem, main_error, schema_errors
from timetravel.formats.values import Unreadable, brings_nul, plain, same
from timetravel.models import Decision, Review, Source
from timetravel.runs.graphs.setup import context_problem

from .context import ReviewContext, StateField

MAX_DEPTH = 100
MAX_REASON = 5000
NO_ANSWER: Any = object()  # null is an answer like any other
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Proposal:
    """What a person asks for. `edits` maps top-level fields to whole values, as JSON data."""

    action: str = Decision.Action.RESUME
    answer: Any = NO_ANSWER
    edits: dict[str, Any] = field(default_factory=dict)
    argument_edits: dict[str, Any] = field(default_factory=dict)

    @property
    def edited(self) -> bool:
        return bool(self.edits or self.argument_edits)

    def as_request(self) -> dict[str, Any]:
        return {
            "action": str(self.action),
            "answer": None if self.answer is NO_ANSWER else self.answer,
            "edits": self.edits,
            "argument_edits": self.argument_edits,
        }


def context_warning(context: ReviewContext) -> str:
    """Why resuming would be refused for its context. A hand-over gets the application's own."""
    graph = context.match.graph
    if not (graph and graph.info.get("context_fields")) or not context.needs_graph_code:
        return ""
    if context.cannot_run:  # the page says why already
        return ""
    return context_problem(graph, turn_metadata(context.history, context.review.key))


def check_proposal(context: ReviewContext, proposal: Proposal, *, draft: bool = False) -> Proposal:
    """The proposal less the edits that change nothing. A draft need not have its answer yet."""
    action, asks = proposal.action, context.review.kind == Review.Kind.INTERRUPT
    if action not in Decision.Action.values:
        raise Invalid("The action must be resume, save or reject.", field="action")
    if action == Decision.Action.REJECT and not context.can_end:
        raise Invalid(
            "Only a breakpoint can be rejected. A question takes an answer.", field="action"
        )
    if action == Decision.Action.SAVE and context.cannot_save:
        raise Invalid(context.cannot_save, field="action")
    if action == Decision.Action.RESUME and not draft and context.cannot_resume:
        raise Invalid(context.cannot_resume)
    if asks and action == Decision.Action.RESUME:
        if proposal.answer is not NO_ANSWER:
            proposal = replace(proposal, answer=_check_for_thread(context, proposal.answer))
        elif not draft:
            raise Invalid("This question needs an answer.", field="answer")
    elif proposal.answer is not NO_ANSWER:
        what = "Saving edits" if action == Decision.Action.SAVE else "Ending the run"
        what = what if asks else "A breakpoint"
        raise Invalid(f"{what} takes no answer.", field="answer")

    edits = check_edits(context, "edits", proposal.edits, context.fields)
    argument = check_edits(context, "argument_edits", proposal.argument_edits, context.argument)
    if action == Decision.Action.SAVE and not (edits or argument):
        raise Invalid("There is nothing to save: no field was changed.", field="edits")
    if action == Decision.Action.REJECT and (edits or argument):
        raise Invalid("Rejecting ends the run, so it takes no edits.", field="edits")
    return replace(proposal, edits=edits, argument_edits=argument)


def check_reason(reason: str) -> None:
    if len(reason) > MAX_REASON:
        raise Invalid(f"The reason is longer than {MAX_REASON:,} characters.", field="reason")


def check_answer(interrupt: Interrupt, answer: Any, source: Source | None = None) -> Any:
    """The answer to send. A masked argument that was left alone gets its stored value back."""
    check_storable(answer, "The answer", "answer")
    asked = read_calls(interrupt)
    if asked:
        answer = _with_stored_arguments(asked, answer, source)
    if has_mask(answer):
        raise Invalid(
            "The answer holds a mask in place of a value. Type the value.", field="answer"
        )
    problem = schema_problem(expected_answer(interrupt).schema, answer)
    if asked and not problem:
        for call, decision in asked.decided(answer):
            if decision.kind == "edit" and decision.name == call.name:
                problem = problem or schema_problem(call.schema, decision.args)
            elif decision.kind == "approve" and call.changed_by(decision):
                problem = problem or "accepting cannot change the arguments. Send an edit."
    if problem:
        raise Invalid(f"The answer does not fit what the graph asks for: {problem}", field="answer")
    return answer


def _with_stored_arguments(asked: ReviewShape, answer: Any, source: Source | None) -> Any:
    answer = copy.deepcopy(answer)
    for call, action in asked.actions(answer):
        if has_mask(action["args"]):
            action["args"] = _restored(action["args"], call.args, source, "answer")
    return asked.normalized(answer)


def _check_for_thread(context: ReviewContext, answer: Any) -> Any:
    """`check_answer`, and what only the thread's store and graph can tell."""
    interrupt, source = context.review.interrupt, context.thread.source
    answer = check_answer(interrupt, answer, source)
    if not source.capabilities.stores_nul and brings_nul(answer, plain(interrupt.value)):
        raise Invalid(NUL_ANSWER, field="answer")
    _check_calls(context, edits_in_answer(context.calls, answer), "answer")
    return answer


def _check_calls(context: ReviewContext, edits: Iterable[EditedCall], where: str) -> None:
    for edit in edits:
        schemas = tool_calls.tools_named(edit.name, *context.tools)
        problems = [argument_problem(edit, schema, masked_text) for schema in schemas]
        if refusal := tool_calls.unknown_tool(edit, *context.tools) or tool_calls.misfit(
            edit, problems
        ):
            raise Invalid(refusal, field=where)


def _restored(new: Any, old: Any, source: Source | None, where: str) -> Any:
    try:
        return restore_masked(new, old, source)
    except Invalid as error:
        raise Invalid(str(error), field=where) from None


def check_edits(
    context: ReviewContext, part: str, edits: dict[str, Any], fields: dict[str, StateField]
) -> dict[str, Any]:
    """The edits that change something, with masked parts restored. Raises on a bad one."""
    changed = {}
    for name, value in edits.items():
        where, known = f"{part}.{name}", fields.get(name)
        if known and known.is_set and same(plain(known.value), value):
            continue
        check_storable(value, name, where)
        if has_mask(value):
            old = {name: known.value} if known and known.is_set else {}
            value = _restored({name: value}, old, context.thread.source, where)[name]
        if known and known.is_set and same(plain(known.value), value):
            continue
        closed = context.declared if part == "edits" else fields
        if closed is not None and name not in closed:
            close = get_close_matches(name, closed, n=1)
            listed = ", ".join(closed) or "none"
            hint = f"Did you mean {close[0]}?" if close else f"There are: {listed}."
            raise Invalid(f"There is no field named {name!r} to edit. {hint}", field=where)
        if known and isinstance(known.value, Unreadable):
            raise Invalid(f"{name} cannot be read, so it cannot be edited.", field=where)
        if reason := context.why_not_editable(name, argument=part != "edits"):
            raise Invalid(reason, field=where)
        postgres = not context.thread.source.capabilities.stores_nul
        if postgres and isinstance(value, str) and "\x00" in value:
            raise Invalid(
                f"{name} holds a NUL character, which Postgres cannot store.", field=where
            )
        if known and (problem := schema_problem(known.schema, value)):
            raise Invalid(f"{name} must be {known.type or 'as declared'}: {problem}", field=where)
        _check_calls(context, tool_calls.edits_in_value(known and plain(known.value), value), where)
        changed[name] = value
    return changed


def schema_problem(schema: Any, value: Any) -> str:
    """The main way in which a value breaks a JSON Schema, or an empty string."""
    return main_error(schema_errors(schema, value), masked_text)


def check_storable(value: Any, label: str, where: str) -> None:
    """Refuse values on which LangGraph would fail halfway through a run, or store others."""
    level = [value]
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
            elif isinstance(item, float) and not math.isfinite(item):
                raise Invalid(f"{label} holds a number that is not finite.", field=where)
            elif isinstance(item, int) and not -(2**63) <= item < 2**64:
                raise Invalid(f"{label} holds an integer of more than 64 bits.", field=where)
            elif isinstance(item, str) and _SURROGATE.search(item):
                raise Invalid(f"{label} holds text that is not valid Unicode.", field=where)
        if not (level := below):
            return
    raise Invalid(f"{label} is nested more than {MAX_DEPTH} levels deep.", field=where)
