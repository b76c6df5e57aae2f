"""The fork page's form, kept as typed until it is accepted."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.core import signing

from timetravel import conf
from timetravel.errors import Invalid
from timetravel.experiments.checking import StartingPoint
from timetravel.experiments.describing import summary_of
from timetravel.experiments.starting import Variant
from timetravel.graphs.forks import Fork
from timetravel.reviews.situation import Field
from timetravel.web.desk.discards import Discard
from timetravel.web.desk.fields import inputs_for
from timetravel.web.inputs import UNTOUCHED, Input, parse_json

_SALT = "timetravel.variants"
# What holds for all variants, and so stays in the form when one is put aside.
_SHARED = ("reason", "repeat", "timeout", "step_limit")


@dataclass(frozen=True, slots=True)
class Entry:
    """A state field's input. With a reducer, `update` may be passed through that instead."""

    input: Input
    field: Field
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
            Entry(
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
    def unset(self) -> list[Entry]:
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
        edits = {e.field.name: e.input.value() for e in self.entries if not e.reduces}
        if self.route == "input" and not self._text("input").strip():
            raise Invalid("Write the new input, or choose another way to go on.", field="input")
        fork = Fork(
            edits={name: value for name, value in edits.items() if value is not UNTOUCHED},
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
