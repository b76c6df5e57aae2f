"""Finding a store's two collections on a server, and reading their documents as rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import bson
from pymongo import MongoClient
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import OperationFailure

from timetravel.errors import SourceError
from timetravel.formats.mongodb import CHECKPOINT_KEY, WRITE_KEY, Collections, name_of
from timetravel.formats.rows import LEAVES, CheckpointRow, Encoded, Row, WriteRow, pack
from timetravel.sources.backends.base import Damaged, Gone

Document = dict[str, Any]

_USUAL_DATABASE = "checkpointing_db"
# The second are those of AsyncMongoDBSaver, which the saver's package had until 0.2.
_USUAL_PAIRS = [("checkpoints", "checkpoint_writes"), ("checkpoints_aio", "checkpoint_writes_aio")]
_SYSTEM_DATABASES = {"admin", "config", "local"}
_UNAUTHORIZED = 13
_KEYS = CHECKPOINT_KEY, WRITE_KEY
_LISTED = 3


def locate(client: MongoClient[Document], wanted: Collections, in_url: str) -> Collections:
    """The one store that fits `wanted`, any of whose parts may be empty.

    The saver ignores the database `in_url`, so that is only the first place to look.
    """
    if wanted.database:
        found = _stores_in(client[wanted.database], wanted)
    else:
        found = next(filter(None, _search(client, wanted, in_url)), [])
    if len(found) == 1:
        return found[0]
    how = "Name the store as its schema: DATABASE, or DATABASE/CHECKPOINTS/WRITES."
    if found:
        listed = ", ".join(map(str, found[:_LISTED])) + (", …" if len(found) > _LISTED else "")
        raise SourceError(f"There are several sets of LangGraph checkpoints ({listed}). {how}")
    place = (
        repr(str(wanted).rstrip("/"))
        if wanted.database
        else "the databases that this user may read"
    )
    raise Gone(f"There are no LangGraph checkpoint collections in {place}. {how}")


def _search(
    client: MongoClient[Document], wanted: Collections, in_url: str
) -> Iterator[list[Collections]]:
    """The stores in the URL's database, then in the saver's usual one, then in all the others."""
    readable = client.admin.command("listDatabases", nameOnly=True)["databases"]
    names = {database["name"] for database in readable} - _SYSTEM_DATABASES
    for among in ({in_url}, {_USUAL_DATABASE}, names - {in_url, _USUAL_DATABASE}):
        yield [store for name in sorted(among & names) for store in _offered(client[name], wanted)]


def _offered(database: Database[Document], wanted: Collections) -> list[Collections]:
    try:
        return _stores_in(database, wanted)
    except OperationFailure as error:
        if error.code != _UNAUTHORIZED:
            raise
        return []


def _stores_in(database: Database[Document], wanted: Collections) -> list[Collections]:
    plain = {"type": "collection"}
    names = set(
        database.list_collection_names(filter=plain, nameOnly=True, authorizedCollections=True)
    )
    pairs = [(wanted.checkpoints, wanted.writes)] if wanted.writes else _USUAL_PAIRS
    pairs = [
        (checkpoints, writes)
        for checkpoints, writes in pairs
        if {checkpoints, writes} <= names
        and wanted.checkpoints in ("", checkpoints)
        and (_key_of(database[checkpoints]), _key_of(database[writes])) == _KEYS
    ]
    if not (pairs or wanted.writes):
        keys = {name: _key_of(database[name]) for name in sorted(names) if "system." not in name}
        pairs = [
            (checkpoints, writes)
            for checkpoints in keys
            if keys[checkpoints] == CHECKPOINT_KEY and wanted.checkpoints in ("", checkpoints)
            for writes in keys
            if keys[writes] == WRITE_KEY
        ]
    if len(pairs) > 1:  # a saver that was made and never used leaves empty collections
        pairs = [pair for pair in pairs if database[pair[0]].find_one({}, {"_id": 1})] or pairs
    return [Collections(database.name, *pair) for pair in pairs]


def _key_of(collection: Collection[Document]) -> tuple[str, ...]:
    """What identifies the collection's rows, if they are a saver's."""
    fields = set(collection.find_one({}, dict.fromkeys(WRITE_KEY, 1)) or ())
    if not fields:
        fields = {name for index in collection.list_indexes() for name in index["key"]}
    return next((key for key in (WRITE_KEY, CHECKPOINT_KEY) if fields >= set(key)), ())


def checkpoint_row(document: Document) -> Row:
    parent_id = document.get("parent_checkpoint_id")
    return CheckpointRow(
        *_place(document),
        str(parent_id) if parent_id else None,
        _encoded(document, "checkpoint"),
        _metadata(document.get("metadata")),
    )


def write_row(document: Document) -> Row:
    if not isinstance(idx := document.get("idx"), int):
        raise Damaged("One of its writes has no number.")
    return WriteRow(
        *_place(document),
        _text(document, "task_id"),
        int(idx),
        str(document.get("task_path") or ""),
        _text(document, "channel"),
        _encoded(document, "value"),
    )


def _place(document: Document) -> tuple[str, str, str]:
    ns = _text(document, "checkpoint_ns") if document.get("checkpoint_ns") else ""
    return name_of(document["thread_id"]), ns, _text(document, "checkpoint_id")


def _text(document: Document, field: str) -> str:
    if not isinstance(text := document.get(field), str):
        raise Damaged(f"One of its documents has no text in {field}.")
    return text


def _encoded(document: Document, field: str) -> Encoded:
    codec, data = document.get("type"), document.get(field)
    if isinstance(codec, str) and isinstance(data, bytes):
        return Encoded(codec, bytes(data))
    return _foreign({"type": codec, field: data})


def _metadata(stored: Any) -> Encoded:
    """The saver encodes each value by itself. That of LangGraph.js encodes them all as one."""
    if isinstance(stored, bytes):
        return Encoded("json", bytes(stored))
    try:
        return Encoded(LEAVES, pack(stored or {}))
    except (TypeError, ValueError, OverflowError):
        return _foreign({"metadata": stored})


def _foreign(fields: Mapping[str, Any]) -> Encoded:
    """What no saver writes, in a codec that is kept and labelled as unknown."""
    return Encoded("bson", bson.encode(fields))
