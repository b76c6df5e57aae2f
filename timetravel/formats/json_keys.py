"""Refusing JSON that two programs could read differently."""

from typing import Any


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. With a key twice, another reader could take an unchecked value."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("an object has the same key twice")
    return found
