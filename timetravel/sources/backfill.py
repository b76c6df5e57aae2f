"""A large first read, split into shares that any worker can take.

The store's position is noted before any share is read, and becomes the source's cursor only when
all are done. So a kill costs the share in hand, and later changes are left to ordinary sync.
"""

import threading
import zlib
from collections import Counter, defaultdict
from functools import cached_property

from django.db import transaction
from django.db.models import Q, Sum

from timetravel.archive.holding import Hold
from timetravel.models import Source
from timetravel.models.leases import Share

from .stores import Store
from .sync import Progress, Stopping, Sync

SHARE_CHECKPOINTS = 1000
_WAIT = 0.25


def _number(thread_id: str, shares: int) -> int:
    return zlib.crc32(thread_id.encode(errors="surrogatepass")) % shares


class Reader:
    """One party's work on the shares that exist now. `party` names it in the leases."""

    def __init__(self, source: Source, store: Store, party: str, check: Progress) -> None:
        self.source, self.store, self.party, self.check = source, store, party, check
        self.plan = list(source.shares.values_list("pk", flat=True))
        self.shares = source.shares.filter(pk__in=self.plan)

    @cached_property
    def threads(self) -> dict[int, list[tuple[str, int]]]:
        """Listed after the plan was made, so every thread from before its cursor is here."""
        found = defaultdict(list)
        for thread in self.store.changed_threads(None):
            found[_number(thread[0], len(self.plan))].append(thread)
        return found

    def read_free(self) -> None:
        """Read shares until the rest are done or in other hands."""
        for key in self.shares.filter(done=False).order_by("number").values_list("pk", flat=True):
            hold = Hold(f"share:{key}", self.party)
            try:
                if hold.keep() and (share := self.shares.filter(pk=key, done=False).first()):
                    self._read(share, hold)
            finally:
                hold.release()

    def _read(self, share: Share, hold: Hold) -> None:
        def check(done: int, total: int) -> None:
            self.check(done, total)
            if not hold.keep():
                raise Stopping

        sync = Sync(self.source, self.store, check)
        sync.read_whole(self.threads[share.number])
        self.shares.filter(pk=share.pk).update(done=True, faulty=bool(sync.skipped))
        read = Sum("checkpoints", filter=Q(done=True), default=0)
        sums = self.shares.aggregate(read=read, total=Sum("checkpoints", default=0))
        progress = [sums["read"], sums["total"]] if sums["read"] < sums["total"] else []
        Source.objects.filter(pk=self.source.pk).update(progress=progress, error="")


def _plan(source: Source, store: Store) -> None:
    cursor = store.position({}).cursor
    threads = list(store.changed_threads(None))
    total = sum(count for _, count in threads)
    if (wanted := min(total // SHARE_CHECKPOINTS, len(threads))) < 2:
        return
    sizes: Counter[int] = Counter()
    for thread_id, count in threads:
        sizes[_number(thread_id, wanted)] += count
    with transaction.atomic():
        if Source.objects.filter(pk=source.pk).update(progress=[0, total]):  # also its lock
            shares = [
                Share(source=source, number=number, checkpoints=sizes[number], cursor=cursor)
                for number in range(wanted)
            ]
            Share.objects.bulk_create([] if source.shares.exists() else shares)


def lead(sync: Sync, party: str, check: Progress, stop: threading.Event) -> None:
    """The watcher's part: plan a first read if it is large, join in, and see it to its end."""
    source = sync.source
    if not sync.cursor and not source.shares.exists():
        _plan(source, sync.store)
    reader = Reader(source, sync.store, party, check)
    if not sync.cursor and reader.plan:
        reader.read_free()
        while reader.shares.filter(done=False).exists():
            stop.wait(_WAIT)
            check(0, 1)
            reader.read_free()
        for share in list(reader.shares):
            if share.faulty:
                sync.read_whole(reader.threads[share.number])
            sync.cursor = share.cursor
        sync.save(source.synced_at)
    reader.shares.delete()
