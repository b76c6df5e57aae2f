"""The parts of a form for a nested value. Whatever is left alone is given back exactly."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import xxhash

from timetravel.errors import Invalid
from timetravel.web.inputs import UNTOUCHED, Input

from .discards import Discard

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
class Row:
    widget: Widget
    new: bool = False
    removed: bool = False


@dataclass(kw_only=True)
class Rows(Widget):
    """The page adds a row by copying `blank`, with a number in place of `token`."""

    shape = "rows"
    rows: list[Row]
    make: Callable[[str], Widget]
    token: str
    blank: Row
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
        self.rows += [Row(self.make(f"n{number}"), new=True) for number in numbers]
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
