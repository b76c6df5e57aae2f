"""Which edits take two people although they are not made at the question that a queue guards.

A queue's condition is about values. Without this, one person could have a small amount approved
and raise it at the next question, or by a live action.
"""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from timetravel import conf
from timetravel.access.reviewers import is_reviewer
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.routing import facts_of, graph_names
from timetravel.audit.actors import SYSTEM, Actor
from timetravel.conf.conditions import holds, reads_any
from timetravel.errors import Forbidden
from timetravel.formats.rows import Key
from timetravel.formats.values import plain, same
from timetravel.models import Review, Thread

Queues = dict[str, conf.QueueConfig]


@dataclass(frozen=True, slots=True)
class StateEdit:
    """A change to the state at a checkpoint. A field that is not in `after` is not known."""

    key: Key
    changed: Collection[str]
    after: dict[str, Any]

    @classmethod
    def between(cls, key: Key, before: dict[str, Any], after: dict[str, Any]) -> "StateEdit":
        before, after = plain(before), plain(after)
        kept = {name for name in before.keys() & after.keys() if same(before[name], after[name])}
        return cls(key, (before.keys() | after.keys()) - kept, after)


class Thresholds:
    """The queues that ask for two approvals on one thread, at whichever node."""

    def __init__(self, history: ArchivedHistory, catalog: Catalog) -> None:
        self.history, self.thread = history, history.thread
        self.queues: Queues = {
            name: queue
            for name, queue in conf.current().queues.items()
            if queue.two_approvals_when
            and (not queue.sources or self.thread.source.name in queue.sources)
            and (
                not queue.graphs
                or any(set(queue.graphs) & g for g in graph_readings(self.thread, catalog))
            )
        }

    def above(self, state: dict[str, Any]) -> Queues:
        """Those whose threshold this state is not known to be under."""
        facts = {"keys": self.thread.keys, "state": state}
        return {
            name: queue
            for name, queue in self.queues.items()
            if all(holds(text, facts) is not False for text in _conditions(queue))
        }

    def raised(self, edit: StateEdit) -> Queues:
        """Those that read a field which the edit sets, and whose threshold it is not under."""
        return {
            name: queue
            for name, queue in self.above(edit.after).items()
            if any(reads_any(text, edit.changed) for text in _conditions(queue))
        }

    def crossed(self, edit: StateEdit) -> Queues:
        """Those for which the edit takes two people.

        Past a queue's review, any field counts: who is paid matters as much as the amount.
        """
        above = self.above(edit.after) if edit.changed else {}
        past = {name: queue for name, queue in above.items() if self.is_past(name, edit.key)}
        return self.raised(edit) | past

    def is_past(self, name: str, key: Key) -> bool:
        """Whether the run is unfinished here, and has a review of the queue behind it."""
        if not self.history.next_nodes(key):
            return False
        inputs = self.thread.checkpoint_set.filter(ns="", origin="input")
        began = inputs.filter(checkpoint_id__lte=key.checkpoint_id).order_by("checkpoint_id").last()
        earlier = self.thread.reviews.exclude(status=Review.Status.OPEN).filter(
            checkpoint_id__gte=began.checkpoint_id if began else "",
            checkpoint_id__lt=key.checkpoint_id,
        )
        return any(self._concerns(name, review) for review in earlier)

    def _concerns(self, name: str, review: Review) -> bool:
        """Whether the review was the queue's, or would have been with other values."""
        queue = self.queues[name]
        if name in review.policies:
            return True
        if queue.nodes:
            return bool(set(review.node.split(", ")) & set(queue.nodes))
        asked = (found.known for found in facts_of(review, self.history))
        return bool(queue.when) and any(holds(queue.when, known) is False for known in asked)


def graph_readings(thread: Thread, catalog: Catalog) -> list[set[str]]:
    """The thread's graphs, with and without a person's choice, which must not lift a threshold."""
    unchosen = copy.copy(thread)
    unchosen.graph = ""
    return [graph_names(version, catalog) for version in (thread, unchosen)]


def _conditions(queue: conf.QueueConfig) -> list[str]:
    return [text for text in (queue.when, queue.two_approvals_when) if text]


def require_reviewer_of(actor: Actor, queues: Queues) -> None:
    """Both approvals must come from people whom the queues would have let decide."""
    for name, queue in queues.items():
        if actor != SYSTEM and not is_reviewer(actor, queue):
            title = queue.title or name
            raise Forbidden(f"With these values, only the reviewers of {title} may decide this.")
