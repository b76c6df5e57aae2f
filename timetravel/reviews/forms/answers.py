"""A question as a person reads it, and the form that gives exactly the answer it expects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from timetravel.accounts.masking import masked, masked_text, restore_masked
from timetravel.errors import Invalid
from timetravel.formats.diffs import Change, diff_fields
from timetravel.formats.questions import Expected, blank_answer, expected_answer, prompt_of
from timetravel.formats.review_shapes import ReviewShape, read_calls
from timetravel.formats.story import is_middleware
from timetravel.formats.tasks import Interrupt
from timetravel.formats.tool_calls import Call, ToolDecision
from timetravel.formats.values import one_line, same, unwrap
from timetravel.markup import render
from timetravel.models import Review, Source
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.validation import NO_ANSWER, schema_problem
from timetravel.reviews.warnings import cautions_of

from .builder import widget_for
from .widgets import UNSET, Data, Discard, Either, Group, parse_json, to_json


def _text(data: Data, name: str, default: str = "") -> str:
    return str(data.get(name, default)).replace("\r\n", "\n")


def _quoted(text: str) -> str:
    return f"“{one_line(text, 60)}”"


class CallForm:
    """The decision on one tool call. It starts from `earlier`, which is somebody else's."""

    def __init__(
        self, form: "AnswerForm", name: str, call: Call, earlier: ToolDecision, data: Data
    ) -> None:
        assert form.asked is not None
        self.name, self.call, self.earlier, self.source = name, call, earlier, form.source
        self.error_fields = name, form.name  # an error in the whole answer marks each call too
        self.takes_message = form.asked.rejects_with_message
        self.args = dict(masked(call.args, self.source))
        edited = earlier.kind == "edit"
        self.corrected_args = dict(masked(earlier.args, self.source)) if edited else None
        start = self.args if self.corrected_args is None else self.corrected_args
        self._initial_json, allowed = to_json(start), list(call.allowed)
        tree = widget_for(f"{name}.args", call.schema, start) if "edit" in allowed else None
        self.arguments, self.locked = tree, []
        if isinstance(tree, Group):
            self.locked = [key for key in tree.parts if not form.may_edit(f"args.{key}")]
            tree.parts = {key: part for key, part in tree.parts.items() if key not in self.locked}
            if not tree.parts and "approve" in allowed:
                allowed.remove("edit")
        self.options = [(kind, *form.asked.labels[kind]) for kind in allowed]
        self.kind = data.get(name, earlier.kind)
        self.message = _text(data, f"{name}.why", self._said("reject"))
        self.response = _text(data, f"{name}.response", self._said("respond"))
        self.as_json = _text(data, f"{name}.json", self._initial_json)
        if tree:
            tree.bind(data)

    @cached_property
    def description(self) -> str:
        # By default the middleware only repeats the tool and its arguments.
        said = self.call.description.partition(f"\n\nTool: {self.call.name}\nArgs: ")[0]
        said = "" if said == "Tool execution requires approval" else said
        return render(masked_text(said, self.source)) if said else ""

    def _said(self, kind: str) -> str:
        """The earlier decision's message as the page shows it, if it is of this kind."""
        text = self.earlier.message if self.earlier.kind == kind else ""
        return masked_text(text, self.source).replace("\r\n", "\n")

    @property
    def _retyped(self) -> bool:
        return self.arguments.touched if self.arguments else self.as_json != self._initial_json

    @property
    def touched(self) -> bool:
        return (
            self.kind != self.earlier.kind
            or self._retyped
            or self.message != self._said("reject")
            or self.response != self._said("respond")
        )

    def _entered(self) -> Any:
        if self.arguments:
            return self.arguments.value()
        return parse_json(self.as_json, "The arguments", self.name)

    def unsent(self, sent: str) -> Iterator[str]:
        """What was entered for decisions other than the one that is sent."""
        tool = self.call.name
        if sent != "edit" and (changes := self._changes()):
            yield f"the correction of {tool} ({changes})"
        if sent != "reject" and self.message.strip():
            yield f"the message {_quoted(self.message)}"
        if sent != "respond" and self.response.strip():
            yield f"the response {_quoted(self.response)}"
        if self.earlier.kind == "reject" and sent != "reject":
            yield f"the earlier rejection of {tool}"

    @property
    def corrects(self) -> bool:
        return bool(self._changes())

    def _changes(self) -> str:
        if not self._retyped and self.corrected_args is None:
            return ""
        try:
            args = self._entered()
        except Invalid:
            args = None
        if not isinstance(args, dict):
            return "to its arguments"
        changes = [
            f"{name} {one_line(args.get(name), 40)} in place of {one_line(self.args.get(name), 40)}"
            for name in self.args | args
            if not same(self.args.get(name), args.get(name))
        ]
        # Somebody else may have corrected a masked value, or named another tool.
        return ", ".join(changes) or ("" if self._retyped else "made earlier")

    def decision(self) -> ToolDecision:
        tool = self.call.name
        if self.earlier.kind and not self.touched:
            return self.earlier
        if self.kind not in [kind for kind, _, _ in self.options]:
            raise Invalid(f"Choose what to do with {tool}.", field=self.name)
        if self.kind == "respond":
            if not self.response.strip():
                raise Invalid(f"Write your response to {tool}.", field=self.name)
            return ToolDecision("respond", message=self.response)
        if self.kind != "edit":
            message = self.message.strip() if self.takes_message else ""
            return ToolDecision(self.kind, message=message)
        args = self._entered()
        if same(args, self.args) and "approve" in self.call.allowed:
            raise Invalid(
                f"No argument of {tool} was changed. Change one, or approve.", field=self.name
            )
        if self.earlier.kind == "edit":
            args = restore_masked(args, self.earlier.args, self.source)
            return ToolDecision("edit", self.earlier.name, args)
        return ToolDecision("edit", tool, args)


class AnswerForm:
    """The answer to one question. Render it as `answer`, with `reviews/_answer.html`.

    `prefix` keeps apart the inputs of several questions on one page.
    It starts from the `earlier` answer, if any. Unless `sends`, only edits are being saved.
    """

    def __init__(
        self,
        interrupt: Interrupt,
        data: Data,
        *,
        source: Source | None = None,
        prefix: str = "",
        node: str = "",
        named: Expected | None = None,
        may_edit: Callable[[str], bool] = lambda name: True,
        earlier: Any = NO_ANSWER,
        sends: bool = True,
    ) -> None:
        expected = named or expected_answer(interrupt, node)
        self.name, self.source, self.asked = f"{prefix}answer", source, read_calls(interrupt)
        self.earlier, self.sends, self.may_edit = earlier, sends, may_edit
        schema = expected.schema if isinstance(expected.schema, dict) else {}
        self.answers = {
            f"choice-{at}": answer
            for at, (_, answer) in enumerate(expected.choices)
            if not schema_problem(schema, answer)
        }
        self.choices = [
            self._choice(f"choice-{at}", label, answer)
            for at, (label, answer) in enumerate(expected.choices)
            if f"choice-{at}" in self.answers
        ]
        decisions = dict(enumerate(self.asked.decisions(earlier) if self.asked else ()))
        self.calls = [
            CallForm(self, f"{prefix}call.{at}", call, decisions.get(at, ToolDecision("")), data)
            for at, call in enumerate(self.asked.calls if self.asked else ())
        ]
        closed = bool(named) or "enum" in schema or schema.get("type") == "boolean"
        closed = closed and bool(self.choices)
        start = UNSET if earlier is NO_ANSWER or self.calls else masked(earlier, source)
        self.fields = None
        if schema and not (closed or self.calls):
            self.fields = widget_for(f"{prefix}form", schema, start)
        if isinstance(self.fields, Either):
            self.choices = []
        self.takes_text, self.takes_json = not (schema or closed), not (closed or self.calls)
        self._initial_kind = self._kind_for(start)
        self._initial_text = start.replace("\r\n", "\n") if self._initial_kind == "text" else ""
        example = blank_answer(schema)
        self._initial_json = to_json(example) if example else ""
        if start is not UNSET and self._initial_kind in ("form", "json"):
            self._initial_json = to_json(start)
        self.kind = data.get(self.name, self._initial_kind)
        self.text = _text(data, f"{self.name}_text", self._initial_text)
        self.json = _text(data, f"{self.name}_json", self._initial_json)
        if self.fields:
            self.fields.bind(data)
        # The page keeps what was typed as a draft. But who corrects a call may take that for an
        # edit, and has to say that they know better.
        drafted = bool(not sends and data.get("keeps_draft") and earlier is NO_ANSWER)
        goes_unsaid = drafted and not any(call.corrects for call in self.calls)
        left_out = [] if goes_unsaid else list(self._unsent())
        self.discard = Discard(f"{prefix}discard", left_out, data, drafted)

    def _kind_for(self, start: Any) -> str:
        """The way of answering that is chosen when the page opens."""
        if start is UNSET:
            return "form" if self.fields and not self.choices else ""
        for key, _, _ in self.choices:
            if same(self.answers[key], self.earlier):
                return key
        if self.fields:
            return "form"
        if not self.takes_json:
            return ""
        return "text" if self.takes_text and isinstance(start, str) else "json"

    def _unsent(self) -> Iterator[str]:
        for call in self.calls:
            yield from call.unsent(call.kind if self.sends else "")
        sent = self.kind if self.sends else ""
        if sent != "text" and self.text.strip():
            yield f"the text {_quoted(self.text)}"
        if sent != "json" and self.json.strip() and self.json != self._initial_json:
            yield f"the JSON {_quoted(self.json)}"
        if sent != "form" and self.fields and self.fields.touched:
            yield "what you entered in the form"
        written = self.earlier is not NO_ANSWER and self._initial_kind in ("form", "json")
        if written and sent not in ("form", "json"):
            yield "the earlier answer"

    def _choice(self, key: str, label: str, answer: Any) -> tuple[str, str, str]:
        shown = masked(answer, self.source)
        label = one_line(shown, 60) if label == one_line(answer, 60) else label
        return key, label, "" if label == shown else to_json(shown)

    @property
    def touched(self) -> bool:
        """Whether it is no longer as the page first showed it."""
        return (
            (self.kind, self.text, self.json)
            != (self._initial_kind, self._initial_text, self._initial_json)
            or bool(self.fields and self.fields.touched)
            or any(call.touched for call in self.calls)
        )

    def answer(self) -> Any:
        """The answer, still to be checked, or NO_ANSWER if nothing was chosen or is sent."""
        if not self.sends:
            self.discard.require("Saving edits keeps no answer: send the answer too")
            return NO_ANSWER
        answer = self._entered()
        self.discard.require("Choose the answer that sends it")
        return answer

    def draft(self) -> Any:
        """The answer for a preview, once it is whole and corrects a tool call."""
        kinds = {call.kind for call in self.calls}
        edits = [call for call in self.calls if call.kind == "edit"]
        if "" in kinds or not edits or not all(call.corrects for call in edits):
            return NO_ANSWER
        return self._entered()

    def _entered(self) -> Any:
        if self.earlier is not NO_ANSWER and not self.touched:
            return self.earlier
        if self.kind == "text":
            return self.text
        if self.kind == "json":
            return self._restored(parse_json(self.json, "The answer", self.name))
        if self.kind == "form" and self.fields:
            return self._restored(self.fields.value())
        if self.kind in self.answers:
            return self.answers[self.kind]
        if self.kind:
            raise Invalid("That is not one of the answers on offer.", field=self.name)
        if self.asked:
            return self.asked.answer([call.decision() for call in self.calls])
        return NO_ANSWER

    def _restored(self, answer: Any) -> Any:
        if self.earlier is NO_ANSWER:
            return answer
        return restore_masked(answer, self.earlier, self.source)

    def as_typed(self) -> Any:
        """What was entered, to show back when the form is of no more use."""
        try:
            answer = self._entered() if self.touched else NO_ANSWER
        except Invalid:
            return {"text": self.text, "json": self.json}.get(self.kind)
        return None if answer is NO_ANSWER else masked(answer, self.source)


class QuestionDisplay:
    """A review's question, masked, as `reviews/_question.html` shows it."""

    def __init__(self, context: ReviewContext) -> None:
        self.context, self.review = context, context.review
        self._value = masked(self.review.interrupt.value, context.thread.source)

    @property
    def prompt(self) -> str:
        return "" if self.context.calls else prompt_of(unwrap(self._value))

    @property
    def origin(self) -> str:
        """Who asks, and where."""
        review = self.review
        is_agent = self.context.calls or is_middleware(review.node)
        asker = "The agent" if is_agent else review.node or "A node"
        number = f" (question {review.number + 1})" if review.number else ""
        return f"{asker} asks{number}{', inside a subgraph' if review.ns else ''}"

    @property
    def heading(self) -> str:
        if self.prompt:
            return self.prompt
        titled = self.context.calls or self.payload is None
        return self.review.title if titled else "How should this go on?"

    @property
    def payload(self) -> Any:
        """What it has besides the sentence that is its heading."""
        value = unwrap(self._value)
        if isinstance(value, dict):
            prompt = prompt_of(value)
            return {key: item for key, item in value.items() if item is not prompt} or None
        return None if isinstance(value, str) else self._value

    @cached_property
    def cautions(self) -> list[str]:
        return cautions_of(self.context) if self.review.status in Review.WAITING else []


@dataclass(frozen=True, slots=True)
class ToolDecisionDisplay:
    """The decision on one tool call, with the arguments that it changes."""

    tool: str
    kind: str
    message: str
    changes: list[Change]


def describe_tool_decisions(asked: ReviewShape | None, answer: Any) -> list[ToolDecisionDisplay]:
    found = []
    for call, decision in asked.decided(answer) if asked else ():
        names = call.changed_by(decision)
        before, after = ({n: a[n] for n in names if n in a} for a in (call.args, decision.args))
        instead = "" if decision.name == call.name else f" in place of {call.name}"
        tool, changes = f"{decision.name}{instead}", diff_fields(before, after)
        found.append(ToolDecisionDisplay(tool, decision.kind, decision.message, changes))
    return found
