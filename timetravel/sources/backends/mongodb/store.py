"""Reading a MongoDBSaver's collections. The role `read` is enough, and nothing is created."""

import heapq
import warnings
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, cmp_to_key
from typing import Any

from bson.errors import BSONError
from pymongo import MongoClient
from pymongo.errors import OperationFailure, PyMongoError

from timetravel.errors import SourceError
from timetravel.formats.mongodb import Collections, Url, name_of, stored_as
from timetravel.formats.rows import CheckpointRow, Row
from timetravel.sources.backends.base import Cursor, Damaged, Disturbed, Gone, ScanRange, Store

from .changes import Changed, HashTracker, StreamTracker, Tracker
from .layout import Document, checkpoint_row, locate, write_row

# The saver's index read backwards, which gives a namespace's oldest checkpoint first.
_ORDER = [("thread_id", -1), ("checkpoint_ns", -1), ("checkpoint_id", 1)]
_backwards = cmp_to_key(lambda one, other: (one < other) - (one > other))  # type: ignore[operator]
# Sorting by the index lets the server count in it, without reading the documents.
_CENSUS: list[Document] = [
    {"$sort": {"thread_id": 1}},
    {"$group": {"_id": "$thread_id", "count": {"$sum": 1}}},
]
_HINTS = {
    13: "Give a user that has the role read on the store's database.",
    18: "Check the user and password, and name the user's own database with ?authSource=NAME.",
}


class MongoStore(Store):
    """A reader of one pair of collections.

    The cursor is a `Tracker`'s, together with what shows that other data took their place: the
    collections' UUIDs, and the server's process and election.
    """

    # A glance reads little, so a slow one was held up on the way.
    longest_pause = 0.5

    def __init__(self, target: str, schema: str = "") -> None:
        self._url = Url.read(target)
        # The threads whose IDs are of a type that cannot be told from their names.
        self._nameless: set[str] = set()
        with self._errors("Cannot connect to"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the driver's warnings quote the URL's options
            self._client = client = MongoClient[Document](target, **self._url.client_options)
        try:
            with self._errors("Cannot connect to"):
                self._place = place = locate(client, Collections.read(schema), self._url.database)
                database = client[place.database]
                self._collections = database[place.checkpoints], database[place.writes]
                for collection in self._collections:
                    collection.find_one({}, {"_id": 1})
        except BaseException:
            client.close()
            raise
        self.schema, self.default_name = str(place), place.database

    @contextmanager
    def _errors(self, what: str = "Cannot read") -> Iterator[None]:
        try:
            yield
        except BSONError as error:
            raise Damaged(f"A document is not valid BSON: {self._url.reason(error)}.") from None
        except (PyMongoError, ValueError, TypeError, OSError) as error:
            # The last three are how the driver refuses a URL's options.
            hint = _HINTS.get(error.code or 0, "") if isinstance(error, OperationFailure) else ""
            message = f"{what} {self._url.shown}: {self._url.reason(error)}. {hint}"
            raise SourceError(message.rstrip()) from None

    def close(self) -> None:
        self._client.close()

    @cached_property
    def _tracker(self) -> Tracker:
        streams = StreamTracker.is_offered(
            self._collections[0], self._client.admin.command("hello")
        )
        return (StreamTracker if streams else HashTracker)(*self._collections)

    def _uuids(self) -> list[str]:
        """A collection keeps its UUID on every member and physical copy, until it is dropped."""
        names = [collection.name for collection in self._collections]
        listed = self._collections[0].database.list_collections(filter={"name": {"$in": names}})
        uuids = {found["name"]: found.get("info", {}).get("uuid", b"") for found in listed}
        if missing := [name for name in names if name not in uuids]:
            raise Gone(f"Database {self._place.database!r} has no collection {missing[0]!r}.")
        return [getattr(uuids[name], "bytes", uuids[name]).hex() for name in names]

    def identity(self) -> str:
        with self._errors():
            return f"mongodb:{self._uuids()[0] or self._url.hosts}/{self.schema}"

    def server(self) -> str:
        with self._errors():
            hello = self._client.admin.command("hello")
        if hello.get("msg") == "isdbgrid":  # any of a sharded cluster's routers may answer
            return self._url.hosts
        process = hello.get("topologyVersion", {}).get("processId", self._url.hosts)
        return f"{process}/{hello.get('electionId', '')}"

    def scan_range(self, cursor: Cursor) -> ScanRange:
        with self._errors():
            origin = {"collections": self._uuids(), "process": self.server()}
            moved = cursor.get("process") != origin["process"]
            known = cursor if cursor.get("collections") == origin["collections"] else {}
            # A server counts its writes from its start.
            scan = self._tracker.scan_range(known | {"sign": None} if moved else known)
        scan.cursor.update(origin)
        if not moved:
            return scan
        # A failover may have undone writes, and a restart may have been from a backup's files.
        return replace(scan, unchanged=False, may_have_lost=True, may_be_older=bool(known))

    def was_replaced(self, old: Cursor, new: Cursor) -> bool:
        return any(old.get(part) != new[part] for part in ("collections", "process"))

    def rest_after(self, scan_seconds: float) -> float:
        """Only hashing tires the server. The rest of a scan's time is spent on the network."""
        return super().rest_after(self._tracker.busy_seconds)

    def is_scanning(self, since: Changed | None) -> bool:
        return self._tracker.is_scanning(since)

    def changed_threads(self, since: Changed | None) -> Iterator[tuple[str, int]]:
        with self._errors():
            self._tracker.scan(since)
            if since is not None:
                changed = since.threads.items()
                return ((name, count) for name, count in changed if name not in since.suspect)
            # A thread's first writes may land before its first checkpoint.
            names = self._collections[1].aggregate([{"$group": {"_id": "$thread_id"}}])
            written = {self._name(found["_id"]): 0 for found in names}
            return iter((written | dict(self.census())).items())

    def suspect_threads(self, since: Changed | None) -> list[str]:
        return sorted(since.suspect) if since else []

    def loses_writes(self) -> bool:
        with self._errors():
            return any("expireAfterSeconds" in i for i in self._collections[1].list_indexes())

    def glance(self, running: Sequence[str]) -> list[str]:
        with self._errors():
            return self._tracker.glance(running)

    def census(self) -> Iterator[tuple[str, int]]:
        counts: Counter[str] = Counter()
        with self._errors():
            for found in self._collections[0].aggregate(_CENSUS, allowDiskUse=True):
                counts[self._name(found["_id"])] += found["count"]
        return iter(counts.items())

    def _name(self, thread_id: Any) -> str:
        if thread_id not in stored_as(name := name_of(thread_id)):
            self._nameless.add(name)
        return name

    def rows(self, thread_ids: Sequence[str], since: Changed | None) -> Generator[Row, None, None]:
        """There is no snapshot. A row that comes meanwhile is a change for the next scan."""
        if not self._nameless.isdisjoint(thread_ids):
            raise Damaged("Its ID is neither text, a whole number nor an ObjectId.")
        ours = {"thread_id": {"$in": [found for name in thread_ids for found in stored_as(name)]}}
        checkpoints, writes = self._collections
        of_checkpoints, of_writes = since.filters(thread_ids) if since else ({}, {})
        with (
            self._errors(),
            checkpoints.find(ours | of_checkpoints, sort=_ORDER, allow_disk_use=True) as points,
            writes.find(ours | of_writes, sort=_ORDER, allow_disk_use=True) as written,
        ):
            read = 0
            for row in heapq.merge(
                map(checkpoint_row, points), map(write_row, written), key=_order
            ):
                read += isinstance(row, CheckpointRow)
                yield row
            # A deletion takes the checkpoints first, so those that were read may lack their writes.
            if since is None and read and checkpoints.count_documents(ours) < read:
                raise Disturbed("A thread was deleted as it was read.")


def _order(row: Row) -> tuple[Any, str]:
    return _backwards((row.thread_id, row.ns)), row.checkpoint_id
