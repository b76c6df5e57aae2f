"""Ingesting a store, and reading the archive back in forms that can be compared."""

from django.apps import apps
from django.db import connection

from timetravel.archive.compressing import expand
from timetravel.audit.events import SHELL
from timetravel.models import Review, Source, Thread
from timetravel.sources.actions import attach
from timetravel.sources.backends import parse_address
from timetravel.sources.sync import Sync, sync_source
from timetravel.threads.reports import thread_report

THREAD = ("standing", "head_id", "next", "keys", "shapes", "encrypted", "started_at", "updated_at")
CHECKPOINT = ("parent_id", "time", "step", "origin", "enclosing_ns", "enclosing_id", "unreadable")


def ingest(address, **options):
    source = attach(actor=SHELL, address=str(address), **options)
    sync_source(source)
    source.refresh_from_db()
    return source


def thread(thread_id="t-1"):
    return Thread.objects.get(digest=Thread.digest_of(thread_id))


def report(thread_id="t-1"):
    found = thread_report(thread(thread_id))
    return found | {"checkpoints": list(found["checkpoints"])}


def head(thread_id="t-1"):
    found = report(thread_id)
    return next(c for c in found["checkpoints"] if (c["ns"], c["id"]) == ("", found["head"]))


def open_reviews():
    return [review.title for review in Review.objects.filter(status="open").order_by("title")]


def rows_of(address):
    with parse_address(str(address)).open() as store:
        return list(store.rows([name for name, _ in store.changed_threads(None)], None))


def picture(source):
    """Rows, derived columns and open reviews, without what depends on when sync ran."""

    def columns(rows, *names):
        found = rows.values_list("ns", "checkpoint_id", *names)
        return sorted(found, key=lambda row: str(row[:4]))

    return {
        found.thread_id: {
            **{name: getattr(found, name) for name in THREAD},
            "counts": (found.checkpoint_count, found.unreadable_count),
            "checkpoints": columns(found.checkpoint_set, *CHECKPOINT, "summary", "gone", "digest"),
            "writes": columns(found.write_set, "task_id", "idx", "digest"),
            "reviews": columns(found.reviews.filter(status="open"), "task_path", "number", "title"),
        }
        for found in source.threads.all()
    }


def fresh_picture(address, **settings):
    """What one ingest makes of the store as it is now."""
    source = Source.objects.create(name="fresh", kind=Source.Kind.UPLOAD, **settings)
    with parse_address(str(address)).open() as store:
        Sync(source, store).run()
    found = picture(source)
    source.delete()
    return found


def archive_bytes():
    """Every value of every table, with compression undone."""
    found = []
    with connection.cursor() as cursor:
        for model in apps.get_app_config("timetravel").get_models():
            cursor.execute(f"SELECT * FROM {model._meta.db_table}")
            for row in cursor.fetchall():
                for column, value in zip(cursor.description, row, strict=True):
                    packed = column[0] in ("stored", "data") and isinstance(value, bytes)
                    found.append(expand(value) if packed else repr(value).encode())
    return b"\n".join(found)
