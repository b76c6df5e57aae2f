"""Keeping what the demo's applications log, as JSON Lines dated by the scripted clock."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from timetravel.client import LogFilter
from timetravel.client.log_records import json_line

from .recorder import Recorder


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
