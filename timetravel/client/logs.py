"""An agent's logs: stamping records with their thread and step, and sending them."""

import copy
import datetime as dt
import json
import logging
import math
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from itertools import islice
from types import MappingProxyType
from typing import Any

from timetravel.errors import Invalid

from .http import Dashboard, PushError
from .sender import EXIT_SECONDS, REJECTED, Sender

log = logging.getLogger("timetravel.client")

STAMPS = ("thread_id", "checkpoint_id", "checkpoint_ns", "node", "task_id")
_bound: ContextVar[Mapping[str, Any]] = ContextVar("timetravel_logs", default=MappingProxyType({}))

# Where the dashboard shares the agent's process, these log each batch as it arrives.
_ACCESS_LOGGERS = ("django.server", "django.request", "uvicorn.access", "gunicorn.access")
_ROUTE = "/api/v1/logs/"
_LINE_OVERHEAD = 64
_MAX_TEXT_CHARS = 100_000
_MAX_VALUE_CHARS = 2000
_MAX_VALUES = 200
_MAX_DEPTH = 6
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName", "color_message"}
_FORMATTER = logging.Formatter()


@contextmanager
def bind(thread_id: object = None, **keys: object) -> Iterator[None]:
    """Stamp what is logged in this block, and in the tasks that it starts. Blocks can nest."""
    _follow_async_tasks()
    named = {} if thread_id is None else {"thread_id": str(thread_id)}
    token = _bound.set({**_bound.get(), **keys, **named})
    try:
        yield
    finally:
        _bound.reset(token)


def log_context() -> dict[str, Any]:
    """What `bind` set and, inside a node, where the graph is."""
    _follow_async_tasks()
    return {**_bound.get(), **{name: value for name, value in _place().items() if value}}


def _place() -> dict[str, str | None]:
    """Where the running task is, by its config, which every LangGraph version fills in alike."""
    # Where a sync graph and an async one are nested, both are known, and the inner one counts.
    config = max(_configs(), key=lambda config: len(_namespace(config)), default={})
    # The last segment is the task's own.
    ns, _, own = _namespace(config).rpartition("|")
    values = config.get("configurable", {})
    if not (checkpoint_id := values.get("checkpoint_map", {}).get(ns)):
        return {}
    thread_id = values.get("thread_id")
    return {
        "thread_id": None if thread_id is None else str(thread_id),
        "checkpoint_id": checkpoint_id,
        "checkpoint_ns": ns,
        "node": config.get("metadata", {}).get("langgraph_node"),
        "task_id": own.rpartition(":")[2],
    }


def _namespace(config: Mapping[str, Any]) -> str:
    return config.get("configurable", {}).get("checkpoint_ns") or ""


def _configs() -> Iterator[Mapping[str, Any]]:
    if "langgraph.pregel" not in sys.modules:  # then no graph is running
        return
    with suppress(ImportError, RuntimeError):  # outside a run
        from langgraph.config import get_config

        from timetravel.runner.current import async_task_config

        if noted := async_task_config.get():
            yield noted
        yield get_config()


@cache
def _follow_async_tasks() -> None:
    """On Python 3.10, have LangGraph's async tasks note their config, as it does on later ones."""
    if sys.version_info < (3, 11) and find_spec("langgraph"):
        with suppress(ImportError, AttributeError, TypeError, Invalid):  # older than 0.6
            from timetravel.runner import patches

            patches.install(*patches.TASK_HOOK)


class LogFilter(logging.Filter):
    """Stamps records, and drops none. Add it to a handler: a logger's filters skip its children.

    A stamp that is not known is empty, so a format such as `%(thread_id)s` works everywhere.
    """

    def __init__(self, name: str = "") -> None:
        super().__init__(name)
        _follow_async_tasks()

    def filter(self, record: logging.LogRecord) -> bool:
        context, given = log_context(), vars(record)
        # A record that names another thread is about that thread, and not about this step.
        if str(given.get("thread_id") or "") not in ("", context.get("thread_id", "")):
            context = {name: value for name, value in context.items() if name not in STAMPS}
        for name, value in context.items():
            given.setdefault(name, value)
        for name in STAMPS:
            given[name] = given.get(name) or context.get(name, "")
        return True


class LogHandler(logging.Handler):
    """A handler that stamps records and sends them to the dashboard in the background.

    Logging never waits for the network and never raises, and `logging` flushes it at exit.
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
        self._sender = _LineSender(Dashboard.of(url, token, source), max_bytes)
        self._stamper, self._local = LogFilter(), threading.local()
        self._reported = 0
        super().__init__(level)

    @property
    def dropped(self) -> int:
        """How many records will never reach the dashboard."""
        return self._sender.dropped

    def handle(self, record: logging.LogRecord) -> bool:
        """Filter and emit without the handler's lock, which `logging` has during the last flush."""
        if passed := self.filter(record):
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)

    def emit(self, record: logging.LogRecord) -> None:
        # Sending may log, and so may a value's `__str__`.
        if record.threadName == _LineSender.thread_name or getattr(self._local, "busy", False):
            return
        self._local.busy = True
        try:
            if not (record.name in _ACCESS_LOGGERS and _ROUTE in record.getMessage()):
                self._stamper.filter(stamped := copy.copy(record))
                self._sender.ship(json_line(stamped, log_record_uid=uuid.uuid4().hex))
        except Exception:
            self._sender.ship(None)
        finally:
            self._local.busy = False

    def flush(self, timeout: float = EXIT_SECONDS) -> None:
        """Waits until all is sent, the dashboard fails to answer, or the time is up."""
        self._sender.flush(timeout)

    def close(self) -> None:
        """Says on standard error what is missing, since this may be the only handler there is."""
        missing = self._sender.missing()
        if missing > self._reported and logging.lastResort:
            self._reported = missing
            text = (
                f"timetravel: {missing:,} of this process's log lines did not reach the dashboard."
            )
            logging.lastResort.handle(logging.makeLogRecord({"msg": text}))
        super().close()


class _LineSender(Sender[str]):
    """Sends JSON lines. Only its own thread logs, and never while it has the lock."""

    thread_name = "timetravel-logs"
    linger = 0.5

    def __init__(self, endpoint: Dashboard, max_bytes: int) -> None:
        self._endpoint = endpoint
        super().__init__(max_bytes)

    def _reset(self) -> None:
        super()._reset()
        self.dropped, self._warned_of_drops = 0, False

    def ship(self, line: str | None) -> None:
        """Queue a line. None stands for a record that could not be written as one."""
        with self._changed:
            if line is None or self._size(line) > self._max_bytes:
                self.dropped += 1
            else:
                self._push(line)

    def missing(self) -> int:
        """How many lines were dropped or are still waiting."""
        with self._changed:
            return self.dropped + len(self._queue) + len(self._sending)

    def _size(self, item: str) -> int:
        return len(item) + _LINE_OVERHEAD

    def _on_overflow(self, item: str) -> None:
        self.dropped += 1

    def _on_outage(self, cause: str) -> None:
        log.warning("%s The log handler keeps trying, and the agent is not affected.", cause)

    def _send(self, batch: list[str]) -> None:
        body = f'{{"source": {json.dumps(self._endpoint.source)}, "lines": [{",".join(batch)}]}}'
        why = "the buffer was full, or a record could not be read"
        try:
            refused = int(self._endpoint.post("logs", body, expect={"bad"})["bad"])
        except PushError as error:
            if error.status not in REJECTED:
                raise
            refused, why = len(batch), str(error).rstrip(".")
        with self._changed:
            self.dropped += refused
        if self.dropped and not self._warned_of_drops:
            self._warned_of_drops = True
            log.warning("Some log lines were dropped: %s. See `dropped`.", why)


def json_line(record: logging.LogRecord, **more: str) -> str:
    """A record as a JSON line of bounded size."""
    extra = {name: value for name, value in vars(record).items() if name not in _STANDARD}
    if isinstance(record.msg, dict) and "event" in record.msg:  # from structlog
        extra |= record.msg
        message = _printed(extra.pop("event"))
    else:
        message = _message(record)
    raised = record.exc_info and record.exc_info[0] and _FORMATTER.formatException(record.exc_info)
    traces = (raised or record.exc_text or extra.pop("exception", None), record.stack_info)
    ids = {name: extra.pop(name, None) for name in ("thread_id", "checkpoint_id")}
    line = {
        "time": dt.datetime.fromtimestamp(record.created, dt.timezone.utc).isoformat(),
        "level": logging.getLevelName(min(max(record.levelno // 10, 1), 5) * 10),
        "logger": record.name,
        "message": _cut(message, _MAX_TEXT_CHARS),
        "traceback": _cut("\n".join(map(_printed, filter(None, traces))), _MAX_TEXT_CHARS),
        **{name: _printed(value) for name, value in ids.items() if value},
        "extra": _Plain().of({n: v for n, v in extra.items() if not str(n).startswith("_")}),
    }
    return json.dumps(line | more)


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception:
        return f"{_printed(record.msg)} (its arguments do not fit)"


def _printed(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _cut(text: str, limit: int) -> str:
    """Shorten text in the middle, since a traceback ends with what matters most."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters cut] {text[-limit // 2 :]}"


class _Plain:
    """Turns a record's extra values into JSON data, up to a limit on their number.

    A container is never printed as text, which would take its secrets past the masking.
    """

    def __init__(self) -> None:
        self._left = _MAX_VALUES

    def of(self, value: Any, depth: int = 0) -> Any:
        self._left -= 1
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            if depth > _MAX_DEPTH or self._left < 0:
                return "[cut]"
            return self._items(value, depth)
        if isinstance(value, float) and math.isfinite(value):
            return value
        if value is None or (isinstance(value, int) and abs(value) < 2**64):
            return value
        return _cut(_printed(value), _MAX_VALUE_CHARS if self._left >= 0 else 200)

    def _items(self, value: Any, depth: int) -> Any:
        room = min(self._left, _MAX_VALUES // 2)
        if not isinstance(value, Mapping):
            items = [self.of(item, depth + 1) for item in islice(value, room)]
            return [*items, "[cut]"] if len(value) > room else items
        kept = {_printed(k)[:100]: self.of(v, depth + 1) for k, v in islice(value.items(), room)}
        return kept | ({"[cut]": len(value) - room} if len(value) > room else {})
