"""What a graph factory is called with: the arguments that LangGraph's Agent Server would give."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph_sdk.runtime import ServerRuntime, _ExecutionRuntime, _ReadRuntime

from timetravel.errors import Invalid

from .jobs import GraphSpec

Argument = Literal["config", "runtime"]
# What a function that builds a graph for the application's own use takes, and no config can be.
_PARTS = ("checkpointer", "saver", "store", "model", "llm", "tools")


def factory_parameters(spec: GraphSpec, factory: Callable[..., Any]) -> dict[str, Argument]:
    """Which parameters take the config and the runtime. The others keep their defaults.

    The runtime goes to the parameter that is annotated as one, and the config to the only other.
    The Agent Server refuses any further parameter, so among several the names decide.
    """
    parameters = [
        parameter.replace(annotation=_resolved(parameter.annotation, factory))
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    ]
    others = [parameter for parameter in parameters if not _is_runtime(parameter.annotation)]
    wanted: dict[str, Argument] = {}
    for parameter in parameters:
        required = parameter.default is Parameter.empty
        kind: Argument | None = None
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
    with suppress(Exception):
        return eval(annotation.strip("'\""), names, known)  # as `typing.get_type_hints` does
    return ServerRuntime if re.match(r"['\"]?([\w.]+\.)?ServerRuntime\b", annotation) else Any


def _alternatives(annotation: Any) -> list[Any]:
    """The bare types that an annotation allows, apart from None."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [kind for one in arguments if one is not NoneType for kind in _alternatives(one)]
    return [origin or annotation]


def _is_runtime(annotation: Any) -> bool:
    return any(
        kind is ServerRuntime
        or (isinstance(kind, type) and issubclass(kind, _ExecutionRuntime | _ReadRuntime))
        for kind in _alternatives(annotation)
    )


def _takes_config(parameter: Parameter, others: list[Parameter]) -> bool:
    """A config in place of `live=False` or `region: str = None` would be misread."""
    kinds = _alternatives(parameter.annotation)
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


@contextmanager
def factory_config(
    spec: GraphSpec, config: RunnableConfig | None, *, to_run: bool
) -> Iterator[RunnableConfig]:
    """A complete copy of the run's config, which `get_config()` returns meanwhile too."""
    made = ensure_config(config)
    own = {"graph_id": spec.name, **made["configurable"], "__is_for_execution__": to_run}
    made["configurable"] = own
    token = var_child_runnable_config.set(made)
    try:
        yield made
    finally:
        var_child_runnable_config.reset(token)
