"""What runs in place of a node: a result that is already known, or an injected fault."""

import builtins
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from langchain_core.runnables import RunnableLambda
from langgraph._internal._constants import PREVIOUS
from langgraph._internal._runnable import RunnableSeq
from langgraph.constants import END
from langgraph.func import entrypoint
from langgraph.types import Command, PregelExecutableTask

from timetravel.formats import channels

Writes = list[tuple[str, Any]]


def _running(task: PregelExecutableTask, body: Callable[[Any], Any]) -> PregelExecutableTask:
    """The node's own edges, retry policy and error handler still apply."""
    first = RunnableLambda(body, name=task.name)
    proc = RunnableSeq(first, *task.writers) if task.writers else first
    return dataclasses.replace(task, proc=proc, timeout=None)


def returning(
    task: PregelExecutableTask, writes: Writes, goto: str | list[str] = ""
) -> PregelExecutableTask:
    if END in (result := dict(writes)):  # an @entrypoint, which returns a value and not fields
        final = entrypoint.final(value=result[END], save=result.get(PREVIOUS, result[END]))
        return _running(task, lambda _: final)
    update = [(name, value) for name, value in writes if channels.is_state(name)]
    command: Command[Any] = Command(update=update or None, goto=goto or ())
    return _running(task, lambda _: command if update or goto else None)


def keep_routing(task: PregelExecutableTask, recorded: Writes, ends: Collection[str]) -> None:
    """Edges are followed afresh, but where the node itself chose with `Command(goto)` is kept."""

    def routes(channel: str) -> bool:
        return channel == channels.SENDS or channels.is_trigger(channel)

    fresh = {channel for channel, _ in task.writes if routes(channel)}
    has_router = len(task.writers) > 1 and not ends
    for channel, value in recorded:
        target = value.node if channel == channels.SENDS else channel.rpartition(":")[2]
        if (
            routes(channel)
            and channel not in fresh
            and (target in ends or not (fresh or has_router))
        ):
            task.writes.append((channel, value))


def raising(task: PregelExecutableTask, fault: str) -> PregelExecutableTask:
    """`fault` is a message, which the name of a built-in exception and a colon may precede."""
    name, _, message = fault.partition(":")
    kind = getattr(builtins, name.strip(), None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        kind, message = RuntimeError, fault

    def fail(_: Any) -> None:
        raise kind(message.strip() or f"A fault was injected into {task.name}.")

    return _running(task, fail)
