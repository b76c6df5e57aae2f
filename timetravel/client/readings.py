"""Reporting a saver's health readings, away from the calls that they time."""

import logging
from collections.abc import Callable

from timetravel.formats.measures import Readings
from timetravel.runner.savers.meter import Meter

from .sender import Sender

log = logging.getLogger("timetravel.client")


class Reporter(Sender[Readings], Meter):
    """A meter that hands its readings to `deliver` every few seconds.

    They wait as tallies, not in the queue, so they take no more room however long they wait.
    """

    thread_name = "timetravel-meter"
    linger = 10.0
    exit_order = 1  # after rows, which matter more

    def __init__(self, deliver: Callable[[Readings], object]) -> None:
        self._deliver = deliver
        super().__init__(max_bytes=0)

    def note(self, name: str, began: float) -> None:
        super().note(name, began)
        with self._changed:
            self._start()

    def close(self) -> None:
        """Stop reporting, and give up what is not sent."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _reset(self) -> None:
        super()._reset()
        Meter.__init__(self)

    def _has_work(self) -> bool:
        return bool(self._readings or self._sending)

    def _next_batch(self) -> list[Readings]:
        return [self.take()]

    def _send(self, batch: list[Readings]) -> None:
        self._deliver(batch[0])

    def _on_outage(self, cause: str) -> None:
        log.debug("Health figures could not be sent: %s", cause)

    def _on_exit(self, timeout: float) -> None:
        self.flush(timeout)
