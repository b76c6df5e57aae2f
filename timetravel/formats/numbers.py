"""Reading a number that a person or a program typed, without quietly rounding it."""

import math
from decimal import Decimal

from timetravel.errors import Invalid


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
