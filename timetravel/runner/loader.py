"""Loading a graph in any of the forms that langgraph.json accepts.

A factory is called with the arguments that LangGraph's Agent Server would give it.
"""

import contextlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from functools import partial, reduce
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_origin

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from timetravel.errors import Invalid

from .compat import Graph, ServerRuntime, factory_values, is_server_runtime, server_runtime
from .event_loops import outside_loop
from .fields import named_parameters, union_members
from .protocol.jobs import GraphSpec
from .protocol.specs import is_javascript, split_target
from .source_files import code_version

_Argument = Literal["config", "runtime"]
# What a function that builds a graph for the application's own use takes, and no config can be.
_PARTS = ("checkpointer", "saver", "store", "model", "llm", "tools")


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
        self._parameters = _factory_parameters(spec, source) if self._factory else {}
        self._held = AsyncExitStack()

    @property
    def configurable(self) -> bool:
        """Whether the graph is built from a run's config or runtime."""
        return bool(self._parameters)

    @contextlib.asynccontextmanager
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
        runtime = None
        if "runtime" in self._parameters.values():
            runtime = server_runtime(
                to_run=to_run, for_thread=bool(config), context=context, store=store
            )
        async with AsyncExitStack() as stack:
            with _factory_config(self.spec, config, to_run=to_run) as complete:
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
    source = _import_target(spec.target, spec)
    hook = _import_target(spec.context_hook, spec) if spec.context_hook else None
    if spec.context_hook and not callable(hook):
        raise Invalid(f"The context hook {spec.context_hook} is not a function.")
    loaded = LoadedGraph(spec, source, hook)
    targets = filter(None, (spec.target, spec.context_hook))
    loaded.code = code_version([_import_module_of(target, spec) for target in targets], spec)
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


def _import_target(target: str, spec: GraphSpec) -> Any:
    module = _import_module_of(target, spec)
    place, attribute = split_target(target)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise Invalid(f"{place} defines no {attribute!r}.") from None


def _import_module_of(target: str, spec: GraphSpec) -> ModuleType:
    """Import a target's module under the name that the application itself uses.

    A checkpoint holds each class by its module's name. A file that was imported under another name
    would define every class twice, and store names that its owner cannot load.
    """
    if is_javascript(target):
        raise Invalid(f"{target} is JavaScript: its threads can be read, but not edited or run.")
    place, _ = split_target(target)
    folders = [Path(folder).resolve() for folder in (spec.root, *spec.dependencies)]
    for folder in reversed(folders):
        _search_first(folder / "src")
        _search_first(folder)
    importlib.invalidate_caches()
    if place.endswith(".py") or "/" in place or "\\" in place:
        return _import_file((folders[0] / place.replace("\\", "/")).resolve(), folders)
    return importlib.import_module(place)


def _search_first(folder: Path) -> None:
    if folder.is_dir() and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(file: Path, folders: list[Path]) -> ModuleType:
    if not file.is_file():
        raise Invalid(f"There is no file {file}.")
    if file.suffix != ".py" or "." in file.stem:
        raise Invalid(f"Python cannot import {file}: its name must end in .py, with no other dot.")
    base = _import_root(file, folders)
    _search_first(base)
    if not _is_package(file.parent) and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # a script imports its neighbours by their bare names
    name = ".".join(file.relative_to(base).with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    found = getattr(module, "__file__", None)
    if not found or Path(found).resolve() != file:
        raise Invalid(
            f"{file} cannot be imported as {name!r}, which is already {found or 'built in'}: "
            "rename it or move it into a package."
        )
    return module


def _import_root(file: Path, folders: list[Path]) -> Path:
    if _is_package(file.parent):
        return next(folder for folder in file.parents if not _is_package(folder))
    roots = {root for folder in folders for root in (folder, folder / "src")}
    for folder in file.parents:
        if folder in roots:
            return folder
        if not folder.name.isidentifier():
            break
    return file.parent


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()


def _factory_parameters(spec: GraphSpec, factory: Callable[..., Any]) -> dict[str, _Argument]:
    """Which parameters take the config and the runtime. The others keep their defaults.

    The runtime goes to the parameter that is annotated as one, and the config to the only other.
    The Agent Server refuses any further parameter, so among several the names decide.
    """
    parameters = [
        parameter.replace(annotation=_resolved(parameter.annotation, factory))
        for parameter in named_parameters(factory).values()
    ]
    others = [parameter for parameter in parameters if not _is_runtime(parameter.annotation)]
    wanted: dict[str, _Argument] = {}
    for parameter in parameters:
        required = parameter.default is Parameter.empty
        kind: _Argument | None = None
        if parameter not in others or (parameter.name == "runtime" and len(others) > 1):
            kind = "runtime"
        elif _takes_config(parameter, others):
            kind = "config"
        if required and (kind is None or kind in wanted.values()):
            raise Invalid(
                f"{spec.target} needs the argument {parameter.name!r}, but a graph factory gets "
                "only a config and a runtime: give it a default, or wrap the factory."
            )
        if kind:
            wanted[parameter.name] = kind
    return wanted


def _resolved(annotation: Any, factory: Callable[..., Any]) -> Any:
    """The type behind an annotation in quotes. Ours may be imported for type checkers only."""
    if not isinstance(annotation, str):
        return annotation
    names = getattr(inspect.unwrap(getattr(factory, "func", factory)), "__globals__", {})
    known = {"ServerRuntime": ServerRuntime, "RunnableConfig": RunnableConfig}
    with contextlib.suppress(Exception):
        return eval(annotation.strip("'\""), names, known)  # as `typing.get_type_hints` does
    return ServerRuntime if re.match(r"['\"]?([\w.]+\.)?ServerRuntime\b", annotation) else Any


def _kinds(annotation: Any) -> list[Any]:
    """The bare types that an annotation allows."""
    return [get_origin(option) or option for option in union_members(annotation)]


def _is_runtime(annotation: Any) -> bool:
    return any(
        kind is ServerRuntime or (isinstance(kind, type) and is_server_runtime(kind))
        for kind in _kinds(annotation)
    )


def _takes_config(parameter: Parameter, others: list[Parameter]) -> bool:
    """Whether a parameter is for the config. One such as `live=False` would misread it."""
    kinds = _kinds(parameter.annotation)
    if parameter.name == "config" or RunnableConfig in kinds:
        return True
    if parameter.name in _PARTS:
        return False
    if parameter.default is Parameter.empty:
        return True
    fits = any(
        kind in (Any, Parameter.empty) or (isinstance(kind, type) and issubclass(kind, Mapping))
        for kind in kinds
    )
    return fits and len(others) == 1 and isinstance(parameter.default, Mapping | None)


@contextlib.contextmanager
def _factory_config(
    spec: GraphSpec, config: RunnableConfig | None, *, to_run: bool
) -> Iterator[RunnableConfig]:
    """A complete copy of the run's config, which `get_config()` returns meanwhile too."""
    made = ensure_config(config)
    own = {"graph_id": spec.name, **made["configurable"], **factory_values(to_run=to_run)}
    made["configurable"] = own
    token = var_child_runnable_config.set(made)
    try:
        yield made
    finally:
        var_child_runnable_config.reset(token)


def _not_a_graph(spec: GraphSpec, value: Any) -> Invalid:
    return Invalid(f"{spec.target} gives a {type(value).__name__}, not a LangGraph graph.")
