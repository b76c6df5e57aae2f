"""The fork page's form, kept as typed until it is accepted."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.core import signing

from timetravel import conf
from timetravel.accounts.masking import masked, masks_for
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.formats.diffs import Change, diff_fields
from timetravel.models import Run, Source
from timetravel.models.experiments import Experiment
from timetravel.reviews.context import StateField
from timetravel.reviews.forms.answers import answer_form
from timetravel.reviews.forms.builder import inputs_for
from timetravel.reviews.forms.widgets import Discard, Input, edits_of, parse_json, to_json
from timetravel.reviews.validation import NO_ANSWER
from timetravel.runner.protocol.forks import BlockedCall, BlockedCallChoice, Fork
from timetravel.runner.protocol.setup import masked_code
from timetravel.runs.graphs.setup import GraphSetup, may_set_up

from .actions import Variant
from .queries import blocked_calls_of, classified_since, questions_of, summary_of
from .validation import StartingPoint

_SALT = "timetravel.variants"
# What holds for all variants, and so stays in the form when one is put aside.
_SHARED = ("reason", "repeat", "timeout", "step_limit")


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

    def as_update(self) -> Any:
        name, text = self.field.name, self.update
        if self.field.messages or isinstance(self.field.value, str):
            with suppress(ValueError, RecursionError):
                if isinstance(data := json.loads(text), list | dict | str):
                    return data
            return [{"type": "human", "content": text}] if self.field.messages else text
        return parse_json(text, f"The value for the reducer of {name}", f"updates.{name}")


class ForkForm:
    def __init__(self, point: StartingPoint, data: Mapping[str, Any]) -> None:
        config = conf.current().experiments
        defaults = {
            "repeat": "1",
            "fault": "TimeoutError: no answer",
            "timeout": f"{config.timeout:g}",
            "step_limit": config.step_limit,
        }
        self.point, self.data = point, defaults | {name: data[name] for name in data}
        fields = list(point.fields.values())
        inputs = inputs_for("edits", fields, data, point.thread.source)
        self.entries = [
            FieldEntry(
                found,
                field,
                bool(field.reducer) and data.get(f"mode.{field.name}") == "reduce",
                self._text(f"updates.{field.name}"),
                data,
            )
            for found, field in zip(inputs, fields, strict=True)
        ]
        self.aside = _read_aside(self._text("variants"))

    def _text(self, name: str) -> str:
        return str(self.data.get(name, "")).replace("\r\n", "\n")

    @property
    def unset(self) -> list[FieldEntry]:
        return [entry for entry in self.entries if not entry.field.is_set]

    @property
    def unset_touched(self) -> bool:
        return any(entry.input.touched or entry.reduces or entry.update for entry in self.unset)

    @property
    def present(self) -> list[str]:
        return [entry.field.name for entry in self.entries if entry.field.is_set]

    @property
    def removed(self) -> list[str]:
        return [name for name in self.present if f"unset.{name}" in self.data]

    @property
    def route(self) -> str:
        return self._text("route")

    def variant(self) -> Variant:
        """What the form now shows. It is named after its changes, unless it was given a name."""
        edits = edits_of(entry.input for entry in self.entries if not entry.reduces)
        if self.route == "input" and not self._text("input").strip():
            raise Invalid("Write the new input, or choose another way to go on.", field="input")
        fork = Fork(
            edits=edits,
            updates={e.field.name: e.as_update() for e in self.entries if e.reduces and e.update},
            unset=self.removed,
            as_node=self._text("as_node") if self.route == "as_node" else "",
            goto=[self._text("goto")] if self.route == "goto" else [],
            input=self._json("input", "The new input") if self.route == "input" else None,
            context=self._object("context", "The context"),
            configurable=self._object("configurable", "The configurable values"),
            stop_before=[self._text("stop_before")] * bool(self._text("stop_before")),
            stepwise="stepwise" in self.data,
            reuse_recorded="reuse_recorded" in self.data,
            faults={node: self._text("fault")} if (node := self._text("fault_node")) else {},
        )
        for name in fork.unset:
            if name in fork.edits or name in fork.updates:
                raise Invalid(f"{name} is both changed and removed. Choose one.")
        summary = summary_of(fork.dump(), otherwise="replay")
        name = self._text("name").strip() or summary[0].upper() + summary[1:100]
        return Variant(name, fork, self._text("graph"))

    def require_all_sent(self) -> None:
        for entry in self.entries:
            entry.discard.require("Choose that way to change it")

    def variants(self) -> list[Variant]:
        """Once some are put aside, the form counts as one more only if something is in it."""
        last = self.variant()
        blank = last.fork == Fork() and not self._text("name").strip()
        usual = str(self.point.catalog.match(self.point.thread).graph)
        same_graph = last.graph in ("", usual, *(variant.graph for variant in self.aside))
        return self.aside if self.aside and blank and same_graph else [*self.aside, last]

    def options(self) -> dict[str, Any]:
        return {
            "reason": self._text("reason"),
            "repeat": self._number("repeat", int, "The number of runs"),
            "timeout": self._number("timeout", float, "The timeout"),
            "step_limit": self._number("step_limit", int, "The step limit"),
            "idempotency_key": self._identity(),
        }

    def _identity(self) -> str:
        """The same for a double click, but not for a form that was gone back to and changed."""
        typed = sorted((name, str(value)) for name, value in self.data.items())
        return json.dumps(typed) if self._text("submission") else ""

    def with_aside(self, variants: list[Variant], *, cleared: bool) -> "ForkForm":
        data = {k: v for k, v in self.data.items() if k in _SHARED or not cleared}
        listed = [[variant.name, variant.fork.dump(), variant.graph] for variant in variants]
        return ForkForm(self.point, data | {"variants": signing.dumps(listed, salt=_SALT)})

    def _json(self, name: str, label: str) -> Any:
        return parse_json(self._text(name), label, name)

    def _object(self, name: str, label: str) -> dict[str, Any]:
        value = self._json(name, label) if self._text(name).strip() else {}
        if not isinstance(value, dict):
            raise Invalid(
                f'{label} must be a JSON object, such as {{"model": "large"}}.', field=name
            )
        return value

    def _number(self, name: str, kind: type, label: str) -> Any:
        try:
            return kind(self._text(name))
        except ValueError:
            raise Invalid(
                f"{label} must be a{' whole' * (kind is int)} number.", field=name
            ) from None


def _read_aside(text: str) -> list[Variant]:
    """Signed, so that it has the shape that this form gave it."""
    try:
        listed = signing.loads(text, salt=_SALT) if text else []
    except signing.BadSignature:
        raise Invalid(
            "The variants that were put aside cannot be read. Enter them again."
        ) from None
    return [Variant(name, Fork(**fork), graph) for name, fork, graph in listed]


# MERGED: The form for what an experiment waits on: its questions, or its held calls.


@dataclass(frozen=True, slots=True)
class BlockedCallForm:
    hold: BlockedCall
    action: str
    result: str
    original: str  # the recorded result, which is shown apart since it is for other arguments
    data: Mapping[str, Any]

    @property
    def discard(self) -> Discard:
        written = bool(self.result.strip())
        left = [f"the result that you wrote for {self.hold.name}"]
        unsent = written and self.action in ("run", "recorded")
        return Discard(f"discard.{self.hold.key}", left if unsent else [], self.data)

    @property
    def name(self) -> str:
        return f"call.{self.hold.key}"

    @property
    def rows(self) -> int:
        return min(max((self.result or self.original).count("\n") + 1, 3), 14)

    @property
    def differences(self) -> list[Change]:
        sides = [self.hold.recorded, self.hold.arguments]
        if not all(isinstance(side, dict) for side in sides):
            sides = [{"argument": side} for side in sides]
        return diff_fields(*sides) if self.hold.recorded is not None else []

    def verdict(self) -> BlockedCallChoice:
        self.discard.require("Choose to give it a result")
        if self.action == "run":
            return BlockedCallChoice("run")
        if self.action == "recorded":
            return BlockedCallChoice("recorded")
        if self.action != "result":
            raise Invalid(f"Choose what to do about {self.hold.name}.", field=self.name)
        if not self.result.strip():
            nothing = '""' if self.hold.kind == "tool" else "{}"
            raise Invalid(
                f"Type the result of {self.hold.name}, or {nothing} for none.", field=self.name
            )
        if self.hold.kind == "tool":
            return BlockedCallChoice("result", "" if self.result.strip() == '""' else self.result)
        label = f"The result of {self.hold.name}"
        return BlockedCallChoice("result", parse_json(self.result, label, self.name))


@dataclass(frozen=True, slots=True)
class NodeForm:
    """The question about an unclassified node. It is asked once, however many calls are held."""

    hold: BlockedCall
    code: str
    chosen: str

    @property
    def name(self) -> str:
        return f"class.{self.hold.key}"


def _as_text(hold: BlockedCall, result: Any, source: Source) -> str:
    """A result as a person would type it: a tool's reply as it is, and a node's as JSON."""
    if (result := masked(result, source)) is None:
        return ""
    return result if hold.kind == "tool" and isinstance(result, str) else to_json(result)


def _refused_results(experiment: Experiment, holds: list[BlockedCall]) -> dict[str, str]:
    """The form's data for the results that the last run was given, if it refused to start."""
    run, data = experiment.run, dict[str, str]()
    given = run.request.get("verdicts", {}) if run and run.status == Run.Status.REFUSED else {}
    for hold in holds:
        if given.get(hold.key, {}).get("action") == "result":
            text = _as_text(hold, given[hold.key]["value"], experiment.thread.source)
            data |= {f"call.{hold.key}": "result", f"result.{hold.key}": text}
    return data


class WaitingForm:
    """Somebody who may not classify a node settles each of its calls, as if it were guarded."""

    def __init__(self, experiment: Experiment, data: Mapping[str, Any], actor: Actor) -> None:
        source, holds = experiment.thread.source, blocked_calls_of(experiment)
        self.answered = classified_since(experiment, holds)
        calls = data or _refused_results(experiment, holds)
        unclassified = [hold for hold in holds if hold.reason == "unclassified"]
        to_ask = {hold.name: hold for hold in unclassified if may_set_up(actor)}
        known = GraphSetup.named(experiment.graph).nodes if to_ask else {}
        self.nodes = [
            NodeForm(
                hold,
                masked_code(known[path].code, masks_for(None)) if path in known else "",
                data.get(f"class.{hold.key}", ""),
            )
            for path, hold in to_ask.items()
            # An answer from a page that is out of date is passed on, to be refused if it differs.
            if path not in self.answered or f"class.{hold.key}" in data
        ]
        self.holds = [
            BlockedCallForm(
                hold,
                calls.get(f"call.{hold.key}", ""),
                calls.get(f"result.{hold.key}", "").replace("\r\n", "\n"),
                _as_text(hold, hold.result, source),
                data,
            )
            for hold in holds
            if hold not in unclassified or hold.name not in (*to_ask, *self.answered)
        ]
        self.questions = [
            (
                key,
                asked,
                answer_form(
                    asked.interrupt,
                    data,
                    source=source,
                    prefix=f"{key}.",
                    node=asked.task.name or "",
                ),
            )
            for key, asked in questions_of(experiment).items()
        ]

    def verdicts(self) -> dict[str, BlockedCallChoice]:
        return {form.hold.key: form.verdict() for form in self.holds}

    def classes(self) -> dict[str, str]:
        for form in self.nodes:
            if form.chosen not in ("safe", "guarded"):
                raise Invalid(f"Say whether {form.hold.name} is safe or guarded.", field=form.name)
        return {form.hold.key: form.chosen for form in self.nodes}

    def answers(self) -> dict[str, Any]:
        """Of several questions, those left alone are asked again."""
        given = {key: form.answer() for key, _, form in self.questions if form.touched}
        return {key: answer for key, answer in given.items() if answer is not NO_ANSWER}
