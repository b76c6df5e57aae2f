"""LangGraph's MongoDB saver, in whichever version the application has, on its collections."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.mongodb import MongoDBSaver, utils
from langgraph.checkpoint.serde.base import SerializerProtocol
from pymongo import MongoClient, WriteConcern
from pymongo.errors import (
    BulkWriteError,
    ConnectionFailure,
    DuplicateKeyError,
    OperationFailure,
    PyMongoError,
)

from timetravel.errors import SourceError
from timetravel.formats.channels import CLAIM, RUN_TAG
from timetravel.formats.mongodb import (
    CREATED_AT,
    WRITE_KEY,
    Collections,
    Url,
    has_unique_index,
    stored_as,
)
from timetravel.runner.checkpoints import Writes

from .stores import Confirm

T = TypeVar("T")

# A store claim or a node's result that a failover could undo would let the node run again.
_DURABLE = WriteConcern("majority", wtimeout=30_000)
_UNAUTHORIZED, _DUPLICATE = 13, 11000
# Until 0.2.1, the saver kept each value of the metadata as JSON. Since then, with its type.
_KEEPS_JSON = hasattr(utils, "serde") and isinstance(utils.dumps_metadata(0), bytes)  # type: ignore[call-arg, arg-type]
_DELETED_AT_ONCE = 10_000


class _Saver(MongoDBSaver):
    """A saver that creates no index, and tries a call again if its reply was lost.

    Its async methods are its own, since the stock saver has had them only since 0.2.
    """

    def __init__(
        self, client: MongoClient[Any], url: Url, place: Collections, serde: SerializerProtocol
    ) -> None:
        BaseCheckpointSaver.__init__(self, serde=serde)
        self.url = url
        self.client, self.db = client, client.get_database(place.database, write_concern=_DURABLE)
        self.checkpoint_collection = self.db[place.checkpoints]
        self.writes_collection = self.db[place.writes]
        self.ttl = None
        self._followed: set[str] = set()

    def _follow(self, config: RunnableConfig) -> None:
        """Write as the application wrote this thread, or raise if this version cannot."""
        if (thread_id := config["configurable"]["thread_id"]) in self._followed:
            return
        head = self.checkpoint_collection.find_one(
            {"thread_id": thread_id, "checkpoint_ns": ""},
            {CREATED_AT: 1, "metadata.step": 1},
            sort=[("checkpoint_id", -1)],
        )
        if head is None:
            return
        step = head.get("metadata", {}).get("step")
        if step is not None and isinstance(step, bytes) != _KEEPS_JSON:
            raise SourceError(
                f"The thread was saved by {'a newer' if _KEEPS_JSON else 'an older'} "
                "langgraph-checkpoint-mongodb, which keeps metadata in another form. Give the "
                "interpreter of the application that writes this store, with --python."
            )
        # The saver only asks whether there is one. The collection's index has the duration.
        self.ttl = 1 if CREATED_AT in head else None
        self._followed.add(thread_id)

    async def _call(self, call: Callable[..., T], config: RunnableConfig, *arguments: Any) -> T:
        """Every call can be repeated, and a lost write would make a finished node run again."""

        def once() -> T:
            self._follow(config)
            return call(config, *arguments)

        try:
            return await asyncio.to_thread(once)
        except PyMongoError as error:
            if not (isinstance(error, ConnectionFailure) or _is_duplicate(error)):
                raise
        return await asyncio.to_thread(once)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._call(self.get_tuple, config)

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        assert config, "a run lists only its own thread"
        for saved in await self._call(lambda of: list(self.list(of, **options)), config):
            yield saved

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        # The saver's 0.1 keeps none of the config's metadata, and this says whose run it was.
        if tag := config.get("metadata", {}).get(RUN_TAG):
            metadata = cast(CheckpointMetadata, {RUN_TAG: tag, **metadata})
        return await self._call(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        if not writes:  # the driver refuses an empty batch
            return
        try:
            await self._call(self.put_writes, config, writes, task_id, task_path)
        except PyMongoError as error:
            # With a `ttl`, savers until 0.2.0 never find a row again. The first claim stands.
            if not (_is_duplicate(error) and writes[0][0] == CLAIM):
                raise


def _is_duplicate(error: PyMongoError) -> bool:
    """Whether an upsert lost the race to insert its row, which the unique index then refused."""
    if isinstance(error, BulkWriteError):
        return any(failed["code"] == _DUPLICATE for failed in error.details["writeErrors"])
    return isinstance(error, DuplicateKeyError)


@contextmanager
def _errors(what: str, url: Url) -> Iterator[None]:
    try:
        yield
    except (PyMongoError, ValueError, OSError) as error:
        if isinstance(error, OperationFailure) and error.code == _UNAUTHORIZED:
            raise SourceError(
                f"{what}: its user may not write. Give it the role readWrite on the store's "
                "database, or use the application's user."
            ) from None
        raise SourceError(f"{what}: {url.reason(error)}.") from None


@asynccontextmanager
async def open_saver(address: str, schema: str, serde: SerializerProtocol) -> AsyncIterator[_Saver]:
    url, what = Url.read(address), "Cannot use the MongoDB store"
    with _errors(what, url), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the driver's warnings quote the URL's options
        client: MongoClient[Any] = MongoClient(address, **url.client_options)
    try:
        saver = _Saver(client, url, Collections.read(schema), serde)
        with _errors(what, url):
            await asyncio.to_thread(_require_writable, saver)
        yield saver
    finally:
        client.close()


def _require_writable(saver: _Saver) -> None:
    if not saver.db.command("hello")["isWritablePrimary"]:
        raise SourceError("The MongoDB server is a secondary: give the replica set's address.")
    for collection in (saver.checkpoint_collection, saver.writes_collection):
        # To explain a write takes the same rights as to make it.
        upsert = {"q": {"_id": None}, "u": {"$set": {"type": ""}}, "upsert": True}
        write = {"update": collection.name, "updates": [upsert]}
        saver.db.command("explain", write, verbosity="queryPlanner")
    if not has_unique_index(saver.writes_collection.list_indexes(), WRITE_KEY):
        raise SourceError(
            f"{saver.writes_collection.full_name} has no unique index on {', '.join(WRITE_KEY)}, "
            "so two parties could both resume a run. Create it, as a current MongoDBSaver does."
        )


async def trim(saver: _Saver, thread_id: str, whole: bool, confirm: Confirm) -> None:
    """Delete only the rows that `confirm` could see, since no lock keeps the application out.

    The oldest go first. If this is cut off, no earlier pause has become the thread's head.
    """
    assert whole, "MongoDBSaver can only delete"
    collections = saver.checkpoint_collection, saver.writes_collection
    ours = {"thread_id": {"$in": stored_as(thread_id)}}

    def listed() -> list[list[Any]]:
        found = (each.find(ours, {"_id": 1}, sort=[("checkpoint_id", 1)]) for each in collections)
        return [[document["_id"] for document in documents] for documents in found]

    def delete(doomed: list[list[Any]]) -> None:
        for collection, ids in zip(collections, doomed, strict=True):
            for start in range(0, len(ids), _DELETED_AT_ONCE):
                collection.delete_many({"_id": {"$in": ids[start : start + _DELETED_AT_ONCE]}})

    with _errors("Cannot delete from the store", saver.url):
        doomed = await asyncio.to_thread(listed)
        await confirm()
        await asyncio.to_thread(delete, doomed)
