"""What `doctor` finds wrong with the queues' settings, and with the reviews that wait in them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from django.db.models import QuerySet

from timetravel import conf
from timetravel.accounts.users import find_user
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import turn_metadata
from timetravel.models import Graph, Review, ServedGraph, Source
from timetravel.models.kinds import kinds_where
from timetravel.runner.protocol.specs import Interpreter
from timetravel.runs.graphs.setup import context_problem

from .context import ReviewContext

MAX_TRIED = 200
# Tries a decision on a scratch copy, and says why it would be refused.
Rehearse = Callable[[ReviewContext, Graph], str]


@dataclass(slots=True)
class Diagnosis:
    waiting: int
    tried: int = 0
    # By cause: the reviews that could not be carried out.
    obstacles: dict[str, list[Review]] = field(default_factory=lambda: defaultdict(list))
    # By the ID of a source: the graphs of the reviews that were tried.
    graphs: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))


def diagnose_reviews(catalog: Catalog, rehearse: Rehearse | None) -> Diagnosis:
    """Try the waiting reviews, newest first and of each node in turn, up to `MAX_TRIED`.

    Those that are read-only on purpose, or that their application carries out, are left aside.
    """
    waiting = Review.objects.oldest_first().work().filter(thread__source__read_only=False)
    waiting = waiting.filter(thread__source__hand_over=False)
    by_node: dict[object, list[int]] = defaultdict(list)
    for key, *place in waiting.reverse().values_list("pk", "thread__source", "node"):
        by_node[tuple(place)].append(key)
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_node.values())))
    found = Diagnosis(sum(map(len, by_node.values())))
    for review in waiting.filter(pk__in=list(islice(in_turn, MAX_TRIED))):
        found.tried += 1
        context = ReviewContext(review)
        context.catalog = catalog
        if graph := context.match.graph:
            found.graphs[context.thread.source_id].add(graph.name)
        if obstacle := _obstacle(context, rehearse):
            found.obstacles[obstacle].append(review)
    return found


def _obstacle(context: ReviewContext, rehearse: Rehearse | None) -> str:
    graph, head = context.match.graph, context.thread.head
    if context.cannot_preview or context.on_server or graph is None or head is None:
        return context.cannot_preview or context.cannot_resume
    if rehearse:
        return rehearse(context, graph)
    return context_problem(graph, turn_metadata(context.history, head))


def written_by_runners() -> QuerySet[Source]:
    """The sources whose reviews a runner carries out, with the store's own saver."""
    opened = kinds_where(lambda kind: bool(kind.saver)) if not conf.read_only() else []
    resumed = Source.objects.filter(kind__in=opened, read_only=False, hand_over=False)
    return resumed.filter(server_url="", owner="")


def saver_problems(sources: Iterable[Source], interpreters: Sequence[Interpreter]) -> Iterator[str]:
    """The sources whose saver is in none of the graphs' interpreters."""
    for source in sources if interpreters else ():
        saver = source.capabilities.saver
        if not any(saver in interpreter.packages for interpreter in interpreters):
            yield (
                f"The source {source} cannot be resumed, since no graph's interpreter has {saver}. "
                "Give that of its application with --python, or make the source read-only."
            )


def policy_problems(graphs: list[Graph]) -> Iterator[str]:
    """Names in the queues' settings that match nothing. A misspelt one would switch a policy off.

    Graphs and nodes are checked only if some graph is loaded, or described by its server.
    """
    config = conf.current()
    served = ServedGraph.objects.values_list("name", "info")
    graphs = [*graphs, *(Graph(name=name, info=info) for name, info in served)]
    levels = [level for graph in graphs for level in graph.info.get("levels", {}).values()]
    known = {
        "source": set(Source.objects.values_list("name", flat=True)) | config.sources.keys(),
        "graph": {graph.name for graph in graphs},
        "node": {node for level in levels for node in level["nodes"]},
    }
    named = []
    for name, queue in config.queues.items():
        for kind in known:
            named += [(f"queues.{name}", kind, value) for value in getattr(queue, f"{kind}s")]
    for button in config.buttons:
        place = f"The button {button.label!r}"
        named += [(place, "graph", button.graph), (place, "node", button.node)]
    for place, kind, value in named:
        if value and known[kind] and value not in known[kind]:
            yield f"{place} names the {kind} {value!r}, and there is none of that name."
    for name, queue in config.queues.items():
        for person in (*queue.reviewers, *queue.escalate_to):
            if not person.startswith("token:") and not find_user(person):
                yield f"queues.{name} names the user {person!r}, and there is none of that name."
