"""Pairing a store with the Agent Server or Aegra that writes to it, as one source.

The store is read, since it has every user's threads as they are stored. The server is asked for
every change. A copy of the store has the same threads, so the proof that the two belong together is
a checkpoint that the server writes now, on a scratch thread, and that the store then has.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from timetravel import conf
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.served import scratch_id
from timetravel.models import Source

from .agent_servers.connection import Connection, Server, ServerError
from .backends import open_source, parse_address
from .backends.base import Store

_SAMPLE = 10
# How long a replica may take to show the proof.
_WAITS = (0.0, 0.1, 0.4, 1.5)


def source_served_by(url: str) -> Source | None:
    """The source that has this server, as its store or beside that."""
    place = parse_address(url).backend.place
    paired = Source.objects.exclude(server_url="")
    return next((source for source in paired if place(source.server_url) == place(url)), None)


def is_read_by_api(source: Source) -> bool:
    return bool(source.server_url) and source.address == source.server_url


def require_pairable(source: Source) -> None:
    if is_read_by_api(source) or not source.capabilities.live:
        raise Invalid(f"{source} has no store that a server could write to.", field="server")
    if source.hand_over:
        raise Conflict(
            f"{source} hands its decisions over, which would pass its server by. Turn that off."
        )


def require_same(source: Source | None, store: Store | None, server: Server) -> None:
    """Raise unless the server writes to the store or, with no store, to the source itself."""
    with server.connect() as connection:
        connection.info  # noqa: B018, raises unless it is such a server
        if not _is_proved(source, store, connection):
            raise Conflict(
                f"{server.url} does not write to this store, as far as can be proved, so they were "
                "not paired. The store may be a copy, or another server's."
            )


def _is_proved(source: Source | None, store: Store | None, connection: Connection) -> bool:
    if store and not (conf.read_only() or (source and source.read_only)):
        with _written_now(connection) as thread_id:
            if thread_id:
                return _comes_to_have(store, thread_id)
    # Where nothing can be written, a shared thread must do. Each decision compares the heads again.
    return _shares_threads(source, store, connection)


@contextmanager
def _written_now(connection: Connection) -> Iterator[str]:
    """The ID of a scratch thread with one checkpoint, or nothing if the server allows none."""
    client: Any = connection.client
    thread_id, written = scratch_id(secrets.token_hex(16)), False
    try:
        with suppress(ServerError):
            assistants = client.assistants.search(limit=_SAMPLE)
            client.threads.create(thread_id=thread_id)
            for graph in dict.fromkeys(assistant["graph_id"] for assistant in assistants):
                with suppress(ServerError):  # a factory may need a user's config
                    client.threads.update(thread_id, metadata={"graph_id": graph})
                    body = {"values": None, "as_node": "__end__"}
                    written = bool(client.http.post(f"/threads/{thread_id}/state", json=body))
                    break
        yield thread_id if written else ""
    finally:
        with suppress(ServerError):
            client.threads.delete(thread_id)


def _comes_to_have(store: Store, thread_id: str) -> bool:
    for wait in _WAITS:
        time.sleep(wait)
        if _has(store, [thread_id]):
            return True
    return False


def _has(store: Store, thread_ids: list[str]) -> bool:
    with closing(store.rows(thread_ids, None)) as rows:
        return bool(thread_ids) and next(rows, None) is not None


def _shares_threads(source: Source | None, store: Store | None, connection: Connection) -> bool:
    """Whether the head of one of the server's newest threads is in the store, or in the source."""
    client: Any = connection.client
    for thread in client.threads.search(limit=_SAMPLE, sort_by="updated_at", sort_order="desc"):
        name = str(thread["thread_id"])
        archived = source and source.threads.with_id(name).first()
        if not (_has(store, [name]) if store else archived):
            continue
        head = (client.threads.get_state(name).get("checkpoint") or {}).get("checkpoint_id")
        if store:
            with closing(store.rows([name], None)) as rows:
                if any(row.checkpoint_id == head for row in rows):
                    return True
        elif archived and archived.checkpoint_set.filter(checkpoint_id=head or "").exists():
            return True
    return False


@contextmanager
def store_of(source: Source) -> Iterator[Store | None]:
    """A source's open store, or None for one that is written to the archive."""
    if source.capabilities.synced:
        with open_source(source) as store:
            yield store
    else:
        yield None


def source_written_by(server: Server) -> Source | None:
    """The source with no server yet, if any, whose store this server is proved to write to.

    Nothing is written to a server unless some store looks like its own.
    """
    unpaired = Source.objects.filter(server_url="", hand_over=False).order_by("read_only", "pk")
    with server.connect() as connection:
        for source in (source for source in unpaired if source.capabilities.live):
            with suppress(TimetravelError), store_of(source) as store:
                likely = (store and store.owner) or _shares_threads(source, store, connection)
                if likely and _is_proved(source, store, connection):
                    return source
    return None


def api_source_of(store: Store) -> tuple[Source | None, bool]:
    """The source that reads this store's threads through a server, and whether that is proved.

    Unproved, the store is a copy, or the server cannot be reached.
    """
    unproved = None
    for source in filter(is_read_by_api, Source.objects.exclude(server_url="")):
        newest = source.threads.filter(deleted_at=None).order_by("-updated_at")
        shared = _has(store, list(newest.values_list("thread_id", flat=True)[:_SAMPLE]))
        if shared or store.owner:
            with suppress(TimetravelError), Server.of(source).connect() as connection:
                if _is_proved(source, store, connection):
                    return source, True
        unproved = unproved or (source if shared else None)
    return unproved, False
