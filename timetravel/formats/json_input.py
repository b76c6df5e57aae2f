"""Refusing JSON that two programs could read differently."""

import math
from decimal import Decimal
from typing import Any

from timetravel.errors import Invalid


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. With a key twice, another reader could take an unchecked value."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("an object has the same key twice")
    return found


# MERGED: Reading a number that a person or a program typed, without quietly rounding it.


def exact_float(text: str) -> float:
    """Seventeen digits are accepted too, as some JSON writers print every float that way."""
    number = float(text)
    if math.isfinite(number) and Decimal(text) not in map(
        Decimal, (repr(number), f"{number:.17g}")
    ):
        raise Invalid(
            f"{text[:60]} has more digits than a float can hold, and would become {number!r}. "
            "Round it or, for a decimal, put it in quotes."
        )
    return number
