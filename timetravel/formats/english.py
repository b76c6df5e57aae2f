"""Small pieces of English that pages and commands share."""

from collections import Counter
from collections.abc import Iterable


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def tally(names: Iterable[str]) -> str:
    """Names with their counts, as in "fetch ×5, parse"."""
    counts = sorted(Counter(names or ()).items())
    return ", ".join(f"{name} ×{count}" if count > 1 else name for name, count in counts)


def duration(seconds: float, *, rough: bool = False) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.0f} s" if rough or seconds >= 10 else f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    if minutes < 60:
        return f"{minutes} min"
    hours, minutes = divmod(minutes, 60)
    if hours < 48:
        return f"{hours} h" if rough or not minutes else f"{hours} h {minutes} min"
    return f"{hours // 24} days"


def size(count: int) -> str:
    if count < 1000:
        return f"{count} bytes"
    return f"{count / 1000:.0f} kB" if count < 999_500 else f"{count / 10**6:.1f} MB"
