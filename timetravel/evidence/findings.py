"""What checking seals finds, and its counts."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True, slots=True, order=True)
class Finding:
    """`seq` is the entry whose seal is broken.

    `mark` is a digest of the change itself, so another change to the same row is another finding.
    """

    seq: int
    thread_key: int
    text: str
    in_archive: bool = True
    mark: str = ""
    acknowledged_in: int = 0  # the number of an entry

    @property
    def id(self) -> str:
        return f"{self.thread_key}-{self.mark[:10]}"

    def as_json(self) -> dict[str, Any]:
        found = {"id": self.id, "entry": self.seq, "text": self.text, "in_archive": self.in_archive}
        return found | {"acknowledged_in": self.acknowledged_in or None}


@dataclass(slots=True)
class Tally:
    """Counts of rows, but for `threads`, and those `compared` with their store."""

    threads: int = 0
    compared: int = 0
    intact: int = 0
    unsealed: int = 0
    revised: int = 0  # in place, as LangGraph does
    deleted: int = 0  # as the trail records, or as the configuration expects
    findings: list[Finding] = field(default_factory=list)
    # Checkpoints that only the archive still has. Applications delete and prune their threads.
    left_store: list[Finding] = field(default_factory=list)
    acknowledged: list[Finding] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        for name in (part.name for part in fields(Tally)):
            total = getattr(self, name)
            total += getattr(other, name)
            setattr(self, name, total)
