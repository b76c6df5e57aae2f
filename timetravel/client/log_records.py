"""A `logging` record as a JSON line of bounded size."""

import datetime as dt
import json
import logging
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

_MAX_TEXT_CHARS = 100_000
_MAX_VALUE_CHARS = 2000
_MAX_VALUES = 200
_MAX_DEPTH = 6
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName", "color_message"}
_FORMATTER = logging.Formatter()


def json_line(record: logging.LogRecord, **more: str) -> str:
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
        "time": dt.datetime.fromtimestamp(record.created, dt.UTC).isoformat(),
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
    """From the middle, since a traceback ends with what matters most."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters cut] {text[-limit // 2 :]}"


class _Plain:
    """Containers are never printed as text, which would take their secrets past the masking."""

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
            return [self.of(item, depth + 1) for item in islice(value, room)] + ["[cut]"] * (
                len(value) > room
            )
        kept = {_printed(k)[:100]: self.of(v, depth + 1) for k, v in islice(value.items(), room)}
        return kept | ({"[cut]": len(value) - room} if len(value) > room else {})
