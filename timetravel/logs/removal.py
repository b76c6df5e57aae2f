"""Taking log lines out again: those of an import that is undone, or of a source that is removed.

Unlike an erasure, neither leaves a tombstone, so the same file can be imported again.
"""

from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from django.db import transaction
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from timetravel.access.permissions import Permission, may, require_somewhere, visible
from timetravel.archive import fulltext
from timetravel.archive.traces import held_lines
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Forbidden
from timetravel.models import LogImport, LogLine, Passage, Source, Thread

from .linking import lines_of, threads_of
from .scoping import pushable

_PAGE = 500


def imports_for(actor: Actor) -> QuerySet[Any]:
    """The imports that the actor may list, newest first, each with its `line_count`."""
    # A token that only sends lines has no business with what others sent.
    require_somewhere(actor, Permission.PUSH)
    require_somewhere(actor, Permission.VIEW)
    imports = LogImport.objects.annotate(line_count=Count("lines")).order_by("-pk")
    if _manages_all(actor):
        return imports
    return imports.filter(Q(source_name__in=_managed(actor)) | Q(actor_key=actor.key))


def undo_import(*, actor: Actor, key: int) -> int:
    """Delete the lines that an import added or corrected. If that is cut short, do it again."""
    with transaction.atomic():
        found = imports_for(actor).get(pk=key)
        imported = LogImport.objects.select_for_update().get(pk=found.pk)
        lines = imported.lines.all()
        keys = set(lines.values_list("pk", flat=True))
        if imported.undone_at and not keys:
            raise Conflict(f"The import of {imported.filename} is already undone.")
        if not _manages_all(actor) and lines.exclude(source_name__in=_managed(actor)).exists():
            raise Forbidden("Some of its lines belong to a source that you may not push to.")
        if keys & held_lines(Q()):
            raise Conflict(
                f"Some lines of {imported.filename} belong to a thread under a legal hold. "
                "Nothing was undone."
            )
        if not imported.undone_at:
            imported.undone_at, imported.undone_by = timezone.now(), actor.name
            imported.save()
            details = {"import": imported.pk, "file": imported.filename, "log_lines": len(keys)}
            source = Source.objects.filter(name=imported.source_name).first()
            record(Event.LOGS_IMPORT_UNDONE, actor=actor, source=source, details=details)
    return _delete(sorted(keys))


def remove_lines_of(source: Source) -> int:
    """Delete the lines that name a source, and those that only its threads show.

    Call it while the source still has its threads.
    """
    family = Source.objects.filter(Q(pk=source.pk) | Q(origin=source))
    names = list(family.values_list("name", flat=True))
    keys = set(LogLine.objects.filter(source_name__in=names).values_list("pk", flat=True))
    if LogLine.objects.filter(source_name="").exists():
        threads = Thread.objects.filter(source__in=family)
        others = Thread.objects.exclude(source__in=family)
        keys |= _unshared(_shown_by(threads) - keys, others) - held_lines(Q())
    count = _delete(sorted(keys))
    LogImport.objects.filter(source_name__in=names).delete()
    return count


def _manages_all(actor: Actor) -> bool:
    return may(actor, Permission.PUSH) and may(actor, Permission.VIEW)


def _managed(actor: Actor) -> list[str]:
    return list(visible(actor, pushable(actor), "pk").values_list("name", flat=True))


def _shown_by(threads: QuerySet[Thread]) -> set[int]:
    return {
        key
        for thread in threads.select_related("source").iterator()
        for key in lines_of(thread).values_list("pk", flat=True)
    }


def _unshared(keys: set[int], others: QuerySet[Thread]) -> set[int]:
    sharing = set[int]()
    for page in _pages(keys):
        sharing.update(
            others.filter(threads_of(LogLine.objects.filter(pk__in=page))).values_list(
                "pk", flat=True
            )
        )
    shared = (_shown_by(others.filter(pk__in=page)) for page in _pages(sharing))
    return keys.difference(*shared)


def _delete(keys: Collection[int]) -> int:
    """In short transactions, so that a large import holds up no other writer."""
    for page in _pages(keys):
        with transaction.atomic():
            lines = LogLine.objects.filter(pk__in=page)
            list(lines.select_for_update().order_by("pk").values("pk"))
            fulltext.remove(Passage.objects.filter(line__in=page))
            lines.delete()
    return len(keys)


def _pages(keys: Iterable[int]) -> Iterable[list[int]]:
    remaining = iter(keys)
    return iter(lambda: list(islice(remaining, _PAGE)), [])
