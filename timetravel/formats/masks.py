"""Hiding parts of values, texts and differences, and putting them back into an edit.

Masks all look alike, so each is matched to its stored value by what stands around it. A doubtful
match is refused: the wrong one could pay the wrong account.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product, takewhile
from operator import eq
from typing import Any

from timetravel.errors import Invalid

from . import secrets
from .diffs import Change, diff_words
from .secrets import Span, labels_in
from .values import MASK, Typed, Unreadable, plain_keys, same

# The names that lead to a value. Positions in lists are no part of it.
Path = tuple[str, ...]
_NUMBERS = frozenset({int, float})
_SHORT_NAME = 40
_STARS = re.compile(r"\**")
_OPTION = re.compile(r"-(?<![\w-]-)-?[A-Za-z]")
# Also a mask that has lost or gained a star by a slip of the hand, but not a card's number as
# applications write it, with eight or twelve stars before its last four digits.
_RESTORING_STARS = re.compile(r"(?<!\*)(?!(?:\*{8}|\*{12})\d{4}\b)\*{8,}")
_WORD = re.compile(r"\w+")
_NOTHING: Any = object()


class Masks:
    """The usual secrets, and more. A path matches at any depth, and in any case."""

    def __init__(
        self, fields: Iterable[str] = (), patterns: Iterable[str] = (), readable: Iterable[str] = ()
    ) -> None:
        self._fields, self._readable = _paths(fields), _paths(readable)
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._hides = lru_cache(maxsize=8192)(self._decide)
        self._name = lru_cache(maxsize=8192)(self.text)

    def hides(self, path: Path) -> bool:
        """Whether the value at this path is masked whole, or lies within one that is."""
        return any(self._hides(path[:length]) for length in range(1, len(path) + 1))

    def _decide(self, path: Path) -> bool:
        if _ends_in(path, self._fields):
            return True
        return secrets.is_secret_name(path[-1]) and not _ends_in(path, self._readable)

    def labelled(self, value: Any, path: Path = ()) -> dict[Any, Path]:
        """The keys or positions whose items a label hides, each with the path through its label."""
        found = {}
        for place, label in labels_in(value):
            inner = (*path, label)
            if self._hides(inner) and (
                _ends_in(inner, self._fields) or not _is_amount(value[place])
            ):
                found[place] = inner
        return found

    def value(self, value: Any, path: Path = ()) -> Any:
        return self._value(value, path, self.hides(path))

    def _value(self, value: Any, path: Path, hidden: bool = False) -> Any:
        if hidden and not self._gives_nothing_away(value, path):
            return replace(value, value=MASK) if isinstance(value, Typed) else MASK
        if isinstance(value, str):
            return self.text(value)
        if value is None:
            return None
        if isinstance(value, dict):
            return self._record(value, path) if value else {}
        if isinstance(value, list | tuple):
            if not self._patterns and _NUMBERS.issuperset(map(type, value)):  # an embedding
                return list(value)
            items = [self._value(item, path) for item in value]
            for at, inner in self.labelled(value, path).items():
                items[at] = self._value(value[at], inner, hidden=True)
            return items
        if isinstance(value, Typed):
            return Typed(value.module, value.name, self._value(value.shown, path))
        if isinstance(value, Change):
            return self.change(value, path)
        if isinstance(value, bytes):
            return MASK if self.spans(value.decode("latin-1")) else value
        if self._patterns and type(value) in _NUMBERS:
            return MASK if any(found.search(str(value)) for found in self._patterns) else value
        return value

    def _gives_nothing_away(self, value: Any, path: Path) -> bool:
        """Whether a value may show. That a key is missing is often what someone is looking for."""
        if isinstance(value, bool):
            return not any(_ends_in(path[: at + 1], self._fields) for at in range(len(path)))
        return value is None or isinstance(value, Unreadable) or value in ("", [], {})

    def _record(self, fields: dict[Any, Any], path: Path) -> dict[Any, Any]:
        record, labelled = {}, self.labelled(fields, path)
        for key, (name, item) in zip(self.keys(fields), fields.items(), strict=True):
            inner = labelled.get(name) or (*path, str(name))
            record[key] = self._value(item, inner, self._hides(inner))
        return record

    def keys(self, fields: dict[Any, Any]) -> list[Any]:
        """Mask a mapping's keys, which can be secrets. Those that then look alike get numbers."""
        keys = list(map(self._key, fields))
        if len(set(keys)) == len(keys):
            return keys
        return [f"{key} ({at})" if MASK in str(key) else key for at, key in enumerate(keys, 1)]

    def _key(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._name(key) if len(key) <= _SHORT_NAME else self.text(key)
        name = plain_keys({key: None})[0]
        return shown if (shown := self.text(name)) != name else key

    def text(self, text: str) -> str:
        parts, place = [], 0
        for start, end in self.spans(text):
            parts += [text[place:start], MASK]
            place = end
        return "".join([*parts, text[place:]]) if parts else text

    def spans(self, text: str) -> list[Span]:
        """The stretches to hide, in order and apart.

        Each takes in the stars beside it, so that a mask has one length.
        """
        if len(text) < 6 and not (self._patterns or self._fields):
            return []
        spans: list[Span] = []
        for start, end in sorted(self._found(text)):
            last = spans[-1][1] if spans else -1
            if end <= last:
                continue
            while start > max(last, 0) and text[start - 1] == "*":
                start -= 1
            stars = _STARS.match(text, end)
            start = spans.pop()[0] if start <= last else start
            spans.append((start, stars.end() if stars else end))
        return spans

    def _found(self, text: str) -> Iterator[Span]:
        yield from secrets.shaped_secrets(text)
        for pattern in self._patterns:
            yield from secrets.matches(pattern, text)
        assigns, has_options = ":" in text or "=" in text, bool(_OPTION.search(text))
        has_elements, has_settings = "</" in text, " set " in text
        has_lists = "'," in text or '",' in text
        if not (assigns or has_options or has_elements or has_settings or has_lists):
            return
        # Text has no structure to follow, so a path counts if the text has all of its names.
        lowered = text.lower()
        named = [
            path[-1:]
            for path in self._fields
            if path[-1] != "*" and all(part in lowered for name in path for part in name.split("*"))
        ]

        def is_secret(name: str) -> bool:
            path = tuple(name.split("."))
            return self.hides(path) or _ends_in(path, named)

        if has_options:
            yield from secrets.option_secrets(text, is_secret)
        if named or secrets.may_name_a_secret(lowered):
            yield from secrets.named_secrets(text, is_secret)
            yield from secrets.labelled_secrets(text, is_secret)
            if has_elements:
                yield from secrets.element_secrets(text, is_secret)
            if has_settings:
                yield from secrets.setting_secrets(text, is_secret)

    def change(self, change: Change, path: Path = (), in_list: bool = False) -> Change:
        """A masked value that changed stays a change, from one mask to another."""
        path = path if in_list or not change.name else (*path, change.name)
        name = change.name if in_list else self.text(change.name)
        before, after = (self.value(side, path) for side in (change.before, change.after))
        if self.hides(path):
            return Change(name, change.kind, before, after)
        parts, words = self._parts(change, path), change.words
        if words and (before, after) != (change.before, change.after):
            words = diff_words(before, after) if before != after else []
        old, new = self.hidden_in(change.before), self.hidden_in(change.after)
        behind = change.behind_masks or bool(old and new and old != new and before != after)
        return Change(name, change.kind, before, after, parts, words, behind)

    def _parts(self, change: Change, path: Path) -> list[Change]:
        """Mask a change's parts. Each has lost its label, so it is known by the hidden value."""
        if not change.parts:
            return []
        sides = [s.shown if isinstance(s, Typed) else s for s in (change.before, change.after)]
        hidden = [
            (side[place], inner)
            for side in sides
            for place, inner in self.labelled(side, path).items()
        ]
        parts = []
        for part in change.parts:
            paths = (inner for item, inner in hidden if item in (part.before, part.after))
            if inner := next(paths, None):
                before, after = (self.value(side, inner) for side in (part.before, part.after))
                parts.append(Change(self.text(part.name), part.kind, before, after))
            else:
                parts.append(self.change(part, path, in_list=isinstance(sides[1], list)))
        return parts

    def hidden_in(self, text: Any) -> list[str]:
        return [text[start:end] for start, end in self.spans(text)] if isinstance(text, str) else []


class Revealed(Masks):
    """Masks that hide nothing, for someone who was allowed to look behind them."""

    def hides(self, path: Path) -> bool:
        return False

    def labelled(self, value: Any, path: Path = ()) -> dict[Any, Path]:
        return {}

    def value(self, value: Any, path: Path = ()) -> Any:
        return unsealed(value)

    def spans(self, text: str) -> list[Span]:
        return []


def _is_amount(value: Any) -> bool:
    """Whether it is a count, as in `["cookie", 2]`, which is a line of an order."""
    return type(value) is float or (type(value) is int and abs(value) < 1000)


def _paths(written: Iterable[str]) -> list[Path]:
    """A `*` between two names stands for any name, or for the items of a list."""
    paths = []
    for text in written:
        *names, last = (name.strip() for name in text.lower().split("."))
        for chosen in product(*([name, ""] if name == "*" else [name] for name in names)):
            paths.append((*filter(None, chosen), last))
    return paths


def _ends_in(path: Path, wanted: list[Path]) -> bool:
    """A name with dots in it, as log fields have, counts as several."""
    names = ".".join(path).lower().split(".") if wanted else []
    return any(
        len(tail) <= len(names) and all(map(fnmatchcase, names[-len(tail) :], tail))
        for tail in wanted
    )


def unsealed(value: Any) -> Any:
    """The value with the contents of `SecretStr` and its like in view."""
    if isinstance(value, dict):
        return {key: unsealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(unsealed, value))
    if isinstance(value, Typed):
        name = value.name if value.shown is value.value else f"{value.name} (revealed)"
        return Typed(value.module, name, unsealed(value.value))
    if isinstance(value, Change):
        sides = {"before": unsealed(value.before), "after": unsealed(value.after)}
        return replace(value, parts=unsealed(value.parts), **sides)
    return value


def has_mask(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_mask, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(has_mask, value))
    return isinstance(value, str) and bool(_RESTORING_STARS.search(value))


def restore(new: Any, old: Any, masks: Masks, place: tuple[str | int, ...] = ()) -> Any:
    """The edit, with stored values in place of its masks. Both are plain JSON."""
    if not has_mask(new) or same(new, old):
        return new
    if new == MASK and old is not _NOTHING:
        return old
    if isinstance(new, dict):
        known = old if isinstance(old, dict) else {}
        names = _names(new, known, masks, place)
        _require_same_labels(new, known, dict(zip(new, names, strict=True)), masks, place)
        return {
            name: restore(item, known.get(name, _NOTHING), masks, (*place, key))
            for name, (key, item) in zip(names, new.items(), strict=True)
        }
    if isinstance(new, list):
        earlier = old if isinstance(old, list) else []
        origins = _origins(new, earlier, masks) | _origins_by_label(new, earlier, masks)
        _require_same_labels(new, earlier, origins, masks, place)
        return [
            restore(item, old[origins[at]] if at in origins else _NOTHING, masks, (*place, at))
            for at, item in enumerate(new)
        ]
    if isinstance(old, str) and (text := _text(new, old, masks)) is not None:
        return text
    raise _untold(place)


def _untold(place: tuple[str | int, ...]) -> Invalid:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return Invalid(
        f"{path.removeprefix('.') or 'The value'} holds a mask, and the real value behind it "
        "cannot be told. Type that value in full, or leave what is around the mask as it was.",
        field=str(place[0]) if place else "",
    )


def _require_same_labels(
    new: Any, old: Any, origins: dict[Any, Any], masks: Masks, place: tuple[str | int, ...]
) -> None:
    """Refuse a changed label, under which a secret would be misplaced or come into view."""
    path = tuple(step for step in place if isinstance(step, str))
    was, now = masks.labelled(old, path), masks.labelled(new, path)
    for at, origin in origins.items():
        if origin in was and has_mask(new[at]) and now.get(at) != was[origin]:
            raise _untold((*place, at))


def _origins_by_label(new: list[Any], old: list[Any], masks: Masks) -> dict[int, int]:
    """The argument of `--password` is found again wherever that option has moved."""
    origins, labelled = {}, masks.labelled(old)
    for at, label in masks.labelled(new).items():
        found = [was for was in labelled if labelled[was] == label]
        if new[at] == MASK and len(found) == 1:
            origins[at] = found[0]
    return origins


def _names(
    new: dict[str, Any], old: dict[str, Any], masks: Masks, place: tuple[str | int, ...]
) -> list[str]:
    real = dict(zip(masks.keys(old), old, strict=True))
    for key in new:
        if has_mask(key) and key not in real:
            raise _untold((*place, key))
    return [real.get(key, key) for key in new]


def _fits(new: Any, old: Any, masks: Masks) -> bool:
    """Whether `new` is `old` as it was shown."""
    if isinstance(new, dict) and isinstance(old, dict):
        alike = new.keys() == old.keys()
        shown = old if alike else dict(zip(masks.keys(old), old.values(), strict=True))
        return new.keys() == shown.keys() and all(
            item == MASK or _fits(item, shown[key], masks) for key, item in new.items()
        )
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and len(_unmoved(new, old, masks)) == len(old)
    return same(new, old) or (isinstance(new, str) and has_mask(new) and new == masks.value(old))


def _unmoved(new: list[Any], old: list[Any], masks: Masks) -> set[int]:
    """The positions whose items are as they were shown."""
    was, now = dict(labels_in(old)), dict(labels_in(new))
    return {
        at
        for at, (item, stored) in enumerate(zip(new, old, strict=False))
        if _fits(item, stored, masks) or (item == MASK and at in was and was[at] == now.get(at))
    }


def _origins(new: list[Any], old: list[Any], masks: Masks) -> dict[int, int]:
    """The old position of each new item, where that is beyond doubt."""
    unmoved = _unmoved(new, old, masks)
    if len(unmoved) == len(old) and not has_mask(new[len(old) :]):
        return {at: at for at in unmoved}
    origins = _identical(new, old)
    free = sorted(set(range(len(old))) - set(origins.values()))
    for alike in (_same_id, lambda one, other: _fits(one, other, masks)):
        for at in sorted(set(range(len(new))) - origins.keys()):
            found = [was for was in free if alike(new[at], old[was])]
            if found and all(same(old[was], old[found[0]]) for was in found):
                origins[at] = at if at in found else found[0]
                free.remove(origins[at])
    # One item was edited where it stands, and nothing else moved.
    edited = set(range(len(new))) - unmoved - origins.keys()
    if len(new) == len(old) and len(edited) <= 1 and all(at == was for at, was in origins.items()):
        return {at: at for at in range(len(new)) if _id(new[at]) == _id(old[at]) or at in unmoved}
    return origins


def _identical(new: list[Any], old: list[Any]) -> dict[int, int]:
    places = defaultdict(list)
    for was, item in enumerate(old):
        places[json.dumps(item, sort_keys=True)].append(was)
    origins = {}
    for at, item in enumerate(new):
        if found := places[json.dumps(item, sort_keys=True)]:
            origins[at] = found.pop(found.index(at) if at in found else 0)
    return origins


def _id(item: Any) -> Any:
    found = item.get("id") if isinstance(item, dict) else None
    return None if has_mask(found) else found


def _same_id(one: Any, other: Any) -> bool:
    return _id(one) is not None and same(_id(one), _id(other))


def _text(new: str, old: str, masks: Masks) -> str | None:
    shown = masks.text(old)
    if new == shown:
        return old
    new_stars = set(_RESTORING_STARS.findall(new)) - set(_RESTORING_STARS.findall(old))
    if new_stars - {MASK}:
        return None
    if shown == old:  # its stars are its own
        return None if new_stars else new
    hidden = masks.hidden_in(old)
    was, now = _around_masks(shown), _around_masks(new)
    if len(was) != len(hidden) + 1 or (order := _order(was, now)) is None:
        return None
    text = now[0] + "".join(hidden[at] + rest for at, rest in zip(order, now[1:], strict=True))
    # An edit must not carry a secret out from under its mask, where a preview would show it.
    again = masks.text(text)
    return None if any(again.count(part) > new.count(part) for part in hidden) else text


def _around_masks(text: str) -> list[str]:
    return re.split(rf"(?<!\*){re.escape(MASK)}(?!\*)", text)


def _order(was: list[str], now: list[str]) -> list[int] | None:
    """Which of the old masks each new one is, going by the words that lead up to it."""
    if len(was) == len(now) and was[1:-1] == now[1:-1]:
        return list(range(len(was) - 1))
    leads, order = [_WORD.findall(text)[::-1] for text in was[:-1]], []
    for text in now[:-1]:
        words = _WORD.findall(text)[::-1]
        scores = [len(list(takewhile(bool, map(eq, words, lead)))) for lead in leads]
        if not max(scores) or scores.count(max(scores)) > 1:
            return None
        order.append(scores.index(max(scores)))
    return order if len(set(order)) == len(order) else None
