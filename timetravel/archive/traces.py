"""What a thread leaves in tables that have no foreign key to it: log lines and sessions."""

import datetime as dt
from collections.abc import Collection, Iterable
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
    found = _named(thread), _placed(thread), _keyed(thread)
    return {key for lines in found for key in lines.values_list("pk", flat=True)}


def lines_to_erase(
    thread: Thread, going: Collection[int], last_line: int | None = None
) -> set[int]:
    """Its own lines. One that also belongs to a thread that stays, or is under a hold, stays.

    `going` are the keys of the threads that are erased with it. A line after `last_line` goes only
    if it names the thread or one of its checkpoints.
    """
    lines = set(_named(thread).values_list("pk", flat=True))
    # An experiment, or a copy under another ID, shares its earlier checkpoints with its origin.
    shared = Checkpoint.objects.filter(checkpoint_id=OuterRef("checkpoint_id"))
    shared = shared.exclude(thread__in=going).exclude(thread__digest=thread.digest)
    lines.update(_placed(thread).filter(~Exists(shared)).values_list("pk", flat=True))
    if thread.source.kind != Source.Kind.EXPERIMENTS:  # its keys are its origin's
        keyed = _own_keyed(thread, going)
        lines.update(key for key in keyed if last_line is None or key <= last_line)
    if not lines:
        return lines
    keys = thread.tags.filter(kind__in=KEY_KINDS).values("digest")
    return lines - held_lines(Q(digest=thread.digest) | Q(tags__digest__in=keys))


def _of_source(thread: Thread) -> QuerySet[LogLine]:
    return LogLine.objects.filter(source_name__in=["", thread.source.name])


def _named(thread: Thread) -> QuerySet[LogLine]:
    others = Thread.objects.filter(digest=thread.digest).exclude(pk=thread.pk)
    if not others.exists():
        # A line that names another source is that source's, even if its thread has not arrived.
        strangers = Source.objects.exclude(pk=thread.source_id).values_list("name", flat=True)
        named = LogLine.objects.filter(thread_digest=thread.digest)
        return named.exclude(source_name__in=list(strangers))
    ours = thread.checkpoint_set.values("checkpoint_id")
    theirs = Checkpoint.objects.filter(thread__in=others).values("checkpoint_id")
    named = _of_source(thread).filter(thread_digest=thread.digest)
    return named.filter(Q(checkpoint_id__in=ours) | ~Q(checkpoint_id__in=theirs))


def _placed(thread: Thread) -> QuerySet[LogLine]:
    ids = thread.checkpoint_set.values("checkpoint_id")
    return _of_source(thread).filter(thread_id="", checkpoint_id__in=ids)


def _keyed(thread: Thread) -> QuerySet[LogLine]:
    keys = _keys_of(thread)
    telling = [k for k in keys if not Tag.objects.filter(digest=k)[MAX_THREADS_PER_KEY:].exists()]
    return _of_source(thread).filter(
        ~Exists(Checkpoint.objects.filter(checkpoint_id=OuterRef("checkpoint_id"))),
        pk__in=LogKey.objects.filter(digest__in=telling).values("line"),
        time__range=(thread.started_at - MARGIN, thread.updated_at + MARGIN),
    )


def _keys_of(thread: Thread) -> dict[int, str]:
    """The name of each of its business keys, by the key's digest."""
    tags = thread.tags.filter(kind__in=KEY_KINDS).values_list("digest", "name")
    return dict([*tags, *thread.former_keys.values_list("digest", "name")])


def _own_keyed(thread: Thread, going: Collection[int]) -> set[int]:
    """The lines that a business key links to it, and to no thread that stays."""
    if not (lines := _fitting(thread)):
        return lines
    digests = LogKey.objects.filter(line__in=_keyed(thread)).values("digest")
    tags = Tag.objects.filter(digest__in=digests, kind__in=KEY_KINDS)
    tags = tags.filter(~Exists(Tag.objects.filter(digest=OuterRef("digest"))[MAX_THREADS_PER_KEY:]))
    neighbours = Thread.objects.filter(
        pk__in=tags.values("thread"),
        started_at__lte=thread.updated_at + 2 * MARGIN,
        updated_at__gte=thread.started_at - 2 * MARGIN,
    )
    neighbours = neighbours.exclude(pk__in=going).exclude(source__kind=Source.Kind.EXPERIMENTS)
    for neighbour in neighbours.exclude(digest=thread.digest).select_related("source"):
        lines -= _fitting(neighbour)
    return lines


def _fitting(thread: Thread) -> set[int]:
    """Of the lines that share a key with it, those that name no other thread, person or order."""
    keys = _keys_of(thread)
    lines = _keyed(thread).filter(thread_id="").only("fields").prefetch_related("keys")
    return {line.pk for line in lines.iterator(_PAGE) if not _contradicts(line, keys)}


def _contradicts(line: LogLine, keys: dict[int, str]) -> bool:
    """Whether the line has one of these keys' names, and only with other values."""
    own = {key.digest for key in line.keys.all()}
    for name in set(keys.values()):
        named = own & {Tag.key_digest(name, value) for value in line.fields.values()}
        if named and named.isdisjoint(keys):
            return True
    return False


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


def forget_drafts(threads: Iterable[Thread]) -> None:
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
