"""Everything of LangGraph's and LangChain's that is patched. Each attribute has one patch.

The patches are on classes, since a subgraph or a tool that a node builds as it runs cannot be found
beforehand. They stay for the life of the process, and do nothing in a run that did not ask for
them. The groups at the end say which patches each kind of run needs.
"""

import inspect
import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import wraps
from pkgutil import resolve_name
from typing import Any, Protocol

from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.store.base import BaseStore
from langgraph.types import PregelExecutableTask

from timetravel.errors import Invalid

from . import compat
from .backports import backports_in
from .checkpoints import bind
from .compat import PregelLoop, as_new_call
from .current import Ambient, async_task_config
from .parallel_calls import batch_for, batch_of_call
from .savers.shields import Shields

_GRAPH = "langgraph.pregel:Pregel"
_LOOP = "langgraph.pregel._loop:PregelLoop"
_RUNNER = "langgraph.pregel._runner"
_TOOL = "langchain_core.tools:BaseTool"
_TOOL_NODE = "langgraph.prebuilt:ToolNode"
_PENDING_SAVE = "_put_checkpoint_fut"
_installing = threading.Lock()


@dataclass(slots=True)
class Patch:
    """A replacement for one attribute of a class or a module, which `make` builds from it."""

    owner: str  # "module" or "module:Class"
    name: str
    make: Callable[[Any], Any]
    adds: bool = False  # it supplies an attribute, where the owner lacks it
    installed: bool = False

    def exists(self) -> bool:
        """Whether the installed version has what this patches."""
        try:
            owner = resolve_name(self.owner)
        except (ImportError, AttributeError):
            return False
        return self.adds or hasattr(owner, self.name)

    def install(self) -> None:
        """Apply it, once. Raises Invalid if its target is missing, so that nothing runs without."""
        with _installing:
            if self.installed:
                return
            if not self.exists():
                raise Invalid(
                    f"This needs {self.name} in {self.owner}, which the installed version lacks."
                )
            owner = resolve_name(self.owner)
            if not (self.adds and hasattr(owner, self.name)):
                setattr(owner, self.name, self.make(getattr(owner, self.name, None)))
            self.installed = True


def install(*patches: Patch) -> None:
    for patch in patches:
        patch.install()


@dataclass(slots=True)
class InterceptedCall:
    """What a hook may change about a call: its subject, or its result in place of making it."""

    subject: Any
    made: bool = False
    result: Any = None


Around = AbstractContextManager[InterceptedCall]


class Interceptor(Protocol):
    """What an experiment is asked at each step and each tool call."""

    def before_step(self, loop: PregelLoop) -> None: ...

    def after_step(self, loop: PregelLoop) -> None: ...

    def tool(self, tool: BaseTool, given: Any, call_id: str | None) -> Around: ...


# What the run in hand has put behind the patches.
task_hook: Ambient[Callable[[PregelExecutableTask], Around]] = Ambient("timetravel_task_hook")
interceptor: Ambient[Interceptor] = Ambient("timetravel_interceptor")
shielding: Ambient[Shields] = Ambient("timetravel_shields")


def _replaces(owner: str, name: str) -> Callable[[Callable[..., Any]], Patch]:
    """Make a Patch of a function that takes the original, and then the original's arguments."""

    def decorate(hook: Callable[..., Any]) -> Patch:
        def make(original: Any) -> Any:
            def call(*args: Any, **options: Any) -> Any:
                return hook(original, *args, **options)

            async def acall(*args: Any, **options: Any) -> Any:
                return await hook(original, *args, **options)

            return wraps(original)(acall if inspect.iscoroutinefunction(hook) else call)

        return Patch(owner, name, make)

    return decorate


# Tasks and tools: a hook may swap the subject of a call, or give its result.


def _with_backports(task: PregelExecutableTask) -> AbstractContextManager[PregelExecutableTask]:
    backports = backports_in(task.config)
    return backports.running(task) if backports else nullcontext(task)


def _around_task(task: PregelExecutableTask) -> Around:
    hook = task_hook.get()
    return hook(task) if hook else nullcontext(InterceptedCall(task))


def _around_tool(tool: BaseTool, given: Any, options: dict[str, Any]) -> Around:
    if current := interceptor.get():
        return current.tool(tool, given, options.get("tool_call_id"))
    return nullcontext(InterceptedCall(tool))


def _with_shielded_stores(given: Any) -> Any:
    """A tool's input. LangGraph 0.6's agent puts its own store there, in place of the run's."""
    if (shields := shielding.get()) is None or type(given) is not dict:
        return given
    return {k: shields.store(v) if isinstance(v, BaseStore) else v for k, v in given.items()}


def _call(around: Around, original: Any, /, *args: Any, **options: Any) -> Any:
    with around as call:
        if not call.made:
            call.result = original(call.subject, *args, **options)
    return call.result


async def _acall(around: Around, original: Any, /, *args: Any, **options: Any) -> Any:
    with around as call:
        if not call.made:
            call.result = await original(call.subject, *args, **options)
    return call.result


@_replaces(_RUNNER, "run_with_retry")
def _run_task(original: Any, task: Any, /, *args: Any, **options: Any) -> Any:
    with _with_backports(task) as task:
        return _call(_around_task(task), original, *args, **options)


@_replaces(_RUNNER, "arun_with_retry")
async def _arun_task(original: Any, task: Any, /, *args: Any, **options: Any) -> Any:
    token = async_task_config.set(task.config)
    try:
        with _with_backports(task) as task:
            return await _acall(_around_task(task), original, *args, **options)
    finally:
        with suppress(ValueError):  # an abandoned task is closed in another context
            async_task_config.reset(token)


@_replaces(_TOOL, "run")
def _run_tool(original: Any, tool: Any, /, tool_input: Any, *args: Any, **options: Any) -> Any:
    given = _with_shielded_stores(tool_input)
    return _call(_around_tool(tool, given, options), original, given, *args, **options)


@_replaces(_TOOL, "arun")
async def _arun_tool(original: Any, tool: Any, /, tool_input: Any, *args: Any, **more: Any) -> Any:
    given = _with_shielded_stores(tool_input)
    return await _acall(_around_tool(tool, given, more), original, given, *args, **more)


# Steps


@_replaces(_LOOP, "_first")
def _start_loop(original: Any, loop: PregelLoop, /, **options: Any) -> Any:
    """Make a subgraph with `checkpointer=True` take its input when it is called anew.

    A run that continues tells every subgraph to continue. This one would then find the end of its
    previous call, ignore its input, and return that call's result.
    """
    if compat.HAS_OLD_LOOP and backports_in(loop.config):
        compat.disable_drain(loop)
        compat.keep_finished_tasks(loop)
    if interceptor.get() and loop.is_nested:
        compat.keep_finished_tasks(loop)
        around = set(loop.config["configurable"].get("checkpoint_map", {}).values())
        if not around <= set(loop.checkpoint_metadata.get("parents", {}).values()):
            loop.config = as_new_call(loop.config)
    return original(loop, **options)


@_replaces(_LOOP, "tick")
def _before_step(original: Any, loop: PregelLoop, /) -> Any:
    if (goes_on := original(loop)) and (current := interceptor.get() or backports_in(loop.config)):
        current.before_step(loop)
    return goes_on


@_replaces(_LOOP, "after_tick")
def _after_step(original: Any, loop: PregelLoop, /) -> None:
    if current := interceptor.get():
        current.after_step(loop)
    original(loop)


class _NothingToSave:
    """The pending save of a loop that has no saver. Other loops set their own.

    LangGraph 1.3 hands `durability="sync"` down to subgraphs with `checkpointer=False`, and after
    their first step waits for a save that was never started. Without this, the run dies of an
    AttributeError, with that step's effects already made.
    """

    def __get__(self, loop: PregelLoop | None, owner: type) -> "_NothingToSave":
        if loop is not None and loop.checkpointer is not None:
            raise AttributeError(_PENDING_SAVE)
        return self

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()

    def result(self) -> None:
        pass


# Savers and stores. A graph that a node calls under another thread ID, or from a thread, inherits
# nothing from an experiment: it would use the saver, store and cache that it was compiled with.


@_replaces(_GRAPH, "_resolve_checkpointer")
def _shield_saver(original: Any, graph: Any, /, config: Any) -> Any:
    found, shields = original(graph, config), shielding.get()
    return shields.saver(found, graph.checkpointer) if shields else found


def _shield_saver_in(original: Any, graph: Any, /, config: Any, *args: Any, **options: Any) -> Any:
    """Call a method on a copy of the graph whose saver is shielded."""
    if shields := shielding.get():
        declared = graph.checkpointer
        graph = bind(graph, shields.saver(compat.as_used_by(graph, declared), declared))
        if lent := compat.lent_saver(config):
            config = compat.with_saver(config, shields.saver(lent, lent))
    return original(graph, config, *args, **options)


async def _ashield_saver_in(original: Any, graph: Any, /, *args: Any, **options: Any) -> Any:
    return await _shield_saver_in(original, graph, *args, **options)


# For versions in which each method looks its saver up by itself. `update_state` calls the bulk one.
_STATE_METHODS = (
    *(
        _replaces(_GRAPH, name)(_shield_saver_in)
        for name in ("get_state", "get_state_history", "aget_state_history", "bulk_update_state")
    ),
    *(_replaces(_GRAPH, name)(_ashield_saver_in) for name in ("aget_state", "abulk_update_state")),
)


@_replaces(_GRAPH, "_defaults")
def _shield_run(original: Any, graph: Any, /, config: Any, **options: Any) -> Any:
    *before, saver, store, cache, durability = original(graph, config, **options)
    if shields := shielding.get():
        saver, store, cache = shields.saver(saver, graph.checkpointer), shields.store(store), None
    return *before, saver, store, cache, durability


# ToolNode. In a live run, its calls go through a `parallel_calls.Batch`.


@_replaces(_TOOL_NODE, "invoke")
def _run_calls(original: Any, node: Any, /, input: Any, config: Any = None, **more: Any) -> Any:
    if (batch := batch_for(node, input, config)) is None:
        return original(node, input, config, **more)
    with batch.running():
        again = True
        while again:
            output = original(node, input, batch.config, **more)
            again = batch.advance()
            batch.save_notes()
    return output


@_replaces(_TOOL_NODE, "ainvoke")
async def _arun_calls(
    original: Any, node: Any, /, input: Any, config: Any = None, **more: Any
) -> Any:
    if (batch := batch_for(node, input, config)) is None:
        return await original(node, input, config, **more)
    with batch.running():
        again = True
        while again:
            output = await original(node, input, batch.config, **more)
            again = batch.advance()
            await batch.asave_notes()
    return output


@_replaces(_TOOL_NODE, "_run_one")
def _run_call(original: Any, node: Any, /, call: Any, input_type: Any, tool_runtime: Any) -> Any:
    """Make one call. In an experiment, a blocked call's signal is returned and raised later.

    A ToolNode drops the calls that have no thread yet once one of them raises, and a person is to
    see all blocked calls at once.
    """
    if (batch := batch_of_call(tool_runtime)) is None:
        try:
            return original(node, call, input_type, tool_runtime)
        except GraphInterrupt as signal:
            if signal.args[0] or not interceptor.get():
                raise
            return signal
    if batch.outcome(call) is None:
        with batch.making(call, tool_runtime) as own:
            given = batch.ledger.by_hand.get(call["id"])
            batch.finished(node, call, given or original(node, call, input_type, own))
        batch.save_notes()
    return batch.outcome(call)


@_replaces(_TOOL_NODE, "_arun_one")
async def _arun_call(
    original: Any, node: Any, /, call: Any, input_type: Any, tool_runtime: Any
) -> Any:
    if (batch := batch_of_call(tool_runtime)) is None:
        return await original(node, call, input_type, tool_runtime)
    if batch.outcome(call) is None:
        with batch.making(call, tool_runtime) as own:
            given = batch.ledger.by_hand.get(call["id"])
            batch.finished(node, call, given or await original(node, call, input_type, own))
        await batch.asave_notes()
    return batch.outcome(call)


@_replaces(_TOOL_NODE, "_combine_tool_outputs")
def _raise_signal(original: Any, node: Any, /, outputs: list[Any], *args: Any, **more: Any) -> Any:
    for output in outputs:
        if isinstance(output, GraphInterrupt):
            raise output
    return original(node, outputs, *args, **more)


SYNC_DURABILITY = (Patch(_LOOP, _PENDING_SAVE, lambda _: _NothingToSave(), adds=True),)
PARALLEL_CALLS = (_run_calls, _arun_calls, _run_call, _arun_call)
TASK_HOOK = (_run_task, _arun_task)
BACKPORTS = (*TASK_HOOK, _start_loop, _before_step)
LIVE_RUNS = (*SYNC_DURABILITY, *(BACKPORTS if compat.HAS_OLD_LOOP else ()))  # each of them
EXPERIMENTS = (
    *SYNC_DURABILITY,
    *TASK_HOOK,
    *(_run_tool, _arun_tool, _raise_signal, _run_call),
    *(_start_loop, _before_step, _after_step),
    *((_shield_saver,) if _shield_saver.exists() else _STATE_METHODS),
    _shield_run,
)
