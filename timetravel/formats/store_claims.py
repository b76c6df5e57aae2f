"""Store claims: rows in a store that say who is moving a thread on, so that nobody else does.

A claim is a pending write at the root graph's head, on a channel that no graph has. Its task ID
follows from the checkpoint and from how many claims it had before. So two parties that saw the
same thread write under the same ID, and a saver keeps only the first. A second row releases it.

A checkpoint that a claiming run saves has the run's token in its metadata, and counts as claimed
until it is released. That is its claim number 0.
"""

import datetime as dt
import hashlib
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .channels import CLAIM, CLAIM_TAG
from .decoder import decode
from .history import History
from .rows import Key

_NAMESPACE = uuid.UUID("3f0c1c0e-6f5b-4d5e-9d55-7c1a1f6f0b52")


@dataclass(frozen=True, slots=True)
class Claimant:
    """Who takes a store claim. `token` is new for each run; `name` tells a person where to look."""

    token: str
    name: str

    def row(self) -> dict[str, str]:
        return {
            "token": self.token,
            "by": self.name,
            "at": dt.datetime.now(dt.timezone.utc).isoformat(),
        }


@dataclass(frozen=True, slots=True)
class StoredClaim:
    """The latest claim on a checkpoint."""

    number: int
    token: str
    by: str
    at: dt.datetime | None
    released: bool


def token_of(lease: str) -> str:
    """A run's token. It follows from the run's lease, which is not for the store to know."""
    return hashlib.sha256(lease.encode()).hexdigest()[:16]


def claim_id(checkpoint_id: str, number: int) -> str:
    return str(uuid.uuid5(_NAMESPACE, f"{checkpoint_id} claim {number}"))


def release_id(checkpoint_id: str, number: int) -> str:
    return str(uuid.uuid5(_NAMESPACE, f"{checkpoint_id} release {number}"))


def latest_claim(
    checkpoint_id: str, metadata: Mapping[str, Any], writes: Iterable[tuple[str, str, Any]]
) -> StoredClaim:
    """A checkpoint's latest claim, from its writes as task ID, channel and value.

    With no claim, number 0 counts as released.

    A row that cannot be read still counts, as the claim of somebody unknown.
    """
    rows = {task_id: value for task_id, channel, value in writes if channel == CLAIM}
    number = 0
    while claim_id(checkpoint_id, number + 1) in rows:
        number += 1
    released = release_id(checkpoint_id, number) in rows
    if not number:
        token = metadata.get(CLAIM_TAG)
        return StoredClaim(0, str(token or ""), "a run of a dashboard", None, released or not token)
    row = rows[claim_id(checkpoint_id, number)]
    row, at = row if isinstance(row, dict) else {}, None
    with suppress(ValueError):
        at = dt.datetime.fromisoformat(str(row.get("at"))).astimezone(dt.timezone.utc)
    return StoredClaim(
        number, str(row.get("token")), str(row.get("by", "somebody"))[:200], at, released
    )


def stored_claim(history: History, key: Key) -> StoredClaim:
    outline = history.outline(key)
    rows = [(w.task_id, CLAIM, decode(w.value)) for w in history.writes(key) if w.channel == CLAIM]
    return latest_claim(key.checkpoint_id, outline.metadata if outline else {}, rows)


def has_ended(error: BaseException | None) -> bool:
    """Whether a resume that raised this is over. After a cancellation, a node may still run."""
    return error is None or isinstance(error, Exception)
