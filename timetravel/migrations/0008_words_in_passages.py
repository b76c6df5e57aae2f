"""On Postgres, the search index is made from each passage's words, in place of a second table."""

from typing import Any

from django.db import migrations, models

from timetravel.archive.compressing import expand
from timetravel.formats.words import joined_words

STATEMENTS = [
    "UPDATE timetravel_passage AS passage SET words = ("
    " SELECT coalesce(string_agg(lexeme, ' ' ORDER BY place), '')"
    " FROM unnest(old.words), unnest(positions) AS place"
    ") FROM timetravel_words AS old WHERE old.id = passage.id",
    "DROP TABLE timetravel_words",
    "CREATE INDEX passage_by_word ON timetravel_passage"
    " USING gin (array_to_tsvector(string_to_array(words, ' ')))",
]


# A vector kept only the first 256 places of a word, so these are folded again from their text.
CAPPED = (
    "SELECT id, text FROM timetravel_passage JOIN timetravel_words AS old USING (id)"
    " WHERE EXISTS (SELECT FROM unnest(old.words) WHERE cardinality(positions) >= 255)"
)


def move_words(apps: Any, editor: Any) -> None:
    if editor.connection.vendor != "postgresql":
        return
    with editor.connection.cursor() as cursor:
        cursor.execute(STATEMENTS[0])
        cursor.execute(CAPPED)
        rows = [(joined_words(expand(text).decode()), key) for key, text in cursor.fetchall()]
        cursor.executemany("UPDATE timetravel_passage SET words = %s WHERE id = %s", rows)
        cursor.execute("SET CONSTRAINTS ALL IMMEDIATE")  # a row's second update leaves a check
        for statement in STATEMENTS[1:]:
            cursor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0007_audit_triggers_and_masks")]

    operations = [
        migrations.AddField("passage", "words", models.TextField(null=True)),
        migrations.RunPython(move_words),
    ]
