"""Form inputs that keep a field's type: the text to show for a value, and the value for a text."""

import datetime as dt
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import xxhash

from timetravel.errors import Invalid
from timetravel.formats.english import counted
from timetravel.formats.json_input import exact_float
from timetravel.formats.messages import as_message
from timetravel.formats.values import MASK, Typed, Unreadable, one_line, plain
from timetravel.markup import visible
from timetravel.reviews.context import StateField

UNTOUCHED: Any = object()
MAX_TEXT = 200_000
EDITABLE_MESSAGES = 20
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_BY_CLASS = {"Decimal": "decimal", "date": "date", "datetime": "datetime"}
_BY_TYPE = {bool: "choice", int: "integer", float: "number", str: "text"}
_BY_SCHEMA = {"boolean": "choice", "integer": "integer", "number": "number", "string": "text"}
_LABELS = {
    "exact": "decimal",
    "numeric": "number",
    "integer": "whole number",
    "choice": "",
    "locked": "",
    "json": "",
}
_HINTS = {
    "integer": "a whole number, such as 12",
    "number": "a number with a point and no separators, such as 1250.5",
    "numeric": "a number with a point and no separators, such as 1250.5",
    "exact": "a number with a point and no separators, such as 1250.50",
    "decimal": "a number with a point and no separators, such as 1250.50",
    "date": "a date, such as 2026-03-31",
    "datetime": "a date and time, such as 2026-03-31T14:30:00+00:00",
}


def parse_json(text: str, label: str, where: str) -> Any:
    try:
        return json.loads(text, parse_float=exact_float)
    except Invalid as error:
        raise Invalid(f"{label}: {error}", field=where) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Invalid(f"{label} is not valid JSON: {error.msg} at {place}.", field=where) from None
    except (ValueError, RecursionError):
        raise Invalid(f"{label} is too long a number or too deeply nested.", field=where) from None


def to_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return visible(text if len(text) < 60 else json.dumps(value, ensure_ascii=False, indent=2))


def _fingerprint(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))


class Tree(Protocol):
    @property
    def touched(self) -> bool: ...
    def bind(self, data: Mapping[str, Any]) -> None: ...
    def value(self) -> Any: ...


@dataclass(slots=True)
class Input:
    """`was` goes into the form, so that "untouched" still holds if a colleague edits meanwhile."""

    name: str
    label: str
    kind: str
    initial: str = ""
    options: list[tuple[str, str]] = field(default_factory=list)
    empty: bool = False  # unset or null, so leaving it blank changes nothing
    tick_label: str = ""  # the checkbox beside it: set to null, or remove
    text: str = ""
    ticked: bool = False
    parts: list["Input"] = field(default_factory=list)
    field: StateField | None = None
    hint: str = ""
    nested: bool = False  # a part of a larger value
    optional: bool = False
    tree: Tree | None = (
        None  # the same value part by part, for those who would rather not type JSON
    )

    @property
    def was(self) -> str:
        return _fingerprint(self.initial)

    @property
    def rows(self) -> int:
        return min(14, sum(len(line) // 60 + 1 for line in self.text.split("\n")))

    @property
    def touched(self) -> bool:
        return self.ticked or self.retyped or any(part.touched for part in self._inner)

    @property
    def retyped(self) -> bool:
        return self.text != self.initial

    @property
    def _inner(self) -> list[Tree]:
        return [*self.parts, *([self.tree] if self.tree else [])]

    @property
    def type_label(self) -> str:
        declared = self.field.type if self.field else ""
        if self.kind == "choice" and declared.startswith("Literal["):
            return "one of a list"  # the list itself is beside it
        return declared or _LABELS.get(self.kind, self.kind)

    @property
    def summary(self) -> str:
        value = plain(self.field.value) if self.field else None
        if isinstance(value, list):
            return counted(len(value), "item")
        return one_line(", ".join(value) or "Empty", 70) if isinstance(value, dict) else "Set it"

    def as_typed(self) -> Any:
        try:
            return self.value() if self.tree else self.text
        except Invalid:
            return self.text

    def bind(self, data: Mapping[str, Any]) -> None:
        text = data.get(self.name, self.initial).replace("\r\n", "\n")
        same = _fingerprint(text) == data.get(f"was.{self.name}")
        self.text = self.initial if same else text
        self.ticked = bool(self.tick_label and data.get(f"tick.{self.name}"))
        for part in self._inner:
            part.bind(data)

    def value(self) -> Any:
        if not self.touched or self.kind == "locked":
            return UNTOUCHED
        if self.kind == "messages":
            return self._messages()
        if self.ticked:
            return None
        if self.tree and self.tree.touched:
            if self.retyped:
                raise Invalid(
                    f"{self.label} was changed both as JSON and above it.", field=self.name
                )
            return self.tree.value()
        text = self.text.strip()
        if self.kind == "text":
            return self.text
        if not text and self.empty:
            return UNTOUCHED
        if self.kind in ("json", "choice"):
            return parse_json(text, self.label, self.name)
        try:
            return _parse(self.kind, text)
        except Invalid as error:
            raise Invalid(f"{self.label}: {error}", field=self.name) from None
        except ValueError:
            raise Invalid(f"{self.label} must be {_HINTS[self.kind]}.", field=self.name) from None

    def _messages(self) -> list[Any]:
        assert self.field is not None
        messages = plain(self.field.value)
        kept = messages[: len(messages) - len(self.parts)]
        for message, part in zip(messages[len(kept) :], self.parts, strict=True):
            if not part.ticked:
                content = part.value()
                kept.append(message if content is UNTOUCHED else message | {"content": content})
        return list(kept)


def _parse(kind: str, text: str) -> Any:
    """BodySerializer, because "1,250" is a thousand times more in one country than in another."""
    if kind == "date":
        return dt.date.fromisoformat(text).isoformat()
    if kind == "datetime":
        return dt.datetime.fromisoformat(text).isoformat()
    if not _NUMBER.fullmatch(text):
        raise ValueError(text)
    if kind == "exact":  # a Decimal, or a number or text: as a number only if that loses nothing
        number = int(text) if text.lstrip("+-").isdigit() else float(text)
        return number if repr(number) == text else text
    if kind == "numeric":
        kind = "integer" if text.lstrip("+-").isdigit() else "number"
    return int(text) if kind == "integer" else exact_float(text) if kind == "number" else text


def _alternatives(schema: Any) -> list[dict[str, Any]]:
    if not schema:
        return []
    definitions = schema.get("$defs", {})
    return [
        definitions.get(part["$ref"].rpartition("/")[2], {}) if "$ref" in part else part
        for part in schema.get("anyOf", [schema])
    ]


def _kind(state: StateField, typed: list[dict[str, Any]]) -> str:
    value = state.value
    if typed and all("enum" in part or "const" in part for part in typed):
        return "choice"
    if isinstance(value, Typed):
        return _BY_CLASS.get(value.name) or _kind(replace(state, value=plain(value)), typed)
    if isinstance(value, str) and (visible(value) != value or "\r" in value):
        return "json"  # a text box would quietly drop or alter these characters
    declared = _BY_SCHEMA.get(str(typed[0].get("type"))) if len(typed) == 1 else None
    if value is not None:
        found = _BY_TYPE.get(type(value), "json")
        return "number" if (found, declared) == ("integer", "number") else found
    if state.type.removesuffix(" | None") in _BY_CLASS:
        return _BY_CLASS[state.type.removesuffix(" | None")]
    return declared or "json"


def input_for(prefix: str, state: StateField) -> Input:
    name, value = f"{prefix}.{state.name}", plain(state.value)
    if state.messages and state.value and all(map(as_message, state.value)):
        return Input(name, state.name, "messages", parts=_message_inputs(name, state), field=state)
    alternatives = _alternatives(state.schema)
    typed = [part for part in alternatives if part.get("type") != "null"]
    kind = _kind(state, typed)
    initial = value if isinstance(value, str) and kind not in ("json", "choice") else to_json(value)
    if value == MASK:  # whatever was typed over it might not be of its type
        return Input(name, state.name, "locked", field=state, hint="This value is masked.")
    if isinstance(state.value, Unreadable) or len(initial) > MAX_TEXT:
        return Input(name, state.name, "locked", field=state)
    found = Input(name, state.name, kind, "" if value is None else initial, field=state)
    found.text, found.empty = found.initial, value is None
    if value is not None and kind != "json" and len(typed) < len(alternatives):
        found.tick_label = "Set to null"
    if kind == "choice":
        listed = [item for part in typed for item in part.get("enum", [part.get("const")])]
        enumerated = any("enum" in part or "const" in part for part in typed)
        labels = {
            to_json(item): _option(item) for item in (listed if enumerated else [True, False])
        }
        found.options = list(({found.initial: found.initial} | labels).items())
    return found


def _option(item: Any) -> str:
    return (
        item
        if isinstance(item, str)
        else {"true": "yes", "false": "no"}.get(text := to_json(item), text)
    )


def _message_inputs(name: str, state: StateField) -> list[Input]:
    parts = []
    for index, item in list(enumerate(state.value))[-EDITABLE_MESSAGES:]:
        message = as_message(item)
        assert message is not None
        part = input_for(name, StateField(f"{index}.{message.id or ''}", True, message.content))
        part.label, part.tick_label = f"{message.role} message {index}", "Remove"
        parts.append(part)
    return parts
