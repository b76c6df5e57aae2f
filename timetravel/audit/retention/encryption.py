"""Encrypting what was stored in clear for an encrypted thread.

An earlier release stored it so, or the thread was not encrypted yet. What is under the secret key
moves to the store's key as soon as a process has that.
"""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.db import transaction
from django.db.models import Q, QuerySet, TextField, Value
from django.db.models.functions import Cast

from timetravel.archive.history import ArchivedHistory
from timetravel.archive.status import lock_threads
from timetravel.audit import log
from timetravel.audit.events import SYSTEM, Event
from timetravel.formats.cipher import has_key, proven_key
from timetravel.models import AuditPayload, Checkpoint, Thread
from timetravel.models.encryption import BY_STORE_KEY, ENCRYPTED
from timetravel.models.fields import Confidential, Locked, OfThread, is_empty

from .compaction import compact_soon

_EMPTY = ("", "null", "{}", "[]", '""')
_KEY_TRIALS = 20
# The tables that have a derived `story`, each with the path to its thread.
_TELLING: dict[Any, str] = {Thread: "pk", Checkpoint: "thread"}


def encrypt_clear_rows() -> int:
    """Encrypt what is due, and compact the old bytes away. Returns the number of rows."""
    encrypted = Thread.objects.filter(encrypted=True)
    if not encrypted.exists():
        return 0
    Thread.objects.filter(experiment__root__encrypted=True, encrypted=False).update(encrypted=True)
    _try_key(encrypted)
    done = BY_STORE_KEY if proven_key() else ENCRYPTED
    keys: set[Any] = set(_payloads(done).values_list("entry__thread_key", flat=True))
    for model in _models():
        keys.update(_rows(model, done).values_list(model.THREAD, flat=True))
    for model, path in _TELLING.items():
        keys.update(_stories(model, encrypted, done).values_list(path, flat=True).distinct())
    count = sum(_encrypt_thread(key, done) for key in sorted(keys))
    if count:
        log.record(Event.ARCHIVE_ENCRYPTED, actor=SYSTEM, details={"rows": count})
        compact_soon()
    return count


def _try_key(threads: QuerySet[Thread]) -> None:
    """Read a few states, which shows whether the key that was given is a store's."""
    for thread in threads.filter(unreadable_count=0).order_by("-pk")[:_KEY_TRIALS]:
        if has_key() and not proven_key() and thread.head:
            ArchivedHistory(thread).state(thread.head)


def _models() -> Iterator[Any]:
    return (m for m in apps.get_app_config("timetravel").get_models() if issubclass(m, OfThread))


def _rows(model: Any, done: str) -> QuerySet[Any]:
    """The rows of encrypted threads with a value whose stored text does not start with `done`."""
    rows: QuerySet[Any] = model.objects.all()
    due = Q()
    for field in model.encrypting_fields():
        stored = f"stored_{field.name}"
        rows = rows.alias(**{stored: Cast(field.name, TextField())})
        ready = Q(**{f"{stored}__startswith": Value(done)}) | Q(**{f"{stored}__in": _EMPTY})
        due |= Q(**model.encrypted_where(field)) & ~ready
    return rows.filter(due)


def _stories(model: Any, threads: QuerySet[Thread], done: str) -> QuerySet[Any]:
    """The threads' rows with a story that has lines, which are lists in a list, and is not done."""
    rows: QuerySet[Any] = model.objects.filter(**{f"{_TELLING[model]}__in": threads.values("pk")})
    told = Q(text__contains="[[") | Q(text__startswith=Value(ENCRYPTED))
    rows = rows.alias(text=Cast("story", TextField()))
    return rows.filter(told).exclude(text__startswith=Value(done))


def _payloads(done: str) -> QuerySet[AuditPayload]:
    threads = Thread.objects.filter(encrypted=True).values("pk")
    payloads = AuditPayload.objects.filter(entry__thread_key__in=threads)
    payloads = payloads.exclude(entry__event__in=log.ALWAYS_CLEAR)
    return payloads.exclude(text__contains=log.mark_of(done))


@transaction.atomic
def _encrypt_thread(key: int, done: str) -> int:
    """Encrypt one thread's rows under its lock, so that no erasure overlaps with this."""
    if not lock_threads(Thread.objects.filter(pk=key)):
        return 0
    count = 0
    for model in _models():
        rows = _rows(model, done).filter(**{model.THREAD: key}).select_for_update(of=["self"])
        for row in list(rows):
            if due := _readable_values(row):
                count += model.objects.filter(pk=row.pk).update(**due)
    for model in _TELLING:
        told = _stories(model, Thread.objects.filter(pk=key), done)
        for pk, story in list(told.values_list("pk", "story")):
            if not isinstance(story, Locked):
                count += model.objects.filter(pk=pk).update(story=Confidential(story))
    for payload in list(_payloads(done).filter(entry__thread_key=key).select_related("entry")):
        digest = payload.entry.payload_digest
        text = log.open_payload(payload.text, digest).text
        if log.payload_digest(payload.salt, text) == digest:  # an altered one stays as evidence
            # The database lets a payload be removed, but never changed.
            AuditPayload.objects.filter(pk=payload.pk).delete()
            payload.text = log.encrypt_payload(text, digest)
            payload.save(force_insert=True)
            count += 1
    return count


def _readable_values(row: OfThread) -> dict[str, Any]:
    names = [field.name for field in row.encrypting_fields() if row.must_encrypt(field)]
    values = {name: getattr(row, name) for name in names}
    return {n: v for n, v in values.items() if not (is_empty(v) or isinstance(v, Locked))}
