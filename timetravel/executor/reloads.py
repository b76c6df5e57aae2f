"""Whether live runs use older code than the graphs' files hold, and asking for a reload."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import F

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Forbidden
from timetravel.models import Graph

from .graph_setup import may_set_up
from .presence import processes

WHO_MAY = "To reload the graphs you need the role engineer or admin for every source."


@dataclass(frozen=True, slots=True)
class Load:
    """What one process that carries out runs has loaded of one graph."""

    process: str  # host:pid
    shared: bool  # it is one of several workers, and counts only while it gives signs of life
    code: dict[str, Any]  # see `graphs.versions.code_version`
    changed: list[str]  # the files that differ by now
    reloads: int  # the last request that it has dealt with
    error: str  # why that request left the old code in place


class CodeStatus:
    """How the loaded code of some graphs stands, across all workers."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.graphs = [graph for graph in graphs if graph.state != Graph.State.ABSENT]
        loads = [(graph, Load(**load)) for graph in self.graphs for load in graph.loads]
        shared = any(load.shared for _, load in loads)
        alive = {process.name for process in processes() if process.alive} if shared else set()
        self._loads = [pair for pair in loads if not pair[1].shared or pair[1].process in alive]

    @property
    def loads(self) -> list[Load]:
        return [load for _, load in self._loads]

    @property
    def changed(self) -> list[str]:
        return sorted({file for load in self.loads for file in load.changed})

    @property
    def mixed(self) -> bool:
        """Whether workers hold different versions of a graph."""
        versions = {(g.name, load.code["digest"]) for g, load in self._loads if load.code}
        return len(versions) > len({name for name, _ in versions})

    @property
    def stale(self) -> bool:
        return bool(self.changed) or self.mixed

    @property
    def reloading(self) -> bool:
        return any(load.reloads < graph.reloads for graph, load in self._loads)

    @property
    def reload_error(self) -> str:
        return next((load.error for load in self.loads if load.error), "")

    @property
    def edit_error(self) -> str:
        """Why the changed files do not load."""
        return next((graph.edited["error"] for graph in self.graphs if "error" in graph.edited), "")


@transaction.atomic
def reload_graphs(*, actor: Actor) -> None:
    """Have every worker load all its graphs again. A run that has begun ends on its old code."""
    if not may_set_up(actor):
        raise Forbidden(WHO_MAY)
    graphs = Graph.objects.exclude(state=Graph.State.ABSENT)
    status = CodeStatus(list(graphs.select_for_update()))
    if not status.loads:
        raise Conflict("No running server or worker has loaded a graph, so none can reload one.")
    if status.reloading:
        return  # such as a double click
    graphs.update(reloads=F("reloads") + 1)
    details = {
        "graphs": [graph.name for graph in status.graphs],
        "changed": status.changed,
        "from": {graph.name: graph.info.get("code") for graph in status.graphs},
    }
    record(Event.GRAPHS_RELOADED, actor=actor, details=details)
