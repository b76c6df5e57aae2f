"""The full-text index: contentless FTS5 on SQLite, and a tsvector column on Postgres."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import xxhash
from django.db import connection
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

from timetravel.formats.words import MAX_QUERY_WORDS, passages_of, words_of
from timetravel.models import LogLine, Passage

from .recipes import compress, expand

_PAGE = 1000


def digest_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1


def text_of(passage: Passage) -> str:
    return expand(passage.text).decode()


def add(entries: Sequence[tuple[Passage, str]]) -> None:
    """Save passages, each with its text, and index them."""
    if not entries:
        return
    texts = [text.encode(errors="replace") for _, text in entries]
    for (passage, text), data in zip(entries, texts, strict=True):
        passage.text, passage.digest = compress(data), digest_of(text)
    saved = Passage.objects.bulk_create([passage for passage, _ in entries], batch_size=_PAGE)
    index([(found.pk, data.decode()) for found, data in zip(saved, texts, strict=True)])


def index(texts: Sequence[tuple[int, str]]) -> None:
    """Index passages that are saved, each given by its key and its text."""
    rows = [(key, words_of(text)) for key, text in texts]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            statement = "COPY timetravel_words (id, words) FROM STDIN"
            with connection.wrap_database_errors, cursor.copy(statement) as copy:
                for key, words in rows:
                    copy.write_row((key, _vector(words)))
        else:
            cursor.executemany(
                "INSERT INTO timetravel_words (rowid, words) VALUES (%s, %s)",
                [(key, " ".join(words)) for key, words in rows],
            )


def add_lines(lines: Iterable[tuple[LogLine, str]]) -> None:
    """Index saved log lines, each with the text by which it is to be found."""
    add([(Passage(line=line), part) for line, text in lines for part in passages_of(text)])


def _vector(words: list[str]) -> str:
    """Written out, which bypasses Postgres's own parser. A word holds no quote or backslash."""
    places = defaultdict(list)
    for place, word in enumerate(words, 1):
        places[word].append(str(place))
    return " ".join(f"'{word}':{','.join(found)}" for word, found in places.items())


def remove(passages: QuerySet[Passage]) -> None:
    """Use this rather than `delete()`: contentless FTS5 must be told which words to forget."""
    while page := list(passages[:_PAGE]):
        keys = [passage.pk for passage in page]
        with connection.cursor() as cursor:
            if connection.vendor == "postgresql":
                cursor.execute("DELETE FROM timetravel_words WHERE id = ANY(%s)", [keys])
            else:
                cursor.executemany(
                    "INSERT INTO timetravel_words (timetravel_words, rowid, words)"
                    " VALUES ('delete', %s, %s)",
                    [(passage.pk, " ".join(words_of(text_of(passage)))) for passage in page],
                )
        Passage.objects.filter(pk__in=keys).delete()


def matching(words: list[str], *, prefix: bool = False) -> QuerySet[Passage]:
    """The passages that have these words in a row. With `prefix`, the last may be unfinished."""
    words = words[:MAX_QUERY_WORDS]
    if not words:
        return Passage.objects.none()
    if connection.vendor == "postgresql":
        query = " <-> ".join(f"'{word}'" for word in words) + ":*" * prefix
        found = RawSQL("SELECT id FROM timetravel_words WHERE words @@ %s::tsquery", [query])
    else:
        query = f'"{" ".join(words)}"' + " *" * prefix
        found = RawSQL("SELECT rowid FROM timetravel_words WHERE words MATCH %s", [query])
    return Passage.objects.filter(pk__in=found)
