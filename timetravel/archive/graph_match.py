"""Which registered graph wrote a thread, and which breakpoints are declared for it."""

from dataclasses import dataclass
from typing import Any

from timetravel.formats import channels
from timetravel.formats.status import Stop
from timetravel.models import Graph, ServedGraph, Thread

METADATA_NAMES = ("graph_id", "graph", "graph_name", "lc_agent_name", "assistant_id")


@dataclass(frozen=True, slots=True)
class GraphMatch:
    """The graphs that may have written a thread. With more than one, a person has to choose."""

    candidates: list[Graph]
    basis: str = ""

    @property
    def graph(self) -> Graph | None:
        return self.candidates[0] if len(self.candidates) == 1 else None


def level_of(graph: Graph, ns: str) -> dict[str, Any]:
    """The published `LevelInfo` for a namespace, or nothing."""
    return dict(graph.info.get("levels", {}).get(channels.graph_path(ns), {}))


class Catalog:
    def __init__(self, graphs: list[Graph] | None = None) -> None:
        self.graphs = list(Graph.objects.defer("traceback")) if graphs is None else graphs
        self._served: dict[int, list[Graph]] = {}

    @classmethod
    def for_experiments(cls) -> "Catalog":
        """The graphs as their files are now, which may differ from what live runs have loaded."""
        return cls([graph.as_edited() for graph in cls().graphs])

    @property
    def usable(self) -> list[Graph]:
        """The graphs that the server was started with, whether or not they loaded."""
        return [graph for graph in self.graphs if graph.state != Graph.State.ABSENT]

    def described(self, thread: Thread) -> GraphMatch:
        """The graph to show and check the thread by: as its own server has it, or else `match`.

        A server's graph is no row of `Graph`, and has no code here.
        """
        source = thread.source
        if source.server_url and source.pk not in self._served:
            served = ServedGraph.objects.filter(source=source).values_list("name", "info")
            ready = Graph.State.READY
            self._served[source.pk] = [Graph(name=n, info=info, state=ready) for n, info in served]
        if graphs := self._served.get(source.pk):
            if named := [graph for graph in graphs if graph.name == thread.keys.get("graph_id")]:
                return GraphMatch(named, "named and described by its server")
            if "graph_id" not in thread.keys and (found := self._match(thread, graphs)).candidates:
                return found
        return self.match(thread)

    def match(self, thread: Thread) -> GraphMatch:
        """The graph whose code is, or was, loaded here."""
        found = self._match(thread, self.usable)
        return found if found.candidates else self._match(thread, self.graphs)

    def _match(self, thread: Thread, graphs: list[Graph]) -> GraphMatch:
        if (named := self.named_by(thread, graphs)).candidates:
            return named
        if [graph.state for graph in graphs] == [Graph.State.WAITING] and not graphs[0].info:
            return GraphMatch(graphs, "the only graph")  # it is about to be built for this thread
        fitting = [graph for graph in graphs if _holds(graph, thread, "nodes")]
        closer = [graph for graph in fitting if _holds(graph, thread, "fields")]
        return GraphMatch(closer or fitting, "matched by its node names")

    def named_by(self, thread: Thread, among: list[Graph] | None = None) -> GraphMatch:
        """The graph that a person, the thread or its source names, whatever its nodes."""
        graphs = self.graphs if among is None else among
        named = {thread.keys.get(name) for name in METADATA_NAMES} - {None, ""}
        in_metadata = [g for g in graphs if named & {g.name, g.info.get("agent_name")}]
        for basis, found in (
            ("chosen by a person", [g for g in graphs if g.name == thread.graph]),
            ("named in the thread's metadata", in_metadata),
            ("set for the source", [g for g in graphs if g.name == thread.source.graph]),
        ):
            if found:
                return GraphMatch(found, basis)
        return GraphMatch([])

    def breakpoint_at(self, thread: Thread, stop: Stop) -> tuple[str, str] | None:
        """("before" or "after", the node), if a breakpoint is declared where the thread stopped."""
        declared = [level_of(graph, stop.key.ns) for graph in self.described(thread).candidates]
        if stop.listing:
            declared.append({"before": stop.listing.before, "after": stop.listing.after})
        if not stop.key.ns:
            source = thread.source
            declared.append({"before": source.interrupt_before, "after": source.interrupt_after})
        for side, nodes in (("before", stop.before), ("after", stop.after)):
            names = {name for level in declared for name in level.get(side, ())}
            hit = {node for node in nodes if names & {node, "*"}} - {channels.START}
            if hit:
                return side, ", ".join(sorted(hit))
        return None


def _holds(graph: Graph, thread: Thread, part: str) -> bool:
    """Whether the graph has every node, or every field, that the thread shows at its root."""
    shape, level = thread.shapes.get("", {}), level_of(graph, "")
    seen = set(shape.get(part, ()))
    if part == "nodes":
        seen |= set(thread.next) - {channels.START, "?"}
    return bool(level) and seen <= set(level[part])
