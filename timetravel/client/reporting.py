"""A meter that hands its readings on now and then, away from the calls that it times."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from timetravel.errors import first_line
from timetravel.formats.measures import Readings, Tally
from timetravel.graphs.metering import Meter

log = logging.getLogger("timetravel.client")
INTERVAL = 10.0
_EXIT_SECONDS = 2


class Reporter(Meter):
    """Readings that cannot be sent wait for the next time. They take no more room by waiting."""

    def __init__(self, send: Callable[[Readings], object]) -> None:
        self._send = send
        self._reset()
        _everyone.add(self)

    def _reset(self) -> None:
        super().__init__()
        self._timer: threading.Timer | None = None
        self._sending = threading.Lock()

    def note(self, name: str, began: float) -> None:
        super().note(name, began)
        if self._timer is None:
            self._arm()

    def _arm(self) -> None:
        with self._lock, suppress(RuntimeError):  # out of threads, or exiting
            if self._timer is None:
                timer = threading.Timer(INTERVAL, self._report)
                timer.name, timer.daemon = "timetravel-meter", True
                timer.start()
                self._timer = timer

    def _disarm(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    def _report(self) -> None:
        if not self.flush():
            self._arm()

    def flush(self, timeout: float = -1) -> bool:
        """It never raises, since a figure must not cost an agent anything."""
        self._disarm()
        if not self._sending.acquire(timeout=timeout):
            return False
        taken = self.take()
        try:
            if taken:
                self._send(taken)
        except Exception as error:
            log.debug("Health figures could not be sent: %s", first_line(error))
            with self._lock:
                for name, tally in taken.items():
                    self._readings.setdefault(name, Tally()).add(tally)
            return False
        finally:
            self._sending.release()
        return True

    def discard(self) -> None:
        self._disarm()
        self.take()


_everyone: weakref.WeakSet[Reporter] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for reporter in list(_everyone):
        reporter.flush(_EXIT_SECONDS)


def _in_child() -> None:
    """What was measured before the fork is the parent's to report."""
    for reporter in _everyone:
        reporter._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
