"""The archive's stored format: how a row becomes a recipe and items, and a row again.

A checkpoint's recipe is `[body, metadata, {channel: blob}]` and a write's is its value, where each
value is `[codec, parts]` (see `formats.spans`). Recipes are msgpack. Recipes and items are
stored as `compressing` says.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import msgpack

from timetravel.formats.rows import CheckpointRow, Encoded, WriteRow, pack
from timetravel.formats.spans import Joiner, MapEntry, Part, Splitter
from timetravel.models import Checkpoint, Item, Revision, Thread, Write

from . import sql
from .compressing import compress, expand

_FETCH_SIZE = 5000


def _unpack(stored: bytes | memoryview) -> Any:
    return msgpack.unpackb(expand(stored), unicode_errors="surrogatepass")


def checkpoint_recipe(
    row: CheckpointRow, splitter: Splitter, channels: list[MapEntry] | None = None
) -> bytes:
    blobs = {
        name: [blob.codec, splitter.value(blob, name)] for name, blob in sorted(row.blobs.items())
    }
    metadata = [row.metadata.codec, [row.metadata.data]]
    body = [row.body.codec, splitter.checkpoint(row.body, channels)]
    return compress(pack([body, metadata, blobs]))


def write_recipe(row: WriteRow, splitter: Splitter) -> bytes:
    return compress(pack([row.value.codec, splitter.value(row.value, ("write", row.channel))]))


def metadata_in(recipe: bytes | memoryview) -> Encoded:
    """A checkpoint's metadata, which takes no items to rebuild."""
    codec, (data,) = _unpack(recipe)[1]
    return Encoded(codec, data)


def items_of(thread: Thread) -> Any:
    first, end = Item.key_of(thread.pk, 0), Item.key_of(thread.pk + 1, 0)
    return Item.objects.filter(id__gte=first, id__lt=end)


def splitter_for(thread: Thread) -> Splitter:
    """A splitter that knows the thread's items. Hold its lock: new ones take its next numbers."""
    base = Item.key_of(thread.pk, 0)
    statement = "SELECT digest, id FROM timetravel_item WHERE id >= %s AND id < %s"
    stored = sql.query(statement, [base, base + thread.item_count]) if thread.item_count else ()
    return Splitter({bytes(digest): key - base for digest, key in stored}, thread.item_count)


def _fetch_items(base: int, numbers: set[int]) -> dict[int, bytes]:
    found, keys = {}, (base + number for number in numbers)
    while page := list(islice(keys, _FETCH_SIZE)):
        statement = f"SELECT id, data FROM timetravel_item WHERE id IN {sql.marks(page)}"
        for key, data in sql.query(statement, page):
            found[key - base] = expand(data)
    return found


class Rebuilder:
    """Turns one thread's archived rows back into the bytes that the source held."""

    def __init__(self, thread: Thread) -> None:
        self._thread_id = thread.thread_id
        self._base = Item.key_of(thread.pk, 0)
        self._fetch = partial(_fetch_items, self._base)  # a method would make a reference cycle
        self._joiner = Joiner(self._fetch)

    def _value(self, value: list[Any]) -> Encoded:
        return Encoded(value[0], self._joiner.join(value[1]))

    def items_used(self, rows: Iterable[Checkpoint | Write | Revision]) -> set[int]:
        """The keys of the items that these rows are made of."""
        used: set[int] = set()

        def fetch(numbers: set[int]) -> dict[int, bytes]:
            used.update(self._base + number for number in numbers)
            return self._fetch(numbers)

        joiner = Joiner(fetch)
        for row in rows:
            recipe = _unpack(row.stored)
            of_write = isinstance(recipe[0], str)  # a revision may be of either kind
            values = [recipe] if of_write else [recipe[0], *recipe[2].values()]
            joiner.load(_parts(values))
        return used

    def checkpoint(self, stored: Checkpoint) -> CheckpointRow:
        body, metadata, blobs = _unpack(stored.stored)
        self._joiner.load(_parts([body, metadata, *blobs.values()]))
        return CheckpointRow(
            self._thread_id,
            stored.ns,
            stored.checkpoint_id,
            stored.parent_id or None,
            self._value(body),
            self._value(metadata),
            {name: self._value(blob) for name, blob in blobs.items()},
        )

    def values(self, recipes: Iterable[bytes | memoryview]) -> Iterator[Encoded]:
        """The values of writes. Their items are fetched together, and each is joined on demand."""
        values = list(map(_unpack, recipes))
        self._joiner.load(_parts(values))
        return map(self._value, values)

    def writes(self, stored: list[Write]) -> list[WriteRow]:
        values = self.values(write.stored for write in stored)
        return [
            WriteRow(self._thread_id, *w.key, w.task_id, w.idx, w.task_path, w.channel, value)
            for w, value in zip(stored, values, strict=True)
        ]


def _parts(values: list[list[Any]]) -> Iterator[Part]:
    for _, parts in values:
        yield from parts
