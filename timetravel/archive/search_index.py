"""Making new checkpoints and writes findable: their text, keys, nodes, tools and errors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from django.db import transaction

from timetravel.accounts.masking import masks_for
from timetravel.formats import channels, story
from timetravel.formats.chat import is_chat
from timetravel.formats.decoder import decode
from timetravel.formats.history import is_entrypoint_call
from timetravel.formats.messages import as_message
from timetravel.formats.outline import Contents, Outline, changed_fields
from timetravel.formats.rows import Key, WriteRow
from timetravel.formats.secrets import is_secret_name
from timetravel.formats.tasks import Kind, Task, read_interrupts
from timetravel.formats.texts import (
    at_path,
    error_signature,
    field_of,
    new_value,
    searchable,
    texts_of,
)
from timetravel.formats.values import MASK, plain, unwrap
from timetravel.formats.words import passages_of
from timetravel.models import FormerKey, MaskStamp, Note, Tag, Thread
from timetravel.models.fields import Locked

from . import fulltext, sql, stories
from .business_keys import is_withheld
from .derived import MAX_KEYS, dropped_input, has_grown
from .history import ArchivedHistory
from .mask_versions import stamp_of
from .sql import Columns
from .write_cache import Tail

T = TypeVar("T")

_PAGE = 500
MAX_KEY_CHARS = 200
# The kind of tag that has only a masked key's digests: search ignores it, and erasure finds it.
MASKED_KEY = "masked"
# The place of a note's passages.
NOTE = "a note"


class Indexer:
    """Gathers for many threads, and saves once. Whatever a thread repeats is indexed once."""

    def __init__(self) -> None:
        self._passages: list[Columns] = []
        self._tags: list[Columns] = []
        self._stamps: list[Columns] = []
        self._rules: dict[int, int] = {}

    def add(
        self, history: ArchivedHistory, outlines: Iterable[Outline], writes: Iterable[WriteRow]
    ) -> None:
        reader, thread = _ThreadReader(history), history.thread
        for outline in sorted(outlines, key=lambda outline: outline.key.checkpoint_id):
            reader.read_checkpoint(outline)
        for write in writes:
            reader.read_write(write)
        tail = history if isinstance(history, Tail) else None
        indexed = tail.indexed if tail else set()
        if not (tail and tail.knows_index):
            indexed.update(("passage", digest) for digest in _held(thread, list(reader.passages)))

        def unseen(kind: str, found: dict[int, T]) -> list[T]:
            new = [row for digest, row in found.items() if (kind, digest) not in indexed]
            indexed.update((kind, digest) for digest in found)
            return new

        if thread.source_id not in self._rules:
            self._rules[thread.source_id] = stamp_of(thread.source)
        rules = self._rules[thread.source_id]
        self._passages += fulltext.rows_of(unseen("passage", reader.passages))
        self._tags += unseen("tag", reader.tags)
        self._stamps += unseen("stamp", {rules: {"thread_id": thread.pk, "rules": rules}})

    def add_former_keys(self, history: ArchivedHistory) -> None:
        """Add the business keys that no archived checkpoint carries."""
        reader, thread = _ThreadReader(history), history.thread
        for name, value in thread.former_keys.order_by("-pk").values_list("name", "value"):
            if reader.read_key(Key("", thread.head_id), name, value):
                thread.keys = {name: value} | thread.keys
        self._tags += reader.tags.values()

    @property
    def rows(self) -> list[Columns]:
        """All that `save` is going to insert."""
        return [*self._passages, *self._tags, *self._stamps]

    def save(self) -> None:
        fulltext.add_rows(self._passages)
        sql.insert(Tag, self._tags, ignore_conflicts=True)
        sql.insert(MaskStamp, self._stamps, ignore_conflicts=True)
        self._passages, self._tags, self._stamps = [], [], []


def add_outside_keys(
    histories: list[ArchivedHistory], keys: Mapping[str, Mapping[str, Any]]
) -> None:
    """Add business keys that a server keeps beside threads' checkpoints. Hold the threads' locks.

    A thread that gains one is left to have its status worked out again.
    """
    kept = FormerKey.objects.filter(thread__in=[history.thread for history in histories])
    known, new, tags = set(kept.values_list("thread_id", "digest")), [], []
    for history in histories:
        reader, thread = _ThreadReader(history), history.thread
        for name, value in list(keys.get(thread.thread_id, {}).items())[:MAX_KEYS]:
            readable = reader.read_key(Key("", thread.head_id), name, value)
            if readable and str(thread.keys.get(name)) != str(value):
                thread.keys, thread.derived_version = thread.keys | {name: value}, 0
        for digest, tag in reader.tags.items():
            if (thread.pk, digest) not in known:
                tags.append(tag)
                name, value = tag["name"], tag["value"]
                new.append(FormerKey(thread=thread, name=name, value=value, digest=digest))
    FormerKey.objects.bulk_create(new)
    sql.insert(Tag, tags, ignore_conflicts=True)


def _held(thread: Thread, digests: list[int]) -> Iterator[int]:
    for start in range(0, len(digests), _PAGE):
        page = digests[start : start + _PAGE]
        where = f"WHERE thread_id = %s AND digest IN {sql.marks(page)}"
        found = sql.query(f"SELECT digest FROM timetravel_passage {where}", [thread.pk, *page])
        yield from (digest for (digest,) in found)


def forget(thread: Thread) -> None:
    fulltext.remove(thread.passage_set.all())
    thread.tags.all().delete()
    MaskStamp.objects.filter(thread=thread).delete()


@transaction.atomic(savepoint=False)
def index_again(history: ArchivedHistory) -> None:
    thread, indexer = history.thread, Indexer()
    forget(thread)
    keys = list(thread.checkpoint_set.order_by("checkpoint_id").values_list("pk", flat=True))
    for start in range(0, len(keys), _PAGE):
        page = list(thread.checkpoint_set.filter(pk__in=keys[start : start + _PAGE]))
        history.preload(page)
        outlines = filter(None, (history.outline(checkpoint.key) for checkpoint in page))
        indexer.add(history, outlines, [w for found in page for w in history.writes(found.key)])
        indexer.save()
    indexer.add_former_keys(history)
    indexer.save()
    index_notes(thread, thread.notes.all())


def index_notes(thread: Thread, notes: Iterable[Note]) -> None:
    """Make a locked thread's notes findable by what they say, and no longer by what they said."""
    for note in notes:
        # In place of their text's, so that the same words in the thread itself are indexed too.
        digest = fulltext.digest_of(f"\0note {note.pk}")
        fulltext.remove(thread.passage_set.filter(digest=digest))
        if not note.text or isinstance(note.text, Locked) or not _may_read(thread):
            continue
        is_stored = thread.checkpoint_set.filter(**note.key._asdict()).exists()
        key = note.key if is_stored else Key("", "")
        place = {"thread_id": thread.pk, **key._asdict(), "place": NOTE}
        texts = passages_of(masks_for(thread.source).text(note.text))
        rows = fulltext.rows_of((place, text) for text in texts)
        fulltext.add_rows([row | {"digest": digest} for row in rows])
        stamp = {"thread_id": thread.pk, "rules": stamp_of(thread.source)}
        sql.insert(MaskStamp, [stamp], ignore_conflicts=True)


def _may_read(thread: Thread) -> bool:
    """The index is not encrypted, so it gets only what the store itself keeps in clear."""
    return not thread.encrypted or thread.source.index_encrypted


class _ThreadReader:
    def __init__(self, history: ArchivedHistory) -> None:
        self.history, self.thread = history, history.thread
        self.may_read = _may_read(self.thread)
        self.masks = masks_for(self.thread.source)
        self.passages: dict[int, tuple[Columns, str]] = {}
        self.tags: dict[int, Columns] = {}

    def read_checkpoint(self, outline: Outline) -> None:
        history, key = self.history, outline.key
        parent = history.outline(outline.parent)
        if parent is None or outline.given != parent.given:
            for name, value in sorted(outline.given.items())[:MAX_KEYS]:
                self.read_key(key, name, value, withheld=is_withheld(self.thread, outline, name))
        for node in history.next_nodes(key):
            if node != channels.START and node not in outline.seen:
                self._tag(key, Tag.Kind.NODE, channels.graph_path(key.ns), node)
        if parent:
            self._read_findings(outline, parent)
        self._read_tools(outline)
        if not self.may_read or outline.problem:
            return
        self._read_entrypoint(outline, parent)
        if not (changed := changed_fields(parent, outline)):
            return
        earlier = history.contents(parent.key) if parent else None
        contents = history.contents(key)
        assert contents is not None
        for name in changed:
            for value in self._gained(outline, name, contents, earlier):
                self._text(key, name, self.masks.value(searchable(value), (name,)))
        for path in self.thread.source.key_paths:
            name, *inner = path.split(".")
            if name in changed and name in outline.fields:
                value = plain(at_path(field_of(contents, name), inner))
                if self.read_key(key, path, value) and not key.ns:
                    self.thread.keys = self.thread.keys | {path: value}

    def _read_entrypoint(self, outline: Outline, parent: Outline | None) -> None:
        """Index what a functional-API call is given and what it saves, which are in no field."""
        key, history = outline.key, self.history
        if outline.fields.keys() - {"__end__"} or (contents := history.contents(key)) is None:
            return
        path: tuple[str, ...]
        if is_entrypoint_call(history, key):
            place, path, value = "input", (), contents.value(channels.START)
        elif channels.SAVED in contents.names:
            earlier = history.contents(parent.key) if parent else None
            place, path = "saved", (channels.SAVED,)
            value = new_value(contents, earlier, channels.SAVED)
        else:
            return
        if isinstance(fields := unwrap(value), dict) and not as_message(fields):
            parts = {name: searchable(part) for name, part in fields.items()}
            shown = self.masks.value(parts, path)
            for part in shown.values() if isinstance(shown, dict) else ():
                self._text(key, place, part)
        else:
            inner = (*path, "messages") if is_chat(value) or as_message(value) else path
            self._text(key, place, self.masks.value(searchable(value), inner))

    def _read_findings(self, outline: Outline, parent: Outline) -> None:
        if has_grown(parent.size, outline.size):
            self._tag(outline.key, Tag.Kind.FINDING, "", "growth")
        is_input = channels.START in parent.triggers and not parent.key.ns
        if is_input and dropped_input(self.history, parent, self.history.tasks(parent.key)):
            self._tag(parent.key, Tag.Kind.FINDING, "", "dropped_input")

    def _read_tools(self, outline: Outline) -> None:
        if not self.may_read:
            return
        key, told = outline.key, stories.read_story(self.history, outline)
        for tool in sorted({*told.tools, *told.failures} - {"", MASK}):
            self._tag(key, Tag.Kind.TOOL, "", tool)
            if tool in told.failures:
                self._tag(key, Tag.Kind.FAILED_TOOL, "", tool)
        for line in told.lines:
            if line.kind == story.FAILED:
                self._tag(key, Tag.Kind.ERROR, line.name, line.signature)

    def _gained(
        self, outline: Outline, name: str, contents: Contents, earlier: Contents | None
    ) -> Iterator[Any]:
        if name in outline.deltas and outline.parent:
            writes = self.history.writes(outline.parent)
            yield from (decode(write.value) for write in writes if write.channel == name)
        elif name in contents.names:
            yield new_value(contents, earlier, name)
        elif name in outline.fields:
            yield field_of(contents, name)

    def read_write(self, write: WriteRow) -> None:
        if write.channel == channels.ERROR:
            if story.error_line(Task(None, Kind.UNKNOWN, "", writes=[write]), self.masks):
                self._tag(write.key, Tag.Kind.FINDING, "", "error")
            if outline := self.history.outline(write.key):
                self._read_tools(outline)
        if not self.may_read:
            return
        if write.channel == channels.ERROR:
            if (raised := Task(None, Kind.UNKNOWN, "", writes=[write]).error) is None:
                return
            error = self.masks.text(raised)
            self._text(write.key, "error", error)
            self._tag(write.key, Tag.Kind.ERROR, "", error_signature(error))
        elif write.channel == channels.INTERRUPT:
            for interrupt in read_interrupts(write.value):
                self._text(write.key, "question", self.masks.value(interrupt.value))
        elif write.channel == channels.RESUME:
            self._text(write.key, "answer", self.masks.value(decode(write.value)))

    def _text(self, key: Key, place: str, value: Any) -> None:
        for whole in texts_of(value):
            for text in passages_of(whole):
                if text.strip() and (digest := fulltext.digest_of(text)) not in self.passages:
                    self.passages[digest] = self._at(key) | {"place": place}, text

    def read_key(self, key: Key, name: str, value: Any, *, withheld: bool = False) -> bool:
        """True if it is a business key that can be shown and searched for."""
        if not (isinstance(value, str | int | float) and 0 < len(str(value)) <= MAX_KEY_CHARS):
            return False
        shown = MASK if withheld else self.masks.value(value, tuple(name.split(".")))
        readable = MASK not in str(shown)
        if readable or not (is_secret_name(name) or value == MASK):
            tag = self._tag(key, Tag.Kind.KEY, name, value)
            if not readable:
                tag.update(kind=MASKED_KEY, value="")
        return readable

    def _tag(self, key: Key, kind: str, name: str, value: Any) -> Columns:
        digest = Tag.digest_of(kind, name, value)
        if digest not in self.tags:
            self.tags[digest] = {
                **self._at(key),
                "kind": str(kind),
                "name": name,
                "value": str(value),
                "digest": digest,
                "value_digest": Tag.digest_of(kind, "", value),
            }
        return self.tags[digest]

    def _at(self, key: Key) -> Columns:
        return {"thread_id": self.thread.pk, "ns": key.ns, "checkpoint_id": key.checkpoint_id}
