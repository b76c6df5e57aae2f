"""Which graphs this process runs, and publishing what they turn out to be."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from django.db import transaction

from timetravel import conf
from timetravel.access.masking import mask_urls
from timetravel.errors import Invalid
from timetravel.graphs.jobs import GraphInfo, GraphSpec
from timetravel.graphs.specs import read_langgraph_json, spec_from_target
from timetravel.models import Graph

from .hosting import GraphFailed, NeedsThread
from .presence import REMEMBERED, processes


def gather_specs(langgraph_json: str = "", targets: Sequence[str] = ()) -> list[GraphSpec]:
    """The graphs named on the command line and in `timetravel.toml`, with their settings."""
    config, folder = conf.current(), conf.config_path().parent
    listed = Path(langgraph_json) if langgraph_json else folder / config.langgraph_json
    specs = read_langgraph_json(listed) if langgraph_json or config.langgraph_json else []
    specs += [spec_from_target(target, Path.cwd()) for target in targets]
    specs += [
        spec_from_target(f"{name}={graph.path}", folder)
        for name, graph in config.graphs.items()
        if graph.path
    ]
    names = [spec.name for spec in specs]
    for name in names:
        if names.count(name) > 1:
            raise Invalid(f"Two graphs are named {name!r}. Name one: --graph NAME=module:attr.")
    if names and (unknown := config.graphs.keys() - set(names)):
        raise Invalid(
            f"{conf.config_path()} has a table for the graph {min(unknown)!r}, but the graphs "
            f"are {', '.join(names)}."
        )
    tables = [config.graphs.get(spec.name, conf.GraphConfig()) for spec in specs]
    return [
        replace(spec, context_hook=table.context, invoke=table.invoke)
        for spec, table in zip(specs, tables, strict=True)
    ]


@transaction.atomic
def announce(specs: Sequence[GraphSpec]) -> None:
    """Mark these graphs as on their way, and all others as no longer runnable."""
    Graph.objects.update(state=Graph.State.ABSENT, error="", traceback="", edited={}, loads=[])
    for spec in specs:
        values = {"target": spec.target, "state": Graph.State.LOADING}
        Graph.objects.update_or_create(name=spec.name, defaults=values)


def announce_beside_others(specs: Sequence[GraphSpec]) -> None:
    """Other workers may be running these graphs or further ones, so what is known stays."""
    for spec in specs:
        loading = {"target": spec.target, "state": Graph.State.LOADING}
        Graph.objects.get_or_create(name=spec.name, defaults=loading)
        Graph.objects.filter(name=spec.name, state=Graph.State.ABSENT).update(**loading)


def follow_workers() -> None:
    """A graph is ready if any worker has it, and absent if none has named it for a while."""
    workers = [process for process in processes() if "runs" in process.queues]
    loaded = {name for worker in workers if worker.alive for name in worker.loaded}
    back = Graph.objects.filter(name__in=loaded)
    back = back.exclude(state__in=[Graph.State.READY, Graph.State.WAITING])
    back.update(state=Graph.State.READY, error="", traceback="")
    if any(worker.alive and worker.until - worker.since > REMEMBERED for worker in workers):
        named = {name for worker in workers for name in worker.graphs}
        dropped = Graph.objects.exclude(name__in=named).exclude(state=Graph.State.ABSENT)
        dropped.update(state=Graph.State.ABSENT, error="", traceback="")


def unsaved_graph(spec: GraphSpec, info: GraphInfo) -> Graph:
    return Graph(name=spec.name, target=spec.target, state=Graph.State.READY, info=asdict(info))


def publish(spec: GraphSpec, result: GraphInfo | GraphFailed) -> None:
    graph = Graph.objects.filter(name=spec.name)
    if isinstance(result, GraphFailed):
        error, traceback = mask_urls(str(result)), mask_urls(result.traceback)
        state = Graph.State.WAITING if isinstance(result, NeedsThread) else Graph.State.BROKEN
        graph.update(state=state, error=error, traceback=traceback)
    else:
        ready = {"state": Graph.State.READY, "error": "", "traceback": ""}
        graph.update(**ready, target=spec.target, info=asdict(result))
