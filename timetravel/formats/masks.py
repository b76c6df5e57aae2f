"""Hiding parts of values, texts and differences, by one set of rules."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product
from typing import Any

from .diffing import Change, diff_words
from .labels import element_secrets, labelled_secrets, labels_in, option_secrets, setting_secrets
from .secrets import Span, is_secret_name, matches, may_name_a_secret, named_secrets, shaped_secrets
from .values import MASK, Typed, Unreadable, plain_keys

# The names that lead to a value. Positions in lists are no part of it.
Path = tuple[str, ...]
_NUMBERS = frozenset({int, float})
_SHORT_NAME = 40
_STARS = re.compile(r"\**")
_OPTION = re.compile(r"-(?<![\w-]-)-?[A-Za-z]")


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
        return is_secret_name(path[-1]) and not _ends_in(path, self._readable)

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
        """That a key is missing is often the very thing that someone is looking for."""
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
        """A key can be a secret too. Keys that look alike once masked are numbered."""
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
        """In order and apart. Each takes in the stars beside it, so that a mask has one length."""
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
            spans.append(
                (spans.pop()[0] if start <= last else start, stars.end() if stars else end)
            )
        return spans

    def _found(self, text: str) -> Iterator[Span]:
        yield from shaped_secrets(text)
        for pattern in self._patterns:
            yield from matches(pattern, text)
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
            yield from option_secrets(text, is_secret)
        if named or may_name_a_secret(lowered):
            yield from named_secrets(text, is_secret)
            yield from labelled_secrets(text, is_secret)
            if has_elements:
                yield from element_secrets(text, is_secret)
            if has_settings:
                yield from setting_secrets(text, is_secret)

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
        """A part has lost sight of its label, so it is known by the value that the label hides."""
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
    """For someone who was allowed to look behind the masks."""

    def hides(self, path: Path) -> bool:
        return False

    def labelled(self, value: Any, path: Path = ()) -> dict[Any, Path]:
        return {}

    def value(self, value: Any, path: Path = ()) -> Any:
        return unsealed(value)

    def spans(self, text: str) -> list[Span]:
        return []


def _is_amount(value: Any) -> bool:
    """As in `["cookie", 2]`, which is a line of an order."""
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
