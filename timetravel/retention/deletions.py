"""Deletions in a store that wait for an admin, who erases the threads here or keeps them."""

from dataclasses import dataclass

from django.db import transaction
from django.db.models import QuerySet

from timetravel.access.permissions import Permission, require, visible
from timetravel.archive.deletions import deletions
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.models import Source, Thread
from timetravel.models.retention import Deletion

from .targets import Target


@dataclass(frozen=True, slots=True)
class Waiting:
    """The threads of one source that wait, by key, and why they do."""

    source: Source
    threads: list[int]
    reason: str


def _waiting(source: Source | None = None) -> QuerySet[Deletion]:
    found = deletions().filter(state__in=Deletion.WAITING).order_by("pk")
    return found.filter(thread__source=source) if source else found


def waiting_deletions(actor: Actor) -> list[Waiting]:
    sources = Source.objects.filter(pk__in=_waiting().values("thread__source"))
    found = []
    for source in visible(actor, sources, "pk", Permission.ADMINISTER):
        states = dict(_waiting(source).values_list("pk", "state"))
        reasons = sorted(str(Deletion.State(state).label) for state in set(states.values()))
        found.append(Waiting(source, list(states), " ".join(reasons)))
    return found


def waiting_target(actor: Actor, source: Source) -> Target:
    """To erase them. As with any deletion that is followed, their copies elsewhere stay."""
    require(actor, Permission.ADMINISTER, source)
    threads = Thread.objects.filter(pk__in=_waiting(source).values("pk")).order_by("pk")
    if not threads:
        raise Conflict(f"No deletion in {source} waits for an admin.")
    return Target(list(threads.select_related("source")), None, set())


@transaction.atomic
def keep_deleted(*, actor: Actor, source: Source) -> int:
    """Keep the threads that wait, and return their number. Each can still be erased by itself."""
    require(actor, Permission.ADMINISTER, source)
    waiting = Deletion.objects.filter(pk__in=_waiting(source).values("pk"))
    if not (count := waiting.update(state=Deletion.State.KEPT)):
        raise Conflict(f"No deletion in {source} waits for an admin.")
    record(Event.DELETIONS_DECLINED, actor=actor, source=source, details={"threads": count})
    return count
