"""The values that a fork's edits, reducer updates and new input come to."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel
from langgraph.constants import END, START
from langgraph.graph.state import CompiledStateGraph

from timetravel.errors import Invalid, first_line
from timetravel.formats.channels import ROOT

from .coercing import coerce
from .editing import blame, is_keyed_root, require_valid_model
from .fields import Field, editable_fields
from .forks import GOTO, Fork
from .forms import has_mask
from .loading import Graph
from .merging import Misfit
from .nodes import code_of

Channels = Mapping[str, BaseChannel[Any, Any, Any]]
REMOVED: Any = object()


def values_of(graph: Graph, live: Channels) -> dict[str, Any]:
    return {name: live[name].get() for name in editable_fields(graph) if live[name].is_available()}


def rewritten(graph: Graph, live: Channels, fork: Fork) -> dict[str, Any]:
    """The new value of each channel that the fork changes, or REMOVED. It alters `live`."""
    fields, values = editable_fields(graph), values_of(graph, live)
    if fork.fields and not isinstance(graph, CompiledStateGraph):
        raise Invalid(
            "A functional API workflow has no state fields: replay it, or give new input."
        )
    changed: dict[str, Any] = {}
    for name, data in fork.edits.items():
        with blame(f"edits.{name}"):
            if is_keyed_root(fields, values):
                root = changed.get(ROOT, values[ROOT])
                changed[ROOT] = {**root, name: coerce(name, data, root.get(name), Field())}
            else:
                changed[name] = coerce(name, data, values.get(name), _field(name, fields))
    for name, data in fork.updates.items():
        with blame(f"updates.{name}"):
            if not _field(name, fields).reducer:
                raise Misfit(f"{name} has no reducer, so it can only be set")
            if name in fork.edits:
                raise Misfit(f"{name} cannot be both set and passed through its reducer")
            update = as_written(name, data, fields[name])
            try:
                live[name].update([update])
            except Exception as error:
                raise Misfit(f"the reducer of {name} raised {first_line(error)}") from None
            changed[name] = live[name].get()
    for name in fork.unset:
        with blame(f"unset.{name}"):
            if fork.fields.count(name) > 1:
                raise Misfit(f"{name} cannot be both changed and removed")
            if is_keyed_root(fields, values):
                changed[ROOT] = {
                    k: v for k, v in changed.get(ROOT, values[ROOT]).items() if k != name
                }
            else:
                _field(name, fields)
                blank = live[name].from_checkpoint(MISSING)  # a reducer's field starts out empty
                changed[name] = blank.get() if blank.is_available() else REMOVED
    if isinstance(graph, CompiledStateGraph):
        kept = {name: value for name, value in changed.items() if value is not REMOVED}
        require_valid_model(graph.builder.state_schema, values, kept)
    return changed


def as_written(name: str, data: Any, field: Field) -> Any:
    """A value as a node would return it. A reducer may take another type than it gives."""
    if has_mask(data):
        raise Misfit(f"{name} holds a masked value, whose real one cannot be told: type it in full")
    try:
        return coerce(name, data, None, field)
    except Misfit:
        if not field.reducer:
            raise
        return data


def typed_update(graph: Graph | None, data: Any, part: str) -> Any:
    """New input, or a node's result, with each field in its declared type."""
    fields = editable_fields(graph) if graph else {}
    if not fields or ROOT in fields:
        return data
    with blame(part):
        if not isinstance(data, dict):
            raise Misfit(f"the {part} must be an object of state fields")
        return {name: as_written(name, item, _field(name, fields)) for name, item in data.items()}


def node_result(
    graph: Graph | None, node: str, data: Any
) -> tuple[list[tuple[str, Any]], list[str]]:
    """What a node writes that is given a result, and where it sends the run beside its edges."""
    if isinstance(data, dict) and GOTO in data:
        fields = {name: value for name, value in data.items() if name != GOTO}
        return _result_writes(graph, fields), _checked_route(graph, node, data[GOTO])
    writes = _result_writes(graph, data)
    if (isinstance(data, dict) or data is None) and (ends := _own_routes(graph, node)):
        raise Invalid(
            f"{node} chooses what runs next, so its result has to say that too. "
            f'Add "{GOTO}" to it, with one of {", ".join(map(json.dumps, ends))}.',
            field="result",
        )
    return writes, []


def _own_routes(graph: Graph | None, node: str) -> list[str]:
    """Where a node may send the run with `Command(goto=...)`. Empty if it leaves that to edges."""
    if not isinstance(graph, CompiledStateGraph) or node not in graph.builder.nodes:
        return []
    if ends := graph.builder.nodes[node].ends:
        return list(dict.fromkeys([*ends, END]))
    chooses = re.search(r"\bgoto\s*=", code_of(graph.nodes[node].bound))
    return [*graph.builder.nodes, END] if chooses else []


def _checked_route(graph: Graph | None, node: str, route: Any) -> list[str]:
    targets = route if isinstance(route, list) else [route]
    known = [*graph.nodes, END] if graph else targets
    for target in targets:
        if not isinstance(target, str) or target not in known or target == START:
            raise Invalid(f"{node} cannot go to {target!r}, which is no node.", field="result")
    return targets


def _result_writes(graph: Graph | None, data: Any) -> list[tuple[str, Any]]:
    if graph and graph.output_channels == END:  # an @entrypoint
        return [(END, data)]
    if ROOT in editable_fields(graph) if graph else not isinstance(data, dict):
        return [(ROOT, data)]
    return list(typed_update(graph, data or {}, "result").items())


def _field(name: str, fields: dict[str, Field]) -> Field:
    if name not in fields:
        close = get_close_matches(name, fields, n=1)
        hint = f"did you mean {close[0]}" if close else f"there are {', '.join(fields)}"
        raise Misfit(f"this graph has no field {name!r} ({hint})")
    return fields[name]
