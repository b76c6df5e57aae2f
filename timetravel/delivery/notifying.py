from collections.abc import Sequence
from typing import Literal

from timetravel.models import Review

Occasion = Literal["new", "overdue", "escalated", "failed", "assigned", "second_approval"]


def notify(*, review: Review, occasion: Occasion, queue: str, channels: Sequence[str]) -> None:
    """Queue a message on each of these `[delivery.channels.NAME]`, in the caller's transaction."""
