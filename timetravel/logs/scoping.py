"""Keeping a sender's log lines to the sources that it may push to."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from django.db.models import QuerySet

from timetravel.access.permissions import Permission, may, require_somewhere, visible
from timetravel.audit.actors import Actor
from timetravel.errors import Forbidden
from timetravel.models import Source
from timetravel.models.access import TokenScope

from .entries import BadLine, Entry


def pushable(actor: Actor) -> QuerySet[Source]:
    sources = Source.objects.exclude(kind=Source.Kind.EXPERIMENTS)
    return visible(actor, sources, "pk", Permission.PUSH)


def permitted(
    actor: Actor, entries: Iterable[Entry | BadLine], source_name: str
) -> Iterable[Entry | BadLine]:
    """A line with no source can show beside any source's thread, so few may send one."""
    require_somewhere(actor, Permission.PUSH)
    if may(actor, Permission.PUSH):
        return entries
    names = sorted({source.name for source in pushable(actor)} | _promised(actor))
    if source_name and source_name not in names:
        raise Forbidden(f"You may not push to a source named {source_name!r}.")
    return _within(entries, names, source_name or (names[0] if len(names) == 1 else ""))


def _promised(actor: Actor) -> set[str]:
    """A token can name a source that its first push will make, and logs may come before that."""
    kind, _, key = actor.key.partition(":")
    scopes = TokenScope.objects.filter(token=int(key)) if kind == "token" else []
    return {scope.name for scope in scopes}


def _within(
    entries: Iterable[Entry | BadLine], names: list[str], usual: str
) -> Iterator[Entry | BadLine]:
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, BadLine):
            yield entry
        elif (name := entry.source_name or usual) in names:
            yield replace(entry, source_name=name)
        else:
            yield BadLine(number, f"it must name one of your sources: {', '.join(names)}")
