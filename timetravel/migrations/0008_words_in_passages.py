"""On Postgres, the search index is made from each passage's words, in place of a second table."""

from typing import Any

from django.db import migrations, models

STATEMENTS = [
    "UPDATE timetravel_passage AS passage SET words = ("
    " SELECT coalesce(string_agg(lexeme, ' ' ORDER BY place), '')"
    " FROM unnest(old.words), unnest(positions) AS place"
    ") FROM timetravel_words AS old WHERE old.id = passage.id",
    "DROP TABLE timetravel_words",
    "CREATE INDEX passage_by_word ON timetravel_passage"
    " USING gin (array_to_tsvector(string_to_array(words, ' ')))",
]


def move_words(apps: Any, editor: Any) -> None:
    for statement in STATEMENTS if editor.connection.vendor == "postgresql" else ():
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0007_audit_triggers_and_masks")]

    operations = [
        migrations.AddField("passage", "words", models.TextField(null=True)),
        migrations.RunPython(move_words),
    ]
