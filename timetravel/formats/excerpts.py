"""What a review asks for and what was decided, in a few masked values that fit a list's row.

An excerpt always says what it leaves out, so that nobody takes it for the whole request. Values
are masked whole before they are cut short, since half a secret would match no rule.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import channels
from .chat import is_chat, read_message, replies_of, requests_of
from .english import counted
from .history import History, State, chats_in
from .masks import Masks
from .questions import prompt_of
from .review_shapes import read_calls
from .rows import Key
from .tasks import Interrupt, Kind
from .values import MASK, Unreadable, one_line, plain

MAX_EXCERPTS = 4
_MAX_PARTS, _MAX_NESTING, _WIDTH, _LONE_WIDTH = 5, 2, 40, 120
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_AMOUNT = re.compile(r"amount|total|price|cost|cents|quantity|currency|\bsum\b", re.IGNORECASE)
_PARTY = re.compile(r"account|recipient|payee|iban|customer|order|\bto\b", re.IGNORECASE)
_EMPTY: tuple[Any, ...] = (None, "", [], {})


class Excerpt(NamedTuple):
    """Some named values of one thing: of a call of `tool`, or else of what `label` says.

    `more` counts the values that are left out, and `cut` is whether one is not shown whole.
    """

    tool: str
    label: str
    parts: list[tuple[str, str]]
    more: int = 0
    cut: bool = False

    @property
    def omission(self) -> str:
        if self.more:
            return f"and {counted(self.more, 'more value')}"
        return "shortened" if self.cut else ""


def excerpt_of(shown: Any, *, tool: str = "", label: str = "", limit: int = _MAX_PARTS) -> Excerpt:
    """The most telling parts of a masked value, in its own order: amounts first, prose last."""
    data = plain(shown)
    leaves = list(_leaves(data, "", 0)) if data != {} else []
    kept = sorted(sorted(range(len(leaves)), key=lambda at: _rank(*leaves[at]))[:limit])
    parts, cut = [], False
    for name, value in (leaves[at] for at in kept):
        text, whole = _glimpse(value, _LONE_WIDTH if len(leaves) == 1 else _WIDTH)
        parts.append((one_line(name, _WIDTH), text))
        cut |= not whole
    return Excerpt(one_line(tool, 64), label, parts, len(leaves) - len(kept), cut)


def of_question(interrupt: Interrupt, masks: Masks) -> list[Excerpt]:
    """The calls that a question is about, or else what it has besides its sentence."""
    if isinstance(interrupt.value, Unreadable):
        return []
    value = masks.value(interrupt.value)
    if asked := read_calls(Interrupt(value, schema=interrupt.schema)):
        return [excerpt_of(masks.value(call.args), tool=call.name) for call in asked.calls]
    data = plain(value)
    if isinstance(data, dict):
        prompt = prompt_of(data)
        data = {name: part for name, part in data.items() if not prompt or part is not prompt}
    return [] if isinstance(data, str) or data in _EMPTY else [excerpt_of(data)]


def of_step(history: History, key: Key, state: State, masks: Masks, path: str) -> list[Excerpt]:
    """What the nodes at a checkpoint are about to act on. A `path` singles one task out."""
    found = _pending_calls(history, key, state, masks)
    tasks = [task for task in history.tasks(key) if task.scheduled and path in ("", task.path)]
    for task in tasks if not found else ():
        if task.kind == Kind.SEND and task.argument is not None and not task.finished:
            found.append(_of_fields(task.argument, masks, f"sent to {task.name or 'a node'}"))
    if not found or found[0].tool:
        found.append(_of_fields(state.values or state.input, masks, "state"))
    return [excerpt for excerpt in found if excerpt.tool or excerpt.parts]


def _pending_calls(history: History, key: Key, state: State, masks: Masks) -> list[Excerpt]:
    """The calls of the model's last message that have no result."""
    chat = next(iter(chats_in(history, key, state).values()), None)
    answered: set[str] = set()
    for item in reversed(chat.items) if chat else ():
        if chat is None or (stored := read_message(item)) is None:
            break
        answered.update(reply.call_id for reply in replies_of(stored))
        if stored.role != "tool":
            shown = read_message(masks.value(item, chat.path))
            pairs = zip(requests_of(stored), requests_of(shown) if shown else (), strict=False)
            calls = [call for whole, call in pairs if whole.id not in answered]
            return [excerpt_of(masks.value(call.arguments), tool=call.name) for call in calls]
    return []


def _of_fields(value: Any, masks: Masks, label: str) -> Excerpt:
    """An excerpt of a state, without its conversation and its empty fields."""
    if isinstance(value, dict):
        value = {n: v for n, v in value.items() if n != channels.EDITED_CALLS and not is_chat(v)}
    data = {} if value is None or is_chat(value) else plain(masks.value(value))
    if isinstance(data, dict):
        data = {name: part for name, part in data.items() if part not in _EMPTY}
    return excerpt_of(data, label=label, limit=_MAX_PARTS - 1)


def _leaves(data: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(data, dict) and data and depth <= _MAX_NESTING:
        for inner, part in data.items():
            yield from _leaves(part, f"{name}.{inner}" if name else inner, depth + 1)
    else:
        yield name, data


def _rank(name: str, value: Any) -> int:
    if value in _EMPTY or (value == MASK and not _AMOUNT.search(name)):
        return 6
    if isinstance(value, dict | list):
        return 2 if _PARTY.search(name) else 5
    is_number = not isinstance(value, bool) and _NUMBER.fullmatch(str(value))
    if _AMOUNT.search(name):
        return 0
    if _PARTY.search(name):
        return 1
    return 2 if is_number else 3 if len(str(value)) <= _WIDTH else 4


def _glimpse(value: Any, width: int) -> tuple[str, bool]:
    """A value in one line, and whether that is all of it. A number is never cut."""
    if isinstance(value, bool):
        return "yes" if value else "no", True
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        text = ", ".join(value)
    elif isinstance(value, dict | list) and len(one_line(value, width + 1)) > width:
        return counted(len(value), "item"), False
    else:
        text = value if isinstance(value, str) else one_line(value, 1000)
    text = " ".join(text[: 20 * width].split()) + ("…" if len(text) > 20 * width else "")
    if len(text) <= width:
        return text or '""', not text.endswith("…")
    if isinstance(value, list):
        return counted(len(value), "item"), False
    if _NUMBER.fullmatch(text.rstrip("…")):
        return "a very long number", False
    return text[: width - 1].rstrip("0123456789.,") + "…", False
