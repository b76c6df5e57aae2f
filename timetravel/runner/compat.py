"""LangGraph's and LangChain's private names, behind plainly named functions.

No other module but `patches` may use one, and a test checks that. A name that only some versions
have is imported where it is used, so that its absence fails that use and not every import.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeGuard, get_args, get_origin, get_type_hints

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.tools import base as tools_base
from langgraph import errors, types
from langgraph._internal import _constants as keys
from langgraph._internal._config import ensure_config
from langgraph._internal._runnable import RunnableCallable as RunnableCallable
from langgraph._internal._runnable import RunnableSeq as RunnableSeq
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.func import _TaskFunction
from langgraph.prebuilt import ToolNode, tool_node
from langgraph.pregel import Pregel, _algo, _checkpoint, _retry
from langgraph.pregel._loop import PregelLoop as PregelLoop
from langgraph.pregel._read import PregelNode as PregelNode
from langgraph.pregel._write import ChannelWrite as ChannelWrite
from langgraph.types import PregelExecutableTask, Send

from timetravel.errors import Invalid
from timetravel.formats.tasks import id_of_place


class _DrainFlag:
    """`RunControl`, for the versions that have none."""

    drain_requested = False

    def request_drain(self) -> None:
        self.drain_requested = True


def _class_in(module: str, name: str, base: type = object) -> Any:
    """A class of newer versions, or else a stand-in that LangGraph knows nothing of."""
    try:
        return resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError):
        return type(name, (base,), {})


if TYPE_CHECKING:
    from langgraph.channels.delta import DeltaChannel as DeltaChannel
    from langgraph.checkpoint.base import DeltaChannelHistory as DeltaChannelHistory
    from langgraph.errors import GraphDrained as GraphDrained
    from langgraph.runtime import RunControl as RunControl
    from langgraph_sdk.runtime import ServerRuntime as ServerRuntime
else:
    DeltaChannel = _class_in("langgraph.channels.delta", "DeltaChannel")
    DeltaChannelHistory = _class_in("langgraph.checkpoint.base", "DeltaChannelHistory")
    GraphDrained = _class_in("langgraph.errors", "GraphDrained", errors.GraphBubbleUp)
    RunControl = _class_in("langgraph.runtime", "RunControl", _DrainFlag)
    ServerRuntime = _class_in("langgraph_sdk.runtime", "ServerRuntime")

Graph = Pregel[Any, Any, Any, Any]
Channel = BaseChannel[Any, Any, Any]
TaskFunction = _TaskFunction  # what `@task` makes of a function

PREVIOUS = keys.PREVIOUS  # the channel in which an `@entrypoint` saves a value for its next run
ERROR_HANDLER = "__error_handler__"  # with a node's name after it, the node that handles its errors
DEFAULT_ERROR_HANDLER = "__default_error_handler__"
NO_WRITES = keys.NO_WRITES  # what a task that has finished writes, if it has nothing else

# Whether `backports` is needed. Of what it supplies, LangGraph was last to count a retried node's
# questions anew, and to let a subgraph that saves no steps finish before a drain.
HAS_OLD_LOOP = not (
    hasattr(_retry, "_reset_interrupt_counter")
    and "is_nested" in inspect.unwrap(PregelLoop.tick).__code__.co_names
)
COUNTS_QUESTIONS = hasattr(types, "_interrupt_id")  # each of a task's questions has its own ID


# Configs


def with_values(config: RunnableConfig, values: Mapping[str, Any]) -> RunnableConfig:
    """A copy of the config, with more values in its `configurable`."""
    return {**config, "configurable": {**config["configurable"], **values}}


def with_saver(config: RunnableConfig, saver: BaseCheckpointSaver[Any]) -> RunnableConfig:
    """Lend a saver, as a graph does to its subgraphs."""
    return with_values(config, {keys.CONFIG_KEY_CHECKPOINTER: saver})


def lent_saver(config: RunnableConfig) -> Any:
    return config.get("configurable", {}).get(keys.CONFIG_KEY_CHECKPOINTER)


def with_runtime(config: RunnableConfig, runtime: Any) -> RunnableConfig:
    return with_values(config, {keys.CONFIG_KEY_RUNTIME: runtime})


def without_cache(config: RunnableConfig) -> RunnableConfig:
    return with_values(config, {keys.CONFIG_KEY_CACHE: None})


def with_strict_resume(config: RunnableConfig) -> RunnableConfig:
    """Make LangGraph raise on an answer whose interrupt no longer waits, where it can."""
    key = getattr(keys, "CONFIG_KEY_STRICT_RESUME", None)
    return with_values(config, {key: True} if key else {})


def control_option(control: RunControl) -> dict[str, Any]:
    """The argument of `invoke` by which nodes can see a drain coming, where there is one."""
    return {} if isinstance(control, _DrainFlag) else {"control": control}


def disable_drain(loop: PregelLoop) -> None:
    """LangGraph 1.2 would stop in front of a breakpoint, or in a subgraph that saves no steps."""
    loop.control = None


def is_invalid_resume(error: BaseException) -> bool:
    """Whether LangGraph raised this because an answer does not fit its question's schema."""
    return hasattr(errors, "is_invalid_resume") and errors.is_invalid_resume(error)


def as_new_call(config: RunnableConfig) -> RunnableConfig:
    """Tell a subgraph to take its input, and not to continue from its last checkpoint."""
    return with_values(config, {keys.CONFIG_KEY_RESUMING: False})


def is_internal_key(name: str) -> bool:
    return name.startswith("__pregel")


def keep_finished_tasks(loop: PregelLoop) -> None:
    """Have a subgraph that goes on leave out the tasks of its step that have finished.

    Before LangGraph 1.3 it takes itself for a replay, and runs them again.
    """
    if loop.config["configurable"].get("checkpoint_id") is None and not hasattr(loop, "_addressed"):
        vars(loop).update(skip_done_tasks=True, is_replaying=False)


def task_id_in(config: RunnableConfig) -> str | None:
    return config.get("configurable", {}).get(keys.CONFIG_KEY_TASK_ID)


# What the Agent Server gives a graph factory


_SERVER_RUNTIMES = tuple(
    _class_in("langgraph_sdk.runtime", name) for name in ("_ExecutionRuntime", "_ReadRuntime")
)


def factory_values(*, to_run: bool) -> dict[str, Any]:
    return {"__is_for_execution__": to_run}


def server_runtime(*, to_run: bool, for_thread: bool, context: Any, store: Any) -> Any:
    try:
        from langgraph_sdk.runtime import _ExecutionRuntime, _ReadRuntime
    except ImportError:
        raise Invalid(
            "The graph's factory takes a runtime, but the installed langgraph-sdk has no "
            "ServerRuntime: wrap the factory in one that takes only a config."
        ) from None

    if to_run:
        return _ExecutionRuntime(access_context="threads.create_run", store=store, context=context)
    return _ReadRuntime(
        access_context="threads.read" if for_thread else "assistants.read", store=store
    )


def is_server_runtime(kind: type) -> bool:
    return issubclass(kind, _SERVER_RUNTIMES)


# Channels and checkpoints


def blank_channel(like: Channel) -> Channel:
    """A channel of the same kind that was never written."""
    return like.from_checkpoint(MISSING)


def stored_form(channel: object, value: Any) -> Any:
    """A channel's whole value as a checkpoint holds it. A DeltaChannel's is a snapshot."""
    if not isinstance(channel, DeltaChannel):
        return value
    from langgraph.checkpoint.serde.types import _DeltaSnapshot

    return _DeltaSnapshot(value)


def with_transcript_references(values: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's values, with each transcript as the reference that a saver keeps of it."""
    try:
        from langgraph.checkpoint.serde.types import _TranscriptRef, _TranscriptWrite
    except ImportError:  # this version has no transcripts
        return dict(values)
    return {
        name: _TranscriptRef(v.transcript_id, v.head) if isinstance(v, _TranscriptWrite) else v
        for name, v in values.items()
    }


async def load_channels(
    graph: Graph, checkpoint: Checkpoint, saver: BaseCheckpointSaver[Any], config: RunnableConfig
) -> Mapping[str, Channel]:
    """The graph's channels with a checkpoint's values. DeltaChannels are rebuilt from the saver."""
    if not hasattr(_checkpoint, "achannels_from_checkpoint"):  # it came with DeltaChannels
        return _checkpoint.channels_from_checkpoint(graph.channels, checkpoint)[0]
    loaded, _ = await _checkpoint.achannels_from_checkpoint(
        graph.channels, checkpoint, saver=saver, config=config
    )
    return loaded


def with_argument(send: Send, argument: Any) -> Send:
    timeout = {"timeout": send.timeout} if hasattr(send, "timeout") else {}
    return Send(send.node, argument, **timeout)


def migrate_checkpoint(graph: Graph, checkpoint: Checkpoint) -> None:
    """Bring a checkpoint of an old format up to date, in place."""
    graph._migrate_checkpoint(checkpoint)


def task_path_text(path: tuple[Any, ...]) -> str:
    """A task's path as savers store it."""
    return _algo.task_path_str(path)


# The classes that a serializer may load


def with_graph_allowlist(graph: Graph, serde: SerializerProtocol) -> SerializerProtocol:
    """The serializer as the graph uses it: in strict mode, it allows the state's own classes."""
    allowing: SerializerProtocol = as_used_by(graph, InMemorySaver(serde=serde)).serde
    return allowing


def as_used_by(graph: Graph, saver: Any) -> Any:
    """A saver as the graph uses it: in strict mode, a copy that allows the state's own classes."""
    allow = getattr(graph, "_apply_checkpointer_allowlist", None)
    return allow(saver) if allow and isinstance(saver, BaseCheckpointSaver) else saver


def allows_class(serde: Any, module: str, name: str) -> bool:
    allowed = getattr(getattr(serde, "serde", serde), "_allowed_msgpack_modules", True)
    if allowed is True:
        return True
    from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES

    return (module, name) in SAFE_MSGPACK_TYPES or (module, name) in (allowed or ())


def listed_classes(graph: Graph) -> set[tuple[str, ...]]:
    """The classes that the graph's serializer lists. Old serializers have no such list."""
    own = getattr(getattr(graph.checkpointer, "serde", None), "_allowed_msgpack_modules", None)
    return set(own) if isinstance(own, set | frozenset) else set()


# Nodes and tools


def function_of(tool: BaseTool) -> Any:
    return getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run


def is_async_tool_class(tool: BaseTool) -> bool:
    """Whether its class is only async. It must still define the sync method, so that one raises."""
    names = getattr(getattr(type(tool)._run, "__code__", None), "co_names", ())
    return type(tool)._arun is not BaseTool._arun and "NotImplementedError" in names


def _parameters(tool: BaseTool) -> dict[str, Any]:
    """The annotation of each parameter of a tool, whether its schema or its function has it."""
    found: dict[str, Any] = {}
    with suppress(Exception):  # the application's types, of any kind
        found |= {
            n: p.annotation for n, p in inspect.signature(function_of(tool)).parameters.items()
        }
        found |= get_type_hints(function_of(tool), include_extras=True)
    with suppress(Exception):
        found |= tools_base.get_all_basemodel_annotations(tool.get_input_schema())
    return found


def _marks(annotation: Any, name: str) -> list[Any]:
    """What an annotation holds of a class. It goes by name, as these have changed packages."""
    kind = annotation if isinstance(annotation, type) else type(annotation)
    if any(base.__name__ == name for base in kind.__mro__):
        return [annotation]
    parts = [get_origin(annotation), *get_args(annotation)] if get_origin(annotation) else []
    return [mark for part in parts for mark in _marks(part, name)]


def _runtime_parameters(tool: BaseTool) -> set[str]:
    parameters = _parameters(tool)
    named = {"runtime"} & parameters.keys() if hasattr(tool_node, "ToolRuntime") else set()
    return named | {name for name, kind in parameters.items() if _marks(kind, "ToolRuntime")}


def model_arguments(tool: BaseTool, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, less those that LangGraph injected."""
    injected = {
        n for n, kind in _parameters(tool).items() if tools_base._is_injected_arg_type(kind)
    }
    return {
        name: value
        for name, value in given.items()
        if name not in (*injected, *tools_base.FILTERED_ARGS)
        and not _marks(type(value), "ToolRuntime")
    }


def injected_state(tool: BaseTool) -> set[str | None]:
    """The state fields that a tool is handed. None stands for all of them."""
    if _runtime_parameters(tool):
        return {None}
    marks = (m for kind in _parameters(tool).values() for m in _marks(kind, "InjectedState"))
    return {getattr(mark, "field", None) or None for mark in marks}


def takes_context(runnable: Any) -> bool:
    """Whether a node or a tool may be handed the run's context or config."""
    if isinstance(runnable, RunnableCallable):
        return not {"runtime", "config"}.isdisjoint(runnable.func_accepts)
    if isinstance(runnable, BaseTool):
        takes_config = tools_base._get_runnable_config_param(function_of(runnable))
        return bool(takes_config or _runtime_parameters(runnable))
    return True


def needs_store(runnable: Any) -> bool:
    """Whether a node, or one of its tools, takes the long-term store as a required parameter."""
    _, default = getattr(runnable, "func_accepts", {}).get("store", (None, None))
    tools = runnable.tools_by_name.values() if is_tool_node(runnable) else ()
    parameters = (kind for tool in tools for kind in _parameters(tool).values())
    return default is inspect.Parameter.empty or any(_marks(p, "InjectedStore") for p in parameters)


def tool_output(
    tool: BaseTool, call_id: str | None, content: Any, artifact: Any, status: str
) -> Any:
    """What the tool returns for this content: a ToolMessage, if the call has an ID."""
    return tools_base._format_output(content, artifact, call_id, tool.name, status)


def is_tool_node(runnable: Any) -> TypeGuard[ToolNode]:
    """Whether it is LangGraph's ToolNode, or the copy that LangChain 1.0 began with."""
    return isinstance(runnable, RunnableCallable) and hasattr(runnable, "tools_by_name")


def calls_given_to(node: ToolNode, given: Any, config: RunnableConfig) -> list[Any]:
    parse: Any = node._parse_input
    if "store" in inspect.signature(parse).parameters:  # it injects arguments too
        return list(parse(given, config["configurable"][keys.CONFIG_KEY_RUNTIME].store)[0])
    return list(parse(given)[0])


def config_of_call(runtime: Any) -> Any:
    """The config in what a ToolNode passes with each call: a ToolRuntime, or once the config."""
    return runtime if isinstance(runtime, dict) else runtime.config


def with_config_of_call(runtime: Any, config: Any) -> Any:
    return config if isinstance(runtime, dict) else replace(runtime, config=config)


def messages_field(node: ToolNode) -> str:
    return str(vars(node).get("_messages_key") or vars(node)["messages_key"])


class RunningTask:
    """What LangGraph passes to a task in its config: its saver, its answers and its counters."""

    # They number the task's `@task` calls and its subgraphs. Stored call notes hold these names.
    COUNTERS = ("call_counter", "subgraph_counter")

    def __init__(self, config: RunnableConfig) -> None:
        self._values = config["configurable"]
        self._pad = self._values[keys.CONFIG_KEY_SCRATCHPAD]
        self.saver = self._values[keys.CONFIG_KEY_CHECKPOINTER]
        self.answers: list[Any] = self._pad.resume

    def write(self, writes: list[tuple[str, Any]]) -> None:
        self._values[keys.CONFIG_KEY_SEND](writes)

    def question_id(self, answered: int) -> str:
        """The ID of the interrupt that the task raises once it has this many answers."""
        ns = self._values["checkpoint_ns"]
        return types._interrupt_id(ns, answered) if COUNTS_QUESTIONS else id_of_place(ns)

    def next_question(self) -> int:
        """The number that the task's next `interrupt()` gets."""
        number: int = self._pad.interrupt_counter()
        self.set_next_question(number)
        return number

    def set_next_question(self, number: int) -> None:
        self._pad.interrupt_counter._counter = count(number).__next__

    def redirect_counters(self, draw: Callable[[str, int], int]) -> None:
        """Have `draw(name, lowest free number)` give the numbers of each of `COUNTERS`."""
        for name in self.COUNTERS:
            counter = getattr(self._pad, name)
            counter._counter = partial(draw, name, counter())

    def values_for_call(self, answers: list[Any], write: Callable[[Any], None]) -> dict[str, Any]:
        """Config values under which code sees only these answers, and writes through `write`."""
        pad = replace(
            self._pad,
            resume=answers,
            interrupt_counter=count().__next__,
            get_null_resume=lambda consume=False: None,
        )
        return {keys.CONFIG_KEY_SCRATCHPAD: pad, keys.CONFIG_KEY_SEND: write}


class _Attempts:
    """A task's body, in which each attempt of a retry policy starts at the first question."""

    def __init__(self, task: PregelExecutableTask) -> None:
        self._body, self._config = task.proc, task.config

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._body, name)
        return partial(self._attempt, found) if name in ("invoke", "ainvoke", "astream") else found

    def _attempt(self, call: Callable[..., Any], given: Any, config: RunnableConfig) -> Any:
        RunningTask(self._config).set_next_question(0)
        pad = self._config["configurable"][keys.CONFIG_KEY_SCRATCHPAD]  # new versions make another
        return call(given, with_values(config, {keys.CONFIG_KEY_SCRATCHPAD: pad}))


def counting_anew(task: PregelExecutableTask) -> PregelExecutableTask:
    """The task, made to give its first answer to its first question again when it is retried."""
    body: Any = _Attempts(task)
    return replace(task, proc=body)


def copies_config_to_metadata() -> bool:
    """Whether a call's metadata has its `configurable` scalars. Later, that is left to savers."""
    return "tenant" in ensure_config({"configurable": {"tenant": "a"}}).get("metadata", {})
