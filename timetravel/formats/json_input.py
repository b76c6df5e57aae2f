"""Reading JSON strictly: no repeated keys, and no number that would be quietly rounded."""

import math
from decimal import Decimal
from typing import Any

from timetravel.errors import Invalid


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. With a key twice, another reader could take an unchecked value."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def exact_float(text: str) -> float:
    """A float that is what was typed. Seventeen digits pass, as some JSON writers print so."""
    number = float(text)
    spellings = map(Decimal, (repr(number), f"{number:.17g}"))
    if math.isfinite(number) and Decimal(text) not in spellings:
        raise Invalid(
            f"{text[:60]} has more digits than a float can hold, and would become {number!r}. "
            "Round it or, for a decimal, put it in quotes."
        )
    return number
