"""Which threads have a phrase, in their own text or in their logs."""

from collections.abc import Collection
from functools import cached_property

from django.db.models import Q, QuerySet

from timetravel.archive import fulltext, probing
from timetravel.archive.probing import Match
from timetravel.archive.stamps import Outdated
from timetravel.logs.linking import threads_of
from timetravel.models import LogLine, Passage

# Up to this many matches are fetched once, so that later queries need not find them again.
FEW = 300


class Phrase:
    """It leaves out what was indexed under other masking rules."""

    def __init__(self, words: list[str], outdated: Outdated, *, prefix: bool = False) -> None:
        self._words, self._outdated, self._prefix = words, outdated, prefix

    @cached_property
    def _few(self) -> list[Match] | None:
        found = probing.some_matches(self._words, FEW + 1, prefix=self._prefix)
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

    def matches_in(self, threads: Collection[int]) -> list[Match]:
        """In the order in which they were stored."""
        if self._few is None:
            return self._current(probing.matches_in(self._words, threads, prefix=self._prefix))
        return self._current([match for match in self._few if match.thread in threads])

    def _current(self, matches: list[Match]) -> list[Match]:
        stale = self._outdated.among({match.thread for match in matches if match.thread})
        return [match for match in matches if match.thread and match.thread not in stale]
