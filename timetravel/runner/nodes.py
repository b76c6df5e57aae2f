"""Whose code a node runs, and finding every node and `@task` that a graph may reach.

A node's name proves nothing, so LangChain's own nodes are told by the code that they run. The
search is only for asking early: whatever it misses is still blocked when an experiment reaches it.
"""

import inspect
import sys
import textwrap
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.output_parsers import BaseOutputParser
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import RunnableLambda, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from timetravel.formats import channels

from .compat import (
    ChannelWrite,
    Graph,
    PregelNode,
    RunnableCallable,
    RunnableSeq,
    TaskFunction,
    is_tool_node,
)
from .protocol.forks import GUARDED, SAFE
from .protocol.setup import NodeClass, NodeInfo

# How far the search follows one node's code, and how many nodes it lists.
_MAX_DEPTH = 7
_MAX_VALUES = 5000
_MAX_NODES = 2000
_BUILTIN_PREFIXES = (
    "langchain.agents.factory.",
    "langchain.agents.middleware.",
    "langchain.tools.tool_node.",  # the first releases of LangChain 1.0 have their own ToolNode
    "langchain_anthropic.middleware.",
    "langchain_openai.middleware.",
    "langgraph.prebuilt.",
    "deepagents.middleware.",
    "deepagents.profiles.",
)
# Its hooks run the application's start-up and shutdown commands.
_SHELL = "langchain.agents.middleware.shell_tool"
# Where `@before_model` and its like make their classes, around the application's function.
_DECORATORS = "langchain.agents.middleware.types"
_LIBRARIES = {*sys.stdlib_module_names, "langgraph", "langchain", "langchain_core", "deepagents"}
_WRAPPERS = (RunnableCallable, RunnableLambda, RunnableSequence, RunnableBindingBase, partial)


def marked_class(node: PregelNode) -> NodeClass:
    """What the code itself says about a node.

    A builtin one is made only of LangChain's parts, and of subgraphs and tools, which are each
    judged as they start.
    """
    metadata = node.metadata or {}
    if metadata.get(GUARDED):
        return "guarded"
    if metadata.get(SAFE):
        return "safe"
    return "builtin" if all(map(_is_builtin_part, _parts(node.bound))) else "unclassified"


def code_of(runnable: Any) -> str:
    """The source of the application's own code in a node. The server masks it as it arrives."""
    own = [part for part in _parts(runnable) if not _is_builtin_part(part)]
    return "\n\n".join(dict.fromkeys(map(_source, own)))


def find_nodes(graph: Graph) -> dict[str, NodeInfo]:
    """The graph's nodes by path, with those of the graphs and the tasks that their code names."""
    found: dict[str, NodeInfo] = {}

    def visit(subject: Any, outer: str, around: tuple[int, ...]) -> None:
        if id(subject) in around or len(found) > _MAX_NODES:
            return
        for name, marked, body in _members(subject):
            path = f"{outer}|{name}".removeprefix("|")
            found[path] = _merged(found.get(path), NodeInfo(marked, code_of(body)))
            for inner in _reached(body):
                visit(inner, path, (*around, id(subject)))

    visit(graph, "", ())
    return found


def _members(subject: Any) -> list[tuple[str, NodeClass, Any]]:
    if isinstance(subject, TaskFunction):
        return [(getattr(subject.func, "__name__", "task"), "unclassified", subject.func)]
    nodes = subject.nodes.items()
    return [(name, marked_class(n), n.bound) for name, n in nodes if name != channels.START]


def _merged(earlier: NodeInfo | None, later: NodeInfo) -> NodeInfo:
    """One entry for two nodes of the same path, as two subagents may have. The stricter wins."""
    if earlier is None or earlier == later:
        return later
    strictest = ("unclassified", "guarded", "safe", "builtin")
    marked = min(earlier.marked, later.marked, key=strictest.index)
    code = earlier.code if later.code in earlier.code else f"{earlier.code}\n\n{later.code}"
    return NodeInfo(marked, code.strip())


def _parts(runnable: Any) -> Iterator[Any]:
    """The functions and objects that do a runnable's work, without what only wraps them."""
    if type(runnable) in (RunnableSeq, RunnableSequence):
        for step in runnable.steps:
            if not isinstance(step, ChannelWrite):
                yield from _parts(step)
    elif isinstance(runnable, RunnableBindingBase):
        yield from _parts(runnable.bound)
    elif type(runnable) in (RunnableCallable, RunnableLambda):
        for name in ("func", "afunc"):
            if function := getattr(runnable, name, None):
                yield from _parts(function)
    elif isinstance(runnable, partial) and runnable.func.__class__ is FunctionType:
        in_thread = runnable.func.__name__ == "run_in_executor" and runnable.args[1:]
        yield from _parts(runnable.args[1] if in_thread else runnable.func)
    elif isinstance(runnable, MethodType) and _module_of(runnable.__func__) == _DECORATORS:
        yield _closure(runnable.__func__).get("func", runnable)
    else:
        yield runnable


def _is_builtin_part(part: Any) -> bool:
    if isinstance(part, Pregel | BaseTool | BaseLanguageModel):
        return True
    if isinstance(part, BasePromptTemplate | BaseOutputParser):
        return type(part).__module__.startswith("langchain_core.")
    if isinstance(part, MethodType):  # a subclass may override what the method calls
        modules = [_module_of(part.__func__), type(part.__self__).__module__]
    else:
        modules = [_module_of(part)]
    return all(
        f"{module}.".startswith(_BUILTIN_PREFIXES) and module not in (_SHELL, _DECORATORS)
        for module in modules
    )


def _module_of(part: Any) -> str:
    """The module that defines it. A decorator would have copied a function's `__module__`."""
    if isinstance(part, FunctionType):
        return str(part.__globals__.get("__name__", ""))
    return type(part).__module__


def _source(part: Any) -> str:
    subject = part if inspect.isroutine(part) else type(part)
    name = f"{getattr(subject, '__module__', '?')}.{getattr(subject, '__qualname__', '?')}"
    try:
        lines, number = inspect.getsourcelines(subject)
    except Exception:  # the file is gone, or has changed into something that does not parse
        return f"# The source of {name} cannot be read."
    return f"# {name}, line {number}\n{textwrap.dedent(''.join(lines)).rstrip()}"


def _reached(body: Any) -> Iterator[Any]:
    """The graphs and tasks that a node is, holds or names, nearest first. No code of it is run."""
    # A model node knows the agent's tools, but they run in the tool node.
    parts = [p for p in _parts(body) if not (inspect.isroutine(p) and _is_builtin_part(p))]
    seen, waiting = {id(part): part for part in parts}, deque((p, _MAX_DEPTH) for p in parts)
    while waiting:
        value, depth = waiting.popleft()
        if issubclass(type(value), Pregel | TaskFunction):
            yield value
        elif depth and len(seen) < _MAX_VALUES:
            with suppress(Exception):  # an odd object must not keep its graph from loading
                new = {id(inner): inner for inner in _named_by(value) if id(inner) not in seen}
                seen |= new
                waiting.extend((inner, depth - 1) for inner in new.values())


def _named_by(value: Any) -> list[Any]:
    kind = type(value)  # `isinstance` would wake a lazy proxy
    if kind is dict:
        return list(value.values())[:100]
    if kind in (list, tuple):
        return list(value[:100])
    if issubclass(kind, RunnableCallable) and is_tool_node(value):
        return list(value.tools_by_name.values())
    if issubclass(kind, BaseTool):
        return [getattr(value, name, None) for name in ("func", "coroutine")]
    if kind is MethodType:
        attributes = getattr(value.__self__, "__dict__", {})
        names = _names_in(value.__func__.__code__) if inspect.isfunction(value.__func__) else []
        return [value.__func__, value.__self__, *map(attributes.get, names)]
    if kind is FunctionType:
        return [*_closure(value).values(), *_globals_of(value)]
    return list(_parts(value)) if issubclass(kind, _WRAPPERS) else []


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def _globals_of(function: FunctionType) -> list[Any]:
    """What it names in its own module and in those that it imports. Libraries are not searched."""
    if _module_of(function).partition(".")[0] in _LIBRARIES:
        return []
    names = _names_in(function.__code__)
    scopes: list[Mapping[str, Any]] = [function.__globals__]
    scopes += [vars(v) for v in map(function.__globals__.get, names) if type(v) is ModuleType]
    return [scope[name] for scope in scopes for name in names if name in scope]


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]
