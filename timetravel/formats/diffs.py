"""What differs between two states: by field, by list item or message, and by word."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import takewhile
from operator import is_
from typing import Any, Literal
from unicodedata import category

from .channels import EDITED_CALLS
from .messages import as_message, is_short_for
from .values import Typed, plain, plain_keys, same

Kind = Literal["added", "removed", "changed"]
Mark = Literal["same", "added", "removed"]

MAX_DEPTH = 12
# Matching is quadratic at worst, so a longer stretch is shown as replaced whole.
MAX_MATCHED = 3000
MAX_TEXT_LENGTH = 1_000_000
# Chinese and Japanese have no spaces, so there each character is a word.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
# Accents and vowel signs belong to their word, though `\w` does not match them.
_MARKS = "".join(mark for mark in map(chr, range(0x2000)) if category(mark).startswith("M"))
_NUMBER = r"\d++(?:[.,]\d++)++"
_WORDS = re.compile(rf"[{_UNSPACED}]|{_NUMBER}|(?:[^\W{_UNSPACED}]|[{_MARKS}])++|\s+|.", re.S)
_NOISE = {"id", "tool_call_id", "response_metadata", "usage_metadata"}


@dataclass(frozen=True, slots=True)
class Change:
    """One difference. A changed list or record has `parts`; changed prose has `words`."""

    name: str
    kind: Kind
    before: Any = None
    after: Any = None
    parts: list["Change"] = field(default_factory=list)
    words: list[tuple[Mark, str]] = field(default_factory=list)
    # Besides what can be seen to differ, the text behind its masks does.
    behind_masks: bool = False

    def as_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"name": self.name, "kind": self.kind}
        if self.parts:
            return data | {"parts": [part.as_json() for part in self.parts]}
        if self.behind_masks:
            data["behind_masks"] = True
        if self.kind != "added":
            data["before"] = plain(self.before)
        if self.kind != "removed":
            data["after"] = plain(self.after)
        return data | ({"words": self.words} if self.words else {})


def diff_fields(before: dict[Any, Any], after: dict[Any, Any], depth: int = 0) -> list[Change]:
    old = dict(zip(plain_keys(before), before.values(), strict=True))
    new = dict(zip(plain_keys(after), after.values(), strict=True))
    changes = []
    for name in new | old:
        if name not in old:
            changes.append(Change(name, "added", after=new[name]))
        elif name not in new:
            changes.append(Change(name, "removed", before=old[name]))
        elif not same(was := _spelled_like(old[name], new[name]), new[name]):
            changes.append(_changed(name, was, new[name], depth + 1))
    return changes


def _spelled_like(old: Any, new: Any) -> Any:
    """The old value, with the new one's form of each message that differs in form alone.

    A DeltaChannel's writes keep input as it was given, and its snapshot has it as messages.
    """
    if not (isinstance(old, list) and isinstance(new, list)):
        return old
    pairs = zip(old, new, strict=False)
    shared = [
        now if is_short_for(was, now) or is_short_for(now, was) else was for was, now in pairs
    ]
    return [*shared, *old[len(shared) :]]


def _changed(name: str, before: Any, after: Any, depth: int) -> Change:
    old, new = before, after
    if isinstance(old, Typed) and isinstance(new, Typed) and old.label == new.label:
        old, new = old.shown, new.shown
    parts, words = [], []
    if depth < MAX_DEPTH and isinstance(old, dict) and isinstance(new, dict):
        parts = diff_fields(old, new, depth)
    elif depth < MAX_DEPTH and isinstance(old, list) and isinstance(new, list):
        parts = list(_diff_items(old, new, depth))
    elif isinstance(before, str) and isinstance(after, str):
        words = diff_words(before, after)
    return Change(name, "changed", before, after, parts, words)


def _identity(item: Any) -> str:
    message = as_message(item)
    return f"message {message.id}" if message and message.id else ascii(item)


def _diff_items(old: list[Any], new: list[Any], depth: int) -> Iterator[Change]:
    """The changes in a list, named by position. Messages are matched by ID, others by value."""
    shared = len(list(takewhile(bool, map(is_, old, new))))
    old_keys, new_keys = ([*[""] * shared, *map(_identity, side[shared:])] for side in (old, new))
    for tag, was, now in _align(old_keys, new_keys):
        keys = old_keys[was.start : was.stop] + new_keys[now.start : now.stop]
        by_id = any(key.startswith("message ") for key in keys)
        if tag == "equal" or (len(was) == len(now) and not by_id):
            for old_index, index in zip(was, now, strict=True):
                if not same(old[old_index], new[index]):
                    yield _changed(str(index), old[old_index], new[index], depth + 1)
        else:
            yield from (Change(str(index), "removed", before=old[index]) for index in was)
            yield from (Change(str(index), "added", after=new[index]) for index in now)


def diff_words(before: str, after: str) -> list[tuple[Mark, str]]:
    """A word-by-word difference, or nothing if the texts have too little in common."""
    if max(len(before), len(after)) > MAX_TEXT_LENGTH:
        return []
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    marked: list[tuple[Mark, str]] = []
    for tag, was, now in _align(old, new):
        removed, added = "".join(old[was.start : was.stop]), "".join(new[now.start : now.stop])
        if tag == "equal":
            marked.append(("same", added))
            continue
        if len(marked) > 3 and marked[-1] == ("same", " ") and marked[-2][0] == "added":
            # Neighbouring words that all changed read better as one phrase.
            removed, added = f"{marked[-3][1]} {removed}", f"{marked[-2][1]} {added}"
            del marked[-3:]
        marked += [("removed", removed), ("added", added)]
    shared = sum(len(text.strip()) for mark, text in marked if mark == "same")
    if shared * 3 < min(len(before), len(after)) or max(len(old), len(new)) < 5 or not shared:
        return []
    return [(mark, text) for mark, text in marked if text]


def _align(old: list[str], new: list[str]) -> Iterator[tuple[str, range, range]]:
    """Stretches of both lists, each tagged "equal" or otherwise."""
    shortest = min(len(old), len(new))
    lead = next((at for at in range(shortest) if old[at] != new[at]), shortest)
    tail = next((at for at in range(shortest - lead) if old[~at] != new[~at]), shortest - lead)
    old_end, new_end = len(old) - tail, len(new) - tail
    yield "equal", range(lead), range(lead)
    if max(old_end, new_end) - lead > MAX_MATCHED:
        yield "replace", range(lead, old_end), range(lead, new_end)
    else:
        matcher = SequenceMatcher(None, old[lead:old_end], new[lead:new_end])
        for tag, a, b, c, d in matcher.get_opcodes():
            yield tag, range(lead + a, lead + b), range(lead + c, lead + d)
    yield "equal", range(old_end, len(old)), range(new_end, len(new))


def gist(state: dict[str, Any]) -> dict[str, Any]:
    """A value without what differs between equal runs: its messages' IDs, usage and timing."""
    found = {name: _essence(plain(value)) for name, value in state.items()}
    if isinstance(edited := found.get(EDITED_CALLS), dict):
        found[EDITED_CALLS] = list(edited.values())
    return found


def _essence(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_essence, value))
    if not isinstance(value, dict):
        return value
    return said(value) if as_message(value) else {k: _essence(v) for k, v in value.items()}


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    """Between the states of two runs, leaving out the fields in which they say the same."""
    old, new = gist(before), gist(after)
    skipped = {name for name in old.keys() & new if same(old[name], new[name])}
    return [change for change in diff_fields(before, after) if change.name not in skipped]


def said(message: dict[str, Any]) -> dict[str, Any]:
    """Providers repeat tool calls, IDs and all, in `additional_kwargs` and in content blocks."""
    kept = {k: v for k, v in message.items() if k not in _NOISE and (v or k == "content")}
    if isinstance(extra := kept.pop("additional_kwargs", None), dict):
        extra = {k: v for k, v in extra.items() if v and k not in ("tool_calls", "reasoning")}
        kept |= {"additional_kwargs": extra} if extra else {}
    for name in ("tool_calls", "invalid_tool_calls", "content"):
        if isinstance(kept.get(name), list):
            kept[name] = [_without_ids(part) for part in kept[name]]
    return kept


def _without_ids(part: Any) -> Any:
    noise = ("id", "call_id", "tool_use_id", "signature")
    return {k: v for k, v in part.items() if k not in noise} if isinstance(part, dict) else part
