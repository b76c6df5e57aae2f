"""The store claim that an application takes before it resumes a thread, as the dashboard does."""

import os
import socket
import uuid
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import StateSnapshot

from timetravel.errors import Conflict, Invalid
from timetravel.formats import store_claims
from timetravel.formats.channels import CLAIM, CONTROL_WRITES
from timetravel.formats.store_claims import Claimant, StoredClaim

_Write = tuple[RunnableConfig, list[tuple[str, Any]], str]


class AlreadyClaimed(Conflict):
    """Somebody else is resuming the thread, or has answered the question. Do not resume it."""


class ThreadClaim:
    """A context manager, sync or async, inside which nobody else resumes the paused step."""

    def __init__(
        self, graph: Any, config: RunnableConfig, interrupt_id: str | None, take_over: bool
    ) -> None:
        self._graph, self._saver = graph, saver_of(graph)
        self._interrupt_id, self._take_over = interrupt_id, take_over
        self._thread: RunnableConfig = {
            "configurable": {"thread_id": config["configurable"]["thread_id"], "checkpoint_ns": ""}
        }
        name = f"the application ({socket.gethostname()}:{os.getpid()})"
        self._claimant = Claimant(uuid.uuid4().hex[:16], name)

    def __enter__(self) -> None:
        self._saver.put_writes(*self._taking(self._saver.get_tuple(self._thread)))
        self._require_won(self._saver.get_tuple(self._thread))
        if self._interrupt_id and not self._waits(self._graph.get_state(self._thread)):
            self.__exit__(None, None, None)
            raise AlreadyClaimed("That question no longer waits for an answer.")

    async def __aenter__(self) -> None:
        await self._saver.aput_writes(*self._taking(await self._saver.aget_tuple(self._thread)))
        self._require_won(await self._saver.aget_tuple(self._thread))
        state = await self._graph.aget_state(self._thread) if self._interrupt_id else None
        if state and not self._waits(state):
            await self.__aexit__(None, None, None)
            raise AlreadyClaimed("That question no longer waits for an answer.")

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if store_claims.has_ended(error):
            self._saver.put_writes(*self._row(store_claims.release_id(self._head_id, self._number)))

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if store_claims.has_ended(error):
            await self._saver.aput_writes(
                *self._row(store_claims.release_id(self._head_id, self._number))
            )

    def _taking(self, head: CheckpointTuple | None) -> _Write:
        if head is None:
            raise Invalid("The graph's saver has no such thread, so there is nothing to resume.")
        last = _claim_at(head)
        if not (last.released or self._take_over):
            raise AlreadyClaimed(f"The thread is being resumed by {last.by}, or that was cut off.")
        self._head, self._head_id = head.config, head.checkpoint["id"]
        self._number = last.number + 1
        return self._row(store_claims.claim_id(self._head_id, self._number))

    def _row(self, task_id: str) -> _Write:
        return self._head, [(CLAIM, self._claimant.row())], task_id

    def _require_won(self, head: CheckpointTuple | None) -> None:
        if head is None or head.checkpoint["id"] != self._head_id:
            raise AlreadyClaimed("The thread has just moved on.")
        if (found := _claim_at(head)).token != self._claimant.token:
            raise AlreadyClaimed(f"The thread is being resumed by {found.by}.")
        writes = head.pending_writes or ()
        self._finished = {task_id for task_id, name, _ in writes if name not in CONTROL_WRITES}

    def _waits(self, state: StateSnapshot) -> bool:
        """Whether the question is open. Older LangGraphs go on listing that of a finished task."""
        unfinished = [task for task in state.tasks if task.id not in self._finished]
        return any(asked.id == self._interrupt_id for t in unfinished for asked in t.interrupts)


def claim(
    graph: Any, config: RunnableConfig, interrupt_id: str | None = None, *, take_over: bool = False
) -> ThreadClaim:
    """Claim a paused thread for as long as the `with` or `async with` block resumes it.

    Entering raises AlreadyClaimed if somebody else has it, or if `interrupt_id` no longer waits.
    `take_over` is for a claim whose holder is known to be dead.
    """
    return ThreadClaim(graph, config, interrupt_id, take_over)


def saver_of(graph: Any) -> BaseCheckpointSaver[Any]:
    if not isinstance(graph.checkpointer, BaseCheckpointSaver):
        raise Invalid("The graph has no checkpointer. Pass the one that the application runs.")
    return graph.checkpointer


def _claim_at(head: CheckpointTuple) -> StoredClaim:
    return store_claims.latest_claim(
        head.checkpoint["id"], head.metadata, head.pending_writes or ()
    )
