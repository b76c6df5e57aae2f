"""A server's graphs as its `assistants` routes describe them: diagrams, fields, breakpoints."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count
from typing import Any

from timetravel.archive import status
from timetravel.errors import first_line
from timetravel.formats import schemas
from timetravel.models import ServedGraph, Source, Thread
from timetravel.runner.protocol.jobs import FieldInfo, LevelInfo

from .connection import Connection, Server, ServerError
from .rows import Json

log = logging.getLogger(__name__)

# A server says nothing when its code is reloaded, so it is asked again this long after a change.
REFRESH_SECONDS = 60
_PAGE = 100  # the most that Aegra gives
_REPLY_SECONDS, _RETRY_SECONDS = 10, 15
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError)
_BETWEEN_STEPS = (Thread.Standing.PENDING, Thread.Standing.PAUSED)
_START, _END = "__start__", "__end__"
_TYPE_NAMES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_TYPE_NAMES |= {"object": "dict", "null": "None"}


class GraphWatch:
    """Keeps a source's served graphs up to date. While no thread changes, it asks for nothing.

    Threads can be read without them, so a failure is only logged. A graph that the server has no
    more is kept, for its old threads.
    """

    def __init__(self) -> None:
        self._due, self._changed = 0.0, True
        self._waiting: dict[str, str] = {}  # the graphs still to ask about, with their assistants

    def follow(self, source: Source, *, changed: bool) -> None:
        """Describe all graphs at first, and later one in each turn, so that no pause waits."""
        self._changed |= changed
        begins = self._changed and time.monotonic() >= self._due
        if not (source.server_url and (begins or self._waiting)):
            return
        at_once = 1 if self._due else None
        with Server.of(source).connect(reply_seconds=_REPLY_SECONDS) as connection:
            try:
                if not self._waiting:
                    self._changed, self._due = False, time.monotonic() + REFRESH_SECONDS
                    self._waiting = _assistants(connection)
                for name in list(self._waiting)[:at_once]:
                    _describe(source, connection, name, self._waiting.pop(name))
            except (ServerError, *_MALFORMED) as error:
                log.warning("The graphs of %s are not described. %s", source, first_line(error))
                self._waiting = {}
                if _may_pass(error):
                    self._changed, self._due = True, time.monotonic() + _RETRY_SECONDS


def _may_pass(error: Exception) -> bool:
    return isinstance(error, ServerError) and error.status in (None, 429, 502, 503, 504)


def _describe(source: Source, connection: Connection, name: str, assistant: str) -> None:
    try:
        info = {"levels": _levels(connection, assistant)}
    except (ServerError, *_MALFORMED) as error:
        if _may_pass(error):
            raise
        log.warning("%s cannot describe %.100r. %s", source, name, first_line(error))
        return
    if source.served_graphs.filter(name=name).values_list("info", flat=True).first() != info:
        ServedGraph.objects.update_or_create(source=source, name=name, defaults={"info": info})
        stopped = source.threads.filter(standing__in=_BETWEEN_STEPS, deleted_at=None)
        status.refresh_all_statuses(stopped)  # they may be at one of its breakpoints


def _assistants(connection: Connection) -> dict[str, str]:
    """One assistant's ID for each graph: the server's own, which adds no configuration."""
    found: dict[str, str] = {}
    search = connection.client.assistants.search
    for offset in count(0, _PAGE):
        page: Any = search(metadata={"created_by": "system"}, limit=_PAGE, offset=offset)
        page = page or ([] if offset else search(limit=_PAGE))
        found = {one["graph_id"]: one["assistant_id"] for one in page} | found
        if len(page) < _PAGE:
            break
    return found


def _levels(connection: Connection, assistant: str) -> dict[str, Json]:
    assistants: Any = connection.client.assistants
    levels = {"": _level(assistants.get_graph(assistant), assistants.get_schemas(assistant))}
    inner = assistants.get_subgraphs(assistant, recurse=True)
    drawings: dict[int, Json] = {}
    for path, described in inner.items():
        if (depth := path.count("|") + 1) not in drawings:
            drawings[depth] = assistants.get_graph(assistant, xray=depth)
        levels[path] = _level(_part_of(drawings[depth], path), described)
    return levels


def _part_of(drawing: Json, path: str) -> Json:
    """A subgraph, from a drawing in which its nodes stand in for the node that runs it."""
    prefix = f"{path.replace('|', ':')}:"

    def inside(name: str, otherwise: str = "") -> str:
        return name.removeprefix(prefix) if name.startswith(prefix) else otherwise

    edges = [
        edge | {"source": inside(edge["source"], _START), "target": inside(edge["target"], _END)}
        for edge in drawing["edges"]
        if inside(edge["source"]) or inside(edge["target"])
    ]
    return {
        "nodes": [node | {"id": name} for node in drawing["nodes"] if (name := inside(node["id"]))],
        "edges": [edge for edge in edges if edge["source"] != _END and edge["target"] != _START],
    }


def _level(drawing: Json, described: Json) -> Json:
    nodes = {node["id"]: node.get("metadata") or {} for node in drawing["nodes"]}
    stops = {name: str(metadata.get("__interrupt", "")) for name, metadata in nodes.items()}
    edges = {(e["source"], e["target"], bool(e.get("conditional"))) for e in drawing["edges"]}
    level = LevelInfo(
        nodes=[name for name in nodes if name not in (_START, _END)],
        edges=[],
        before=[name for name, side in stops.items() if "before" in side],
        after=[name for name, side in stops.items() if "after" in side],
        fields=dict(_fields(described.get("state_schema") or {})),
        tool_nodes=[name for name, metadata in nodes.items() if "__tools" in metadata],
    )
    return asdict(level) | {"edges": sorted(map(list, edges))}  # as they read back from JSON


def _fields(state: Json) -> Iterator[tuple[str, FieldInfo]]:
    """The state's fields. The API does not say which of them have reducers."""
    for name, declared in schemas.resolve(state, state).get("properties", {}).items():
        # The server gives every field the default None, whatever its type.
        schema = {k: v for k, v in declared.items() if k not in ("default", "title")}
        used = _definitions(schema, state.get("$defs", {}))
        if schema.get("type") == "array" and used.keys() & {"BaseMessage", "AIMessage"}:
            yield name, FieldInfo({}, "list[message]", messages=True)
        else:
            yield name, FieldInfo(schema | ({"$defs": used} if used else {}), _type_text(schema))


def _definitions(schema: Json, known: Json) -> Json:
    """The definitions that a schema refers to, however indirectly."""
    used: Json = {}
    pending: list[Any] = [schema]
    while pending:
        if isinstance(part := pending.pop(), dict):
            name = str(part.get("$ref", "")).removeprefix("#/$defs/")
            if name in known and name not in used:
                pending.append(used.setdefault(name, known[name]))
            pending += part.values()
        elif isinstance(part, list):
            pending += part
    return used


def _type_text(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(_type_text, members))
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if schema.get("type") == "array":
        return f"list[{_type_text(schema.get('items'))}]"
    return str(schema.get("format") or _TYPE_NAMES.get(str(schema.get("type")), "Any"))
