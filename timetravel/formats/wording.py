"""Small pieces of English that pages and commands share."""

from collections import Counter
from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tally(names: Iterable[str]) -> str:
    """As in "fetch ×5, parse"."""
    counts = sorted(Counter(names or ()).items())
    return ", ".join(f"{name} ×{count}" if count > 1 else name for name, count in counts)
