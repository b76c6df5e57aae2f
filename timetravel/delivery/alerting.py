"""Telling people of something that is not about a review."""

from collections.abc import Sequence
from typing import Any

from timetravel.models.delivery import Delivery

from .endpoints import endpoints


def alert(*, kind: str, data: dict[str, Any], channels: Sequence[str]) -> None:
    """Queue it in the caller's transaction. No erasure reaches it, so it may name no thread."""
    known = endpoints()
    for name in dict.fromkeys(f"channels.{name}" for name in channels):
        if name in known:
            known[name].queue(kind=kind, data=data)
        else:  # it fails where an admin sees it
            Delivery.objects.create(endpoint=name, kind=kind, data=data)
