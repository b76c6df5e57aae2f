"""Putting stored values back where an edit still holds their masks.

Masks all look alike, so each is matched by what stands around it. A doubtful match is refused: the
wrong one could pay the wrong account.
"""

import json
import re
from collections import defaultdict
from itertools import takewhile
from operator import eq
from typing import Any

from timetravel.errors import Invalid

from .labels import labels_in
from .masks import Masks
from .values import MASK, same

# Also a mask that has lost or gained a star by a slip of the hand, but not a card's number as
# applications write it, with eight or twelve stars before its last four digits.
_STARS = re.compile(r"(?<!\*)(?!(?:\*{8}|\*{12})\d{4}\b)\*{8,}")
_WORD = re.compile(r"\w+")
_NOTHING: Any = object()


def has_mask(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_mask, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(has_mask, value))
    return isinstance(value, str) and bool(_STARS.search(value))


def restore(new: Any, old: Any, masks: Masks, place: tuple[str | int, ...] = ()) -> Any:
    """Both values are plain JSON."""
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
    """Under another label a secret would go to the wrong place, or come into view."""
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
    for matches in (_same_id, lambda one, other: _fits(one, other, masks)):
        for at in sorted(set(range(len(new))) - origins.keys()):
            found = [was for was in free if matches(new[at], old[was])]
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
    if any(stars != MASK and stars not in _STARS.findall(old) for stars in _STARS.findall(new)):
        return None
    if shown == old:  # its stars are its own
        return new if set(_STARS.findall(new)) <= set(_STARS.findall(old)) else None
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
        scores = [sum(takewhile(bool, map(eq, words, lead))) for lead in leads]
        if not max(scores) or scores.count(max(scores)) > 1:
            return None
        order.append(scores.index(max(scores)))
    return order if len(set(order)) == len(order) else None
