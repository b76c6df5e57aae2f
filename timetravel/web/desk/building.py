"""Choosing widgets from a JSON Schema or, where that is silent, from the value itself."""

from dataclasses import replace
from typing import Any
from urllib.parse import quote

from timetravel.formats.schemas import branches, resolve
from timetravel.formats.values import Typed, one_line, plain, unwrap
from timetravel.reviews.checking import schema_problem
from timetravel.reviews.situation import Field
from timetravel.web.inputs import input_for

from .widgets import UNSET, Either, Group, Leaf, Row, Rows, Widget

MAX_WIDGETS = 200
MAX_DEPTH = 6
Schema = dict[str, Any]
_FORMATS = {"date": "date", "date-time": "datetime", "decimal": "decimal"}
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


class _TooLarge(Exception):
    pass


def widget_for(name: str, schema: Any, value: Any = UNSET, *, label: str = "") -> Widget | None:
    """None if the form would be too large to use. A recursive schema is cut off sooner."""
    for depth in (MAX_DEPTH, 3):
        try:
            return _Builder(schema, depth).build(name, label, schema, value, True, 0)
        except _TooLarge:
            continue
    return None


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
            return self._either(common, real + [{"type": "null"}] * nullable, value, depth)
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
        return _leaf(common, schema, value, nullable)

    def _parts(self, name: str, schema: Schema, value: Any, depth: int) -> dict[str, Widget]:
        declared, needed = schema.get("properties"), schema.get("required")
        declared = declared if isinstance(declared, dict) else {}
        held = value if isinstance(value, dict) else {}
        if not all(isinstance(key, str) for key in held):
            return {}
        return {
            key: self.build(
                f"{name}.{quote(key.encode(errors='replace'), safe='').replace('.', '%2E')}",
                key,
                declared.get(key, schema.get("additionalProperties")),
                held.get(key, UNSET),
                (isinstance(needed, list) and key in needed) or (key in held and not declared),
                depth + 1,
            )
            for key in declared | held
        }

    def _rows(self, common: dict[str, Any], schema: Schema, held: list[Any], depth: int) -> Rows:
        name, item = common["name"], schema.get("items")
        like = item if item or not held else _like(held[0], deep=True)
        label = f"An item of {common['label'] or 'the list'}"

        def make(number: str) -> Widget:
            builder = _Builder(self.root, self.max_depth)
            return builder.build(f"{name}.{number}", label, like, UNSET, True, depth + 1)

        token = f"__new{depth}__"
        rows = [
            Row(self.build(f"{name}.{at}", f"Item {at + 1}", item, value, True, depth + 1))
            for at, value in enumerate(held)
        ]
        blank = self.build(f"{name}.n{token}", label, like, UNSET, True, depth + 1)
        return Rows(**common, rows=rows, make=make, token=token, blank=Row(blank, new=True))

    def _either(
        self, common: dict[str, Any], options: list[Schema], value: Any, depth: int
    ) -> Either:
        fitting = (at for at, option in enumerate(options) if self._fits(option, value))
        first = next(fitting, None) if _is_set(value) else None
        built = []
        for at, option in enumerate(options):
            held = value if at == first else UNSET
            own = {"name": f"{common['name']}.as{at}", "label": common["label"], "required": True}
            own["initial"] = held if held is UNSET else plain(held)
            built.append((self._title(option), self._one(own, option, held, False, depth + 1)))
        return Either(**common, options=built, first=first)

    def _fits(self, option: Schema, value: Any) -> bool:
        shared = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        return not schema_problem(option | shared, plain(value))

    def _title(self, option: Schema) -> str:
        """A tag such as {"type": {"const": "refund"}} names a branch best."""
        declared = option.get("properties")
        parts = (
            [resolve(p, self.root) for p in declared.values()] if isinstance(declared, dict) else []
        )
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


def _leaf(common: dict[str, Any], schema: Schema, value: Any, nullable: bool) -> Leaf:
    held = None if value is UNSET else value
    own: Schema = {name: schema[name] for name in ("type", "const") if name in schema}
    own |= {"enum": schema["enum"]} if isinstance(schema.get("enum"), list) else {}
    declared = {"anyOf": [own, *[{"type": "null"}] * nullable]}
    found = input_for(
        "", Field(common["label"] or "The answer", value is not UNSET, held, declared)
    )
    found.name, found.hint, found.nested = common["name"], common.get("hint", ""), True
    found.optional = not common["required"] or common.get("fallback", UNSET) is not UNSET
    if found.kind in ("text", "number", "integer") and str(schema.get("format")) in _FORMATS:
        either = schema.get("or_number") and not isinstance(held, str)
        found.kind = "exact" if either else _FORMATS[schema["format"]]
    elif found.kind in ("integer", "number") and schema.get("guessed") and type(held) is not float:
        found.kind = "numeric"  # a model writes 10 for a price, which may well become 7.5
    if nullable and value is UNSET and not (common["required"] and common.get("fallback") is None):
        found.tick_label = "Set to null"
    return Leaf(**common, input=found)
