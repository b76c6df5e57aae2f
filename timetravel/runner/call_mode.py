"""Calling a graph as its application does: with `invoke`, or with `ainvoke`.

No checkpoint says which. It follows from the parts of the graph that work in only one of the two.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Literal

from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.base import RunnableBindingBase, RunnableParallel, RunnableSequence
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.store.base.batch import AsyncBatchedBaseStore

from timetravel.errors import Invalid

from .compat import Graph, RunnableCallable, RunnableSeq, is_async_tool_class, is_tool_node
from .event_loops import outside_loop
from .loader import LoadedGraph
from .protocol.forks import ForkJob
from .protocol.jobs import LiveJob

Mode = Literal["sync", "async"]

_WRAPPERS = ("wrap_model_call", "wrap_tool_call")
_HOOKS = (*_WRAPPERS, "before_agent", "before_model", "after_model", "after_agent")


def mode_of(loaded: LoadedGraph, graph: Graph, store: BaseStore | None = None) -> Mode:
    """How to call the graph. Raises Invalid if it would fail part-way in either mode."""
    if loaded.spec.invoke:
        return loaded.spec.invoke
    needs_async = _Search("sync").obstacle(graph, "the graph")
    needs_sync = _Search("async").obstacle(graph, "the graph")
    if not needs_async and isinstance(store or graph.store, AsyncBatchedBaseStore):
        needs_async = "its long-term store"
    if needs_async and needs_sync:
        raise Invalid(
            f"The graph would fail however it is called: {needs_async} is only async, and "
            f"{needs_sync} is only sync. Give one of them its other form, or set invoke to "
            f'"sync" or "async" under [graphs.{loaded.spec.name}] in timetravel.toml.'
        )
    return "async" if needs_async or (loaded.made_in_loop and not needs_sync) else "sync"


async def invoke(graph: Graph, mode: Mode, **arguments: Any) -> None:
    if mode == "async":
        await graph.ainvoke(**arguments)
    else:
        await outside_loop(partial(graph.invoke, **arguments))


def breakpoints(graph: Graph, job: LiveJob | ForkJob, options: Mapping[str, Any]) -> dict[str, Any]:
    """A call's `interrupt_before` and `interrupt_after`. Given alone, they lift the graph's."""
    found = {}
    for side in ("interrupt_before", "interrupt_after"):
        nodes = [*getattr(graph, f"{side}_nodes"), *getattr(job, side), *(options.get(side) or ())]
        found[side] = "*" if "*" in nodes else nodes
    return found


class _Search:
    """Looks for a part of a graph that cannot run in one mode.

    It follows only what inherits the graph's mode. A function that has one form calls whatever it
    uses in its own way, so the search stops there.
    """

    def __init__(self, mode: Mode) -> None:
        self._sync = mode == "sync"
        self._seen: dict[int, Any] = {}  # kept, so that no ID is used again

    def obstacle(self, part: Any, label: str) -> str:
        """The name of the first such part, or an empty string."""
        if id(part) in self._seen:
            return ""
        self._seen[id(part)] = part
        if isinstance(part, Pregel):
            return self._in_graph(part)
        if isinstance(part, BaseTool):
            label = f"the tool {part.name}"
        if _middleware_base(part) and (hook := self._lone_hook(part)):
            return f"{hook} of the middleware {part.name}"
        if self._sync and _is_only_async(part):
            return label
        found = (self.obstacle(inner, label) for inner in self._parts(part))
        return next(filter(None, found), "")

    def _in_graph(self, graph: Graph) -> str:
        branches = graph.builder.branches if isinstance(graph, CompiledStateGraph) else {}
        for name, node in graph.nodes.items():
            if self._sync and getattr(node, "timeout", None) is not None:
                return f"the timeout of {name}"
            routers = [branch.path for branch in branches.get(name, {}).values()]
            found = self.obstacle(node.bound, f"the node {name}")
            if found := found or self.obstacle(routers, f"the router after {name}"):
                return found
        return ""

    def _lone_hook(self, middleware: Any) -> str:
        """A hook that lacks its form for this mode. Only wrappers need an async one."""
        kind, base = type(middleware), _middleware_base(middleware)

        def defines(name: str) -> bool:
            return getattr(kind, name, None) is not getattr(base, name, None)

        for name in _HOOKS if self._sync else _WRAPPERS:
            wanted, other = (name, f"a{name}") if self._sync else (f"a{name}", name)
            if defines(other) and not defines(wanted):
                return other
        return ""

    def _parts(self, part: Any) -> Iterator[Any]:
        if is_tool_node(part) or _middleware_base(part):
            yield from vars(part).values()
        elif isinstance(part, RunnableCallable | RunnableLambda | BaseTool):
            sync, other = _forms(part)
            # LangGraph makes a sync function's async form by running it in a thread.
            if sync and other and not isinstance(other, partial):
                yield sync if self._sync else other
        elif isinstance(part, RunnableBindingBase):
            yield part.bound
        elif isinstance(part, RunnableParallel):
            yield part.steps__
        elif isinstance(part, RunnableSequence | RunnableSeq):
            yield from part.steps
        elif isinstance(part, MethodType):
            yield part.__self__
        elif isinstance(part, FunctionType):
            for cell in part.__closure__ or ():
                with suppress(ValueError):  # a name that is not bound yet
                    yield cell.cell_contents
        elif type(part) in (list, tuple, dict):
            yield from part.values() if isinstance(part, dict) else part


def _middleware_base(part: Any) -> type | None:
    """AgentMiddleware, if the part is one. It goes by name, as `langchain` may be absent."""
    return next((base for base in type(part).__mro__ if base.__name__ == "AgentMiddleware"), None)


def _forms(part: Any) -> tuple[Any, Any]:
    """The sync and the async function behind a node or a tool, where it has them."""
    other = "coroutine" if isinstance(part, BaseTool) else "afunc"
    return getattr(part, "func", None), getattr(part, other, None)


def _is_only_async(part: Any) -> bool:
    if not isinstance(part, RunnableCallable | RunnableLambda | BaseTool):
        return False
    sync, other = _forms(part)
    if sync or other or not isinstance(part, BaseTool):
        return not sync
    return is_async_tool_class(part)
