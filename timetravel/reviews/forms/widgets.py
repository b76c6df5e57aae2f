"""The parts of a form for a nested value. Whatever is left alone is given back exactly."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar
from urllib.parse import quote

import xxhash

from timetravel.accounts.masking import masked_field
from timetravel.errors import Invalid
from timetravel.formats.messages import as_message
from timetravel.formats.schemas import branches, resolve
from timetravel.formats.values import Typed, one_line, plain, same, unwrap
from timetravel.models import Source
from timetravel.reviews.context import StateField
from timetravel.reviews.validation import schema_problem

from .inputs import UNTOUCHED, Input, input_for

# MERGED: Entries that a form holds but would not send. Nothing is sent until a person lets them go.


@dataclass(frozen=True, slots=True)
class Discard:
    """A checkbox for `reviews/_discard.html`. Its tick holds only for the items that it listed."""

    name: str
    items: list[str]
    data: Mapping[str, Any]

    @property
    def summary(self) -> str:
        return "; ".join(self.items)

    @property
    def token(self) -> str:
        return xxhash.xxh3_64_hexdigest(ascii(self.items).encode())

    @property
    def confirmed(self) -> bool:
        return bool(self.data.get(self.name) == self.token)

    def require(self, advice: str) -> None:
        if self.items and not self.confirmed:
            raise Invalid(
                f"This would leave out {self.summary}. {advice}, or tick “Discard”.",
                field=self.name,
            )


UNSET: Any = object()
MAX_ROWS = 200
Data = Mapping[str, Any]


@dataclass(kw_only=True)
class Widget:
    """`initial` is plain JSON data. On its own, a widget stands for one fixed value."""

    shape: ClassVar[str] = "fixed"
    name: str
    label: str = ""
    hint: str = ""
    required: bool = False
    initial: Any = UNSET
    fallback: Any = UNSET  # what a required value is if it is left blank

    @property
    def touched(self) -> bool:
        return False

    def bind(self, data: Data) -> None:
        pass

    def value(self) -> Any:
        """UNSET if it is optional, and was left blank."""
        if self.touched:
            return self.entered()
        if self.initial is not UNSET or not self.required:
            return self.initial
        return self.entered() if self.fallback is UNSET else self.fallback

    def entered(self) -> Any:
        raise Invalid(f"{self.label or 'The answer'} is needed.", field=self.name)


@dataclass(kw_only=True)
class Leaf(Widget):
    shape = "leaf"
    input: Input

    @property
    def touched(self) -> bool:
        return self.input.touched and self.input.kind != "locked"

    def bind(self, data: Data) -> None:
        self.input.bind(data)

    def entered(self) -> Any:
        cleared = not (self.input.text.strip() or self.input.ticked or self.input.kind == "text")
        value = UNTOUCHED if cleared else self.input.value()
        if value is not UNTOUCHED:
            return value
        return super().entered() if self.required else UNSET


@dataclass(kw_only=True)
class Group(Widget):
    shape = "group"
    parts: dict[str, Widget]

    @property
    def shown(self) -> list[Widget]:
        return [part for part in self.parts.values() if part.shape != "fixed"]

    @property
    def touched(self) -> bool:
        return any(part.touched for part in self.parts.values())

    def bind(self, data: Data) -> None:
        for part in self.parts.values():
            part.bind(data)

    def entered(self) -> Any:
        old = self.initial if isinstance(self.initial, dict) else {}
        values = old | {
            key: part.value() for key, part in self.parts.items() if part.touched or not old
        }
        return {key: value for key, value in values.items() if value is not UNSET}


@dataclass
class ListRow:
    widget: Widget
    new: bool = False
    removed: bool = False


@dataclass(kw_only=True)
class Rows(Widget):
    """The page adds a row by copying `blank`, with a number in place of `token`."""

    shape = "rows"
    rows: list[ListRow]
    make: Callable[[str], Widget]
    token: str
    blank: ListRow
    next_number: int = 0
    outdated: bool = False

    @property
    def was(self) -> str:
        """Rows are known by position, so changes made to another list must not be applied."""
        return xxhash.xxh3_64_hexdigest(
            ascii(None if self.initial is UNSET else self.initial).encode()
        )

    @property
    def touched(self) -> bool:
        return any(
            not row.new if row.removed else row.new or row.widget.touched for row in self.rows
        )

    def bind(self, data: Data) -> None:
        if data.get(f"was.{self.name}", self.was) != self.was:
            self.outdated, data = True, {}
        added = re.compile(rf"row\.{re.escape(self.name)}\.n(\d{{1,6}})", re.ASCII)
        numbers = sorted(int(found[1]) for key in data if (found := added.fullmatch(key)))
        if len(numbers) > MAX_ROWS:
            raise Invalid(f"At most {MAX_ROWS} items can be added at once.", field=self.name)
        self.next_number = max(numbers, default=-1) + 1
        self.rows = [row for row in self.rows if not row.new]
        self.rows += [ListRow(self.make(f"n{number}"), new=True) for number in numbers]
        for row in self.rows:
            row.widget.bind(data)
            row.removed = bool(data.get(f"remove.{row.widget.name}"))

    def entered(self) -> Any:
        return [row.widget.value() for row in self.rows if not row.removed]


@dataclass(kw_only=True)
class Either(Widget):
    shape = "either"
    options: list[tuple[str, Widget]]
    first: int | None = None
    chosen: int | None = field(default=None, init=False)
    discard: Discard = field(default_factory=lambda: Discard("", [], {}), init=False)

    def __post_init__(self) -> None:
        self.chosen = self.first

    @property
    def touched(self) -> bool:
        if self.chosen is None:
            return False
        return self.chosen != self.first or any(option.touched for _, option in self.options)

    def bind(self, data: Data) -> None:
        numbers = {str(number): number for number in range(len(self.options))}
        self.chosen = numbers.get(data.get(f"as.{self.name}", ""), self.first)
        for _, option in self.options:
            option.bind(data)
        left = [
            f"what you entered under “{title}”"
            for at, (title, option) in enumerate(self.options)
            if at != self.chosen and option.touched
        ]
        self.discard = Discard(f"discard.{self.name}", left, data)

    def entered(self) -> Any:
        self.discard.require("Choose that option")
        return super().entered() if self.chosen is None else self.options[self.chosen][1].value()


# MERGED: Choosing widgets from a JSON Schema or, where that is silent, from the value itself.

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
            ListRow(self.build(f"{name}.{at}", f"Item {at + 1}", item, value, True, depth + 1))
            for at, value in enumerate(held)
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
        "", StateField(common["label"] or "The answer", value is not UNSET, held, declared)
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


# MERGED: Inputs for a state's fields: masked, and with a nested value laid out part by part.

# Django takes 5,000 form fields, and a nested field has up to 600.
MAX_NESTED = 8


def inputs_for(
    prefix: str,
    fields: Iterable[StateField],
    data: Data,
    source: Source | None,
    may_edit: Callable[[str], bool] = lambda name: True,
) -> list[Input]:
    """Render each with `reviews/_input.html`, and pass its value through `restore_masked`."""
    inputs, nested = [], 0
    for stored in fields:
        shown = replace(stored, value=masked_field(stored.name, stored.value, source))
        found = input_for(prefix, shown if stored.is_set else stored)
        if not may_edit(stored.name):
            found = Input(found.name, found.label, "locked", field=found.field, hint=" ")
        elif found.kind == "json" and not stored.messages and nested < MAX_NESTED:
            value = shown.value if stored.is_set else UNSET
            tree = widget_for(f"{found.name}.in", stored.schema, value, label=stored.name)
            if tree and not isinstance(tree, Leaf) and tree.shape != "fixed":
                found.tree, nested = tree, nested + 1
        found.bind(data)
        inputs.append(found)
    return inputs


def with_edits(fields: dict[str, StateField], edits: dict[str, Any]) -> list[StateField]:
    """The fields as somebody else's edits would leave them."""
    return [
        replace(field, is_set=True, value=typed_like(field.value, edits[name]))
        if name in edits
        else field
        for name, field in fields.items()
    ]


def typed_like(old: Any, new: Any) -> Any:
    """Plain data with the type labels of the value that it replaces, as the executor keeps them."""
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
