"""Asking the full-text index about a few passages, at a cost that does not grow with it."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from django.db import connection

from timetravel.formats.words import MAX_QUERY_WORDS

from . import direct
from .fulltext import matching

# Passing over this many passages takes FTS5 about as long as starting again after them.
_GAP = 200
_HOLDING = (
    "SELECT id, thread_id, line_id FROM timetravel_passage"
    " WHERE thread_id = ANY(%s) AND strpos(' ' || words || ' ', %s) > 0 ORDER BY id"
)


class Match(NamedTuple):
    passage: int
    thread: int | None
    line: int | None


def some_matches(words: list[str], limit: int, *, prefix: bool = False) -> list[Match]:
    """Any `limit` of the passages that `matching` gives, without finding the rest."""
    if not words:
        return []
    if connection.vendor == "sqlite":
        values: tuple[Any, ...] = (_phrase(words, prefix), limit)
        statement = (
            "SELECT id, thread_id, line_id FROM timetravel_passage WHERE id IN"
            " (SELECT rowid FROM timetravel_words WHERE words MATCH %s LIMIT %s)"
        )
    else:
        found = matching(words, prefix=prefix).values_list("pk", "thread", "line")
        inner, values = found.query.sql_with_params()
        # If it saw the limit, the planner would scan the table in the hope of early matches.
        statement = f"WITH found AS MATERIALIZED ({inner}) SELECT * FROM found LIMIT {limit:d}"
    return list(map(Match._make, direct.query(statement, values)))


def matches_in(words: list[str], threads: Collection[int], *, prefix: bool = False) -> list[Match]:
    """Those of these threads, in the order in which they were stored."""
    if not (words and threads):
        return []
    if connection.vendor == "postgresql":
        phrase = f" {' '.join(words[:MAX_QUERY_WORDS])}" + " " * (not prefix)
        return list(map(Match._make, direct.query(_HOLDING, [list(threads), phrase])))
    passages = "SELECT id, thread_id FROM timetravel_passage WHERE thread_id IN "
    owners = dict(direct.query(passages + direct.marks(threads), list(threads)))
    between = "SELECT rowid FROM timetravel_words WHERE words MATCH %s AND rowid BETWEEN %s AND %s"
    matches = []
    # Each query for a prefix first merges all the words that have it.
    for first, last in _stretches(sorted(owners), 2**63 if prefix else _GAP):
        found = direct.query(between, [_phrase(words, prefix), first, last])
        matches += [Match(key, owners[key], None) for (key,) in found if key in owners]
    return matches


def _phrase(words: list[str], prefix: bool) -> str:
    return f'"{" ".join(words[:MAX_QUERY_WORDS])}"' + " *" * prefix


def _stretches(keys: list[int], gap: int) -> Iterator[tuple[int, int]]:
    start = 0
    for at, key in enumerate(keys, 1):
        if at == len(keys) or keys[at] - key > gap:
            yield keys[start], key
            start = at
