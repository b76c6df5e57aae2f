"""Running graphs now, and recording them and their logs as if over the last two days."""

import copy
import datetime as dt
import logging
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.pregel import Pregel

from timetravel.client import LogFilter
from timetravel.client.logs import json_line

Graph = Pregel[Any, Any, Any, Any]


class Recorder(SqliteSaver):
    """The official saver, except that a checkpoint's `ts` comes from a scripted clock."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection)
        self.now = self._present = dt.datetime.now(dt.UTC)
        self._random = random.Random(0)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        self.wait(seconds=self._random.uniform(0.1, 2))
        stamped = checkpoint.copy()
        stamped["ts"] = self.now.isoformat()
        return super().put(config, stamped, metadata, new_versions)

    def wait(self, **duration: float) -> None:
        self.now += dt.timedelta(**duration)

    def thread(self, graph: Graph, thread_id: str, hours_ago: float, **metadata: str) -> "Thread":
        """Set the clock to when the thread begins."""
        self.now = self._present - dt.timedelta(hours=hours_ago)
        bound = copy.copy(graph)
        bound.checkpointer = self
        # One task at a time, so that the same siblings have finished whenever one fails.
        config = RunnableConfig(
            configurable={"thread_id": thread_id}, metadata=dict(metadata), max_concurrency=1
        )
        return Thread(bound, config)


@dataclass(frozen=True)
class Thread:
    graph: Graph
    config: RunnableConfig

    def run(self, value: Any, context: Any = None) -> None:
        self.graph.invoke(value, self.config, context=context, durability="sync")

    def fork(self, before: str, values: dict[str, Any]) -> None:
        """Edit the latest checkpoint at which `before` was next, and run on from the edit."""
        history = list(self.graph.get_state_history(self.config))
        base = next(state for state in history if state.next == (before,))
        edited = self.graph.update_state(self._at(base.config), values)
        self.graph.invoke(None, self._at(edited), durability="sync")

    def _at(self, place: RunnableConfig) -> RunnableConfig:
        return {**self.config, "configurable": place["configurable"]}


class _ScriptedLine(logging.Formatter):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def format(self, record: logging.LogRecord) -> str:
        self._recorder.wait(milliseconds=4)
        record.created = self._recorder.now.timestamp()
        return json_line(record)


@contextmanager
def journal(path: Path, recorder: Recorder) -> Iterator[None]:
    """Meanwhile, the demo's records go to this file and nowhere else."""
    logger = logging.getLogger(__package__)
    level, propagate = logger.level, logger.propagate
    with closing(logging.FileHandler(path, "w", encoding="utf-8")) as handler:
        handler.addFilter(LogFilter())
        handler.setFormatter(_ScriptedLine(recorder))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
