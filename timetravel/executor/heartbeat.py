"""Keeping a run's lease, and knowing how long it is sure to hold."""

import threading
import time
from collections.abc import Callable
from typing import Self, TypeVar

from django.db import Error, InterfaceError, OperationalError, connection

from timetravel import conf
from timetravel.models import Run

from . import leases
from .processes import Child

T = TypeVar("T")
# The part of a lease that is relied on. The rest is for a child to be gone before its run is.
_SURE = 0.9


class Heartbeat:
    """In a thread of its own, because reading a slow store must not cost the lease."""

    def __init__(self, run: Run, *, fenced: bool) -> None:
        self._run, self._fenced, self._period = run, fenced, conf.current().lease
        self._sure_until = time.monotonic() + self._period * _SURE
        self._child: Child | None = None
        self._over, self._moving = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        self._thread.join()
        if self._child:
            self._child.fence(None)

    def _beat(self) -> None:
        while not self._over.wait(self._period / 4):
            try:
                self._renew()
            except Error:
                connection.close()
        connection.close()

    def _renew(self, child: Child | None = None) -> bool:
        until = time.monotonic() + self._period * _SURE
        if not leases.renew(self._run):
            return False
        with self._moving:
            self._sure_until = max(self._sure_until, until)
            if child and time.monotonic() < self._sure_until:
                self._child = child
            if self._child:
                self._child.fence(self._sure_until)
        return True

    def permit(self, child: Child) -> bool:
        """Whether the lease holds now. A renewal that was long in returning is made again."""
        while self.insist(lambda: self._renew(child if self._fenced else None)):
            if time.monotonic() < self._sure_until and (self._child or not self._fenced):
                return True
        return False

    def insist(self, ask: Callable[[], T]) -> T:
        """While the lease lasts, an archive that restarts is no reason to kill a payment."""
        while True:
            try:
                return ask()
            except (OperationalError, InterfaceError):
                if time.monotonic() > self._sure_until:
                    raise
                connection.close()
                time.sleep(0.1)
