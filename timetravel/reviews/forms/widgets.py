"""The widget tree: the inputs for one JSON value, be it a state field, an answer or arguments.

A widget keeps the type of its value, and gives back exactly whatever was left alone. `builder`
chooses the widgets, and `reviews/_widget.html` renders any of them. They are not Django's widgets,
since a value's shape is known only from the value or its schema.
"""

import datetime as dt
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import xxhash

from timetravel.errors import Invalid
from timetravel.formats.english import counted
from timetravel.formats.json_input import exact_float
from timetravel.formats.values import one_line, plain
from timetravel.markup import visible
from timetravel.reviews.context import StateField

UNSET: Any = object()  # no value at all, as opposed to null
MAX_ROWS = 200
Data = Mapping[str, Any]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_LABELS = {"exact": "decimal", "numeric": "number", "integer": "whole number"}
_LABELS |= dict.fromkeys(["choice", "locked", "json"], "")
_HINTS = {
    "integer": "a whole number, such as 12",
    "number": "a number with a point and no separators, such as 1250.5",
    "numeric": "a number with a point and no separators, such as 1250.5",
    "exact": "a number with a point and no separators, such as 1250.50",
    "decimal": "a number with a point and no separators, such as 1250.50",
    "date": "a date, such as 2026-03-31",
    "datetime": "a date and time, such as 2026-03-31T14:30:00+00:00",
}
_PLACEHOLDERS = {"json": "JSON", "date": "YYYY-MM-DD", "datetime": "YYYY-MM-DDThh:mm+00:00"}


@dataclass(kw_only=True)
class Widget:
    """The base of the tree. On its own it stands for one fixed value, and shows nothing."""

    layout: ClassVar[str] = "fixed"  # which part of the template renders it
    name: str
    label: str = ""
    hint: str = ""
    required: bool = False
    initial: Any = UNSET  # plain JSON data, given back if the widget is left alone
    fallback: Any = UNSET  # what a required value is if it is left blank

    @property
    def children(self) -> Sequence["Widget"]:
        return ()

    @property
    def touched(self) -> bool:
        return any(child.touched for child in self.children)

    def bind(self, data: Data) -> None:
        """Take what was posted."""
        for child in self.children:
            child.bind(data)

    def value(self) -> Any:
        """The value to send, or UNSET if it is optional and was left blank."""
        if self.touched:
            return self._entered()
        if self.initial is not UNSET or not self.required:
            return self.initial
        return self._entered() if self.fallback is UNSET else self.fallback

    def _entered(self) -> Any:
        raise Invalid(f"{self.label or 'The answer'} is needed.", field=self.name)


@dataclass(kw_only=True)
class Input(Widget):
    """One labelled box or list to choose from. `kind` says how its text is read."""

    layout = "input"
    kind: str
    state: StateField
    initial_text: str = ""
    options: list[tuple[str, str]] = field(default_factory=list)
    tick_label: str = ""  # the checkbox beside it: set to null, or remove
    empty: bool = False  # unset or null, so leaving it blank changes nothing
    nested: bool = False  # a part of a larger value
    tree: Widget | None = None  # the same value part by part, to spare typing JSON
    text: str = field(init=False)
    ticked: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.text = self.initial_text

    @property
    def children(self) -> Sequence[Widget]:
        return [self.tree] if self.tree else []

    @property
    def locked(self) -> bool:
        return self.kind == "locked"

    @property
    def retyped(self) -> bool:
        return self.text != self.initial_text

    @property
    def touched(self) -> bool:
        if self.locked and self.nested:
            return False
        return self.ticked or self.retyped or super().touched

    @property
    def was(self) -> str:
        """Goes into the form, so that "left alone" stays true if a colleague edits meanwhile."""
        return _fingerprint(self.initial_text)

    def bind(self, data: Data) -> None:
        text = data.get(self.name, self.initial_text).replace("\r\n", "\n")
        left_alone = _fingerprint(text) == data.get(f"was.{self.name}")
        self.text = self.initial_text if left_alone else text
        self.ticked = bool(self.tick_label and data.get(f"tick.{self.name}"))
        super().bind(data)

    def _entered(self) -> Any:
        if self.locked:
            return UNSET
        if self.ticked:
            return None
        if self.tree and self.tree.touched:
            if self.retyped:
                both = f"{self.label} was changed both as JSON and above it."
                raise Invalid(both, field=self.name)
            return self.tree.value()
        if self.kind == "text" and self.retyped:
            return self.text
        text = self.text.strip()
        if not text and (self.nested or self.empty):
            return super()._entered() if self.required else UNSET
        if self.kind in ("json", "choice"):
            return parse_json(text, self.label, self.name)
        try:
            return _parse(self.kind, text)
        except Invalid as error:
            raise Invalid(f"{self.label}: {error}", field=self.name) from None
        except ValueError:
            raise Invalid(f"{self.label} must be {_HINTS[self.kind]}.", field=self.name) from None

    def as_typed(self) -> Any:
        """What was entered, to show back when the form is of no more use."""
        try:
            return self.value() if self.tree else self.text
        except Invalid:
            return self.text

    @property
    def type_label(self) -> str:
        if self.kind == "choice" and self.state.type.startswith("Literal["):
            return "one of a list"  # the list itself is beside it
        return self.state.type or _LABELS.get(self.kind, self.kind)

    @property
    def optional(self) -> bool:
        return self.nested and (not self.required or self.fallback is not UNSET)

    @property
    def absence(self) -> str:
        """How a whole state field lacks a value, if it does."""
        if self.nested:
            return ""
        return "not set" if not self.state.is_set else "null" if self.empty else ""

    @property
    def has_box(self) -> bool:
        """Whether its label belongs to one control."""
        return not (self.locked or self.tree)

    @property
    def placeholder(self) -> str:
        return _PLACEHOLDERS.get(self.kind, "")

    @property
    def blank_option(self) -> str:
        return "Choose…" if self.nested else "(leave as it is)"

    @property
    def rows(self) -> int:
        return min(14, sum(len(line) // 60 + 1 for line in self.text.split("\n")))

    @property
    def starts_open(self) -> bool:
        return self.touched or (self.state.is_set and len(self.initial_text) < 200)

    @property
    def summary(self) -> str:
        """What stands for `tree` while that is folded."""
        value = plain(self.state.value)
        if isinstance(value, list):
            return counted(len(value), "item")
        return one_line(", ".join(value) or "Empty", 70) if isinstance(value, dict) else "Set it"


@dataclass(kw_only=True)
class MessagesInput(Input):
    """A conversation, whose last messages can be edited or removed one by one."""

    kind: str = "messages"
    parts: list[Input]

    @property
    def children(self) -> Sequence[Widget]:
        return self.parts

    @property
    def has_box(self) -> bool:
        return False

    @property
    def type_label(self) -> str:
        return ""

    @property
    def summary(self) -> str:
        count = len(self.state.value)
        last = f"the last {len(self.parts)} of " if count > len(self.parts) else ""
        return f"Edit or remove {last}{count} message{'' if count == 1 else 's'}"

    def _entered(self) -> Any:
        messages = plain(self.state.value)
        kept = messages[: len(messages) - len(self.parts)]
        for message, part in zip(messages[len(kept) :], self.parts, strict=True):
            if not part.ticked:
                content = part.value()
                kept.append(message if content is UNSET else message | {"content": content})
        return kept


@dataclass(kw_only=True)
class Group(Widget):
    """An object, with a widget for each key."""

    layout = "group"
    parts: dict[str, Widget]

    @property
    def children(self) -> Sequence[Widget]:
        return list(self.parts.values())

    def _entered(self) -> Any:
        old = self.initial if isinstance(self.initial, dict) else {}
        values = old | {
            key: part.value() for key, part in self.parts.items() if part.touched or not old
        }
        return {key: value for key, value in values.items() if value is not UNSET}


@dataclass
class ListRow:
    """One item of `Rows`, with its Remove box."""

    layout: ClassVar[str] = "row"
    item: Widget
    new: bool = False
    removed: bool = False


@dataclass(kw_only=True)
class Rows(Widget):
    """A list. The page adds a row by copying `blank`, with a number in place of `token`."""

    layout = "rows"
    rows: list[ListRow]
    make: Callable[[str], Widget]
    token: str
    blank: ListRow
    next_number: int = 0
    outdated: bool = False

    @property
    def was(self) -> str:
        """Rows are known by position, so changes made to another list must not be applied."""
        return _fingerprint(ascii(None if self.initial is UNSET else self.initial))

    @property
    def touched(self) -> bool:
        return any(not row.new if row.removed else row.new or row.item.touched for row in self.rows)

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
            row.item.bind(data)
            row.removed = bool(data.get(f"remove.{row.item.name}"))

    def _entered(self) -> Any:
        return [row.item.value() for row in self.rows if not row.removed]


@dataclass(frozen=True, slots=True)
class Discard:
    """A checkbox by which a person gives up entries that the form has but would not send.

    Its tick counts only for the items that it listed. `reviews/_discard.html` renders it.
    Items that are `drafted` are not given up: they stay in the browser, unsent.
    """

    name: str
    items: list[str]
    data: Data
    drafted: bool = False

    @property
    def label(self) -> str:
        return "Keep as an unsent draft" if self.drafted else "Discard"

    @property
    def summary(self) -> str:
        return "; ".join(self.items)

    @property
    def token(self) -> str:
        return _fingerprint(ascii((self.items, self.drafted)))

    @property
    def confirmed(self) -> bool:
        return bool(self.data.get(self.name) == self.token)

    def require(self, advice: str) -> None:
        if self.items and not self.confirmed:
            raise Invalid(
                f"This would leave out {self.summary}. {advice}, or tick “{self.label}”.",
                field=self.name,
            )


@dataclass(kw_only=True)
class Either(Widget):
    """A value that may take one of several forms, with a widget for each."""

    layout = "either"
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

    def _entered(self) -> Any:
        self.discard.require("Choose that option")
        return super()._entered() if self.chosen is None else self.options[self.chosen][1].value()


def edits_of(inputs: Iterable[Input]) -> dict[str, Any]:
    """The new value of each state field that was changed. Masks are not restored yet."""
    values = {found.label: found.value() for found in inputs}
    return {name: value for name, value in values.items() if value is not UNSET}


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


def _parse(kind: str, text: str) -> Any:
    """Read a date or a number strictly: "1,250" differs a thousandfold between countries."""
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
