"""Which queue a review belongs to."""

import datetime as dt
import hashlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from django.utils import timezone

from timetravel import conf
from timetravel.access.policies import in_force
from timetravel.conf.conditions import holds
from timetravel.formats.calls import Producer, read_calls
from timetravel.formats.values import plain
from timetravel.models import Review, Source, Thread

from .catalog import METADATA_NAMES, Catalog
from .history import ArchivedHistory, aware

ROUTED = (
    "queue",
    "queues",
    "routed_by",
    "queued_at",
    "backlog",
    "for_end_user",
    "told",
    "escalated",
)


class Facts(Mapping[str, Any]):
    """What a condition can read. The state is decoded only if it is asked for."""

    def __init__(self, known: dict[str, Any], state: Callable[[], Any]) -> None:
        self.known, self._read_state = known, state

    @cached_property
    def _state(self) -> Any:
        return self._read_state()

    def __getitem__(self, root: str) -> Any:
        return self._state if root == "state" else self.known[root]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.known, "state"])

    def __len__(self) -> int:
        return len(self.known) + 1


def facts_of(review: Review, history: ArchivedHistory) -> list[Facts]:
    """One set for each tool call that the question is about, or one in all."""
    known = {"keys": history.thread.keys, "payload": plain(review.interrupt.value)}
    asked = read_calls(review.interrupt)
    calls = [{"tool": call.name, "args": call.args} for call in asked.calls] if asked else [{}]
    return [Facts(known | call, lambda: plain(history.state(review.key).values)) for call in calls]


def queues_for(review: Review, facts: list[Facts], catalog: Catalog) -> list[str]:
    """The first queue that each tool call matches. The general queue has no name.

    The review is listed in the first of these, so one with its own reviewers comes first.
    """
    queues = in_force().queues
    by_graph = any(queue.graphs for queue in queues.values())
    possible = possible_queues(review, graph_names(review.thread, catalog) if by_graph else set())
    matched = {
        next((name for name, when in possible.items() if not when or holds(when, found)), "")
        for found in facts
    }
    listed = [
        (name, queues.get(name, conf.QueueConfig())) for name in (*queues, "") if name in matched
    ]
    listed.sort(key=lambda entry: (entry[1].for_end_user, not entry[1].reviewers))
    return [name for name, _ in listed]


def possible_queues(review: Review, graphs: set[str]) -> dict[str, str]:
    """The `when` of each queue whose other selectors match the review, in the queues' order."""
    asked = read_calls(review.interrupt)
    # The batched middleware asks from a node of its own, about what the tools node will run.
    nodes = {
        *review.node.split(", "),
        *["tools"] * bool(asked and asked.producer == Producer.BATCHED),
    }
    return {
        name: queue.when
        for name, queue in in_force().queues.items()
        if (not queue.sources or review.thread.source.name in queue.sources)
        and (not queue.nodes or nodes & set(queue.nodes))
        and (not queue.graphs or graphs & set(queue.graphs))
    }


def graph_names(thread: Thread, catalog: Catalog) -> set[str]:
    """A source that hands decisions over needs no loaded graph, so its own word is taken."""
    if found := catalog.match(thread).candidates:
        return {graph.name for graph in found}
    return {thread.source.graph, *(str(thread.keys.get(name, "")) for name in METADATA_NAMES)} - {
        ""
    }


def rules_digest() -> str:
    """Changes when a review might belong to another queue."""
    rules = [
        (
            name,
            queue.sources,
            queue.graphs,
            queue.nodes,
            queue.when,
            queue.for_end_user,
            not queue.reviewers,
        )
        for name, queue in in_force().queues.items()
    ]
    return hashlib.sha256(ascii(rules).encode()).hexdigest()[:16]


def route(review: Review, history: ArchivedHistory, catalog: Catalog) -> None:
    """Put a review in its queue, and save it if it was saved before. Hold the thread's lock."""
    before, queues = [getattr(review, name) for name in ROUTED], in_force().queues
    review.queues = queues_for(review, facts_of(review, history), catalog) if queues else [""]
    name = review.queues[0]
    if name != review.queue:  # each queue's reviewers hear of it, and get their whole period
        review.queue, review.queued_at, review.told = name, timezone.now(), Review.Told.NOTHING
        review.escalated = False
    review.routed_by = rules_digest()
    review.for_end_user = name in queues and queues[name].for_end_user
    review.backlog = aware(review.asked_at) < aware(_attached_at(history.thread.source))
    if review.pk and before != [getattr(review, name) for name in ROUTED]:
        review.save(update_fields=ROUTED)


def _attached_at(source: Source) -> dt.datetime:
    """A source that its first write creates is a moment younger than that write."""
    by_writing = source.kind in (Source.Kind.PUSH, Source.Kind.CHECKPOINTER)
    return source.attached_at - dt.timedelta(seconds=conf.current().quiet_period * by_writing)
