"""Which graphs this process runs, and publishing what they turn out to be."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import Q
from dotenv import dotenv_values

from timetravel import conf
from timetravel.accounts.masking import mask_urls, masks_for
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, rows_for, turn_metadata
from timetravel.errors import Invalid
from timetravel.models import Graph, Thread
from timetravel.models.kinds import experiment_kinds
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec, Sample
from timetravel.runner.protocol.specs import is_javascript, spec_from_target, split_target
from timetravel.runs.cluster import REMEMBERED, processes
from timetravel.runs.interpreters import default_interpreter, find_interpreter
from timetravel.runs.process import GraphFailed, NeedsThread, RunnerProcess

# How many of the newest threads a factory may be offered.
_NEWEST = 2000
# Of threads that are alike in their keys and fields. A factory may be slow, or connect somewhere.
_TRIES = 3


def read_langgraph_json(path: Path) -> list[GraphSpec]:
    """The graphs that a langgraph.json names, with their folders and their .env file."""
    try:
        config = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise Invalid(f"{path} is not valid JSON: {error.msg} on line {error.lineno}.") from None
    graphs = config.get("graphs") if isinstance(config, dict) else None
    if not isinstance(graphs, dict) or not graphs:
        raise Invalid(f'{path} names no graphs: it needs "graphs": {{"NAME": "./file.py:attr"}}.')
    root = path.resolve().parent
    folders = _local_folders(path, root, config.get("dependencies") or [])
    env = _environment(path, root, config.get("env") or {})
    return [
        GraphSpec(name, _target(path, name, entry), str(root), folders, dict(env))
        for name, entry in graphs.items()
    ]


def _target(path: Path, name: str, entry: Any) -> str:
    target = entry.get("path") if isinstance(entry, dict) else entry
    if not isinstance(target, str):
        raise Invalid(f'{path}: graph {name!r} must be "file.py:attr" or have that as its "path".')
    # A JavaScript entry may leave out the attribute; it fails alone, when it is loaded.
    if not is_javascript(target):
        try:
            split_target(target)
        except Invalid as error:
            raise Invalid(f"{path}: graph {name!r}: {error}") from None
    return target


def _local_folders(path: Path, root: Path, dependencies: Any) -> tuple[str, ...]:
    if not isinstance(dependencies, list) or not all(isinstance(d, str) for d in dependencies):
        raise Invalid(f'{path}: "dependencies" must be a list of folders and package names.')
    local = [name for name in dependencies if name.startswith(".") or Path(name).is_absolute()]
    folders = [(root / name.replace("\\", "/")).resolve() for name in local]
    return tuple(str(folder) for folder in folders if folder.is_dir())


def _environment(path: Path, root: Path, env: Any) -> dict[str, str]:
    if isinstance(env, str):
        file = root / env.replace("\\", "/")
        env = dotenv_values(stream=io.StringIO(_read_text(file))) if file.exists() else {}
    if not isinstance(env, dict):
        raise Invalid(f'{path}: "env" must be the path of a file, or names with their values.')
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in env.items()
        if value is not None
    }


def _read_text(path: Path) -> str:
    """A file's text. Windows editors and shells save UTF-16, or UTF-8 with a byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"Cannot read {path}: save it as UTF-8.") from None


def gather_specs(
    langgraph_json: str = "", targets: Sequence[str] = (), python: str = ""
) -> list[GraphSpec]:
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
    given = python and find_interpreter(python, Path.cwd())

    def interpreter(table: conf.GraphConfig) -> str:
        if given and not table.python:
            return given
        written = table.python or config.python
        return find_interpreter(written, folder) if written else default_interpreter()

    tables = [config.graphs.get(spec.name, conf.GraphConfig()) for spec in specs]
    return [
        replace(spec, context_hook=table.context, invoke=table.invoke, python=interpreter(table))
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
    """Mark new graphs as on their way. What other workers have published stays."""
    for spec in specs:
        loading = {"target": spec.target, "state": Graph.State.LOADING}
        Graph.objects.get_or_create(name=spec.name, defaults=loading)
        Graph.objects.filter(name=spec.name, state=Graph.State.ABSENT).update(**loading)


def follow_workers() -> None:
    """Mark a graph ready if any worker has it, and absent if none has named it for a while."""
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


def sample_of(thread: Thread) -> Sample | None:
    history = ArchivedHistory(thread)
    if thread.head is None or history.outline(thread.head) is None:
        return None
    metadata = turn_metadata(history, thread.head)
    return Sample(thread.thread_id, metadata, *rows_for(history, None))


class Sampler:
    """Describes a graph whose factory needs a thread's config, trying each thread at most once."""

    def __init__(self, spec: GraphSpec) -> None:
        self._spec = spec
        self._last_seen = 0
        self._offered: set[tuple[int, bool]] = set()
        self._tries: Counter[str] = Counter()

    def describe(self, host: RunnerProcess, failure: GraphFailed) -> GraphInfo | GraphFailed:
        """The first description that a thread yields. Otherwise `failure`, or that for a thread
        which names the graph: then the factory is broken, and does not just lack a config."""
        for thread, named in self._candidates():
            if (sample := sample_of(thread)) is None:
                continue
            try:
                return host.describe(self._spec, sample)
            except GraphFailed as error:
                if named:
                    masks = masks_for(thread.source)
                    failure = GraphFailed(masks.text(str(error)), masks.text(error.traceback))
        return failure

    def _candidates(self) -> Iterator[tuple[Thread, bool]]:
        """New threads that name the graph, then those that name no other."""
        name = self._spec.name
        threads = Thread.objects.exclude(source__kind__in=experiment_kinds())
        threads = threads.select_related("source").order_by("-pk")
        new = list(threads.filter(pk__gt=self._last_seen)[:_NEWEST])
        chosen = Q(graph=name) | Q(source__graph=name)
        partly_read = [thread.pk - 1 for thread in new if not thread.head_id]
        self._last_seen = min(partly_read) if partly_read else new[0].pk if new else self._last_seen
        others = Graph.objects.exclude(name=name).only("name", "info")
        catalog, found = Catalog([*others, Graph(name=name)]), []
        for thread in (*threads.filter(chosen)[:_TRIES], *new):
            graphs = [graph.name for graph in catalog.named_by(thread).candidates]
            if thread.head_id and (name in graphs or not graphs):
                found.append((thread, bool(graphs)))
        for thread, named in sorted(found, key=lambda pair: not pair[1]):
            kind = repr([named, thread.graph, sorted(thread.keys), thread.shapes.get("")])
            if (thread.pk, named) not in self._offered and self._tries[kind] < _TRIES:
                self._offered.add((thread.pk, named))
                self._tries[kind] += 1
                yield thread, named


def describe(host: RunnerProcess, spec: GraphSpec) -> GraphInfo:
    """Describe a graph. Raises `NeedsThread` if its factory accepts no thread's config."""
    try:
        return host.describe(spec)
    except NeedsThread as error:
        found = Sampler(spec).describe(host, error)
    if isinstance(found, GraphFailed):
        raise found
    return found
