"""Loading a graph in any of the forms that langgraph.json accepts."""

import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph_sdk.runtime import _ExecutionRuntime, _ReadRuntime

from timetravel.errors import Invalid

from .factories import factory_config, factory_parameters
from .importing import import_module_of, import_target
from .jobs import GraphSpec
from .loops import outside_loop
from .versions import code_version

Graph = Pregel[Any, Any, Any, Any]


class LoadedGraph:
    """An imported graph, or the means to make one for each job."""

    def __init__(
        self, spec: GraphSpec, source: Any, hook: Callable[..., Any] | None = None
    ) -> None:
        self.spec = spec
        self.hook = hook
        self.code: dict[str, Any] = {}
        self.made_in_loop = False  # by async code, so its application is likely to be async too
        self._source: Any = source.compile() if isinstance(source, StateGraph) else source
        # What `@contextmanager` returns is callable too, as a decorator.
        ready = (Pregel, AbstractContextManager, AbstractAsyncContextManager)
        self._factory = callable(source) and not isinstance(source, ready)
        if not self._factory and not isinstance(self._source, ready):
            raise _not_a_graph(spec, source)
        self._parameters = factory_parameters(spec, source) if self._factory else {}
        self._held = AsyncExitStack()

    @property
    def configurable(self) -> bool:
        """Whether the graph is built from a run's config or runtime."""
        return bool(self._parameters)

    @asynccontextmanager
    async def open(
        self,
        config: RunnableConfig | None = None,
        *,
        to_run: bool = False,
        context: Any = None,
        store: BaseStore | None = None,
    ) -> AsyncIterator[Graph]:
        os.environ.update(self.spec.env)  # another graph may have been loaded since
        if not self._factory:
            # A context manager that is not made by a factory can be entered only once.
            self._source = await self._compiled(self._source, self._held)
            yield self._source
            return
        given = cast(BaseStore, store)
        runtime = (
            _ExecutionRuntime(access_context="threads.create_run", store=given, context=context)
            if to_run
            else _ReadRuntime(
                access_context="threads.read" if config else "assistants.read", store=given
            )
        )
        async with AsyncExitStack() as stack:
            with factory_config(self.spec, config, to_run=to_run) as complete:
                offered = {"runtime": runtime, "config": complete}
                named = {name: offered[kind] for name, kind in self._parameters.items()}
                graph = await self._compiled(await call(partial(self._source, **named)), stack)
            yield graph

    async def _compiled(self, made: Any, stack: AsyncExitStack) -> Graph:
        self.made_in_loop |= isinstance(made, Awaitable | AbstractAsyncContextManager)
        made = await enter(made, stack)
        graph = made.compile() if isinstance(made, StateGraph) else made
        if not isinstance(graph, Pregel):
            raise _not_a_graph(self.spec, graph)
        return graph


def load(spec: GraphSpec) -> LoadedGraph:
    """Import the graph and its hook. Whatever their modules raise is passed on."""
    os.environ.update(spec.env)
    source = import_target(spec.target, spec)
    hook = import_target(spec.context_hook, spec) if spec.context_hook else None
    if spec.context_hook and not callable(hook):
        raise Invalid(f"The context hook {spec.context_hook} is not a function.")
    loaded = LoadedGraph(spec, source, hook)
    targets = filter(None, (spec.target, spec.context_hook))
    loaded.code = code_version([import_module_of(target, spec) for target in targets], spec)
    return loaded


async def call(function: Callable[[], Any]) -> Any:
    """Call a factory or a hook. A sync one may start a loop of its own, or need a running one."""
    try:
        return await outside_loop(function)
    except RuntimeError as error:
        if "no running event loop" not in str(error):
            raise
    return function()


async def enter(value: Any, stack: AsyncExitStack) -> Any:
    """The value behind an awaitable or a context manager, which stays open with the stack."""
    if inspect.isawaitable(value):
        value = await value
    if isinstance(value, AbstractAsyncContextManager):
        return await stack.enter_async_context(value)
    if isinstance(value, AbstractContextManager):
        return await call(partial(stack.enter_context, value))
    return value


def _not_a_graph(spec: GraphSpec, value: Any) -> Invalid:
    return Invalid(f"{spec.target} gives a {type(value).__name__}, not a LangGraph graph.")
