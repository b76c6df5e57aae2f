"""The one search box: threads by ID, checkpoint ID, business key, or a phrase."""

import datetime as dt
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from django.db.models import Exists, Min, OuterRef, Q, QuerySet

from timetravel.archive import fulltext, queries
from timetravel.archive.catalog import METADATA_NAMES, Catalog, level_of
from timetravel.archive.stamps import Outdated
from timetravel.archive.steps import steps_of
from timetravel.audit.actors import Actor
from timetravel.errors import Invalid
from timetravel.formats.rows import Key
from timetravel.formats.words import excerpt, words_of
from timetravel.logs.linking import lines_of, link_lines, threads_of
from timetravel.models import Complaint, Graph, LogLine, Passage, Tag, Thread

MAX_QUERY_CHARS = 2000
_NAMED = re.compile(r"\s*([\w.-]+)\s*[=:]\s*(.+)", re.S)
_ID = re.compile(r"\w+(?:-\w+)*", re.ASCII)
_PUNCTUATION = " \t\r\n\"'`.,;:!?()[]<>#\u201c\u201d\u2018\u2019\u00a0\u200b\ufeff"


@dataclass(frozen=True, slots=True)
class Hit:
    """Where a thread matched."""

    key: Key | None
    place: str
    excerpt: tuple[str, str, str]
    phrase: bool = True


def _key_tags(text: str) -> Q:
    """A business key's value, alone or as `name=value`."""
    values = {text, text.strip(_PUNCTUATION)}
    found = Q(value_digest__in=[Tag.key_digest("", value) for value in values])
    if named := _NAMED.fullmatch(text):
        found |= Q(digest=Tag.key_digest(named[1], named[2].strip(_PUNCTUATION)))
    return found & Q(kind=Tag.Kind.KEY)


def _tagged(which: Q) -> Q:
    return Q(pk__in=Tag.objects.filter(which).values("thread_id"))


@dataclass(frozen=True, slots=True)
class _Reading:
    """One way to understand what was typed."""

    threads: Q
    keys: Q
    passages: QuerySet[Passage]


class Search:
    """It tries the exact reading first, and looser ones only while nothing is found."""

    def __init__(self, text: str, actor: Actor | None = None) -> None:
        """What the actor cannot see has no bearing on which reading is chosen."""
        if len(text) > MAX_QUERY_CHARS:
            raise Invalid(f"A search is limited to {MAX_QUERY_CHARS:,} characters.", field="q")
        self.text, self.words = text, words_of(text)
        self._actor, self._outdated = actor, Outdated()

    def _passages(self, *, prefix: bool) -> QuerySet[Passage]:
        found = fulltext.matching(self.words, prefix=prefix).filter(self._outdated.rest)
        return found.filter(line=None) if self._outdated.logs else found

    def _readings(self) -> Iterator[_Reading]:
        keys = _key_tags(self.text) & self._outdated.rest
        for prefix in (False, True):
            passages = self._passages(prefix=prefix)
            threads = _tagged(keys) | queries.with_id(self.text) | _having(passages)
            threads |= _complained_of(self.text.strip(_PUNCTUATION))
            yield _Reading(threads, keys, passages)
        # A whole complaint was pasted, and one of its words is an order number or a thread ID.
        words = {*(word.strip(_PUNCTUATION) for word in self.text.split()), *_ID.findall(self.text)}
        ids = [word for word in words if len(word) > 3 and re.search(r"\d", word)]
        keys = Q(value_digest__in=[Tag.key_digest("", word) for word in ids]) & self._outdated.rest
        keys &= Q(kind=Tag.Kind.KEY)
        threads = _tagged(keys) | Q(digest__in=list(map(Thread.digest_of, ids)))
        yield _Reading(threads, keys, Passage.objects.none())

    @cached_property
    def _reading(self) -> _Reading:
        for reading in self._readings():
            if queries.listed_threads(self._actor).filter(reading.threads).exists():
                break
        return reading

    def hits(self, threads: Sequence[Thread]) -> dict[int, Hit]:
        """The first match within each thread. One that matched by its own ID has none."""
        reading, found = self._reading, {}
        firsts = (
            reading.passages.filter(thread__in=threads).values("thread").annotate(first=Min("pk"))
        )
        for passage in Passage.objects.filter(pk__in=[row["first"] for row in firsts]):
            found[passage.thread_id or 0] = self._hit(passage)
        for tag in Tag.objects.filter(reading.keys, thread__in=threads).order_by("-pk"):
            key = Key(tag.ns, tag.checkpoint_id)
            found[tag.thread_id] = Hit(key, tag.name, ("", tag.value, ""), phrase=False)
        for checkpoint in queries.checkpoints_with_id(self.text).filter(thread__in=threads):
            shown = "", checkpoint.checkpoint_id, ""
            found[checkpoint.thread_id] = Hit(checkpoint.key, "checkpoint", shown, phrase=False)
        rest = [thread for thread in threads if thread.pk not in found]
        for thread in rest if rest and reading.passages.exclude(line=None).exists() else ():
            found.update((thread.pk, hit) for hit in self._log_hits(thread, reading.passages, 1))
        return found

    def within(self, thread: Thread, limit: int = 30) -> list[Hit]:
        """Each place in one thread where the phrase first appears, oldest first."""
        for prefix in (False, True):
            passages = self._passages(prefix=prefix)
            own = passages.filter(thread=thread).order_by("checkpoint_id", "pk")[:limit]
            if hits := [*map(self._hit, own), *self._log_hits(thread, passages, limit)]:
                return sorted(hits, key=lambda hit: hit.key.checkpoint_id if hit.key else "")[
                    :limit
                ]
        return []

    def _hit(self, passage: Passage) -> Hit:
        key = Key(passage.ns, passage.checkpoint_id)
        return Hit(key, passage.place, excerpt(fulltext.text_of(passage), self.words))

    def _log_hits(self, thread: Thread, passages: QuerySet[Passage], limit: int) -> list[Hit]:
        lines = list(
            lines_of(thread).filter(pk__in=passages.values("line")).order_by("time")[:limit]
        )
        texts = {
            found.line_id: fulltext.text_of(found) for found in passages.filter(line__in=lines)
        }
        if not lines:
            return []
        steps = steps_of(thread)
        return [
            Hit(link.step_in(steps), "log", excerpt(texts[link.line.pk], self.words))
            for link in link_lines(thread, lines)
        ]

    @property
    def threads(self) -> Q:
        return self._reading.threads


def _complained_of(reference: str) -> Q:
    """The database cannot compare NUL or half a surrogate pair, and no reference has either."""
    usable = reference if reference.isprintable() else ""
    found = Complaint.objects.exclude(reference="").filter(reference__iexact=usable)
    return Q(pk__in=found.values("thread_id"))


def _having(passages: QuerySet[Passage]) -> Q:
    lines = LogLine.objects.filter(pk__in=passages.values("line"))
    in_logs = threads_of(lines) if lines.exists() else Q(pk__in=[])
    return Q(pk__in=passages.exclude(thread=None).values("thread_id")) | in_logs


def search_threads(
    search: Search | None = None,
    *,
    actor: Actor | None = None,
    graph: str = "",
    node: str = "",
    key: str = "",
    error: int | None = None,
    complaint: str = "",
    thread_id: str | None = None,
    source: str = "",
    status: str = "",
    since: dt.datetime | None = None,
    until: dt.datetime | None = None,
) -> QuerySet[Thread]:
    """Newest first. `key` is a value or `name=value`; `error` is an error tag's digest."""
    threads = queries.find_threads(
        actor=actor, thread_id=thread_id, source=source, status=status, since=since, until=until
    )
    if search:
        threads = threads.filter(search.threads)
    if graph:
        threads = threads.filter(_written_by(graph))
    if node:
        threads = threads.filter(_tagged(Q(value_digest=Tag.digest_of(Tag.Kind.NODE, "", node))))
    if key:
        threads = threads.filter(_tagged(_key_tags(key) & Outdated().rest))
    if error is not None:
        threads = threads.filter(_tagged(Q(digest=error, kind=Tag.Kind.ERROR) & Outdated().rest))
    if complaint:
        threads = threads.filter(complaint__resolved=complaint == "resolved")
    return threads


def _written_by(name: str) -> Q:
    """`Catalog.match` as a query. A thread that fits several graphs is listed under each."""
    graphs = Catalog().graphs
    wanted = [graph for graph in graphs if graph.name == name]

    def named(names: list[str]) -> Q:
        digests = [Tag.key_digest(key, value) for key in METADATA_NAMES for value in names]
        return _tagged(Q(digest__in=digests))

    def names_of(found: list[Graph]) -> list[str]:
        return [text for g in found for text in (g.name, g.info.get("agent_name")) if text]

    nodes = Tag.objects.filter(thread=OuterRef("pk"), kind=Tag.Kind.NODE, name="")
    known = [node for graph in wanted for node in level_of(graph, "").get("nodes", ())]
    fits = Q(source__graph="") & Exists(nodes) & ~Exists(nodes.exclude(value__in=known))
    unnamed = ~named(names_of(graphs)) & (Q(source__graph=name) | fits)
    return Q(graph=name) | (Q(graph="") & (named([name, *names_of(wanted)]) | unnamed))
