"""What a run needs that no checkpoint holds: its config, its context and its store."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel

from timetravel.errors import Invalid
from timetravel.formats.channels import ROOT, RUN_TAG, application_metadata
from timetravel.formats.history import RowHistory, read_state
from timetravel.formats.values import plain

from .compat import Graph, is_internal_key, needs_store
from .edit import blame
from .fields import (
    StateChannel,
    all_context_fields,
    context_fields,
    context_schema,
    is_mapping,
    is_subclass,
    levels,
    type_hints,
    validate_by_name,
)
from .loader import LoadedGraph, call, enter
from .protocol.forks import Fork, ForkJob, ThreadJob
from .protocol.jobs import LiveJob
from .protocol.setup import require_context
from .values import coerce, explain, members

_HOOK_TYPES: dict[str, type] = {
    "context": object,
    "configurable": Mapping,
    "store": BaseStore,
    "recursion_limit": int,
}
# These would aim the run at another checkpoint, or make LangGraph discard its input.
_RESERVED = {"thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map", "run_id", RUN_TAG}


@dataclass(slots=True)
class Supplies:
    """What a run is given beside its state, and what a person should know about that."""

    config: RunnableConfig
    context: Any = None
    store: BaseStore | None = None
    notes: list[str] = field(default_factory=list)


def restored_config(job: ThreadJob) -> RunnableConfig:
    """The config of the thread's current turn, as far as its metadata tells, with the run's tag."""
    values = application_metadata(job.metadata)
    return {
        "configurable": {**values, "thread_id": job.thread_id},
        "metadata": {**values, RUN_TAG: job.run_id},
    }


async def open_to_read(
    loaded: LoadedGraph, job: ThreadJob, stack: AsyncExitStack, fork: Fork | None = None
) -> Graph:
    """The graph that reads a thread's state, before the hook can be asked about that state.

    If the factory needs a key that only the hook gives, the hook is first asked with the state as
    plain data.
    """
    config = restored_config(job)
    _configure(config, fork.configurable if fork else {})
    try:
        return await stack.enter_async_context(loaded.open(config))
    except Exception:
        if not (loaded.configurable and loaded.hook):
            raise
    history = RowHistory(job.checkpoints, job.writes)
    head = max(key for key in history.rows if not key.ns)
    values = plain(read_state(history, head).values)
    given = await _ask_hook(loaded, job, values.get(ROOT, values), stack)
    config["configurable"].update(given.get("configurable", {}))
    _configure(config, fork.configurable if fork else {})
    return await stack.enter_async_context(loaded.open(config))


async def open_to_run(loaded: LoadedGraph, supplies: Supplies, stack: AsyncExitStack) -> Graph:
    """The graph that a factory builds for the run itself."""
    return await stack.enter_async_context(
        loaded.open(supplies.config, to_run=True, context=supplies.context, store=supplies.store)
    )


async def gather_supplies(
    loaded: LoadedGraph,
    graph: Graph,
    job: LiveJob | ForkJob,
    state: Any,
    stack: AsyncExitStack,
    fork: Fork | None = None,
) -> Supplies:
    """Ask the context hook, and build the run's config and context.

    Whatever the hook opens stays open with the stack. A fork's values win over the hook's.
    """
    given = await _ask_hook(loaded, job, state, stack)
    supplies = Supplies(restored_config(job), store=given.get("store"))
    supplies.config["configurable"].update(given.get("configurable", {}))
    if "recursion_limit" in given:
        supplies.config["recursion_limit"] = given["recursion_limit"]
    context = given.get("context")
    if fork:
        _configure(supplies.config, fork.configurable)
        context = _changed_context(graph, context, fork.context) if fork.context else context
    supplies.context = _context(graph, context, supplies, job.context_defaults)
    return supplies


def preset_values(graph: Graph) -> dict[str, Any]:
    """What the graph's own config holds, as after `with_config`."""
    return dict((graph.config or {}).get("configurable", {}))


def require_store(graph: Graph, supplies: Supplies) -> None:
    """Raise if a node takes a store and there is none. Use through its runtime does not show."""
    if supplies.store is not None:
        return
    if isinstance(graph.store, InMemoryStore):
        supplies.notes.append("The graph's store is in memory, so it lacks the application's data.")
    for level in levels(graph).values():
        for name, node in level.nodes.items():
            if graph.store is None and level.store is None and needs_store(node.bound):
                raise Invalid(
                    f"The node {name!r} needs a store, and the graph was compiled without one: "
                    "supply it from a context hook."
                )


async def _ask_hook(
    loaded: LoadedGraph, job: ThreadJob, state: Any, stack: AsyncExitStack
) -> Mapping[str, Any]:
    if loaded.hook is None:
        return {}
    facts = {"thread_id": job.thread_id, "metadata": dict(job.metadata), "state": state}
    return _checked(await enter(await call(partial(loaded.hook, **facts)), stack), job)


def _configure(config: RunnableConfig, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in _RESERVED or name.startswith("__"):
            raise Invalid(f"An experiment cannot set {name}: leave it out.", field="configurable")
        config["configurable"][name] = value
        config["metadata"].pop(name, None)  # LangGraph copies it there only if it is absent


def _changed_context(graph: Graph, given: Any, values: dict[str, Any]) -> Any:
    schema = context_schema(graph) or (None if isinstance(given, dict | None) else type(given))
    fields = all_context_fields(graph) or context_fields(schema)
    declared = type_hints(schema) if schema else {}
    current = members(given) or dict(getattr(given, "__dict__", {}))
    if fields:
        current = {k: v for k, v in _by_field_name(schema, current).items() if k in fields}
    for name, data in values.items():
        if fields and name not in fields:
            known = ", ".join(fields)
            raise Invalid(f"The context has no {name!r}. It has {known}.", field="context")
        with blame("context"):
            current[name] = coerce(name, data, None, StateChannel(declared.get(name, Any)))
    return schema(**current) if schema and not context_schema(graph) else current


def _checked(result: Any, job: ThreadJob) -> Mapping[str, Any]:
    allowed = ", ".join(_HOOK_TYPES)
    if not isinstance(result, Mapping):
        raise Invalid(f"The context hook gave a {type(result).__name__}, not a dict of {allowed}.")
    for name, value in result.items():
        if name not in _HOOK_TYPES:
            raise Invalid(f"The context hook gave the unknown key {name!r}: use {allowed}.")
        if value is not None and not isinstance(value, _HOOK_TYPES[name]):
            raise Invalid(f"The context hook's {name} must be a {_HOOK_TYPES[name].__name__}.")
    given = {name: value for name, value in result.items() if value is not None}
    if given.get("recursion_limit", 1) < 1:
        raise Invalid("The context hook's recursion_limit must be at least 1.")
    for name, value in given.get("configurable", {}).items():
        reserved = name in _RESERVED or is_internal_key(str(name))
        if reserved and (name, value) != ("thread_id", job.thread_id):
            raise Invalid(f"The context hook may not set {name} in configurable: leave it out.")
    return given


def _context(graph: Graph, given: Any, supplies: Supplies, defaults: list[str]) -> Any:
    """The run's context: the hook's own object, or one built without any unaccepted default."""
    schema, fields = context_schema(graph), all_context_fields(graph)
    if not fields or not isinstance(given, dict | None):
        return given
    known = preset_values(graph) | supplies.config["configurable"]
    settable = fields if is_mapping(schema) else context_fields(schema)
    values = {name: known[name] for name in settable if name in known}
    values |= _by_field_name(schema, given or {})
    require_context(fields, values, defaults)
    if absent := [name for name in fields if name not in values]:
        supplies.notes.append(
            f"The context takes the defaults of {', '.join(map(repr, absent))}, as the graph's "
            "set-up allows."
        )
    try:
        if is_subclass(schema, BaseModel):  # calling it would ignore a field that has an alias
            return validate_by_name(schema, values)
        return values if is_mapping(schema) else schema(**values)
    except (ValueError, TypeError) as error:
        raise Invalid(
            f"The graph's context is not valid ({explain(error)}): supply it from a context hook."
        ) from None


def _by_field_name(schema: Any, given: dict[str, Any]) -> dict[str, Any]:
    declared = schema.model_fields if is_subclass(schema, BaseModel) else {}
    names = {info.alias: name for name, info in declared.items()}
    return {names.get(key, key): value for key, value in given.items()}
