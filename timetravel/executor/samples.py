"""Describing a graph whose factory needs a thread's config, with a sample of such a thread."""

from collections import Counter
from collections.abc import Iterator

from django.db.models import Q

from timetravel.access.masking import masks_for
from timetravel.archive.branches import rows_for, turn_metadata
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.graphs.jobs import GraphInfo, GraphSpec, Sample
from timetravel.models import Graph, Source, Thread

from .hosting import GraphFailed, Host, NeedsThread

_NEWEST = 2000
# Of threads that are alike in their keys and fields. A factory may be slow, or connect somewhere.
_TRIES = 3


def sample_of(thread: Thread) -> Sample | None:
    history = ArchivedHistory(thread)
    if thread.head is None or history.outline(thread.head) is None:
        return None
    metadata = turn_metadata(history, thread.head)
    return Sample(thread.thread_id, metadata, *rows_for(history, None))


class Sampler:
    """Offers one graph's factory the archive's threads, each at most once."""

    def __init__(self, spec: GraphSpec) -> None:
        self._spec = spec
        self._last_seen = 0
        self._offered: set[tuple[int, bool]] = set()
        self._tries: Counter[str] = Counter()

    def describe(self, host: Host, failure: GraphFailed) -> GraphInfo | GraphFailed:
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
        threads = Thread.objects.exclude(source__kind=Source.Kind.EXPERIMENTS)
        threads = threads.select_related("source").order_by("-pk")
        new = list(threads.filter(pk__gt=self._last_seen)[:_NEWEST])
        chosen = Q(graph=name) | Q(source__graph=name)
        partly_read = [thread.pk - 1 for thread in new if not thread.head_id]
        self._last_seen = min(partly_read) if partly_read else new[0].pk if new else self._last_seen
        catalog = Catalog(
            [*Graph.objects.exclude(name=name).only("name", "info"), Graph(name=name)]
        )
        found = []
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


def describe(host: Host, spec: GraphSpec) -> GraphInfo:
    """Raises `NeedsThread` if its factory takes a config, and no thread has one that it accepts."""
    try:
        return host.describe(spec)
    except NeedsThread as error:
        found = Sampler(spec).describe(host, error)
    if isinstance(found, GraphFailed):
        raise found
    return found
