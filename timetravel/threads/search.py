"""Searching: for threads by ID, business key or phrase, and for steps within one thread."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet

from timetravel.archive import fulltext, queries
from timetravel.archive.fulltext import PassageMatch
from timetravel.archive.history import Steps, steps_of
from timetravel.archive.mask_versions import Outdated
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.rows import Key
from timetravel.formats.words import excerpt, words_of
from timetravel.models import Checkpoint, Complaint, LogLine, Passage, Tag, Thread

from .logs.links import lines_of, link_lines, threads_of

# Up to this many matches are fetched once, so that later queries need not find them again.
FEW = 300
MAX_QUERY_CHARS = 2000
_MAX_LEADING, _MAX_PLACES = 1001, 5000
_LOOKED_AT = 8  # threads, at most, for each leading match
_NAMED = re.compile(r"\s*([\w.-]+)\s*[=:]\s*(.+)", re.S)
_ID = re.compile(r"\w+(?:-\w+)*", re.ASCII)
_PUNCTUATION = " \t\r\n\"'`.,;:!?()[]<>#\u201c\u201d\u2018\u2019\u00a0\u200b\ufeff"
M = TypeVar("M", bound=Model)


@dataclass(frozen=True, slots=True)
class Hit:
    """Where a thread matched."""

    key: Key | None
    place: str
    excerpt: tuple[str, str, str]
    phrase: bool = True


def key_tags(text: str) -> Q:
    """Selects the tags of a business key's value, given alone or as `name=value`."""
    values = {text, text.strip(_PUNCTUATION)}
    found = Q(value_digest__in=[Tag.key_digest("", value) for value in values])
    if named := _NAMED.fullmatch(text):
        found |= Q(digest=Tag.key_digest(named[1], named[2].strip(_PUNCTUATION)))
    return found & Q(kind=Tag.Kind.KEY)


def nodes_in(steps: Steps) -> list[str]:
    found = {node for step in steps.values() for node in step.summary.get("next", ())}
    return sorted(found - {channels.START})


def before_each(steps: Steps, node: str) -> list[Key]:
    """Each step at which the node was about to run."""
    return [key for key, step in steps.items() if node in step.summary.get("next", ())]


def before_node(steps: Steps, node: str, start: Key | None = None) -> Key | None:
    """The next time after `start` that the node was about to run, wrapping round to the first."""
    found = before_each(steps, node)
    later = [key for key in found if start and key.checkpoint_id > start.checkpoint_id]
    return next(iter(later or found), None)


def first_error(steps: Steps) -> Key | None:
    """The step of the first error: inside the subgraph that raised it, if one did."""
    first = None
    for key, step in steps.items():
        failed = step.summary.get("raised") or step.tool_errors
        if failed and first in (None, (step.enclosing_ns, step.enclosing_id)):
            first = key
    return first


class _Phrase:
    """Finds a phrase in threads and their logs, but not what other masking rules indexed."""

    def __init__(self, words: list[str], outdated: Outdated, *, prefix: bool = False) -> None:
        self._words, self._outdated, self._prefix = words, outdated, prefix

    @cached_property
    def _few(self) -> list[PassageMatch] | None:
        found = fulltext.some_matches(self._words, FEW + 1, prefix=self._prefix)
        return sorted(found) if len(found) <= FEW else None

    @property
    def is_common(self) -> bool:
        return self._few is None

    @cached_property
    def in_logs(self) -> QuerySet[Passage] | None:
        """The passages of log lines that have it. None if there are none."""
        if self._outdated.logs:
            return None
        if self._few is not None:
            keys = [match.passage for match in self._few if match.line]
            return Passage.objects.filter(pk__in=keys) if keys else None
        if not LogLine.objects.exists():
            return None
        found = fulltext.matching(self._words, prefix=self._prefix).exclude(line=None)
        return found if found.exists() else None

    @cached_property
    def by_logs(self) -> Q:
        if self.in_logs is None:
            return Q(pk__in=[])
        return threads_of(LogLine.objects.filter(pk__in=self.in_logs.values("line")))

    @property
    def threads(self) -> Q:
        if self._few is not None:
            return Q(pk__in={match.thread for match in self._current(self._few)}) | self.by_logs
        found = fulltext.matching(self._words, prefix=self._prefix).filter(self._outdated.rest)
        return Q(pk__in=found.exclude(thread=None).values("thread_id")) | self.by_logs

    def matches_in(self, threads: Collection[int]) -> list[PassageMatch]:
        """The matches within these threads, in the order in which they were stored."""
        if self._few is None:
            return self._current(fulltext.matches_in(self._words, threads, prefix=self._prefix))
        return self._current([match for match in self._few if match.thread in threads])

    def _current(self, matches: list[PassageMatch]) -> list[PassageMatch]:
        stale = self._outdated.among({match.thread for match in matches if match.thread})
        return [match for match in matches if match.thread and match.thread not in stale]


class _Reading:
    """One way to understand what was typed. Each of `rows` names threads in the given column."""

    def __init__(self, phrase: _Phrase, *rows: tuple[QuerySet[Any], str]) -> None:
        self.phrase, self._rows = phrase, rows
        self._empty: set[type[Model]] = set()

    @cached_property
    def threads(self) -> Q:
        """The threads that match. Each part is asked apart, since OR would try every thread."""
        found = self.phrase.threads
        for rows, column in self._rows:
            owners = rows.values_list(column, flat=True)
            if few := list(owners[: FEW + 1]):
                found |= Q(pk__in=few if len(few) <= FEW else owners)
            else:
                self._empty.add(rows.model)
        return found

    def among(self, threads: list[int]) -> set[int]:
        found = {match.thread or 0 for match in self.phrase.matches_in(threads)}
        rest = [key for key in threads if key not in found]
        for rows, column in self._rows if rest else ():
            found.update(rows.filter(**{f"{column}__in": rest}).values_list(column, flat=True))
        if rest and self.phrase.in_logs is not None:
            logged = Thread.objects.filter(self.phrase.by_logs, pk__in=rest)
            found.update(logged.values_list("pk", flat=True))
        return found

    def rows_of(self, model: type[M], threads: Collection[int]) -> list[M]:
        """The rows of a model by which these threads matched, the newest first."""
        wanted = [rows for rows, _ in self._rows if rows.model is model]
        if not wanted or model in self._empty:
            return []
        return list(wanted[0].filter(thread__in=threads).order_by("-pk"))


class Search:
    """What was typed into the search box.

    The exact reading is tried first, and looser ones only while nothing that the actor can see is
    found.
    """

    def __init__(self, text: str, actor: Actor | None = None) -> None:
        if len(text) > MAX_QUERY_CHARS:
            raise Invalid(f"A search is limited to {MAX_QUERY_CHARS:,} characters.", field="q")
        self.text, self.words = text, words_of(text)
        self._actor, self.outdated = actor, Outdated()
        self._chosen: _Reading | None = None

    def _tags(self, which: Q) -> tuple[QuerySet[Tag], str]:
        return Tag.objects.filter(which & self.outdated.rest), "thread"

    @cached_property
    def _exact(self) -> _Reading:
        # Several words are seldom part of an ID, and looking for that reads every thread.
        named = queries.with_whole_id if len(self.text.split()) > 1 else queries.with_part_of_id
        return _Reading(
            _Phrase(self.words, self.outdated),
            self._tags(key_tags(self.text)),
            (queries.checkpoints_with_id(self.text), "thread"),
            (Thread.objects.filter(named(self.text)), "pk"),
            (_complaints(self.text.strip(_PUNCTUATION)), "thread"),
        )

    def _readings(self) -> Iterator[_Reading]:
        yield self._exact
        named = Thread.objects.filter(queries.with_part_of_id(self.text))
        yield _Reading(_Phrase(self.words, self.outdated, prefix=True), (named, "pk"))
        # A whole complaint was pasted, and one of its words is an order number or a thread ID.
        words = {*(word.strip(_PUNCTUATION) for word in self.text.split()), *_ID.findall(self.text)}
        ids = [word for word in words if len(word) > 3 and re.search(r"\d", word)]
        keys = Q(value_digest__in=[Tag.key_digest("", word) for word in ids], kind=Tag.Kind.KEY)
        named = Thread.objects.filter(digest__in=list(map(Thread.digest_of, ids)))
        yield _Reading(_Phrase([], self.outdated), self._tags(keys), (named, "pk"))

    @property
    def _reading(self) -> _Reading:
        if self._chosen is None:
            listed = queries.listed_threads(self._actor)
            for reading in self._readings():
                if listed.filter(reading.threads).exists():
                    break
            self._chosen = reading
        return self._chosen

    def leading(self, threads: QuerySet[Thread], count: int) -> QuerySet[Thread] | None:
        """The first matches among these ordered threads, if there are so many near their start.

        That spares finding all the threads that have a common word. If None, use `threads`.
        """
        if count > _MAX_LEADING or not self._exact.phrase.is_common:
            return None
        keys, found = list(threads.values_list("pk", flat=True)[: count * _LOOKED_AT]), []
        for start in range(0, len(keys), stretch := count + count // 4):
            matched = self._exact.among(some := keys[start : start + stretch])
            found += [key for key in some if key in matched]
            if len(found) >= count:
                self._chosen = self._exact
                return threads.filter(pk__in=found[:count])
            if len(found) * _LOOKED_AT < start + stretch:
                break
        return None

    def hits(self, threads: Sequence[Thread]) -> dict[int, Hit]:
        """The first match within each thread. One that matched by its own ID has none."""
        reading, keys, found = self._reading, {thread.pk for thread in threads}, {}
        firsts = {match.thread: match.passage for match in reading.phrase.matches_in(keys)[::-1]}
        for passage in Passage.objects.filter(pk__in=firsts.values()):
            found[passage.thread_id or 0] = self._hit(passage)
        for tag in reading.rows_of(Tag, keys):
            key = Key(tag.ns, tag.checkpoint_id)
            found[tag.thread_id] = Hit(key, tag.name, ("", tag.value, ""), phrase=False)
        for checkpoint in reading.rows_of(Checkpoint, keys):
            shown = "", checkpoint.checkpoint_id, ""
            found[checkpoint.thread_id] = Hit(checkpoint.key, "checkpoint", shown, phrase=False)
        for thread in (thread for thread in threads if thread.pk not in found):
            found.update((thread.pk, hit) for hit in self._log_hits(thread, reading.phrase, 1))
        return found

    def within(self, thread: Thread, limit: int = 30) -> list[Hit]:
        """Each place in one thread where the phrase first appears, oldest first."""
        for prefix in (False, True):
            phrase = _Phrase(self.words, self.outdated, prefix=prefix)
            keys = [match.passage for match in phrase.matches_in({thread.pk})[:_MAX_PLACES]]
            own = Passage.objects.filter(pk__in=keys).order_by("checkpoint_id", "pk")[:limit]
            if hits := [*map(self._hit, own), *self._log_hits(thread, phrase, limit)]:
                hits.sort(key=lambda hit: hit.key.checkpoint_id if hit.key else "")
                return hits[:limit]
        return []

    def _hit(self, passage: Passage) -> Hit:
        # A note on the whole thread is at no step.
        key = Key(passage.ns, passage.checkpoint_id) if passage.checkpoint_id else None
        return Hit(key, passage.place, excerpt(fulltext.text_of(passage), self.words))

    def _log_hits(self, thread: Thread, phrase: _Phrase, limit: int) -> list[Hit]:
        if (passages := phrase.in_logs) is None:
            return []
        found = lines_of(thread).filter(pk__in=passages.values("line")).order_by("time")
        if not (lines := list(found[:limit])):
            return []
        texts = {row.line_id: fulltext.text_of(row) for row in passages.filter(line__in=lines)}
        steps = steps_of(thread)
        return [
            Hit(link.step_in(steps), "log", excerpt(texts[link.line.pk], self.words))
            for link in link_lines(thread, lines)
        ]

    @property
    def threads(self) -> Q:
        return self._reading.threads


def _complaints(reference: str) -> QuerySet[Complaint]:
    """The complaints with this reference. None has NUL or half a surrogate pair."""
    if not (reference and reference.isprintable()):
        return Complaint.objects.none()
    return Complaint.objects.filter(reference__iexact=reference)
