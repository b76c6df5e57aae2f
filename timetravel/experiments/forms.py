"""The forms that start, continue and compare experiments."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any
from urllib.parse import quote

from django import forms
from django.core import signing
from django.utils.html import format_html

from timetravel import conf
from timetravel.accounts.masking import masked, masks_for
from timetravel.audit.events import Actor
from timetravel.errors import Invalid, TimetravelError
from timetravel.formats import channels
from timetravel.formats.diffs import Change, diff_fields
from timetravel.formats.source_code import masked_code
from timetravel.forms import ExactTextField, Form, line_field
from timetravel.markup import node_path, visible
from timetravel.models import Experiment, Run, Source
from timetravel.reviews.context import StateField
from timetravel.reviews.forms.answers import AnswerForm
from timetravel.reviews.forms.builder import inputs_for
from timetravel.reviews.forms.widgets import Discard, Input, edits_of, parse_json, to_json
from timetravel.reviews.validation import NO_ANSWER
from timetravel.runner.protocol.forks import BlockedCall, BlockedCallChoice, Fork
from timetravel.runs.graphs.setup import GraphSetup, may_set_up

from .actions import MAX_TOGETHER, Variant
from .options import FORK_OPTIONS, ForkOption, ValueType
from .queries import blocked_calls_of, classified_since, questions_of, summary_of
from .validation import END, MAX_NAME, StartingPoint

_SHORT_NUMBER = re.compile(r"-?\d{1,6}(\.\d{1,4})?")
_SALT = "timetravel.variants"
_line_field = partial(line_field, autocomplete="off")
_CODE = {"class": "code", "spellcheck": "false"}
# The options of which a person chooses at most one, by the radio buttons named "route".
_ROUTES = {
    "": ("As it did", "the route from this step is already chosen"),
    "as_node": (
        "As if a node had written the values",
        "follows its edges afresh, and can skip nodes",
    ),
    "goto": ("Down another route", "you choose the next node"),
    "input": ("With new input", "restarts from START"),
}
# The options that `fork.html` places by name. It lists any other under "Running".
_PLACED = (*_ROUTES, "context", "configurable", "stop_before")


class LongForm(Form):
    """A form of a long page, which shows one error at its top. Each message names its input."""

    def require_valid(self) -> dict[str, Any]:
        for name, errors in self.errors.items():
            raise Invalid(str(errors[0]), field=self.add_prefix(name))
        return self.cleaned_data

    def refuse(self, error: TimetravelError) -> None:
        self._refusal = error
        if field := self.fields.get(self.refused_field):
            field.widget.attrs |= {"aria-invalid": "true", "aria-describedby": "error"}

    @property
    def for_page(self) -> dict[str, Any]:
        """What `show` takes for a page with this form."""
        status = self.status if self._refusal else 200
        error = {"error": str(self._refusal or ""), "error_field": self.refused_field}
        return {"form": self, "status": status, **error}


class GraphChoiceForm(Form):
    """The graph that a form was sent with. It is read first: the other inputs depend on it."""

    graph = ExactTextField()


def number_field(label: str, subject: str, *, whole: bool = True, **options: Any) -> forms.Field:
    """A field whose error calls it `subject`. Its range is the action's to check."""
    message = f"{subject} must be a {'whole number' if whole else 'number'}."
    kind = forms.IntegerField if whole else forms.FloatField
    return kind(label=label, error_messages={"invalid": message, "required": message}, **options)


def _explained(label: str, hint: str) -> str:
    return format_html("{} <small>{}</small>", label, hint)


class _NamesField(ExactTextField):
    """A list of names, of which the page takes one."""

    def to_python(self, value: Any) -> Any:
        return [str(value)] if value else []


class _JsonField(ExactTextField):
    def __init__(self, *, label: str, only_objects: bool) -> None:
        rows = 2 if only_objects else 6
        super().__init__(label=label, widget=forms.Textarea(_CODE | {"rows": rows}))
        self.subject, self.only_objects = f"The {label.partition(',')[0].lower()}", only_objects

    def to_python(self, value: Any) -> Any:
        if not (text := super().to_python(value)).strip():
            return {} if self.only_objects else None
        try:
            data = parse_json(text, self.subject, "")
        except Invalid as error:
            raise forms.ValidationError(str(error)) from None
        if self.only_objects and not isinstance(data, dict):
            problem = f'{self.subject} must be a JSON object, such as {{"model": "large"}}.'
            raise forms.ValidationError(problem)
        return data


def option_field(option: ForkOption) -> forms.Field:
    """The form field for a fork option."""
    if option.takes is ValueType.SWITCH:
        return forms.BooleanField(label=option.label, required=False)
    if option.takes is ValueType.NAME:
        return ExactTextField(label=option.label)
    if option.takes is ValueType.NAMES:
        return _NamesField(label=option.label)
    return _JsonField(label=option.label, only_objects=option.takes is not ValueType.JSON)


@dataclass(frozen=True, slots=True)
class FieldEntry:
    """A state field's input. With a reducer, `update` may be passed through that instead."""

    input: Input
    field: StateField
    reduces: bool
    update: str
    data: Mapping[str, Any]

    @property
    def discard(self) -> Discard:
        """What was typed into the box that is not chosen, and so is hidden."""
        name, left = self.field.name, []
        if self.reduces and self.input.touched:
            left = [f"the value that you set for {name}"]
        elif self.field.reducer and not self.reduces and self.update.strip():
            left = [f"what you wrote to pass through the reducer of {name}"]
        return Discard(f"discard.{name}", left, self.data)

    @property
    def update_input(self) -> str:
        hint = "JSON, as a node would return it"
        if self.field.messages:
            hint = "A user's message, or a JSON list of messages"
        own = {"id": f"updates.{quote(self.field.name, safe='')}", "rows": 2, "placeholder": hint}
        return forms.Textarea(_CODE | own).render(f"updates.{self.field.name}", self.update)

    def as_update(self) -> Any:
        name, text = self.field.name, self.update
        if self.field.messages or isinstance(self.field.value, str):
            with suppress(ValueError, RecursionError):
                if isinstance(data := json.loads(text), list | dict | str):
                    return data
            return [{"type": "human", "content": text}] if self.field.messages else text
        return parse_json(text, f"The value for the reducer of {name}", f"updates.{name}")


class StartForm(LongForm):
    """The part of the fork page that applies to all variants, and stays when one is put aside."""

    do = ExactTextField()  # the button: "start", "add" or "drop-N"
    variants = ExactTextField(widget=forms.HiddenInput)
    reason = _line_field(placeholder="What you want to find out")
    repeat = number_field(
        "Number of runs",
        "The number of runs",
        help_text="Several show how much chance matters.",
        widget=forms.NumberInput({"min": 1, "max": MAX_TOGETHER}),
    )
    timeout = number_field(
        "Timeout, in seconds", "The timeout", whole=False, widget=forms.NumberInput({"min": 0})
    )
    step_limit = number_field("Step limit", "The step limit", widget=forms.NumberInput({"min": 1}))

    def __init__(self, data: Mapping[str, Any]) -> None:
        config = conf.current().experiments
        defaults = {"repeat": 1, "timeout": f"{config.timeout:g}", "step_limit": config.step_limit}
        super().__init__(defaults | dict(data.items()))
        self.aside = _read_aside(self["variants"].data or "")

    def arguments(self) -> dict[str, Any]:
        """What `start_variants` takes, apart from the variants and where they start."""
        data = self.require_valid()
        return {name: data[name] for name in ("reason", "repeat", "timeout", "step_limit")}


class ForkForm(LongForm):
    """One variant of a fork. Beside these fields, it has one for each option with a label."""

    name = _line_field(maxlength=MAX_NAME, placeholder="By default, what it changes")
    graph = ExactTextField()
    route = ExactTextField(widget=forms.RadioSelect)
    fault_node = ExactTextField(
        label="Make a node fail", help_text="Its retries and error handlers apply."
    )
    fault = _line_field("With the error", **_CODE)

    def __init__(self, point: StartingPoint, data: Mapping[str, Any]) -> None:
        stored = point.history.stored(point.key)
        assert stored is not None
        last_node = next(iter(stored.summary.get("nodes", ())), "")
        defaults = {"route": "", "as_node": last_node, "fault": "TimeoutError: no answer"}
        super().__init__(defaults | dict(data.items()))
        self.point, self.stored, self.start = point, stored, StartForm(data)
        self.at_input = channels.START in stored.summary.get("next", ())
        self.fields |= {name: option_field(o) for name, o in FORK_OPTIONS.items() if o.label}
        self._offer_nodes()
        self._give_examples()
        fields = list(point.fields.values())
        inputs = inputs_for("edits", fields, data, point.thread.source)
        self.entries = [
            FieldEntry(
                found,
                field,
                bool(field.reducer) and data.get(f"mode.{field.name}") == "reduce",
                data.get(f"updates.{field.name}", "").replace("\r\n", "\n"),
                data,
            )
            for found, field in zip(inputs, fields, strict=True)
        ]

    def _offer_nodes(self) -> None:
        level = self.point.level.get("nodes", ())
        nodes = [(node, visible(node)) for node in level if not node.startswith("__")]
        paths = [("", "No node"), *((path, node_path(path)) for path in self.point.node_paths)]
        menus = {"as_node": nodes, "goto": [*nodes, (END, "END")]}
        for name, choices in (menus | {"stop_before": paths, "fault_node": paths}).items():
            self.fields[name].widget = forms.Select(choices=choices)
        routes = ["", *menus] if nodes and not self.at_input else [""]
        if not self.point.key.ns:
            routes.append("input")
        self.fields["route"].widget.choices = [(r, _explained(*_ROUTES[r])) for r in routes]

    def _give_examples(self) -> None:
        talk = next((name for name, field in self.point.fields.items() if field.messages), "")
        declared = self.point.graph.info.get("context_fields") if self.point.graph else None
        about_context = "This graph declares none."
        if declared:
            about_context = f"Values to change, of {', '.join(declared)}."
        examples: dict[str, tuple[Any, str]] = {
            "context": ({declared[0] if declared else "prompt": "…"}, about_context),
            "configurable": ({"model": "…"}, "The rest are restored from the thread."),
            "input": (
                {talk: [{"role": "user", "content": "…"}]} if talk else {"field": "value"},
                "The graph restarts from START, and keeps the state of this step. The nodes that "
                "were next do not run.",
            ),
        }
        for name, (example, hint) in examples.items():
            self.fields[name].widget.attrs["placeholder"] = to_json(example)
            self.fields[name].help_text = hint

    @property
    def routes(self) -> list[tuple[Any, forms.BoundField | None]]:
        """Each route's radio button, with the field that it needs."""
        radios = ((radio, radio.data["value"]) for radio in self["route"])
        return [(radio, self[name] if name else None) for radio, name in radios]

    @property
    def other_options(self) -> list[tuple[ForkOption, forms.BoundField]]:
        others = (o for name, o in FORK_OPTIONS.items() if o.label and name not in _PLACED)
        return [(option, self[option.name]) for option in others]

    @property
    def unset_entries(self) -> list[FieldEntry]:
        return [entry for entry in self.entries if not entry.field.is_set]

    @property
    def unset_touched(self) -> bool:
        return any(
            entry.input.touched or entry.reduces or entry.update for entry in self.unset_entries
        )

    @property
    def present(self) -> list[str]:
        return [entry.field.name for entry in self.entries if entry.field.is_set]

    @property
    def removed(self) -> list[str]:
        return [name for name in self.present if f"unset.{name}" in self.data]

    def clean(self) -> dict[str, Any]:
        """Keep only the chosen route: the inputs of the others are hidden."""
        data, route = self.cleaned_data, self.cleaned_data["route"]
        for name in _ROUTES.keys() - {route}:
            data.pop(name, None)
            self.errors.pop(name, None)
        if route and route in _ROUTES and not (self[route].data or "").strip():
            what = "Write the new input" if route == "input" else "Choose the node"
            self.add_error(route, f"{what}, or choose another way to go on.")
        return data

    def variant(self) -> Variant:
        """What the form shows. It is named after its changes, unless it was given a name."""
        edits = edits_of(entry.input for entry in self.entries if not entry.reduces)
        data = self.require_valid()
        fork = Fork(
            edits=edits,
            updates={e.field.name: e.as_update() for e in self.entries if e.reduces and e.update},
            unset=self.removed,
            faults={data["fault_node"]: data["fault"]} if data["fault_node"] else {},
            **{name: data[name] for name in FORK_OPTIONS if name in data},
        )
        for name in fork.unset:
            if name in fork.edits or name in fork.updates:
                raise Invalid(f"{name} is both changed and removed. Choose one.")
        return Variant(data["name"].strip() or self._free_name(fork), fork, data["graph"])

    def _free_name(self, fork: Fork) -> str:
        """A name that tells it from the thread's other experiments and from the other variants.

        Names are neither masked nor encrypted, so the only values in one are short numbers.
        """
        thread = self.point.thread
        shown = {} if thread.encrypted else masks_for(thread.source).value(fork.edits)
        edits = [
            f"{name} to {value}" if _SHORT_NUMBER.fullmatch(str(value := shown.get(name))) else name
            for name in fork.edits
        ]
        summary = summary_of(fork.dump() | {"edits": dict.fromkeys(edits)}, otherwise="replay")
        stem = summary[0].upper() + summary[1:90]
        taken = {variant.name for variant in self.start.aside}
        taken.update(thread.experiments.filter(deleted=False).values_list("name", flat=True))
        names = (stem if number == 1 else f"{stem} ({number})" for number in count(1))
        return next(name for name in names if name not in taken)

    def require_all_sent(self) -> None:
        for entry in self.entries:
            entry.discard.require("Choose that way to change it")

    def variants(self) -> list[Variant]:
        """All that are to start. Beside others, the form counts only if something is in it."""
        last, aside = self.variant(), self.start.aside
        blank = last.fork == Fork() and not self.cleaned_data["name"].strip()
        usual = str(self.point.catalog.match(self.point.thread).graph)
        same_graph = last.graph in ("", usual, *(variant.graph for variant in aside))
        return aside if aside and blank and same_graph else [*aside, last]

    def with_aside(self, variants: list[Variant], *, cleared: bool) -> "ForkForm":
        """The form again, with these variants put aside."""
        data = {k: v for k, v in self.data.items() if k in self.start.fields or not cleared}
        listed = [[variant.name, variant.fork.dump(), variant.graph] for variant in variants]
        return ForkForm(self.point, data | {"variants": signing.dumps(listed, salt=_SALT)})


class BlockedCallForm(LongForm):
    """What to do about one blocked call. Its inputs are named `call.KEY` and `result.KEY`."""

    call = forms.ChoiceField(widget=forms.RadioSelect)
    result = ExactTextField(widget=forms.Textarea(_CODE))

    def __init__(self, blocked: BlockedCall, experiment: Experiment, data: Any) -> None:
        super().__init__(data, prefix=blocked.key, initial=_refused(blocked, experiment))
        self.blocked = blocked
        # The recorded result is shown apart, since it is for other arguments.
        self.original = _as_text(blocked, blocked.result, experiment.thread.source)
        real = "its effects happen, and the audit trail names you"
        choices = [
            ("result", _explained("Give it a result", "has no effect")),
            ("run", format_html('Run it for real <small class="bad">{}</small>', real)),
        ]
        if blocked.has_recording:
            hint = "has no effect, but was made for the original's arguments"
            choices.insert(0, ("recorded", _explained("Use the recorded result", hint)))
        _offer(self.fields["call"], choices, f"Choose what to do about {blocked.name}.")
        result, lines = self["result"], (self._typed or self.original).count("\n") + 1
        result.label = "What the tool replies"
        result.field.widget.attrs["rows"] = min(max(lines, 3), 14)
        if blocked.kind == "node":
            what = "What the task" if blocked.cannot_compare else "The fields that the node"
            result.label = f"{what} returns, as JSON"
            result.field.widget.attrs["placeholder"] = '{"field": "value"}'

    def add_prefix(self, field_name: str) -> str:
        return f"{field_name}.{self.prefix}"

    @property
    def _typed(self) -> str:
        return str(self["result"].value() or "").replace("\r\n", "\n")

    @property
    def discard(self) -> Discard:
        left = [f"the result that you wrote for {self.blocked.name}"]
        unsent = self._typed.strip() and self["call"].value() in ("run", "recorded")
        return Discard(self.add_prefix("discard"), left if unsent else [], self.data)

    @property
    def differences(self) -> list[Change]:
        """How its arguments differ from the recorded call's."""
        sides = [self.blocked.recorded, self.blocked.arguments]
        if not all(isinstance(side, dict) for side in sides):
            sides = [{"argument": side} for side in sides]
        return diff_fields(*sides) if self.blocked.recorded is not None else []

    @property
    def introduction(self) -> str:
        """What the page says before its arguments, where no difference can be shown."""
        if self.blocked.cannot_compare:
            return (
                "The original run called it at this point too. A checkpoint does not keep a task's "
                "arguments, so they cannot be compared. Now they are:"
            )
        if not self.blocked.has_recording:
            return "The original run has no result for it. Its arguments:"
        lacking = ", but what it kept does not tell all that the call did"
        but = lacking if self.blocked.kind == "tool" else ""
        return f"The original run made this call too{but}. Its arguments:"

    def choice(self) -> BlockedCallChoice:
        self.discard.require("Choose to give it a result")
        if (action := self.require_valid()["call"]) != "result":
            return BlockedCallChoice(action)
        name, text, where = self.blocked.name, self._typed, self.add_prefix("call")
        if not text.strip():
            nothing = '""' if self.blocked.kind == "tool" else "{}"
            raise Invalid(f"Type the result of {name}, or {nothing} for none.", field=where)
        if self.blocked.kind == "tool":
            return BlockedCallChoice("result", "" if text.strip() == '""' else text)
        return BlockedCallChoice("result", parse_json(text, f"The result of {name}", where))


class NodeClassForm(LongForm):
    """Whether an unclassified node is safe. It is asked once, however many calls are blocked."""

    standing = forms.ChoiceField(widget=forms.RadioSelect)

    def __init__(self, blocked: BlockedCall, code: str, data: Any) -> None:
        super().__init__(data, prefix=blocked.key)
        self.blocked, self.code = blocked, code
        hints = {
            "safe": "it only reads, computes or asks a model, so it really runs",
            "guarded": "it pays, sends or writes, so it takes its recorded result or asks",
        }
        choices = [(name, _explained(name.title(), hint)) for name, hint in hints.items()]
        _offer(self.fields["standing"], choices, f"Say whether {blocked.name} is safe or guarded.")

    def add_prefix(self, field_name: str) -> str:
        return f"class.{self.prefix}"


class WaitingForm(LongForm):
    """All that an experiment waits on: unclassified nodes, blocked calls and questions.

    Somebody who may not classify a node chooses for each of its calls, as if it were guarded.
    """

    run = forms.IntegerField(required=False)  # the one whose outcome the page showed
    do = ExactTextField()  # the button: "continue" or "step"

    def __init__(self, experiment: Experiment, actor: Actor, data: Any = None) -> None:
        super().__init__(data)
        source, blocked = experiment.thread.source, blocked_calls_of(experiment)
        self.classified = classified_since(experiment, blocked)
        unclassified = [call for call in blocked if call.reason == "unclassified"]
        to_ask = {call.name: call for call in unclassified if may_set_up(actor)}
        known = GraphSetup.named(experiment.graph).nodes if to_ask else {}
        self.nodes = [
            NodeClassForm(
                call, masked_code(known[path].code, masks_for(None)) if path in known else "", data
            )
            for path, call in to_ask.items()
            # An answer from a page that is out of date is passed on, to be refused if it differs.
            if path not in self.classified or f"class.{call.key}" in self.data
        ]
        self.calls = [
            BlockedCallForm(call, experiment, data)
            for call in blocked
            if call not in unclassified or call.name not in (*to_ask, *self.classified)
        ]
        self.questions = []
        for key, asked in questions_of(experiment).items():
            node = asked.task.name or ""
            answer = AnswerForm(
                asked.interrupt, self.data, source=source, prefix=f"{key}.", node=node
            )
            self.questions.append((key, asked, answer))

    def choices(self) -> dict[str, BlockedCallChoice]:
        return {form.blocked.key: form.choice() for form in self.calls}

    def classes(self) -> dict[str, str]:
        return {form.blocked.key: form.require_valid()["standing"] for form in self.nodes}

    def answers(self) -> dict[str, Any]:
        """The answers, by interrupt ID. Of several questions, those left alone are asked again."""
        given = {key: form.answer() for key, _, form in self.questions if form.touched}
        return {key: answer for key, answer in given.items() if answer is not NO_ANSWER}


class CompareForm(Form):
    """The branches to compare: `e` are experiments, and `b` the ends of the thread's own."""

    thread = forms.IntegerField(required=False, min_value=0, max_value=2**62)
    e = forms.Field(required=False, widget=forms.MultipleHiddenInput)
    b = forms.Field(required=False, widget=forms.MultipleHiddenInput)
    picked = forms.BooleanField(required=False)  # without it, the usual branches are added

    def clean_e(self) -> list[int]:
        key = forms.IntegerField(min_value=0, max_value=2**62)
        return list(dict.fromkeys(map(key.clean, self.cleaned_data["e"])))


def _offer(field: Any, choices: list[tuple[str, Any]], otherwise: str) -> None:
    field.choices = choices
    # Django formats the second message with "%", which a node's name may have.
    field.error_messages |= {"required": otherwise, "invalid_choice": otherwise.replace("%", "%%")}


def _read_aside(text: str) -> list[Variant]:
    """The variants that were put aside. They are signed, so they have the shape given here."""
    try:
        listed = signing.loads(text, salt=_SALT) if text else []
    except signing.BadSignature:
        problem = "The variants that were put aside cannot be read. Enter them again."
        raise Invalid(problem) from None
    return [Variant(name, Fork(**fork), graph) for name, fork, graph in listed]


def _as_text(call: BlockedCall, result: Any, source: Source) -> str:
    """A result as a person would type it: a tool's reply as it is, and a node's as JSON."""
    if (result := masked(result, source)) is None:
        return ""
    return result if call.kind == "tool" and isinstance(result, str) else to_json(result)


def _refused(call: BlockedCall, experiment: Experiment) -> dict[str, str]:
    """A call's initial data: the result that the last run was given, if it refused to start."""
    run = experiment.run
    choices = run.request.get("verdicts", {}) if run and run.status == Run.Status.REFUSED else {}
    if (given := choices.get(call.key, {})).get("action") != "result":
        return {}
    return {"call": "result", "result": _as_text(call, given["value"], experiment.thread.source)}
