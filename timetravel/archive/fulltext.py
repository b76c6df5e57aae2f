"""The full-text index: contentless FTS5 on SQLite, and GIN on Postgres.

Postgres indexes only what a row holds. So there a passage keeps its folded words, and its text is
compressed against them, which leaves little more than the capitals and punctuation.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash
from django.db import connection, transaction
from django.db.models import BooleanField, Func, QuerySet, Value
from django.db.models.expressions import RawSQL

from timetravel.formats.words import MAX_QUERY_WORDS, joined_words, passages_of
from timetravel.models import LogLine, Passage

from . import sql
from .compressing import compress, expand

_PAGE = 1000
# GIN merges new entries in bulk. Until then every search reads them all, and their pages are never
# given back, so they may take 64 kB while the index is small, rising to 1 MB at 1.5 MB.
_LIMIT_PENDING = """
SELECT set_config('gin_pending_list_limit',
    least(greatest(pg_relation_size('passage_by_word') / 1024 - 512, 64), 1024)::text, true)
"""
# Passing over this many passages takes FTS5 about as long as starting again after them.
_GAP = 200
_HOLDING = (
    "SELECT id, thread_id, line_id FROM timetravel_passage"
    " WHERE thread_id = ANY(%s) AND strpos(' ' || words || ' ', %s) > 0 ORDER BY id"
)


def digest_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1


def text_of(passage: Passage) -> str:
    return expand(passage.text, (passage.words or "").encode()).decode()


def rows_of(entries: Iterable[tuple[sql.Columns, str]]) -> list[sql.Columns]:
    """The rows for `add_rows`, from texts and the columns that say where each is. No query."""
    postgres, rows = sql.current_connection().vendor == "postgresql", []
    for place, text in entries:
        data = text.encode(errors="replace")
        words = joined_words(data.decode())
        stored = compress(data, words.encode() if postgres else b"")
        rows.append(place | {"digest": digest_of(text), "text": stored, "words": words})
    return rows


def add_rows(rows: Sequence[sql.Columns]) -> None:
    """Store and index passages, in the caller's transaction."""
    if not rows:
        return
    with sql.session() as opened:
        if opened.postgres:
            opened.change(_LIMIT_PENDING, [()])
            sql.insert(Passage, rows)
            return
        folded = [row.pop("words") for row in rows]
        sql.insert(Passage, rows)
        ((last,),) = opened.query("SELECT last_insert_rowid()")
        # SQLite has one writer, so their keys are consecutive.
        _tell_fts(list(enumerate(folded, last - len(rows) + 1)))


def index(texts: Sequence[tuple[int, str]]) -> None:
    """Index passages that are saved, each given by its key and its text."""
    rows = [(key, joined_words(text)) for key, text in texts]
    if connection.vendor == "postgresql":
        sql.update(Passage, [{"words": words, "id": key} for key, words in rows])
    else:
        _tell_fts(rows)


def _tell_fts(rows: Sequence[tuple[int, str]]) -> None:
    with sql.session() as opened:
        opened.change("INSERT INTO timetravel_words (rowid, words) VALUES (%s, %s)", rows)


@transaction.atomic(savepoint=False)
def add_lines(lines: Iterable[tuple[LogLine, str]]) -> None:
    """Index saved log lines, each with the text by which it is to be found."""
    nowhere = {"thread_id": None, "ns": "", "checkpoint_id": "", "place": ""}
    parts = ((line, part) for line, text in lines for part in passages_of(text))
    add_rows(rows_of((nowhere | {"line_id": line.pk}, part) for line, part in parts))


def remove(passages: QuerySet[Passage]) -> None:
    """Delete passages. `delete()` would not tell contentless FTS5 which words to forget."""
    while page := list(passages[:_PAGE]):
        if connection.vendor == "sqlite":
            with connection.cursor() as cursor:
                cursor.executemany(
                    "INSERT INTO timetravel_words (timetravel_words, rowid, words)"
                    " VALUES ('delete', %s, %s)",
                    [(passage.pk, joined_words(text_of(passage))) for passage in page],
                )
        Passage.objects.filter(pk__in=[passage.pk for passage in page]).delete()


def matching(words: list[str], *, prefix: bool = False) -> QuerySet[Passage]:
    """The passages that have these words in a row. With `prefix`, the last may be unfinished."""
    words = words[:MAX_QUERY_WORDS]
    if not words:
        return Passage.objects.none()
    if connection.vendor == "sqlite":
        query = _fts5_phrase(words, prefix)
        keys = RawSQL("SELECT rowid FROM timetravel_words WHERE words MATCH %s", [query])
        return Passage.objects.filter(pk__in=keys)
    # Written out, which bypasses Postgres's own parser. A word holds no quote or backslash.
    query = " & ".join(f"'{word}'" for word in words) + (":*" if prefix else "")
    # A subquery hides the words from the planner, which for a common one would scan the table and
    # make every row's vector again.
    vector = "array_to_tsvector(string_to_array(%(expressions)s::tsquery)"
    found = Passage.objects.filter(_test(vector, ", ' ')) @@ (SELECT ", query))
    if len(words) == 1:
        return found
    phrase = _spaced_phrase(words, prefix)
    return found.filter(_test("strpos(' ' || %(expressions)s) > 0", " || ' ', ", phrase))


def _test(template: str, between: str, value: str) -> Func:
    """A condition on the column of words and then on the value."""
    kind = BooleanField()
    return Func("words", Value(value), template=template, arg_joiner=between, output_field=kind)


class PassageMatch(NamedTuple):
    passage: int
    thread: int | None
    line: int | None


def some_matches(words: list[str], limit: int, *, prefix: bool = False) -> list[PassageMatch]:
    """Any `limit` of the passages that `matching` gives, without finding the rest."""
    if not words:
        return []
    if connection.vendor == "sqlite":
        values: tuple[Any, ...] = (_fts5_phrase(words, prefix), limit)
        statement = (
            "SELECT id, thread_id, line_id FROM timetravel_passage WHERE id IN"
            " (SELECT rowid FROM timetravel_words WHERE words MATCH %s LIMIT %s)"
        )
    else:
        found = matching(words, prefix=prefix).values_list("pk", "thread", "line")
        inner, values = found.query.sql_with_params()
        # If it saw the limit, the planner would scan the table in the hope of early matches.
        statement = f"WITH found AS MATERIALIZED ({inner}) SELECT * FROM found LIMIT {limit:d}"
    return list(map(PassageMatch._make, sql.query(statement, values)))


def matches_in(
    words: list[str], threads: Collection[int], *, prefix: bool = False
) -> list[PassageMatch]:
    """The matching passages of a few threads, in stored order, whatever the index's size."""
    if not (words and threads):
        return []
    if connection.vendor == "postgresql":
        phrase = _spaced_phrase(words, prefix)
        return list(map(PassageMatch._make, sql.query(_HOLDING, [list(threads), phrase])))
    passages = "SELECT id, thread_id FROM timetravel_passage WHERE thread_id IN "
    owners = dict(sql.query(passages + sql.marks(threads), list(threads)))
    between = "SELECT rowid FROM timetravel_words WHERE words MATCH %s AND rowid BETWEEN %s AND %s"
    matches = []
    # Each query for a prefix first merges all the words that have it.
    for first, last in _stretches(sorted(owners), 2**63 if prefix else _GAP):
        found = sql.query(between, [_fts5_phrase(words, prefix), first, last])
        matches += [PassageMatch(key, owners[key], None) for (key,) in found if key in owners]
    return matches


def _fts5_phrase(words: list[str], prefix: bool) -> str:
    phrase = f'"{" ".join(words[:MAX_QUERY_WORDS])}"'
    return f"{phrase} *" if prefix else phrase


def _spaced_phrase(words: list[str], prefix: bool) -> str:
    """The words as they stand in a passage's `words` column on Postgres."""
    phrase = " ".join(words[:MAX_QUERY_WORDS])
    return f" {phrase}" if prefix else f" {phrase} "


def _stretches(keys: list[int], gap: int) -> Iterator[tuple[int, int]]:
    start = 0
    for at, key in enumerate(keys, 1):
        if at == len(keys) or keys[at] - key > gap:
            yield keys[start], key
            start = at
