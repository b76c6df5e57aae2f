"""The store claim that an application takes before it resumes a thread, as the dashboard does."""

from __future__ import annotations  # `Interrupt` is generic only in new versions

import os
import socket
import uuid
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Interrupt, StateSnapshot

from timetravel.errors import Conflict, Invalid
from timetravel.formats import store_claims
from timetravel.formats.channels import CLAIM, CONTROL_WRITES, RESUME
from timetravel.formats.store_claims import Claimant, StoredClaim
from timetravel.runner.compat import COUNTS_QUESTIONS

_Write = tuple[RunnableConfig, list[tuple[str, Any]], str]
_APPLICATION = "the application ("  # how the name of each claimant here starts


class AlreadyClaimed(Conflict):
    """Somebody else is resuming the thread, or has answered the question. Do not resume it."""


class ThreadClaim:
    """A context manager, sync or async, inside which nobody else resumes the paused step."""

    def __init__(
        self,
        graph: Any,
        config: RunnableConfig,
        asked: str | Interrupt[Any] | None,
        take_over: bool,
    ) -> None:
        self._graph, self._saver = graph, saver_of(graph)
        self._asked, self._take_over = asked, take_over
        self._thread: RunnableConfig = {
            "configurable": {"thread_id": config["configurable"]["thread_id"], "checkpoint_ns": ""}
        }
        name = f"{_APPLICATION}{socket.gethostname()}:{os.getpid()})"
        self._claimant = Claimant(uuid.uuid4().hex[:16], name)

    def __enter__(self) -> None:
        self._saver.put_writes(*self._taking(self._saver.get_tuple(self._thread)))
        self._require_won(self._saver.get_tuple(self._thread))
        try:
            if self._asked:
                state = self._graph.get_state(self._thread, subgraphs=self._id_is_unsure)
                if asker := self._require_waiting(state):
                    _require_unanswered(self._saver.get_tuple(asker[0]), asker[1])
        except Exception:
            self.__exit__(None, None, None)
            raise

    async def __aenter__(self) -> None:
        await self._saver.aput_writes(*self._taking(await self._saver.aget_tuple(self._thread)))
        self._require_won(await self._saver.aget_tuple(self._thread))
        try:
            if self._asked:
                state = await self._graph.aget_state(self._thread, subgraphs=self._id_is_unsure)
                if asker := self._require_waiting(state):
                    _require_unanswered(await self._saver.aget_tuple(asker[0]), asker[1])
        except Exception:
            await self.__aexit__(None, None, None)
            raise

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
        rows = [row for _, name, row in writes if name == CLAIM and isinstance(row, dict)]
        reviewed = not all(str(row.get("by")).startswith(_APPLICATION) for row in rows)
        # Older LangGraphs give all of a task's questions one ID.
        self._id_is_unsure = reviewed and isinstance(self._asked, str) and not COUNTS_QUESTIONS

    def _require_waiting(self, state: StateSnapshot) -> tuple[RunnableConfig, str] | None:
        """Raise unless the question is open. Gives its task, if the ID may be another's."""
        asker = None
        # Older LangGraphs go on listing the question of a finished task.
        tasks = [task for task in state.tasks if task.id not in self._finished]
        while task := next((t for t in tasks if any(map(self._is_asked, t.interrupts))), None):
            asker, tasks = (state.config, task.id), []
            if isinstance(task.state, StateSnapshot):
                state, tasks = task.state, list(task.state.tasks)
        if asker is None:
            raise AlreadyClaimed("That question no longer waits for an answer.")
        return asker if self._id_is_unsure else None

    def _is_asked(self, found: Interrupt[Any]) -> bool:
        if not isinstance(self._asked, Interrupt):
            return found.id == self._asked
        if found.id != self._asked.id:
            return False
        serde = self._saver.serde  # a stored tuple, for one, comes back as a list
        return COUNTS_QUESTIONS or bool(
            found.value == serde.loads_typed(serde.dumps_typed(self._asked.value))
        )


def _require_unanswered(saved: CheckpointTuple | None, task_id: str) -> None:
    writes = (saved.pending_writes if saved else None) or ()
    if any(write[:2] == (task_id, RESUME) and write[2] for write in writes):
        raise AlreadyClaimed(
            "A reviewer may have answered that question, and this LangGraph gives the node's next "
            "one the same ID. To answer the next one, claim with its Interrupt in place of the ID."
        )


def claim(
    graph: Any,
    config: RunnableConfig,
    interrupt_id: str | Interrupt[Any] | None = None,
    *,
    take_over: bool = False,
) -> ThreadClaim:
    """Claim a paused thread for as long as the `with` or `async with` block resumes it.

    Entering raises AlreadyClaimed if somebody else has it, or if `interrupt_id` no longer waits.
    That may also be the `Interrupt`, whose value tells it from another question of the same ID.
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
