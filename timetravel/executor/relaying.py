"""The child's side of an experiment: each save goes to the worker, as rows for the archive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.base import SerializerProtocol

from timetravel.client.rows import checkpoint_row, only_control, place_of, write_rows


@dataclass(frozen=True, slots=True)
class Relay:
    send: Callable[..., None]
    thread_id: str
    serde: SerializerProtocol

    def _place(self, config: RunnableConfig) -> tuple[str, str, str]:
        """A node may call a subgraph under another thread ID, which must not become a thread."""
        return self.thread_id, *place_of(config)[1:]

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        row = checkpoint_row(self.serde, self._place(config), checkpoint, metadata)
        self.send("rows", [(row, True)])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> None:
        rows = write_rows(self.serde, self._place(config), writes, task_id, path, ranked=False)
        self.send("rows", [(row, only_control(writes)) for row in rows])
