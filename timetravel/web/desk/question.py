"""A review's question, as a person reads it."""

from functools import cached_property
from typing import Any

from timetravel.access.masking import masked
from timetravel.formats.prompts import prompt_of
from timetravel.formats.values import unwrap
from timetravel.models import Review
from timetravel.reviews.cautions import cautions_of
from timetravel.reviews.situation import Situation


class Question:
    def __init__(self, situation: Situation) -> None:
        self.situation, self.review = situation, situation.review
        self._value = masked(self.review.interrupt.value, situation.thread.source)

    @property
    def prompt(self) -> str:
        return "" if self.situation.calls else prompt_of(unwrap(self._value))

    @property
    def payload(self) -> Any:
        """What it holds besides the sentence that is its heading."""
        value = unwrap(self._value)
        if isinstance(value, dict):
            return {
                key: item for key, item in value.items() if item is not prompt_of(value)
            } or None
        return None if isinstance(value, str) else self._value

    @cached_property
    def cautions(self) -> list[str]:
        return cautions_of(self.situation) if self.review.status in Review.WAITING else []
