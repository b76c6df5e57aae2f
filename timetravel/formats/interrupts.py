"""Reading the value of an `__interrupt__` write."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from .decoding import decode
from .rows import Encoded
from .task_ids import id_of_place
from .values import Unreadable, plain, types_in, unwrap


@dataclass(frozen=True, slots=True)
class Interrupt:
    """`place` is the path of "node:task ID" steps that LangGraph stored before it had IDs."""

    value: Any
    id: str | None = None
    schema: Any = None
    place: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        """Changes when the question does."""
        parts = [plain(self.value), dict(types_in(self.value)), plain(self.schema)]
        text = json.dumps(parts, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


def read_interrupts(stored: Encoded) -> list[Interrupt]:
    """A write holds a list of interrupts or, in older versions and LangGraph.js, a single one."""
    value = decode(stored)
    return [_interrupt(item) for item in (value if isinstance(value, list) else [value])]


def _interrupt(item: Any) -> Interrupt:
    fields = unwrap(item)
    if isinstance(fields, Unreadable) or not isinstance(fields, dict):
        return Interrupt(fields)
    ns = fields.get("ns")
    place = tuple(map(str, ns)) if isinstance(ns, list) else ()
    stored_id = fields.get("id") or fields.get("interrupt_id")
    derived_id = id_of_place("|".join(place)) if place else None
    return Interrupt(
        value=fields.get("value"),
        id=stored_id if isinstance(stored_id, str) else derived_id,
        schema=fields.get("response_schema"),
        place=place,
    )
