"""What passes between the saver and its database threads."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from timetravel.formats.cipher import is_encrypted
from timetravel.formats.decoder import decode
from timetravel.formats.rows import CheckpointRow, Encoded, WriteRow
from timetravel.runner.checkpoints import address


def _metadata(stored: Encoded) -> Any:
    if is_encrypted(stored):  # that of an experiment on a thread from MongoDB
        return found if isinstance(found := decode(stored), dict) else {}
    if stored.codec == "json":
        return json.loads(stored.data)
    return JsonPlusSerializer().loads_typed(stored)


def pending(write: WriteRow, serde: SerializerProtocol) -> PendingWrite:
    return write.task_id, write.channel, serde.loads_typed(write.value)


@dataclass(frozen=True, slots=True)
class Saved:
    row: CheckpointRow
    writes: list[WriteRow]

    def load(self, serde: SerializerProtocol) -> CheckpointTuple:
        row = self.row
        checkpoint = serde.loads_typed(row.body)
        checkpoint["channel_values"] = {k: serde.loads_typed(v) for k, v in row.blobs.items()}
        return CheckpointTuple(
            address(row.thread_id, *row.key),
            checkpoint,
            _metadata(row.metadata),
            address(row.thread_id, row.ns, row.parent_id) if row.parent_id else None,
            [pending(write, serde) for write in self.writes],
        )


@dataclass(slots=True)
class Listing:
    """The arguments of `list`, and how far it has got."""

    thread_id: str | None
    columns: dict[str, str]
    metadata: Mapping[str, Any]
    remaining: int
    after: tuple[str, int] | None = None

    @classmethod
    def of(
        cls,
        config: RunnableConfig | None,
        filter: Mapping[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Self:
        values = (config or {}).get("configurable", {})
        columns = {
            "ns": values.get("checkpoint_ns"),
            "checkpoint_id": values.get("checkpoint_id") or None,
            "checkpoint_id__lt": before["configurable"].get("checkpoint_id") if before else None,
        }
        return cls(
            str(values["thread_id"]) if config else None,
            {name: value for name, value in columns.items() if value is not None},
            filter or {},
            sys.maxsize if limit is None else limit,
        )

    def accepts(self, stored: Encoded) -> bool:
        found = _metadata(stored) if self.metadata else {}
        return all(found.get(name) == value for name, value in self.metadata.items())
