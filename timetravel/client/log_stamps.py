"""Telling, from inside an agent, which thread and step a log record belongs to."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from langgraph.config import get_config
from langgraph.runtime import get_runtime

STAMPS = ("thread_id", "checkpoint_id", "checkpoint_ns", "node", "task_id")
_bound: ContextVar[Mapping[str, Any]] = ContextVar("timetravel_logs", default=MappingProxyType({}))


@contextmanager
def bind(thread_id: object = None, **keys: object) -> Iterator[None]:
    """Stamp what is logged in this block, and in the tasks that it starts. Blocks can nest."""
    named = {} if thread_id is None else {"thread_id": str(thread_id)}
    token = _bound.set({**_bound.get(), **keys, **named})
    try:
        yield
    finally:
        _bound.reset(token)


def log_context() -> dict[str, Any]:
    """What `bind` set and, inside a node, where the graph is."""
    return {**_bound.get(), **{name: value for name, value in _place().items() if value}}


def _place() -> dict[str, str | None]:
    try:
        config, runtime = get_config(), get_runtime()
    except (RuntimeError, KeyError):  # outside a run
        return {}
    if (task := getattr(runtime, "execution_info", None)) is None:
        return {}
    return {
        "thread_id": task.thread_id and str(task.thread_id),
        "checkpoint_id": task.checkpoint_id,
        # The last segment is the task's own.
        "checkpoint_ns": task.checkpoint_ns.rpartition("|")[0],
        "node": config.get("metadata", {}).get("langgraph_node"),
        "task_id": task.task_id,
    }


class LogFilter(logging.Filter):
    """Stamps records, and drops none. Add it to a handler: a logger's filters skip its children.

    A stamp that is not known is empty, so a format such as `%(thread_id)s` works everywhere.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        context, held = log_context(), vars(record)
        # A record that names another thread is about that thread, and not about this step.
        if str(held.get("thread_id") or "") not in ("", context.get("thread_id", "")):
            context = {name: value for name, value in context.items() if name not in STAMPS}
        for name, value in context.items():
            held.setdefault(name, value)
        for name in STAMPS:
            held[name] = held.get(name) or context.get(name, "")
        return True
