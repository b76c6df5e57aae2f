"""What a thread leaves in tables that have no foreign key to it: log lines and sessions."""

import datetime as dt
from collections.abc import Collection, Sequence
from importlib import import_module

from django.apps import apps
from django.conf import settings
from django.db.models import Exists, OuterRef, Q, QuerySet

from timetravel.models import Checkpoint, LogKey, LogLine, Passage, Run, Source, Tag, Thread
from timetravel.models.retention import Hold, Tombstone

from . import fulltext, tombstones
from .indexing import MASKED_KEY

KEY_KINDS = (Tag.Kind.KEY, MASKED_KEY)
# How long before a thread's first checkpoint, or after its last, a business key still links.
MARGIN = dt.timedelta(minutes=5)
# A key that more threads than this have describes the deployment, not one piece of business.
MAX_THREADS_PER_KEY = 20
_PAGE = 500


def lines_about(thread: Thread) -> set[int]:
    """The keys of the lines that its pages may show, and of all that only it can own."""
    ids = thread.checkpoint_set.values("checkpoint_id")
    ours = LogLine.objects.filter(source_name__in=["", thread.source.name])
    named = LogLine.objects.filter(thread_digest=thread.digest)
    # A line that names another source is that source's, even if its thread has not arrived.
    strangers = Source.objects.exclude(pk=thread.source_id).values_list("name", flat=True)
    named = named.exclude(source_name__in=list(strangers))
    others = Thread.objects.filter(digest=thread.digest).exclude(pk=thread.pk)
    if others.exists():
        theirs = Checkpoint.objects.filter(thread__in=others).values("checkpoint_id")
        named = ours.filter(thread_digest=thread.digest)
        named = named.filter(Q(checkpoint_id__in=ids) | ~Q(checkpoint_id__in=theirs))
    keys = {*thread.tags.filter(kind__in=KEY_KINDS).values_list("digest", flat=True)}
    keys |= {*thread.former_keys.values_list("digest", flat=True)}
    telling = [k for k in keys if not Tag.objects.filter(digest=k)[MAX_THREADS_PER_KEY:].exists()]
    keyed = ours.filter(
        ~Exists(Checkpoint.objects.filter(checkpoint_id=OuterRef("checkpoint_id"))),
        pk__in=LogKey.objects.filter(digest__in=telling).values("line"),
        time__range=(thread.started_at - MARGIN, thread.updated_at + MARGIN),
    )
    placed = ours.filter(thread_id="", checkpoint_id__in=ids)
    return {key for lines in (named, placed, keyed) for key in lines.values_list("pk", flat=True)}


def lines_to_erase(thread: Thread) -> set[int]:
    """A line that also belongs to a thread under a hold stays."""
    if not (lines := lines_about(thread)):
        return lines
    keys = thread.tags.filter(kind__in=KEY_KINDS).values("digest")
    return lines - held_lines(Q(digest=thread.digest) | Q(tags__digest__in=keys))


def held_lines(which: Q) -> set[int]:
    held = Thread.objects.filter(which, pk__in=Hold.objects.values("thread")).distinct()
    return {key for thread in held.select_related("source") for key in lines_about(thread)}


def erase_lines(keys: Collection[int]) -> int:
    """Importing their file again does not bring them back."""
    ordered = sorted(keys)
    for start in range(0, len(ordered), _PAGE):
        lines: QuerySet[LogLine] = LogLine.objects.filter(pk__in=ordered[start : start + _PAGE])
        tombstones.bury(lines.values_list("digest", flat=True), Tombstone.Kind.ERASED)
        fulltext.remove(Passage.objects.filter(line__in=lines))
        lines.delete()
    return len(ordered)


def forget_drafts(threads: Sequence[Thread]) -> None:
    """Sessions from before an upgrade keep what a reviewer last typed for a run."""
    runs = set(Run.objects.filter(thread__in=threads).values_list("pk", flat=True))
    store = import_module(settings.SESSION_ENGINE).SessionStore
    if not (runs and apps.is_installed("django.contrib.sessions")):
        return
    if not hasattr(store, "get_model_class"):  # they are not in the database
        return
    sessions = store.get_model_class().objects
    for key, stored in list(sessions.values_list("session_key", "session_data")):
        data = store().decode(stored)
        kept = {name: value for name, value in data.items() if not _is_draft(name, value, runs)}
        if kept != data:
            sessions.filter(session_key=key).update(session_data=store().encode(kept))


def _is_draft(name: str, value: object, runs: set[int]) -> bool:
    return name.startswith("timetravel") and isinstance(value, dict) and value.get("run") in runs
