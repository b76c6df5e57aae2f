"""Entries that a form holds but would not send. Nothing is sent until a person lets them go."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from timetravel.errors import Invalid


@dataclass(frozen=True, slots=True)
class Discard:
    """A checkbox for `reviews/_discard.html`. Its tick holds only for the items that it listed."""

    name: str
    items: list[str]
    data: Mapping[str, Any]

    @property
    def summary(self) -> str:
        return "; ".join(self.items)

    @property
    def token(self) -> str:
        return xxhash.xxh3_64_hexdigest(ascii(self.items).encode())

    @property
    def confirmed(self) -> bool:
        return bool(self.data.get(self.name) == self.token)

    def require(self, advice: str) -> None:
        if self.items and not self.confirmed:
            raise Invalid(
                f"This would leave out {self.summary}. {advice}, or tick “Discard”.",
                field=self.name,
            )
