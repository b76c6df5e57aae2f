"""An Agent Server or Aegra, read through its API.

No route says what changed since some time. So a scan lists threads by `updated_at`, newest first,
down to the cursor, and follows running threads on their own, since their steps move no time.

For a thread's fresh state, call `sync_thread(thread, full=True)` and read the archive as for any
source: its tasks and interrupts have the server's IDs, and a thread that the server has lost gets
`deleted_at`. `Server.of(source).connect().client.threads.get(ID)` has the rest: its `status`, and
its graph as `metadata["graph_id"]`. `Catalog.described` gives that graph's nodes and fields.
"""

import datetime as dt
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from timetravel.archive.history import ArchivedHistory
from timetravel.formats.rows import Row
from timetravel.models import Source, Thread
from timetravel.models.kinds import Capabilities
from timetravel.sources.agent_servers.connection import Server, ServerError
from timetravel.sources.agent_servers.reader import ThreadReading
from timetravel.sources.agent_servers.rows import Json

from .base import Address, Backend, Cursor, Damaged, Diverged, ScanRange, Store

FIRST_PAGE, PAGE = 20, 1000
# A change can show this many seconds after one with a later time.
OVERLAP = 3.0
# An idle server is asked this often for its newest threads, and whether it has lost any.
POLL_SECONDS, COUNT_SECONDS = 0.6, 5.0
# Each running thread is read at most this often, and only so many of them in one scan.
RUNNING_SECONDS, AT_ONCE = 1.0, 5
# The waits before a request is made again. A longer Retry-After is left to the watcher.
WAITS, LONGEST_WAIT = (0.25, 1.0, 3.0), 30.0
# A thread that cannot be read is left alone for twice as long each time, between these.
_FIRST_REST, _LONGEST_REST = 2.0, 600.0
_REPLY_SECONDS = 30
_MOST_FRUITLESS = 50
_SELECTED = ("thread_id", "updated_at", "status", "metadata")


class AgentServerBackend(Backend):
    kind = "agent_server"
    capabilities = Capabilities(label="Agent Server", synced=True, lossless=False)
    address_help = "an Agent Server's http:// URL"
    is_server = True

    def parse(self, text: str) -> Address | None:
        if not re.match(r"(?i)https?://", text):
            return None
        server = Server.parse(text)
        name = urlsplit(server.url).netloc.replace(":", "-")
        return ServerAddress(self, server.url, server.url, name, server.headers)

    def place(self, shown: str) -> str:
        return re.sub(r"//(localhost|0\.0\.0\.0|\[::1\])(?=[:/]|$)", "//127.0.0.1", shown)

    def open(self, target: str, schema: str) -> Store:
        return ServerStore(Server(target), self.place(target))


@dataclass(frozen=True, slots=True)
class ServerAddress(Address):
    """A server's URL with its headers and, once it is attached, its source."""

    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    source: Source | None = None

    def with_headers(self, headers: Mapping[str, str]) -> Address:
        return replace(self, headers={**self.headers, **Server.parse(self.target, headers).headers})

    def of(self, source: Source) -> Address:
        # Headers are sent only to the address that they were given for.
        kept = Server.of(source).headers if source.server_url == self.target else {}
        return replace(self, headers={**kept, **self.headers}, source=source)

    def columns(self) -> dict[str, str]:
        return Server(self.target, self.headers).columns()

    def open(self, schema: str = "") -> Store:
        server = Server(self.target, self.headers)
        return ServerStore(server, self.backend.place(self.target), self.source)


@dataclass(frozen=True, slots=True)
class _Listed:
    """A thread as a search lists it."""

    thread_id: str
    updated: float
    status: str
    has_run: bool

    @classmethod
    def of(cls, found: Json) -> "_Listed":
        updated = dt.datetime.fromisoformat(found["updated_at"])
        moment = updated.replace(tzinfo=updated.tzinfo or dt.UTC).timestamp()
        has_run = bool((found.get("metadata") or {}).get("graph_id")) or found["status"] != "idle"
        return cls(str(found["thread_id"]), moment, found["status"], has_run)

    @property
    def mark(self) -> str:
        """Stands for this version of the thread in a cursor, which is to name no thread."""
        return Thread.digest_of(f"{self.thread_id} {self.updated!r} {self.status}")[:16]


@dataclass(frozen=True, slots=True)
class _Failure:
    error: Damaged
    rest: float
    until: float


class ServerStore(Store):
    """A server's threads.

    The cursor has a `floor`, the time up to which all is read, and the marks of the later threads
    as `seen`. The floor trails the `newest` time by OVERLAP, and catches up once that has stood for
    as long, since the moment `at`.
    """

    exact = False

    def __init__(self, server: Server, place: str, source: Source | None = None) -> None:
        self._place, self._source = place, source
        self._connection = server.connect(reply_seconds=_REPLY_SECONDS)
        self._running: dict[str, float] = {}  # when each is next to be read
        self._failures: dict[str, _Failure] = {}
        self._count: int | None = None  # of threads, at the last census
        self._count_due, self._page = 0.0, PAGE
        try:
            self._info = self._connection.info
            self._search_now(limit=1)  # `/info` takes any headers, and none
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def identity(self) -> str:
        return f"agent server {self._place}"

    def was_replaced(self, old: Cursor, new: Cursor) -> bool:
        """It may always have been: a restart or another key hides threads as a deletion does."""
        return True

    def rest_after(self, scan_seconds: float) -> float:
        return max(POLL_SECONDS, scan_seconds * 2)

    def scan_range(self, cursor: Cursor) -> ScanRange:
        began, floor = time.time(), cursor.get("floor")
        listed: dict[str, _Listed] = {}
        newest = 0.0
        for thread in self._listing("updated_at", "desc", FIRST_PAGE):
            newest = max(newest, thread.updated)
            if thread.updated <= (min(newest, began) - OVERLAP if floor is None else floor):
                break
            listed.setdefault(thread.thread_id, thread)
        at = cursor["at"] if newest == cursor.get("newest") else began
        # By our own clock too, or one thread with a time in the future would hide all others.
        reached = min(newest, began) - (0 if began - at >= OVERLAP else OVERLAP)
        new_floor = max(reached, min(floor or 0.0, newest))
        moved = {
            "server": self._info.product,
            "floor": new_floor,
            "newest": newest,
            "at": at,
            "seen": [thread.mark for thread in listed.values() if thread.updated > new_floor],
        }
        if floor is None:
            return ScanRange(None, moved)
        seen = set(cursor["seen"])
        changed = self._noted([thread for thread in listed.values() if thread.mark not in seen])
        for thread_id in changed:
            self._failures.pop(thread_id, None)
        changed += [name for name in self._due() if name not in changed]
        went_back = newest < cursor["newest"]
        lost = went_back or (not changed and self._count_differs())
        return ScanRange(changed, moved, not (changed or lost), lost, went_back)

    def changed_threads(self, since: Any) -> Iterator[tuple[str, int]]:
        if since is None:
            return self.census()
        return ((thread_id, 1) for thread_id in since)

    def census(self) -> Iterator[tuple[str, int]]:
        """Newest first. The pages are in the order of creation, in which no thread moves."""
        listed = {thread.thread_id: thread for thread in self._listing("created_at", "asc", PAGE)}
        self._count, self._count_due = len(listed), time.monotonic() + COUNT_SECONDS
        threads = sorted(listed.values(), key=lambda thread: -thread.updated)
        self._running = {name: due for name, due in self._running.items() if name in listed}
        return ((thread_id, 1) for thread_id in self._noted(threads))

    def rows(self, thread_ids: Sequence[str], since: Any) -> Generator[Row, None, None]:
        for thread_id in thread_ids:
            failure = self._failures.get(thread_id)
            if failure and time.monotonic() < failure.until:
                raise failure.error.with_traceback(None)
            try:
                yield from self._rows_of(thread_id, whole=since is None)
            except (ServerError, Damaged) as error:
                if isinstance(error, ServerError):
                    if error.status in (401, 429):
                        raise
                    self._ask(self._search_now, limit=1)  # raises if more than this thread fails
                rest = min(failure.rest * 2, _LONGEST_REST) if failure else _FIRST_REST
                failure = _Failure(Damaged(str(error)), rest, time.monotonic() + rest)
                self._failures[thread_id] = failure
                raise failure.error from None
            self._failures.pop(thread_id, None)

    def _rows_of(self, thread_id: str, *, whole: bool) -> Iterator[Row]:
        try:
            thread = self._ask_of_thread(self._connection.client.threads.get, thread_id)
        except ServerError as error:
            if error.status != 404:
                raise
            self._ask(self._search_now, limit=1)  # a gateway with no server says 404 too
            self._running.pop(thread_id, None)
            if whole:
                return
            raise Diverged from None
        archived = self._source and self._source.threads.with_id(thread_id).first()
        history = ArchivedHistory(archived) if archived else None
        whole |= bool(archived and (archived.deleted_at or not archived.derived_version))
        yield from ThreadReading(
            self._connection, self._ask_of_thread, thread, history, whole=whole
        ).rows()

    def _noted(self, threads: list[_Listed]) -> list[str]:
        """The IDs of those that can have a history. Those that run are followed from here on."""
        for thread in threads:
            if thread.status == "busy":
                self._running.setdefault(thread.thread_id, time.monotonic() + RUNNING_SECONDS)
            else:
                self._running.pop(thread.thread_id, None)
        return [thread.thread_id for thread in threads if thread.has_run]

    def _due(self) -> list[str]:
        """Some of the running threads, and of those that could not be read, in turn."""
        now, running = time.monotonic(), self._running
        due = sorted((name for name in running if running[name] <= now), key=running.__getitem__)
        running.update(dict.fromkeys(due[:AT_ONCE], now + RUNNING_SECONDS))
        failed = [name for name, failure in self._failures.items() if failure.until <= now]
        return list(dict.fromkeys(due[:AT_ONCE] + failed[:AT_ONCE]))

    def _count_differs(self) -> bool:
        """Whether there are more or fewer threads than at the last census. Aegra has no count."""
        if not self._count or time.monotonic() < self._count_due:
            return False
        self._count_due = time.monotonic() + COUNT_SECONDS
        return len(self._ask(self._search_now, limit=2, offset=self._count - 1)) != 1

    def _listing(self, sort_by: str, sort_order: str, limit: int) -> Iterator[_Listed]:
        """Every thread, some of them twice.

        A deletion, or ties in another order, can shift a thread to a page that was read already.
        So pages overlap, and one that shares no thread with those before is read from further up.
        """
        offset, seen, fruitless = 0, set[str](), 0
        while fruitless < _MOST_FRUITLESS:
            order: Json = {"sort_by": sort_by, "sort_order": sort_order}
            limit = min(limit, self._page)
            try:
                page = self._ask(self._search_now, limit=limit, offset=offset, **order)
            except ServerError as error:
                if error.status != 422 or limit <= FIRST_PAGE:
                    raise
                self._page = limit // 2  # Aegra can be given a lower limit
                continue
            names = {thread.thread_id for thread in page}
            if offset and seen.isdisjoint(names):
                offset, fruitless = max(0, offset - limit // 2), fruitless + 1
                continue
            fruitless = fruitless + 1 if names <= seen else 0
            seen |= names
            yield from page
            if len(page) < limit:
                return
            offset, limit = offset + limit - max(1, limit // 10), limit * 5
        raise ServerError(f"{self._connection.server.url} does not page through its threads.")

    def _search_now(self, **options: Any) -> list[_Listed]:
        if not self._info.is_aegra:  # which refuses this, and lists no state anyway
            options["select"] = list(_SELECTED)
        try:
            found: Any = self._connection.client.threads.search(**options)
            return list(map(_Listed.of, found))
        except (ValueError, LookupError, TypeError, AttributeError):
            url = self._connection.server.url
            raise ServerError(f"{url} does not list threads as an Agent Server does.") from None

    def _ask(
        self, request: Callable[..., Any], *args: Any, of_thread: bool = False, **options: Any
    ) -> Any:
        """Make a request, again after a wait while the server is overloaded or failing.

        One thread's own error is tried only once more, since all other threads wait meanwhile.
        """
        for tried, wait in enumerate(WAITS):
            try:
                return request(*args, **options)
            except ServerError as error:
                hopeless = of_thread and tried and error.status == 500
                if not error.is_overload or hopeless or (error.retry_after or 0) > LONGEST_WAIT:
                    raise
                time.sleep(max(wait, error.retry_after or 0))
        return request(*args, **options)

    def _ask_of_thread(self, request: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self._ask(request, *args, of_thread=True, **options)
