"""Periodic tasks: recording outside actions, sealing new rows and saving signed heads."""

import time
from collections.abc import Callable

from timetravel import conf

from .external_changes import notice_outside
from .seals.actions import seal
from .signatures import heads_folder, save_head

_last: dict[str, float] = {}


def _every(seconds: float, name: str, work: Callable[[], object]) -> None:
    """Do the work if `seconds` have passed since it last succeeded."""
    if name not in _last or time.monotonic() - _last[name] >= seconds:
        work()
        _last[name] = time.monotonic()


def seal_when_due() -> None:
    _every(conf.current().audit.seal_interval, "seal", seal)


def save_head_when_due() -> None:
    if folder := heads_folder():
        _every(conf.current().audit.head_interval, "head", lambda: save_head(folder))


TASKS: list[tuple[float, Callable[[], object]]] = [
    (10, notice_outside),
    (5, seal_when_due),
    (30, save_head_when_due),
]
