"""A Checkpointer's source in the archive. Every method runs on a database thread."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from django.db import IntegrityError, connection
from django.db.models import Q, QuerySet

from timetravel.accounts.safeguards import BorrowedPolicies
from timetravel.archive import removal, sql, writer
from timetravel.archive.changes import Offer
from timetravel.archive.history import CHECKPOINTS, ArchivedHistory
from timetravel.archive.recipes import metadata_in
from timetravel.archive.schema import migrate_if_needed
from timetravel.archive.write_cache import Tail, Tails, version_of
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.formats.rows import Encoded, Key, WriteRow
from timetravel.models import Checkpoint, Run, Source, Thread
from timetravel.models.fields import stored_text
from timetravel.sources.actions import check_name
from timetravel.sources.push import source_named

from .django_setup import standalone
from .records import Listing, Saved

APPLICATION = Actor("system", "timetravel.Checkpointer")
_SCAN = 500
# Each rebuilt checkpoint holds a whole state.
_PAGE = 20
_THREADS = sql.Table(Thread)
_THREAD = """
WHERE digest = %s AND source_id = (SELECT id FROM timetravel_source WHERE name = %s AND kind = %s)
"""


@contextmanager
def _snapshot() -> Iterator[None]:
    """Read a checkpoint and its writes as of one moment, without taking SQLite's write lock."""
    postgres = connection.vendor == "postgresql"
    with connection.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" if postgres else "BEGIN")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


class ArchiveStore:
    def __init__(self, name: str) -> None:
        self._name = check_name(name)
        self._source: Source | None = None
        self._tails = Tails()
        self._policies = BorrowedPolicies()

    def open(self) -> Source:
        if self._source is None:
            if standalone():
                migrate_if_needed()
            elif Source._meta.db_table not in connection.introspection.table_names():
                raise Invalid("timetravel's tables are missing. Run your project's migrate.")
            self._source = self._find_source()
        return self._source

    def _find_source(self) -> Source:
        return source_named(actor=APPLICATION, name=self._name, kind=Source.Kind.CHECKPOINTER)

    def _threads(self, thread_ids: Collection[str] | None) -> QuerySet[Thread]:
        """Its threads, by the source's name, which outlasts its being removed and made again."""
        source = self.open()
        threads = Thread.objects.filter(source__name=source.name, source__kind=source.kind)
        if thread_ids is None:
            return threads
        return threads.filter(digest__in=list(map(Thread.digest_of, thread_ids)))

    @contextmanager
    def _writing(self) -> Iterator[Source]:
        """The source, under the archive's masks and queues, which derived data must follow."""
        source = self.open()
        with self._policies.applied():
            yield source

    def save(self, offers: Sequence[Offer]) -> None:
        with self._writing() as source:
            try:
                writer.write_offers(source, offers, tails=self._tails)
            except IntegrityError:  # the source was removed
                self._source = self._find_source()
                writer.write_offers(self._source, offers, tails=self._tails)

    def _thread(self, thread_id: str) -> Thread | None:
        source = self.open()
        values = [Thread.digest_of(thread_id), source.name, str(source.kind)]
        return next(iter(_THREADS.select(_THREAD, values)), None)

    def _find(
        self, thread_id: str, ns: str, checkpoint_id: str
    ) -> tuple[Thread, Checkpoint] | None:
        if (thread := self._thread(thread_id)) is None:
            return None
        exact = " AND checkpoint_id = %s" if checkpoint_id else ""
        where = f"WHERE thread_id = %s AND ns = %s{exact} ORDER BY checkpoint_id DESC LIMIT 1"
        values = map(stored_text, [ns, checkpoint_id] if checkpoint_id else [ns])
        found = CHECKPOINTS.select(where, [thread.pk, *values])
        return (thread, found[0]) if found else None

    def get(self, thread_id: str, ns: str, checkpoint_id: str) -> Saved | None:
        if (thread := self._thread(thread_id)) is None:
            return None
        tail = self._tails.peek(thread_id)
        current = tail and version_of(tail.thread) == version_of(thread)
        if tail and current:
            key = Key(ns, checkpoint_id) if checkpoint_id else tail.newest(ns)
            if key and tail.covers(key) and (row := tail.row(key)):
                return Saved(row, _writes(tail, key))
        with _snapshot(), sql.session():
            if (found := self._find(thread_id, ns, checkpoint_id)) is None:
                return None
            thread, stored = found
            if current or checkpoint_id:
                return _rebuild(ArchivedHistory(thread), stored)
            saved = _rebuild(tail := Tail(thread), stored)  # a turn is about to begin
        self._tails.keep(tail)
        return saved

    def page(self, listing: Listing) -> list[Saved]:
        """The listing's next checkpoints, newest first. It moves the listing on."""
        threads = self._threads(None if listing.thread_id is None else [listing.thread_id])
        found = Checkpoint.objects.filter(thread__in=threads, **listing.columns)
        if listing.after:
            checkpoint_id, key = listing.after
            ties = Q(checkpoint_id=checkpoint_id, pk__lt=key)
            found = found.filter(Q(checkpoint_id__lt=checkpoint_id) | ties)
        wanted = min(_PAGE, listing.remaining)
        size = _SCAN if listing.metadata else wanted
        with _snapshot():
            scanned = list(found.select_related("thread").order_by("-checkpoint_id", "-pk")[:size])
            chosen = [c for c in scanned if listing.accepts(metadata_in(c.stored))][:wanted]
            histories = {c.thread_id: ArchivedHistory(c.thread) for c in chosen}
            for key, history in histories.items():
                history.preload([stored for stored in chosen if stored.thread_id == key])
            page = [_rebuild(histories[stored.thread_id], stored) for stored in chosen]
        listing.remaining -= len(page)
        if len(chosen) < wanted and len(scanned) < size:
            listing.remaining = 0
        else:
            last = chosen[-1] if len(chosen) == wanted else scanned[-1]
            listing.after = last.checkpoint_id, last.pk
        return page

    def deltas(
        self, place: tuple[str, str, str], channels: Collection[str]
    ) -> tuple[dict[str, Encoded], list[WriteRow]]:
        """Each channel's nearest stored value among the ancestors, and the writes since."""
        seeds: dict[str, Encoded] = {}
        steps: list[list[WriteRow]] = []
        self.open()
        with _snapshot():
            if not (found := self._find(*place)):
                return {}, []
            history, target = ArchivedHistory(found[0]), found[1]
            missing, parent_id, visited = set(channels), target.parent_id, {target.checkpoint_id}
            while missing and parent_id and parent_id not in visited:
                visited.add(parent_id)
                history.expect_walk(key := Key(target.ns, parent_id))
                if (row := history.row(key)) is None:
                    break
                steps.append([write for write in _writes(history, key) if write.channel in missing])
                seeds |= {name: row.blobs[name] for name in missing & row.blobs.keys()}
                missing, parent_id = missing - seeds.keys(), row.parent_id or ""
        return seeds, [write for step in reversed(steps) for write in step]

    def delete(self, thread_ids: Collection[str]) -> None:
        removal.delete_threads(actor=APPLICATION, threads=self._threads(thread_ids))

    def keep_latest(self, thread_ids: Collection[str]) -> None:
        with self._writing():
            removal.keep_latest(actor=APPLICATION, threads=self._threads(thread_ids))

    def delete_for_runs(self, run_ids: Collection[str]) -> None:
        with self._writing():
            removal.delete_for_runs(actor=APPLICATION, source=self._find_source(), run_ids=run_ids)

    def copy(self, thread_id: str, target_id: str) -> None:
        with self._writing():
            source = self._find_source()
            writer.copy_thread(
                actor=APPLICATION, source=source, thread_id=thread_id, target_id=target_id
            )

    def has_lease(self, lease: str) -> bool:
        return Run.objects.filter(thread__in=self._threads(None), lease=lease).exists()


def _writes(history: ArchivedHistory, key: Key) -> list[WriteRow]:
    return sorted(history.writes(key), key=lambda write: write.order)


def _rebuild(history: ArchivedHistory, stored: Checkpoint) -> Saved:
    history.preload([stored])
    row = history.row(stored.key)
    assert row is not None
    return Saved(row, _writes(history, stored.key))
