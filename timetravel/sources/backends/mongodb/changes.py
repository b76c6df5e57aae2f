"""Telling what changed in a MongoDB store, whose documents have no time or version of their own.

A replica set says so in its change stream. A server that stands alone has none, so there each
thread's documents are hashed on the server and compared. Neither way trusts anybody's clock.
"""

import datetime as dt
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bson import ObjectId
from pymongo.change_stream import ChangeStream
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from timetravel.formats.mongodb import name_of, stored_as
from timetravel.sources.backends.base import Cursor, ScanRange

from .layout import Document

# Past this many changed documents, it is simpler to read them all.
_MAX_EVENTS = 200_000
_ROW_EVENTS = ("insert", "update", "replace", "delete")
_LEAST = ObjectId(bytes(12))
_BUCKETS = 256
# How many of the threads that changed last a glance looks at, for a question that was replaced.
_WATCHED = 200
# How long a scan may keep sync from a glance.
PATIENCE = 0.25


@dataclass(slots=True)
class Changed:
    """A scan range's `since`: the threads that changed, and how to select their changed rows."""

    # Each thread, with how many of its checkpoints changed.
    threads: dict[str, int] = field(default_factory=dict)
    # The threads that may also have lost rows, and so are to be read whole.
    suspect: set[str] = field(default_factory=set)

    def filters(self, names: Sequence[str]) -> tuple[Document, Document]:
        """For the checkpoints and for the writes of these threads. They may select more."""
        return {}, {}


class Tracker(ABC):
    """One way to find the changes of a store's two collections."""

    # How long the server read documents for the last scan.
    busy_seconds = 0.0

    def __init__(self, checkpoints: Collection[Document], writes: Collection[Document]) -> None:
        self.checkpoints, self.writes = checkpoints, writes

    @abstractmethod
    def scan_range(self, cursor: Cursor) -> ScanRange:
        """As for a `Store`."""

    def is_scanning(self, since: Changed | None) -> bool:
        return False

    def scan(self, since: Changed | None) -> None:  # noqa: B027
        """Do what is costly in finding the changes of the last scan range."""

    def glance(self, running: Sequence[str]) -> list[str]:
        return []


@dataclass(slots=True)
class _Events(Changed):
    # The `_id` of each thread's changed documents.
    ids: dict[str, list[Any]] = field(default_factory=dict)

    def filters(self, names: Sequence[str]) -> tuple[Document, Document]:
        # The stream tells of a change only once most members have it, so it may not know of one.
        if not self.ids.keys() >= set(names):
            return {}, {}
        wanted = {"_id": {"$in": [key for name in names for key in self.ids[name]]}}
        return wanted, wanted


class StreamTracker(Tracker):
    """Follows the change stream. The cursor is its resume token."""

    _stream: ChangeStream[Document] | None = None
    _token: Any = None  # where the open stream stands

    @classmethod
    def is_offered(cls, checkpoints: Collection[Document], hello: Document) -> bool:
        """A role that was granted single collections may not watch their database."""
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            return False
        try:
            checkpoints.database.watch([{"$match": {"ns.coll": checkpoints.name}}]).close()
        except OperationFailure:
            return False
        return True

    def scan_range(self, cursor: Cursor) -> ScanRange:
        if token := cursor.get("token"):
            was_open = self._stream is not None and token == self._token
            with suppress(OperationFailure):  # the server's log no longer reaches back to the token
                if (events := self._drain(token if not was_open else None)) is not None:
                    found, deleted = events
                    # A store that was just opened is asked about one thread, which must be fresh.
                    unchanged = was_open and not (found.threads or deleted)
                    return ScanRange(found, {"token": self._token}, unchanged=unchanged)
        self._open(None)
        return ScanRange(None, {"token": self._token})

    def _open(self, token: Any) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None
        names = [self.checkpoints.name, self.writes.name]
        ours = [{"ns.coll": {"$in": names}}, {"to.coll": {"$in": names}}, {"ns.coll": None}]
        told = ("operationType", "ns.coll", "documentKey._id", "fullDocument.thread_id")
        self._stream = self.checkpoints.database.watch(
            [{"$match": {"$or": ours}}, {"$project": dict.fromkeys(told, 1)}],
            full_document="updateLookup",
            resume_after=token,
            max_await_time_ms=1,
        )
        self._token = self._stream.resume_token

    def _drain(self, reopen_at: Any) -> tuple[_Events, bool] | None:
        """The changes so far, and whether any was a deletion. None if all must be read again."""
        if reopen_at:
            self._open(reopen_at)
        assert self._stream is not None
        found, deleted, self._token = _Events(), False, None
        for _ in range(_MAX_EVENTS):
            if (event := self._stream.try_next()) is None:
                self._token = self._stream.resume_token
                return found, deleted
            if event["operationType"] not in _ROW_EVENTS:  # a collection was dropped or renamed
                break
            if "thread_id" not in (document := event.get("fullDocument") or {}):
                deleted = True  # of which thread, only the next census tells
                continue
            name = name_of(document["thread_id"])
            found.ids.setdefault(name, []).append(event["documentKey"]["_id"])
            is_checkpoint = event["ns"]["coll"] == self.checkpoints.name
            found.threads[name] = found.threads.get(name, 0) + is_checkpoint
        return None


@dataclass(slots=True)
class _Above(Changed):
    """All that lies above a cursor's marks, which are an `_id` for each collection."""

    cursor: Cursor = field(default_factory=dict)
    scanned: bool = False

    def filters(self, names: Sequence[str]) -> tuple[Document, Document]:
        if not self.scanned:
            return {}, {}
        checkpoints, writes = ({"_id": {"$gt": ObjectId(mark)}} for mark in self.cursor["marks"])
        # Questions, answers and errors are replaced in place, which a glance may have seen.
        return checkpoints, {"$or": [writes, {"idx": {"$lt": 0}}]}


class _Sums(NamedTuple):
    """By thread: the sums up to the old marks and the new, and its checkpoints above the old."""

    before: dict[str, int]
    after: dict[str, int]
    grown: dict[str, int]  # also those that have only new writes


class HashTracker(Tracker):
    """Compares hashes of each thread's documents, once the server's counters show a write.

    The cursor has a mark for each collection, and the sums of the hashes of all documents up to it.
    Where a thread's sum stands, only its documents above the marks are new. Otherwise one changed,
    left or came late, and it is read whole. So a mark only saves work, and any `_id` will do.

    A saved cursor must name no thread, and so sums buckets of them. Each thread's own sum is
    known only for as long as the store stays open.
    """

    def __init__(self, checkpoints: Collection[Document], writes: Collection[Document]) -> None:
        super().__init__(checkpoints, writes)
        self._unscanned: Cursor | None = None
        self._hashing: Future[_Sums] | None = None
        self._sums: dict[str, int] = {}
        self._summed: Cursor | None = None  # the cursor that `_sums` belong to
        self._glanced: Cursor = {}
        # The threads that changed last, each with the hash of its control writes, if known.
        self._watched: dict[str, int | None] = {}

    def scan_range(self, cursor: Cursor) -> ScanRange:
        sign, known, self.busy_seconds = self._sign(), "sums" in cursor, 0
        if known and not self._glanced:
            self._glanced = cursor
        if known and sign and sign == cursor["sign"]:
            return ScanRange(None, cursor, unchanged=True)
        # `scan` adds the sums. One thread is often asked about, which must not cost a whole scan.
        self._unscanned = new = {"sign": sign, "marks": self._marks()}
        self._hashing = None
        return ScanRange(_Above(cursor=cursor) if known else None, new)

    def _sign(self) -> list[Any] | None:
        """Numbers that every write changes. An expiry changes only the count of documents."""
        stage: Document = {"$collStats": {"latencyStats": {}, "count": {}}}
        try:
            return [
                [found["latencyStats"]["writes"]["ops"], found["count"]]
                for collection in (self.checkpoints, self.writes)
                for found in collection.aggregate([stage])
            ]
        except OperationFailure:  # the role may not ask, so each turn scans
            return None

    def _marks(self) -> list[str]:
        """The newest `_id`s. One from the future would leave all new documents below its mark."""
        now = self.checkpoints.database.command("hello")["localTime"]
        past = {"_id": {"$lt": ObjectId.from_datetime(now + dt.timedelta(seconds=2))}}
        found = (
            collection.find_one(past, {"_id": 1}, sort=[("_id", -1)])
            for collection in (self.checkpoints, self.writes)
        )
        return [str(newest["_id"] if newest else _LEAST) for newest in found]

    def is_scanning(self, since: Changed | None) -> bool:
        """Hashing reads every document, so it is left to a thread while glances go on."""
        if not (isinstance(since, _Above) and self._unscanned):
            return False
        if self._hashing is None:
            pool = ThreadPoolExecutor(1)
            self._hashing = pool.submit(self._hash, since.cursor, self._unscanned)
            pool.shutdown(wait=False)
        return not wait([self._hashing], PATIENCE).done

    def scan(self, since: Changed | None) -> None:
        new, self._unscanned = self._unscanned, None
        if new is None:
            return
        old = since.cursor if isinstance(since, _Above) else new
        sums = self._hashing.result() if self._hashing else self._hash(old, new)
        if isinstance(since, _Above):
            since.threads, since.suspect = sums.grown, self._differing(old, sums.before)
            since.scanned = True
            self._watch([*since.suspect, *since.threads][-_WATCHED:])
        new["sums"] = _buckets(sums.after)
        self._sums, self._summed, self._glanced = sums.after, dict(new), dict(new)

    def _hash(self, old: Cursor, new: Cursor) -> _Sums:
        sums, began = _Sums({}, {}, {}), time.monotonic()
        for collection, was, now in zip(
            (self.checkpoints, self.writes), old["marks"], new["marks"], strict=True
        ):
            pipeline = _sums_by_thread(ObjectId(was), ObjectId(now))
            for found in collection.aggregate(pipeline, allowDiskUse=True):
                name = name_of(found["_id"])
                sums.before[name] = sums.before.get(name, 0) + found["before"]
                sums.after[name] = sums.after.get(name, 0) + found["after"]
                if found["above"]:
                    checkpoints = found["above"] if collection is self.checkpoints else 0
                    sums.grown[name] = sums.grown.get(name, 0) + checkpoints
        self.busy_seconds = time.monotonic() - began
        return sums

    def _differing(self, cursor: Cursor, sums: dict[str, int]) -> set[str]:
        """The threads whose documents up to the cursor's marks are not as they were."""
        if self._summed and self._summed.items() <= cursor.items():
            return {name for name, value in sums.items() if value != self._sums.get(name, 0)}
        now = _buckets(sums)
        return {name for name in sums if now[_bucket(name)] != cursor["sums"][_bucket(name)]}

    def glance(self, running: Sequence[str]) -> list[str]:
        if not self._glanced or ((sign := self._sign()) and sign == self._glanced["sign"]):
            return []
        old, new = self._glanced["marks"], self._marks()
        self._glanced = {"sign": sign, "marks": new}
        grown = {
            name_of(thread_id)
            for collection, was, now in zip((self.checkpoints, self.writes), old, new, strict=True)
            for thread_id in collection.distinct(
                "thread_id", {"_id": {"$gt": ObjectId(was), "$lte": ObjectId(now)}}
            )
        }
        self._watch([*running, *grown])
        asked = dict.fromkeys(self._watched, 0) | self._control_hashes(self._watched)
        replaced = {name for name, value in asked.items() if self._watched[name] != value}
        self._watched = {name: asked[name] for name in self._watched}
        return sorted(grown | replaced)

    def _watch(self, names: Iterable[str]) -> None:
        for name in names:
            self._watched[name] = self._watched.pop(name, None)
        self._watched = dict(list(self._watched.items())[-_WATCHED:])

    def _control_hashes(self, names: Iterable[str]) -> dict[str, int]:
        threads = [stored for name in names for stored in stored_as(name)]
        pipeline: list[Document] = [
            {"$match": {"thread_id": {"$in": threads}, "idx": {"$lt": 0}}},
            {"$group": {"_id": "$thread_id", "sum": {"$sum": _HASH}}},
        ]
        return {name_of(found["_id"]): found["sum"] for found in self.writes.aggregate(pipeline)}


# Of 40 bits, so that millions of them add up to an exact integer.
_HASH = {"$mod": [{"$toHashedIndexKey": "$$ROOT"}, 2**40]}


def _sums_by_thread(old: ObjectId, new: ObjectId) -> list[Document]:
    def up_to(mark: ObjectId) -> Document:
        return {"$sum": {"$cond": [{"$lte": ["$_id", mark]}, "$hash", 0]}}

    above = {"$sum": {"$cond": [{"$gt": ["$_id", old]}, 1, 0]}}
    return [
        {"$project": {"thread_id": 1, "hash": _HASH}},
        {
            "$group": {
                "_id": "$thread_id",
                "before": up_to(old),
                "after": up_to(new),
                "above": above,
            }
        },
    ]


def _bucket(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) % _BUCKETS


def _buckets(sums: dict[str, int]) -> list[int]:
    found = [0] * _BUCKETS
    for name, value in sums.items():
        found[_bucket(name)] = (found[_bucket(name)] + value) % 2**32
    return found
