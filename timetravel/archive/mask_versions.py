"""Telling which derived data was made by other masking rules than today's."""

import json
from collections.abc import Collection
from functools import lru_cache, reduce
from itertools import pairwise
from operator import or_

from django.db.models import Q, QuerySet

from timetravel.accounts.masking import Rules, rules_for
from timetravel.formats import secrets
from timetravel.models import MaskStamp, Source

from .fulltext import digest_of

_MAX_RANGES = 50


def stamp_of(source: Source | None) -> int:
    """Without a source, that of the log lines."""
    return _stamp(source.pk if source else None, rules_for(source))


@lru_cache(maxsize=256)
def _stamp(key: int | None, rules: Rules) -> int:
    return digest_of(json.dumps([key, secrets.VERSION, [sorted(set(part)) for part in rules]]))


def outdated_stamps() -> QuerySet[MaskStamp]:
    sources = Source.objects.only("name", "origin")
    current = sorted({stamp_of(source) for source in (None, *sources)})
    if len(current) > _MAX_RANGES:
        return MaskStamp.objects.exclude(rules__in=current)
    # As ranges, which the index answers without passing over every thread's stamp.
    between = [Q(rules__gt=low, rules__lt=high) for low, high in pairwise(current)]
    ranges = Q(rules__lt=current[0]), *between, Q(rules__gt=current[-1])
    return MaskStamp.objects.filter(reduce(or_, ranges))


class Outdated:
    """What search has to leave out, since it may hold what is now masked."""

    def __init__(self) -> None:
        stamps = outdated_stamps()
        found = stamps.exists()
        self.logs = found and stamps.filter(thread=None).exists()
        self._threads = stamps.exclude(thread=None).values("thread") if found else None

    def __bool__(self) -> bool:
        return self._threads is not None

    def among(self, threads: Collection[int]) -> set[int]:
        if self._threads is None:
            return set()
        return {row["thread"] for row in self._threads.filter(thread__in=threads)}

    @property
    def rest(self) -> Q:
        """Selects the tags and passages of the other threads."""
        return Q() if self._threads is None else ~Q(thread__in=self._threads)
