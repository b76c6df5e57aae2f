"""Making rows that were read from a server's API fit to run from.

Such a row has JSON for values, and lists its tasks in place of the channels that trigger them. Both
are put back from the graph's code. Where that would take a guess, the experiment is refused.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from langgraph.channels import (
    AnyValue,
    BinaryOperatorAggregate,
    EphemeralValue,
    LastValue,
    Topic,
)
from langgraph.graph.state import CompiledStateGraph

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.history import RowHistory
from timetravel.formats.outline import Listing
from timetravel.formats.rows import CheckpointRow, Encoded

from .branch import own_routes
from .compat import DeltaChannel, Graph, blank_channel, function_of, stored_form
from .fields import editable_fields, levels
from .json_values import Restorer, Unknowable
from .nodes import code_of
from .protocol.forks import JSON_LEVEL, UNROUTED, ForkJob, Recording
from .savers.scratch import serializer_for
from .values import Misfit, shown

_PLAIN_CHANNELS = (
    AnyValue,
    BinaryOperatorAggregate,
    DeltaChannel,
    EphemeralValue,
    LastValue,
    Topic,
)
_FROM_JSON = "This thread was read as JSON from a server's API"


class Restoration:
    """One job's rows and recordings, as a saver would have held them."""

    def __init__(self, graph: Graph, job: ForkJob) -> None:
        self._levels, self._job, self._serde = levels(graph), job, serializer_for(graph, job)
        self._untyped: set[str] = set()

    @property
    def notes(self) -> list[str]:
        if not self._untyped:
            return []
        return [
            f"{_FROM_JSON}, and the graph does not declare all the types within "
            f"{', '.join(sorted(self._untyped))}. A date or a model there is left as JSON."
        ]

    def job(self) -> ForkJob:
        """The job, restored. Raises Invalid if one of its rows cannot be."""
        job, history = self._job, RowHistory(self._job.checkpoints, ())
        outlines = filter(None, map(history.outline, history.rows))
        listings = {outline.key: outline.listing for outline in outlines if outline.listing}
        rows = [
            self._row(row, listings[row.key]) if row.key in listings else row
            for row in job.checkpoints
        ]
        # At its start, what such a row has of writes is the server's. Later they are its own.
        writes = [write for write in job.writes if not (job.start and write.key in listings)]
        guards = replace(job.guards, recordings=self._recordings())
        return replace(job, checkpoints=rows, writes=writes, guards=guards)

    def _row(self, row: CheckpointRow, listing: Listing) -> CheckpointRow:
        graph = self._levels.get(channels.graph_path(row.ns))
        if listing.partial or graph is None:
            raise _refused(
                "which shows this inner graph only in part. Start from a step outside it"
            )
        if not isinstance(graph, CompiledStateGraph):
            raise _refused("which does not give what a functional API workflow starts from")
        checkpoint = self._serde.loads_typed(row.body)
        values = dict(self._state(graph, checkpoint["channel_values"]))
        if row.key != self._job.start and len(listing.tasks) > 1:
            raise _refused("which does not say where the nodes beside this subgraph went on to")
        values |= self._triggers(graph, listing, may_reroute=row.key == self._job.start)
        checkpoint |= {"channel_values": values, "channel_versions": dict.fromkeys(values, 1)}
        return replace(row, body=Encoded(*self._serde.dumps_typed(checkpoint)))

    def _state(self, graph: Graph, given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        fields, fork = editable_fields(graph), self._job.fork
        if given.get(channels.START, True) is None:
            raise _refused("which does not give this run's input. Start from the next step")
        if channels.START in given:  # it came to the server as JSON, too
            yield channels.START, given.pop(channels.START)
        if channels.ROOT in graph.channels and channels.ROOT not in given:
            given = {channels.ROOT: given}
        for name, data in given.items():
            if (channel := graph.channels.get(name)) is None:
                continue  # as LangGraph leaves out a field that the graph has no more
            if not isinstance(channel, _PLAIN_CHANNELS):
                raise _refused(f"which does not give what the channel {name} keeps")
            restorer = Restorer()
            try:
                value = restorer.value(fields[name].type if name in fields else Any, data, name)
            except Misfit as error:
                if name not in (*fork.edits, *fork.unset):
                    raise _refused(f"and {error}. Set {name} in a fork, or remove it") from None
                continue
            self._untyped |= {name} if restorer.untyped else set()
            yield name, stored_form(channel, value)

    def _triggers(self, graph: Any, listing: Listing, *, may_reroute: bool) -> dict[str, Any]:
        """The channels that make the listed tasks run next, and those of joins that wait."""
        fork, nodes = self._job.fork, [node for _, node, _ in listing.tasks]
        if may_reroute and fork.input is not None:
            nodes = []
        sent = [node for _, node, position in listing.tasks if position is not None]
        if sent and not (may_reroute and fork.reroutes):
            raise _refused(
                f"which does not give the arguments that {sent[0]} was sent. Start from the step "
                "before, or fork as if the node before had just run"
            )
        deferred = {name for name, node in graph.builder.nodes.items() if node.defer}
        began = (listing.past or [])[-1:] == [[channels.START]] or nodes == [channels.START]
        if deferred and nodes and not (began or deferred & set(nodes)):
            raise _refused(
                f"which does not say whether the deferred node {min(deferred)} waits. Start from "
                "the beginning of the run"
            )
        values = dict(_waiting_joins(graph, listing))
        for node in set(nodes) - {*sent, channels.START}:
            name = f"branch:to:{node}"
            values[name] = (
                _written(graph.channels[name], [None]) if name in graph.channels else None
            )
        return values

    def _recordings(self) -> list[Recording]:
        """The job's recordings, less those that cannot be restored: their calls are asked about."""
        found = []
        for recording in self._job.guards.recordings:
            with suppress(Misfit):
                found.append(self._recording(recording))
        return found

    def _recording(self, recording: Recording) -> Recording:
        step = dict(recording.step)
        if (graph := self._levels.get(step.pop(JSON_LEVEL, None))) is None:
            return recording
        fields = editable_fields(graph)

        def write(name: str, stored: Encoded) -> Encoded:
            if name not in fields:
                return stored
            value = _update(fields[name].type, self._serde.loads_typed(stored), name)
            return Encoded(*self._serde.dumps_typed(value))

        is_node = recording.kind == "node"
        if step.get(UNROUTED) and _chooses_route(graph, recording):
            raise Unknowable("where it went on to is not known")
        return replace(
            recording,
            arguments=as_shown(graph, recording.arguments) if is_node else recording.arguments,
            writes=[(name, write(name, stored)) for name, stored in recording.writes],
            state=as_shown(graph, recording.state),
            step=step,
        )


def as_shown(graph: Graph, state: Any) -> Any:
    """A state's JSON in the plain form of its real values. A server writes a date otherwise."""
    values, fields = dict(state) if isinstance(state, dict) else {}, editable_fields(graph)
    for name in values.keys() & fields.keys():
        if not fields[name].messages:
            with suppress(Misfit):
                values[name] = shown(Restorer().value(fields[name].type, state[name], name))
    return values or state


def _refused(reason: str) -> Invalid:
    return Invalid(f"{_FROM_JSON}, {reason}.")


def _chooses_route(graph: Graph, recording: Recording) -> bool:
    if recording.kind == "node":
        return bool(own_routes(graph, recording.name.rpartition("|")[2]))
    boxes = [getattr(node.bound, "tools_by_name", {}) for node in graph.nodes.values()]
    tools = [function_of(box[recording.name]) for box in boxes if recording.name in box]
    return bool(recording.step.get("hands_off")) or any("goto" in code_of(one) for one in tools)


def _update(declared: Any, data: Any, name: str) -> Any:
    """What a node wrote to a field. A list's reducer may take a single item."""
    if isinstance(data, dict) and data.keys() == {"__overwrite__"}:
        return {"__overwrite__": Restorer().value(declared, data["__overwrite__"], name)}
    if isinstance(data, dict) and data.get("type") == "__overwrite__" and "value" in data:
        return {"__overwrite__": Restorer().value(declared, data["value"], name)}
    is_item = getattr(declared, "__origin__", None) is list and not isinstance(data, list)
    return Restorer().value(get_args(declared)[0] if is_item else declared, data, name)


def _written(like: Any, updates: list[Any], *, release: bool = True) -> Any:
    """What a checkpoint holds of a channel that got these updates."""
    channel = blank_channel(like)
    channel.update(updates)
    if release:
        channel.finish()
    return channel.checkpoint()


def _waiting_joins(graph: Any, listing: Listing) -> Iterator[tuple[str, Any]]:
    """Each join's channel, with the nodes that have reached it since it last let its node run."""
    for sources, target in graph.builder.waiting_edges:
        if listing.past is None:
            raise _refused(f"which does not say how far the join before {target} has got")
        arrived: set[str] = set()
        for nodes in listing.past:
            consumed = target in nodes and arrived == set(sources)
            arrived = (set() if consumed else arrived) | set(nodes).intersection(sources)
        name, due = f"join:{'+'.join(sources)}:{target}", [node for _, node, _ in listing.tasks]
        if arrived:
            yield name, _written(graph.channels[name], sorted(arrived), release=target in due)
