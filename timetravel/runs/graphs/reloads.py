"""The code that live runs use: loading it, noticing changed files, and reloading it.

Live runs keep to one snapshot of the source, until a person asks for a reload. Experiments import
the files as they are, so the graphs are described a second time while the two differ.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import F

from timetravel.accounts.masking import mask_urls
from timetravel.archive.status import refresh_all_statuses, unfinished_threads
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Forbidden
from timetravel.models import Graph
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec
from timetravel.runner.protocol.specs import Interpreter
from timetravel.runs import cluster
from timetravel.runs.process import GraphFailed, NeedsThread, RunnerProcess, Snapshots

from . import registry
from .registry import Sampler
from .setup import may_set_up

log = logging.getLogger(__name__)

Description = GraphInfo | GraphFailed
_LISTED_FILES = 20
WHO_MAY = "To reload the graphs you need the role engineer or admin for every source."


@dataclass(frozen=True, slots=True)
class Load:
    """What one process that carries out runs has loaded of one graph."""

    process: str  # host:pid
    shared: bool  # it is one of several workers, and counts only while it gives signs of life
    code: dict[str, Any]  # see `runner.source_files.code_version`
    changed: list[str]  # the files that differ by now
    reloads: int  # the last request that it has dealt with
    error: str  # why that request left the old code in place
    interpreter: dict[str, Any] | None = None  # a `runner.protocol.specs.Interpreter`


class CodeStatus:
    """How the loaded code of some graphs stands, across all workers."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.graphs = [graph for graph in graphs if graph.state != Graph.State.ABSENT]
        loads = [(graph, Load(**load)) for graph in self.graphs for load in graph.loads]
        shared = any(load.shared for _, load in loads)
        alive = {process.name for process in cluster.alive()} if shared else set()
        self._loads = [pair for pair in loads if not pair[1].shared or pair[1].process in alive]
        self.loads = [load for _, load in self._loads]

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


class _Loading:
    """One import of all the graphs by a host, which is left with their snapshots."""

    def __init__(self, specs: Sequence[GraphSpec], host: RunnerProcess) -> None:
        self.results: dict[str, Description] = {}
        self.interpreters: dict[str, Interpreter | None] = {}
        self.samplers: dict[str, Sampler] = {}  # of the factories that no thread has suited yet
        self.snapshots = host.snapshots = Snapshots(host.snapshots or {})
        for spec in specs:
            self.results[spec.name] = self._describe(spec, host)
            self.interpreters[spec.name] = host.interpreter(spec)
            self.snapshots.update(host.imported())  # the next graph may kill its child

    def _describe(self, spec: GraphSpec, host: RunnerProcess) -> Description:
        try:
            return host.describe(spec)
        except NeedsThread as error:
            sampler = Sampler(spec)
            if isinstance(found := sampler.describe(host, error), GraphFailed):
                self.samplers[spec.name] = sampler
            return found
        except GraphFailed as error:
            return error

    def can_run(self, name: str) -> bool:
        return isinstance(self.results[name], GraphInfo | NeedsThread)

    def worse_than(self, old: "_Loading") -> list[str]:
        """The graphs that loaded then, and fail now."""
        return [
            name
            for name, result in self.results.items()
            if isinstance(result, GraphFailed)
            if isinstance(old.results[name], GraphInfo)
            or (old.can_run(name) and not self.can_run(name))
        ]


class LoadedCode:
    """The graphs that one executor has loaded. `shared` is as for the executor.

    Each method may be called from a thread of its own.
    """

    def __init__(
        self, specs: Sequence[GraphSpec], stopping: Callable[[], bool], *, shared: bool
    ) -> None:
        self._specs, self._stopping, self._shared = specs, stopping, shared
        self._graphs = Graph.objects.filter(name__in=[spec.name for spec in specs])
        self._process = f"{socket.gethostname()}:{os.getpid()}"
        self._live: _Loading | None = None
        self._edited: _Loading | None = None
        self._reloads: dict[str, int] = {}  # by graph, the number of the last request dealt with
        self._reload_error = ""
        self._changes_at_reload: dict[str, str] = {}
        self._publishing, self._describing = threading.Lock(), threading.Lock()

    @property
    def snapshots(self) -> Snapshots | None:
        return self._live.snapshots if self._live else None

    def runnable(self, *, experiments: bool = False) -> list[GraphSpec]:
        """The graphs that loaded. Experiments also try one that no worker could load."""
        loadings = [one for one in (self._live, self._edited if experiments else None) if one]
        names = {s.name for s in self._specs if any(one.can_run(s.name) for one in loadings)}
        if experiments and self._shared and len(names) < len(self._specs):
            broken = self._graphs.filter(state=Graph.State.BROKEN)
            names.update(broken.values_list("name", flat=True))
        return [spec for spec in self._specs if spec.name in names]

    def load(self, host: RunnerProcess) -> None:
        """Load the graphs for the first time, in a child that goes on to serve live runs."""
        self._reloads = dict(self._graphs.values_list("name", "reloads"))
        loading = _Loading(self._specs, host)
        if not self._stopping():
            self._adopt(loading)
            self._report()

    def _adopt(self, loading: _Loading) -> None:
        with self._describing, self._publishing:
            self._live, self._edited = loading, None
            self._graphs.update(edited={})
            for spec in self._specs:
                self._publish(spec, loading.results[spec.name])
        found = filter(None, loading.interpreters.values())
        for refusal in sorted({why for one in found for why in one.refusals.values()}):
            log.warning("%s", refusal)
        self._refresh_statuses()

    def _publish(self, spec: GraphSpec, result: Description) -> None:
        if isinstance(result, NeedsThread):
            log.info("The graph %r waits for a thread's config: %s", spec.name, result)
        elif isinstance(result, GraphFailed):
            log.warning("The graph %r did not load: %s", spec.name, result)
        elsewhere = any(spec.name in other.loaded for other in self._others())
        if isinstance(result, GraphInfo) or not elsewhere:
            registry.publish(spec, result)

    def _others(self) -> list[cluster.Process]:
        return [one for one in cluster.alive() if one.name != self._process] if self._shared else []

    def _refresh_statuses(self) -> None:
        if self._shared:
            cluster.wait_for_writers()  # they may not have seen these graphs' breakpoints
        refresh_all_statuses(unfinished_threads())

    def offer_new_threads(self, host: RunnerProcess) -> None:
        """Try again, in a live worker's idle child, the factories that wait for a thread."""
        live = self._live
        if live is None or not live.samplers or not self._publishing.acquire(blocking=False):
            return
        try:
            if live is self._live and live.snapshots is host.snapshots:
                for spec in self._specs:
                    self._try_again(spec, live, host)
        finally:
            self._publishing.release()

    def _try_again(self, spec: GraphSpec, live: _Loading, host: RunnerProcess) -> None:
        old, sampler = live.results[spec.name], live.samplers.get(spec.name)
        if sampler is None or isinstance(old, GraphInfo):
            return
        if (new := sampler.describe(host, old)) is not old:
            self._publish(spec, new)
            self._refresh_statuses()
            live.results[spec.name] = new

    def describe_edits(self, host: RunnerProcess) -> None:
        """Publish what the graphs' changed files hold, using an experiment worker's idle child."""
        with self._describing:
            stale = self._live is not None and self._live.snapshots.changes()
            if self._edited and not stale:
                self._graphs.update(edited={})
                self._edited = None
            if not stale or (self._edited and not self._edited.snapshots.changes()):
                return
            host.close()
            try:
                edited = _Loading(self._specs, host)
            finally:
                host.snapshots = None  # its next children read the disk again
            if self._stopping():
                return
            for name, result in edited.results.items():
                failed = {"error": mask_urls(str(result))} if not edited.can_run(name) else {}
                found = {"info": asdict(result)} if isinstance(result, GraphInfo) else failed
                self._graphs.filter(name=name).update(edited=found)
            self._edited = edited

    def watch(self) -> None:
        """Reload if somebody has asked, and say which files have changed. Call it often."""
        if (asked := dict(self._graphs.values_list("name", "reloads"))) != self._reloads:
            self._reload()
            self._reloads = asked
        if not self._stopping():
            self._report()

    def _reload(self) -> None:
        """Graphs share modules, so all are reloaded or none. Runs go on meanwhile."""
        self._changes_at_reload = self.snapshots.changes() if self.snapshots else {}
        with closing(RunnerProcess(self._stopping)) as host:
            loading = _Loading(self._specs, host)
        if lost := loading.worse_than(self._live) if self._live else []:
            self._reload_error = mask_urls(f"{lost[0]} did not load: {loading.results[lost[0]]}")
            log.warning("The graphs were not reloaded, because %s", self._reload_error)
        elif not self._stopping():
            self._adopt(loading)
            self._reload_error = ""
            log.info("The graphs were reloaded.")

    def _report(self) -> None:
        snapshots = self.snapshots or Snapshots()
        changes = snapshots.changes()
        if changes != self._changes_at_reload:
            self._reload_error = ""  # it was about files that have been edited again
        published = dict(self._graphs.values_list("name", "loads"))
        for spec in self._specs:
            snapshot = snapshots.of(spec)
            files = sorted(snapshot.files.get(spec.name, set()) & changes.keys())[:_LISTED_FILES]
            interpreter = self._live.interpreters[spec.name] if self._live else None
            load = Load(
                process=self._process,
                shared=self._shared,
                code=snapshot.codes.get(spec.name, {}),
                changed=[_short(Path(file), Path(spec.root)) for file in files],
                reloads=self._reloads.get(spec.name, 0),
                error=self._reload_error,
                interpreter=asdict(interpreter) if interpreter else None,
            )
            if asdict(load) not in published.get(spec.name, []):
                self._write(spec.name, load)

    @transaction.atomic
    def _write(self, name: str, load: Load) -> None:
        """Replace this process's entry, and drop those of processes that have gone."""
        kept = {other.name for other in self._others()}
        for graph in Graph.objects.select_for_update().filter(name=name).only("loads"):
            graph.loads = [*(old for old in graph.loads if old["process"] in kept), asdict(load)]
            graph.save(update_fields=["loads"])


def _short(file: Path, root: Path) -> str:
    return str(file.relative_to(root) if file.is_relative_to(root) else file)
