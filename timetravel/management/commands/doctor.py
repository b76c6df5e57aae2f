"""`timetravel doctor`: checks of the whole set-up, a line each."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from django.core.management.base import CommandParser

from timetravel import conf
from timetravel.archive.graph_match import Catalog
from timetravel.archive.queries import source_counts
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.cipher import KEY_VARIABLE
from timetravel.formats.english import counted
from timetravel.management import base
from timetravel.models import Graph, Review, Source
from timetravel.monitoring.health.thresholds import worker_problems, workers_by_queue
from timetravel.monitoring.notifications.channels import endpoint_problems
from timetravel.reviews.checks import (
    diagnose_reviews,
    policy_problems,
    saver_problems,
    written_by_runners,
)
from timetravel.reviews.context import ReviewContext
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec
from timetravel.runner.protocol.specs import Interpreter
from timetravel.runs.cluster import broker_url, processes
from timetravel.runs.graphs import registry
from timetravel.runs.graphs.registry import unsaved_graph
from timetravel.runs.jobs import build_job
from timetravel.runs.process import GraphFailed, NeedsThread, RunnerProcess
from timetravel.runs.store_jobs import require_writable
from timetravel.sources.actions import (
    address_given,
    configured_address,
    configured_headers,
    note_on_server,
)
from timetravel.sources.agent_servers.connection import Server
from timetravel.sources.backends import address_of, open_source
from timetravel.sources.pairs import is_read_by_api

# "ok", "note" or "FIX", and the line that explains it.
Diagnosis = tuple[str, str]


class Command(base.Command):
    help = "Say what to fix in sources, graphs, reviews, policies and workers. Nothing is changed."
    remembers_policies = False

    def add_arguments(self, parser: CommandParser) -> None:
        base.add_graph_arguments(parser)

    def run(self, **options: Any) -> None:
        self._loaded: list[Graph] = []
        self._interpreters: list[Interpreter] = []
        specs, problems = base.named_graphs(options), 0
        for diagnoses in (self._sources(), self._graphs(specs), self._policies(), self._workers()):
            for mark, line in diagnoses:
                self.stdout.write(f"{mark:<5} {base.shown(line)}")
                if mark == "FIX":
                    problems += 1
        if problems:
            raise Invalid(f"{problems} to fix." if problems > 1 else "1 thing to fix.")

    def _sources(self) -> Iterator[Diagnosis]:
        sources = {source.name: source for source in Source.objects.filter(origin=None)}
        tables = conf.current().sources
        if not sources and not tables:
            yield "note", "No source is attached. Attach one with: timetravel ingest STORE"
        for name in sorted({*sources, *tables}):
            source = sources.get(name)
            try:
                if address := name in tables and configured_address(name, tables[name]):
                    is_paired = tables[name].server not in ("", address)
                    headers = {} if is_paired else configured_headers(tables[name])
                    address_given(address, headers).open(tables[name].schema_name).close()
                    if source and source.url_env and source.url_env == tables[name].url_env:
                        address_of(source)  # the variable must still lead to its store
                elif source is None:
                    raise Invalid("it is not attached, and its table gives no address.")
                if source and source.capabilities.synced:
                    open_source(source).close()
                if source and source.server_url and not is_read_by_api(source):
                    address_given(source.server_url, Server.of(source).headers).open().close()
            except TimetravelError as error:
                yield "FIX", f"source {name}: {error}"
                continue
            yield "ok", f"source {name} can be read"
            if source and (note := note_on_server(source)):
                yield "ok" if source.server_url else "note", note
            if source and source.threads.filter(encrypted=True, unreadable_count__gt=0).exists():
                yield "FIX", f"source {name} is encrypted. Set {KEY_VARIABLE} to its key."
            elif source and (count := source_counts(source).unreadable):
                yield "note", f"source {name} has {count:,} checkpoints that cannot be read"

    def _graphs(self, specs: list[GraphSpec]) -> Iterator[Diagnosis]:
        if not specs:
            yield "note", "No graph was named. Check them with: doctor --graphs langgraph.json"
            yield from self._reviews(Catalog())  # as the last server described its graphs
            return
        with closing(RunnerProcess()) as host:
            graphs, broken = self._loaded, []
            reported = self._interpreters
            for spec in specs:
                found = _describe(host, spec)
                if (interpreter := host.interpreter(spec)) and interpreter not in reported:
                    reported.append(interpreter)
                    names = [other.name for other in specs if other.python == spec.python]
                    yield from _interpreter(interpreter, names)
                if isinstance(found, GraphInfo):
                    graphs.append(unsaved_graph(spec, found))
                    yield from _loaded_graph(spec, found)
                    continue
                why = str(found)
                if isinstance(found, NeedsThread):
                    why = f"Its factory raised {why}, and no thread has a config that it accepts."
                    yield "note", f"graph {spec.name} cannot be checked yet. {why}"
                else:
                    yield "FIX", f"graph {spec.name} ({spec.target}) does not load: {why}"
                broken.append(Graph(name=spec.name, state=Graph.State.BROKEN, error=why))
            yield from self._reviews(Catalog([*graphs, *broken]), host, specs)

    def _policies(self) -> Iterator[Diagnosis]:
        for problem in (*policy_problems(self._loaded), *endpoint_problems()):
            yield "FIX", problem

    def _workers(self) -> Iterator[Diagnosis]:
        known = processes()
        if broker_url() and not any(process.alive for process in known):
            yield "note", "No web process or worker is running. Start `serve` and `worker`."
        for queue, count in workers_by_queue(known).items():
            if count:
                yield "ok", f"queue {queue} has {counted(count, 'worker')}"
        for problem in worker_problems(known, (graph.name for graph in Catalog().usable)):
            yield "FIX", problem
        for process in known:
            if process.alive and not process.hears_broker:
                deaf = f"The worker {process.name} hears nothing from the broker."
                yield "FIX", f"{deaf} Work goes on. Check Redis and TIMETRAVEL_BROKER_URL."

    def _reviews(
        self, catalog: Catalog, host: RunnerProcess | None = None, specs: Sequence[GraphSpec] = ()
    ) -> Iterator[Diagnosis]:
        if conf.read_only():
            return
        by_name = {spec.name: spec for spec in specs}
        rehearse = partial(_rehearse, host, by_name) if host else None
        found = diagnose_reviews(catalog, rehearse)
        for obstacle, reviews in found.obstacles.items():
            which = f"the review of thread {reviews[0].thread.thread_id}"
            if len(reviews) > 1:
                which += f" and {len(reviews) - 1} more"
            yield "FIX", f"{which} could not be carried out: {obstacle}"
        can_run = bool(rehearse and found.tried and not found.obstacles)
        waiting = Review.objects.oldest_first().work().values("thread__source")
        resumed = written_by_runners()
        for problem in saver_problems(resumed.exclude(pk__in=waiting), self._interpreters):
            yield "FIX", problem
        for source in resumed.filter(pk__in=waiting):
            names = found.graphs[source.pk] & by_name.keys()
            try:
                for python in sorted({by_name[name].python for name in names}) or [""]:
                    require_writable(address_of(source).target, source.schema, python)
            except TimetravelError as error:
                can_run = False
                yield "FIX", f"the reviews of source {source} could not be carried out: {error}"
        if can_run:
            yield "ok", f"{counted(found.tried, 'waiting review')} can be carried out"
        if found.tried < found.waiting:
            yield "note", f"only {found.tried} of {found.waiting:,} waiting reviews were tried"


def _describe(host: RunnerProcess, spec: GraphSpec) -> GraphInfo | GraphFailed:
    try:
        return registry.describe(host, spec)
    except GraphFailed as error:
        return error


def _interpreter(interpreter: Interpreter, graphs: list[str]) -> Iterator[Diagnosis]:
    yield "ok", f"{interpreter.path} runs {', '.join(graphs)}: {interpreter.versions}"
    if interpreter.passed_self_check:
        yield "note", "timetravel's tests do not cover these versions, but its self-check passed."
    for refusal in interpreter.refusals.values():
        yield "FIX", refusal


def _loaded_graph(spec: GraphSpec, info: GraphInfo) -> Iterator[Diagnosis]:
    if info.invoke:
        call = "ainvoke" if info.invoke == "async" else "invoke"
        yield "ok", f"graph {spec.name} loads, and is called with {call}"
    else:
        mixed = "has parts that are only sync, and others that are only async"
        yield "FIX", f"graph {spec.name} {mixed}. Set invoke in [graphs.{spec.name}]."
    if info.required_context and not info.has_hook:
        needs = ", ".join(info.required_context)
        yield "note", f"graph {spec.name} needs {needs} from metadata or a context hook"


def _rehearse(
    host: RunnerProcess, specs: dict[str, GraphSpec], context: ReviewContext, graph: Graph
) -> str:
    try:
        job = build_job(0, context.review, context.history, graph.name)
        return str(host.ask("preview", specs[graph.name], job).error)
    except (GraphFailed, Conflict) as error:
        return str(error)
