from collections.abc import Iterator
from contextlib import closing
from typing import Any

from django.core.management.base import CommandParser

from timetravel import conf
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.queries import source_counts
from timetravel.delivery import endpoints
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.executor import samples
from timetravel.executor.hosting import GraphFailed, Host, NeedsThread
from timetravel.executor.preparing import build_job
from timetravel.executor.presence import processes
from timetravel.executor.registry import gather_specs, unsaved_graph
from timetravel.formats.cipher import KEY_VARIABLE
from timetravel.graphs.jobs import GraphSpec
from timetravel.health.workers import worker_problems, workers_by_queue
from timetravel.management import base
from timetravel.models import Graph, Source
from timetravel.reviews.diagnosing import policy_problems
from timetravel.reviews.worklist import all_reviews, pending
from timetravel.site.home import broker_url
from timetravel.sources.addresses import parse_address
from timetravel.sources.attaching import configured_address
from timetravel.sources.opening import open_address, open_source

from .serve import add_graph_arguments

# "ok", "note" or "FIX", and the line that explains it.
Finding = tuple[str, str]


class Command(base.Command):
    help = "Say what to fix in sources, graphs, hooks, policies and workers. Nothing is changed."
    remembers_policies = False

    def add_arguments(self, parser: CommandParser) -> None:
        add_graph_arguments(parser)

    def run(self, **options: Any) -> None:
        self._loaded: list[Graph] = []
        specs, problems = gather_specs(options["graphs"], options["graph"]), 0
        for findings in (self._sources(), self._graphs(specs), self._policies(), self._workers()):
            for mark, line in findings:
                self.stdout.write(f"{mark:<5} {base.shown(line)}")
                problems += mark == "FIX"
        if problems:
            raise Invalid(f"{problems} to fix." if problems > 1 else "1 thing to fix.")

    def _sources(self) -> Iterator[Finding]:
        sources = {source.name: source for source in Source.objects.filter(origin=None)}
        tables = conf.current().sources
        if not sources and not tables:
            yield "note", "No source is attached. Attach one with: timetravel ingest STORE"
        for name in sorted({*sources, *tables}):
            source = sources.get(name)
            try:
                if address := name in tables and configured_address(name, tables[name]):
                    open_address(parse_address(address), tables[name].schema).close()
                elif source is None:
                    raise Invalid("it is not attached, and its table has no path or url_env.")
                elif source.kind in Source.ATTACHED:
                    open_source(source).close()
            except TimetravelError as error:
                yield "FIX", f"source {name}: {error}"
                continue
            yield "ok", f"source {name} can be read"
            if source and source.threads.filter(encrypted=True, unreadable_count__gt=0).exists():
                yield "FIX", f"source {name} is encrypted. Set {KEY_VARIABLE} to its key."
            elif source and (count := source_counts(source).unreadable):
                yield "note", f"source {name} has {count:,} checkpoints that cannot be read"

    def _graphs(self, specs: list[GraphSpec]) -> Iterator[Finding]:
        if not specs:
            yield "note", "No graph was named. Check them with: doctor --graphs langgraph.json"
            return
        with closing(Host()) as host:
            graphs = self._loaded
            for spec in specs:
                try:
                    info = samples.describe(host, spec)
                except NeedsThread as error:
                    why = f"Its factory raised {error}, and no thread has a config that it accepts."
                    yield "note", f"graph {spec.name} cannot be checked yet. {why}"
                    continue
                except GraphFailed as error:
                    yield "FIX", f"graph {spec.name} ({spec.target}) does not load: {error}"
                    continue
                graphs.append(unsaved_graph(spec, info))
                yield "ok", f"graph {spec.name} loads"
                if info.required_context and not info.has_hook:
                    needs = ", ".join(info.required_context)
                    yield "note", f"graph {spec.name} needs {needs} from metadata or a context hook"
            yield from self._rehearse(host, {spec.name: spec for spec in specs}, graphs)

    def _policies(self) -> Iterator[Finding]:
        for problem in (*policy_problems(self._loaded), *endpoints.problems()):
            yield "FIX", problem

    def _workers(self) -> Iterator[Finding]:
        known = processes()
        if broker_url() and not any(process.alive for process in known):
            yield "note", "No web process or worker is running. Start `serve` and `worker`."
        for queue, count in workers_by_queue(known).items():
            if count:
                yield "ok", f"queue {queue} has {count} worker{'s' * (count > 1)}"
        for problem in worker_problems(known, (graph.name for graph in Catalog().usable)):
            yield "FIX", problem
        for process in known:
            if process.alive and not process.hears_broker:
                deaf = f"The worker {process.name} hears nothing from the broker."
                yield "FIX", f"{deaf} Work goes on. Check Redis and TIMETRAVEL_BROKER_URL."

    def _rehearse(
        self, host: Host, specs: dict[str, GraphSpec], graphs: list[Graph]
    ) -> Iterator[Finding]:
        """A hook can only be judged on a real thread, so each graph gets one of its reviews."""
        catalog, tried = Catalog(graphs), set()
        waiting = pending(all_reviews())
        runnable = waiting.exclude(thread__source__kind=Source.Kind.PUSH).exclude(
            thread__source__hand_over=True
        )
        for review in runnable.reverse()[:200]:
            graph, name = catalog.match(review.thread).graph, review.thread.thread_id
            if (key := graph and graph.name) in tried:
                continue
            tried.add(key)
            if graph is None:
                yield "note", f"thread {name} fits no single graph; its review will ask for one"
                continue
            try:
                job = build_job(0, review, ArchivedHistory(review.thread))
                problem = host.ask("preview", specs[graph.name], job).error
            except (GraphFailed, Conflict) as error:
                problem = str(error)
            if problem:
                yield "FIX", f"graph {graph} cannot resume thread {name}: {problem}"
            else:
                yield "ok", f"graph {graph} has the context to resume thread {name}"
