"""Standing between LangGraph and each step, node and tool, while an experiment runs.

The hooks are on the classes, since a subgraph or a tool that a node builds as it runs cannot be
found beforehand. Outside an experiment they do nothing.
"""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, Protocol

from langchain_core.tools import BaseTool
from langgraph._internal._constants import CONFIG_KEY_RESUMING
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel, _runner
from langgraph.pregel._loop import PregelLoop
from langgraph.types import PregelExecutableTask

from timetravel.runner.savers.shields import Shields

from .current import Ambient


@dataclass(slots=True)
class InterceptedCall:
    """What a hook may change about a call: its subject, or its result in place of making it."""

    subject: Any
    made: bool = False
    result: Any = None


class Interceptor(Protocol):
    def before_step(self, loop: PregelLoop) -> None: ...

    def after_step(self, loop: PregelLoop) -> None: ...

    def node(self, task: PregelExecutableTask) -> AbstractContextManager[InterceptedCall]: ...

    def tool(
        self, tool: BaseTool, given: Any, call_id: str | None
    ) -> AbstractContextManager[InterceptedCall]: ...


interceptor: Ambient[Interceptor] = Ambient("timetravel_interceptor")
shielding: Ambient[Shields] = Ambient("timetravel_shields")
Enter = Callable[..., AbstractContextManager[InterceptedCall]]


def _around(function: Callable[..., Any], enter: Enter) -> Callable[..., Any]:
    @wraps(function)
    def call_through(subject: Any, *args: Any, **options: Any) -> Any:
        if (current := interceptor.get()) is None:
            return function(subject, *args, **options)
        with enter(current, subject, *args, **options) as call:
            if not call.made:
                call.result = function(call.subject, *args, **options)
        return call.result

    return call_through


def _around_async(function: Callable[..., Any], enter: Enter) -> Callable[..., Any]:
    @wraps(function)
    async def call_through(subject: Any, *args: Any, **options: Any) -> Any:
        if (current := interceptor.get()) is None:
            return await function(subject, *args, **options)
        with enter(current, subject, *args, **options) as call:
            if not call.made:
                call.result = await function(call.subject, *args, **options)
        return call.result

    return call_through


def _node(current: Interceptor, task: Any, *args: Any, **options: Any) -> Any:
    return current.node(task)


def _tool(current: Interceptor, tool: Any, /, tool_input: Any, *args: Any, **options: Any) -> Any:
    return current.tool(tool, tool_input, options.get("tool_call_id"))


def _take_input_if_new(loop: PregelLoop) -> None:
    """A run that continues tells every subgraph to continue. One with `checkpointer=True` would
    then find the end of its previous call, ignore its input, and return that call's result."""
    configurable = loop.config["configurable"]
    around = set(configurable.get("checkpoint_map", {}).values())
    if loop.is_nested and not around <= set(loop.checkpoint_metadata.get("parents", {}).values()):
        loop.config = {**loop.config, "configurable": configurable | {CONFIG_KEY_RESUMING: False}}


@cache
def install() -> None:
    first, tick, after_tick = PregelLoop._first, PregelLoop.tick, PregelLoop.after_tick

    def begin(loop: PregelLoop, **options: Any) -> Any:
        if interceptor.get():
            _take_input_if_new(loop)
        return first(loop, **options)

    def before_step(loop: PregelLoop) -> bool:
        if (goes_on := tick(loop)) and (current := interceptor.get()):
            current.before_step(loop)
        return goes_on

    def after_step(loop: PregelLoop) -> None:
        if current := interceptor.get():
            current.after_step(loop)
        after_tick(loop)

    # A graph that a node calls under another thread ID, or from a thread, inherits nothing from
    # the experiment: it would use the saver, the store and the cache that it was compiled with.
    resolve, defaults = Pregel._resolve_checkpointer, Pregel._defaults

    def saver_of(graph: Any, config: Any) -> Any:
        found, shields = resolve(graph, config), shielding.get()
        return shields.saver(found, graph.checkpointer) if shields else found

    def parts_of(graph: Any, config: Any, **options: Any) -> Any:
        *before, store, cache, durability = defaults(graph, config, **options)
        if shields := shielding.get():
            store, cache = shields.store(store), None
        return *before, store, cache, durability

    # A ToolNode drops the calls that have no thread yet once one of them raises. A person is to see
    # all held calls at once, so the signal waits until each call has reached its guard.
    run_one, combine = ToolNode._run_one, ToolNode._combine_tool_outputs

    def run_or_keep_signal(node: ToolNode, *args: Any, **options: Any) -> Any:
        try:
            return run_one(node, *args, **options)
        except GraphInterrupt as signal:
            if signal.args[0] or not interceptor.get():
                raise
            return signal

    def combine_or_signal(node: ToolNode, outputs: list[Any], *args: Any, **options: Any) -> Any:
        for output in outputs:
            if isinstance(output, GraphInterrupt):
                raise output
        return combine(node, outputs, *args, **options)

    hooks = [
        (ToolNode, "_run_one", run_or_keep_signal),
        (ToolNode, "_combine_tool_outputs", combine_or_signal),
        (Pregel, "_resolve_checkpointer", saver_of),
        (Pregel, "_defaults", parts_of),
        (PregelLoop, "_first", begin),
        (PregelLoop, "tick", before_step),
        (PregelLoop, "after_tick", after_step),
        (_runner, "run_with_retry", _around(vars(_runner)["run_with_retry"], _node)),
        (_runner, "arun_with_retry", _around_async(vars(_runner)["arun_with_retry"], _node)),
        (BaseTool, "run", _around(BaseTool.run, _tool)),
        (BaseTool, "arun", _around_async(BaseTool.arun, _tool)),
    ]
    for owner, name, hook in hooks:
        setattr(owner, name, hook)


# MERGED: Making `durability="sync"` safe for subgraphs that are compiled with `checkpointer=False`.
#
# LangGraph 1.3 hands the mode down to them, and after their first step waits for a save that was
# never started. The run then dies of an AttributeError, with that step's effects already made.

_PENDING_SAVE = "_put_checkpoint_fut"


class _NothingToSave:
    """Stands for the pending save of a loop without a saver. Other loops set their own."""

    def __get__(self, loop: PregelLoop | None, owner: type) -> "_NothingToSave":
        if loop is not None and loop.checkpointer is not None:
            raise AttributeError(_PENDING_SAVE)
        return self

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()

    def result(self) -> None:
        pass


def allow_stateless_subgraphs() -> None:
    if not hasattr(PregelLoop, _PENDING_SAVE):
        setattr(PregelLoop, _PENDING_SAVE, _NothingToSave())
