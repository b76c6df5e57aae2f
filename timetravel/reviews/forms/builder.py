"""Chooses the widgets for a value: by its JSON Schema or, where that is silent, by the value."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from timetravel.accounts.masking import masked_field
from timetravel.formats.messages import as_message
from timetravel.formats.schemas import branches, resolve
from timetravel.formats.values import MASK, Typed, Unreadable, one_line, plain, unwrap
from timetravel.markup import visible
from timetravel.models import Source
from timetravel.reviews.context import StateField
from timetravel.reviews.validation import schema_problem

from . import widgets
from .widgets import UNSET, Either, Group, Input, ListRow, Rows, Widget, to_json

MAX_TEXT = 200_000
MAX_WIDGETS = 200
MAX_DEPTH = 6
MAX_NESTED = 8  # Django takes 5,000 form fields, and a nested state field has up to 600
EDITABLE_MESSAGES = 20
Schema = dict[str, Any]

_NULL = {"type": "null"}
_LOCKED = "This value cannot be edited here."
# An input's kind, by the value's class or type, or by the schema's type or format.
_BY_CLASS = {"Decimal": "decimal", "date": "date", "datetime": "datetime"}
_BY_TYPE = {bool: "choice", int: "integer", float: "number", str: "text"}
_BY_SCHEMA = {"boolean": "choice", "integer": "integer", "number": "number", "string": "text"}
_BY_FORMAT = {"date": "date", "date-time": "datetime", "decimal": "decimal"}
# The schema's type or format that a value suggests.
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}
_CLASSES = {"Decimal": "decimal", "date": "date", "datetime": "date-time"}
_NAMES = {
    "string": "Text",
    "number": "A number",
    "integer": "A whole number",
    "boolean": "Yes or no",
    "array": "A list",
    "object": "Details",
    "null": "Nothing (null)",
}
_ANYTHING = [{"type": "string"}, {"type": "number"}, {"type": "boolean"}, {"title": "JSON"}]


def inputs_for(
    prefix: str,
    fields: Iterable[StateField],
    data: widgets.Data,
    source: Source | None,
    may_edit: Callable[[str], bool] = lambda name: True,
) -> list[Input]:
    """A bound input for each state field, showing its masked value. Read them with `edits_of`."""
    inputs, nested = [], 0
    for stored in fields:
        shown = replace(stored, value=masked_field(stored.name, stored.value, source))
        found = input_for(prefix, shown if stored.is_set else stored)
        if not may_edit(stored.name):
            found = Input(name=found.name, label=found.label, kind="locked", state=found.state)
        elif found.kind == "json" and not stored.messages and nested < MAX_NESTED:
            value = shown.value if stored.is_set else UNSET
            tree = widget_for(f"{found.name}.in", stored.schema, value, label=stored.name)
            if isinstance(tree, Group | Rows | Either):
                found.tree, nested = tree, nested + 1
        found.bind(data)
        inputs.append(found)
    return inputs


def input_for(prefix: str, state: StateField) -> Input:
    """The input for a whole state field. Left alone, its value is UNSET."""
    name = f"{prefix}.{state.name}"
    if state.messages and state.value and all(map(as_message, state.value)):
        parts = _message_inputs(name, state)
        return widgets.MessagesInput(name=name, label=state.name, state=state, parts=parts)
    return _input(name, state)


def widget_for(name: str, schema: Any, value: Any = UNSET, *, label: str = "") -> Widget | None:
    """The tree for a value of a schema, or None if it would be too large to use."""
    for depth in (MAX_DEPTH, 3):  # a recursive schema is cut off sooner
        try:
            return _Builder(schema, depth).build(name, label, schema, value, True, 0)
        except _TooLarge:
            continue
    return None


class _TooLarge(Exception):
    pass


class _Builder:
    def __init__(self, root: Any, max_depth: int) -> None:
        self.root, self.max_depth, self.left = root, max_depth, MAX_WIDGETS

    def build(
        self, name: str, label: str, schema: Any, value: Any, required: bool, depth: int
    ) -> Widget:
        self.left -= 1
        if self.left < 0:
            raise _TooLarge
        own, options = resolve(schema, self.root), branches(schema, self.root)
        common: dict[str, Any] = {"name": name, "label": label, "required": required}
        common |= {"initial": value if value is UNSET else plain(value), "hint": _hint(own)}
        real = _merged([option for option in options if option.get("type") != "null"])
        nullable, has_value = any(o.get("type") == "null" for o in options), _is_set(value)
        common["fallback"] = own.get("default", None if nullable else UNSET)
        if not real:
            return replace(Widget(**common), fallback=None)
        if len(real) == 1 and not _says_anything(real[0]):
            real = [_like(value)] if has_value else _ANYTHING
        nested = real[0].get("type") in ("object", "array")
        if len(real) > 1 or (nullable and has_value and nested):
            return self._either(common, [*real, _NULL] if nullable else real, value, depth)
        return self._one(common, real[0], value, nullable, depth)

    def _one(
        self, common: dict[str, Any], schema: Schema, value: Any, nullable: bool, depth: int
    ) -> Widget:
        inner, deeper = unwrap(value), depth < self.max_depth
        if schema.get("type") == "null" or ("const" in schema and not _is_set(value)):
            return replace(Widget(**common), fallback=schema.get("const"))
        is_object = schema.get("type") == "object" or "properties" in schema
        is_list = schema.get("type") == "array" and "prefixItems" not in schema
        if deeper and is_list and (isinstance(inner, list) or not _is_set(value)):
            return self._rows(common, schema, inner if isinstance(inner, list) else [], depth)
        fits = deeper and is_object and (isinstance(inner, dict) or not _is_set(value))
        if fits and (parts := self._parts(common["name"], schema, inner, depth)):
            return Group(**common, parts=parts)
        return _nested_input(common, schema, value, nullable)

    def _parts(self, name: str, schema: Schema, value: Any, depth: int) -> dict[str, Widget]:
        declared, needed = schema.get("properties"), schema.get("required")
        declared = declared if isinstance(declared, dict) else {}
        present = value if isinstance(value, dict) else {}
        if not all(isinstance(key, str) for key in present):
            return {}
        return {
            key: self.build(
                f"{name}.{quote(key.encode(errors='replace'), safe='').replace('.', '%2E')}",
                key,
                declared.get(key, schema.get("additionalProperties")),
                present.get(key, UNSET),
                (isinstance(needed, list) and key in needed) or (key in present and not declared),
                depth + 1,
            )
            for key in declared | present
        }

    def _rows(self, common: dict[str, Any], schema: Schema, present: list[Any], depth: int) -> Rows:
        name, item = common["name"], schema.get("items")
        like = item if item or not present else _like(present[0], deep=True)
        label = f"An item of {common['label'] or 'the list'}"

        def make(number: str) -> Widget:
            builder = _Builder(self.root, self.max_depth)
            return builder.build(f"{name}.{number}", label, like, UNSET, True, depth + 1)

        token = f"__new{depth}__"
        rows = [
            ListRow(self.build(f"{name}.{at}", f"Item {at + 1}", item, value, True, depth + 1))
            for at, value in enumerate(present)
        ]
        blank = self.build(f"{name}.n{token}", label, like, UNSET, True, depth + 1)
        return Rows(**common, rows=rows, make=make, token=token, blank=ListRow(blank, new=True))

    def _either(
        self, common: dict[str, Any], options: list[Schema], value: Any, depth: int
    ) -> Either:
        fitting = (at for at, option in enumerate(options) if self._fits(option, value))
        first = next(fitting, None) if _is_set(value) else None
        built = []
        for at, option in enumerate(options):
            present = value if at == first else UNSET
            own = {"name": f"{common['name']}.as{at}", "label": common["label"], "required": True}
            own["initial"] = present if present is UNSET else plain(present)
            built.append((self._title(option), self._one(own, option, present, False, depth + 1)))
        return Either(**common, options=built, first=first)

    def _fits(self, option: Schema, value: Any) -> bool:
        shared = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        return not schema_problem(option | shared, plain(value))

    def _title(self, option: Schema) -> str:
        """A tag such as {"type": {"const": "refund"}} names a branch best."""
        declared = option.get("properties")
        declared = declared if isinstance(declared, dict) else {}
        parts = [resolve(part, self.root) for part in declared.values()]
        tags = [part["const"] for part in (option, *parts) if "const" in part]
        if tags:
            return one_line(tags[0], 60).replace("_", " ")
        return str(option.get("title") or _NAMES.get(str(option.get("type")), "Another value"))


def _is_set(value: Any) -> bool:
    return value is not UNSET and value is not None


def _says_anything(schema: Schema) -> bool:
    return bool(schema.keys() & {"type", "enum", "const", "properties"})


def _merged(options: list[Schema]) -> list[Schema]:
    """Alternatives that a person sees as one: a set of constants, or pydantic's Decimal."""
    if len(options) > 1 and all("const" in o or isinstance(o.get("enum"), list) for o in options):
        return [{"enum": [item for o in options for item in o.get("enum", [o.get("const")])]}]
    if [option.get("type") for option in options] == ["number", "string"]:
        return [{"type": "string", "format": "decimal", "or_number": True}]
    return options


def _like(value: Any, *, deep: bool = False) -> Schema:
    """The schema that a value suggests."""
    if isinstance(value, Typed) and value.name in _CLASSES:
        return {"type": "string", "format": _CLASSES[value.name]}
    inner = unwrap(value)
    if isinstance(inner, dict):
        parts = {str(key): _like(item, deep=True) for key, item in inner.items() if deep}
        return {"type": "object", "properties": parts}
    if isinstance(inner, list):
        return {"type": "array"} | ({"items": _like(inner[0], deep=True)} if deep and inner else {})
    return {"type": _TYPES[type(inner)], "guessed": True} if type(inner) in _TYPES else {}


def _hint(schema: Schema) -> str:
    parts = [str(schema.get("description") or "")[:500]]
    if schema.get("default") is not None:
        parts.append(f"If left blank: {one_line(schema['default'], 60)}.")
    return " ".join(filter(None, parts))


def _nested_input(common: dict[str, Any], schema: Schema, value: Any, nullable: bool) -> Input:
    """The input for one part of a larger value."""
    present = None if value is UNSET else value
    own: Schema = {name: schema[name] for name in ("type", "const") if name in schema}
    own |= {"enum": schema["enum"]} if isinstance(schema.get("enum"), list) else {}
    declared = {"anyOf": [own, _NULL] if nullable else [own]}
    label = common["label"] or "The answer"
    found = _input(common["name"], StateField(label, value is not UNSET, present, declared))
    hint = common.get("hint") or (_LOCKED if found.locked else "")
    found = replace(found, **common, nested=True)
    found.label, found.hint = label, hint
    if found.kind in ("text", "number", "integer") and str(schema.get("format")) in _BY_FORMAT:
        either = schema.get("or_number") and not isinstance(present, str)
        found.kind = "exact" if either else _BY_FORMAT[schema["format"]]
    elif found.kind in ("integer", "number") and schema.get("guessed") and type(value) is not float:
        found.kind = "numeric"  # a model writes 10 for a price, which may well become 7.5
    if nullable and value is UNSET and not (found.required and found.fallback is None):
        found.tick_label = "Set to null"
    return found


def _input(name: str, state: StateField) -> Input:
    value, alternatives = plain(state.value), _alternatives(state.schema)
    typed = [part for part in alternatives if part.get("type") != "null"]
    kind = _kind(state, typed)
    text = value if isinstance(value, str) and kind not in ("json", "choice") else to_json(value)
    common: dict[str, Any] = {"name": name, "label": state.name, "state": state}
    if value == MASK:  # whatever was typed over it might not be of its type
        return Input(**common, kind="locked", hint="This value is masked.")
    if isinstance(state.value, Unreadable) or len(text) > MAX_TEXT:
        return Input(**common, kind="locked", hint=_LOCKED)
    found = Input(
        **common, kind=kind, initial_text="" if value is None else text, empty=value is None
    )
    if value is not None and kind != "json" and len(typed) < len(alternatives):
        found.tick_label = "Set to null"
    if kind == "choice":
        listed = [item for part in typed for item in part.get("enum", [part.get("const")])]
        enumerated = any("enum" in part or "const" in part for part in typed)
        items = listed if enumerated else [True, False]
        labels = {to_json(item): _option_label(item) for item in items}
        found.options = list(({found.initial_text: found.initial_text} | labels).items())
    return found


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
    return _BY_CLASS.get(state.type.removesuffix(" | None")) or declared or "json"


def _option_label(item: Any) -> str:
    if isinstance(item, bool):
        return "yes" if item else "no"
    return item if isinstance(item, str) else to_json(item)


def _message_inputs(name: str, state: StateField) -> list[Input]:
    parts = []
    for index, item in list(enumerate(state.value))[-EDITABLE_MESSAGES:]:
        message = as_message(item)
        assert message is not None
        part = input_for(name, StateField(f"{index}.{message.id or ''}", True, message.content))
        part.label, part.tick_label = f"{message.role} message {index}", "Remove"
        parts.append(part)
    return parts
