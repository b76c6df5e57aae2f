"""Letting requests go before periodic work, with which they share one interpreter.

A request lets go of the interpreter at each query, and a busy thread then keeps it for 5 ms.
"""

import time
from collections.abc import Callable
from typing import Any

from django.core.signals import request_finished, request_started
from django.db import connection

# A page's next request usually follows at once.
_LINGER_SECONDS = 0.02
_LONGEST_REQUEST_SECONDS = 0.5
_busy_until = 0.0


def _started(**signal: Any) -> None:
    global _busy_until
    _busy_until = time.monotonic() + _LONGEST_REQUEST_SECONDS


def _finished(**signal: Any) -> None:
    global _busy_until
    _busy_until = time.monotonic() + _LINGER_SECONDS


def watch_requests() -> None:
    request_started.connect(_started)
    request_finished.connect(_finished)


class GivingWay:
    """A wrapper for a connection's queries. In all, it waits no longer than `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._patience = patience

    def __call__(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        # Within a transaction, it may hold the very lock that the request is waiting for.
        while self._patience > 0 and not connection.in_atomic_block:
            if (began := time.monotonic()) >= _busy_until:
                break
            time.sleep(_LINGER_SECONDS)
            self._patience -= time.monotonic() - began
        return execute(*arguments)
