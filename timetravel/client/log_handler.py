"""The `logging` handler that sends records to the dashboard."""

import copy
import logging
import threading
import uuid

from .log_records import json_line
from .log_shipping import ROUTE, THREAD_NAME, LogShipper
from .log_stamps import LogFilter
from .shipping import EXIT_SECONDS
from .transport import Endpoint

# Where the dashboard shares the agent's process, these log each batch as it arrives.
_ACCESS_LOGGERS = ("django.server", "django.request", "uvicorn.access", "gunicorn.access")


class LogHandler(logging.Handler):
    """Logging never waits for the network and never raises. `logging` flushes it at exit.

    Give `source` where several sources use the same thread IDs. Once `max_bytes` of lines are
    waiting, the oldest are dropped.
    """

    def __init__(
        self,
        url: str,
        token: str,
        *,
        source: str = "",
        level: int | str = logging.NOTSET,
        max_bytes: int = 16 * 2**20,
    ) -> None:
        self._shipper = LogShipper(Endpoint.of(url, token, source), max_bytes)
        self._stamper, self._local = LogFilter(), threading.local()
        self._reported = 0
        super().__init__(level)

    @property
    def dropped(self) -> int:
        """How many records will never reach the dashboard."""
        return self._shipper.dropped

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the handler's lock, which `logging` holds while it waits for the last flush."""
        if passed := self.filter(record):
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)

    def emit(self, record: logging.LogRecord) -> None:
        # Sending may log, and so may a value's `__str__`.
        if record.threadName == THREAD_NAME or getattr(self._local, "busy", False):
            return
        self._local.busy = True
        try:
            if not (record.name in _ACCESS_LOGGERS and ROUTE in record.getMessage()):
                self._stamper.filter(stamped := copy.copy(record))
                self._shipper.ship(json_line(stamped, log_record_uid=uuid.uuid4().hex))
        except Exception:
            self._shipper.ship(None)
        finally:
            self._local.busy = False

    def flush(self, timeout: float = EXIT_SECONDS) -> None:
        """Waits until all is sent, the dashboard fails to answer, or the time is up."""
        self._shipper.flush(timeout)

    def close(self) -> None:
        """Says on standard error what is missing, since this may be the only handler there is."""
        missing = self._shipper.dropped + self._shipper.unsent()
        if missing > self._reported and logging.lastResort:
            self._reported = missing
            text = (
                f"timetravel: {missing:,} of this process's log lines did not reach the dashboard."
            )
            logging.lastResort.handle(logging.makeLogRecord({"msg": text}))
        super().close()
