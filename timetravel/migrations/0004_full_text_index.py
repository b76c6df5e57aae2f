"""Each database's own full-text index. It is given words that are already cut and folded."""

from typing import Any

from django.db import migrations

STATEMENTS = {
    "sqlite": [
        "CREATE VIRTUAL TABLE timetravel_words"
        " USING fts5(words, content='', columnsize=0, tokenize='ascii')"
    ],
    "postgresql": [
        "CREATE TABLE timetravel_words (id bigint PRIMARY KEY, words tsvector NOT NULL)",
        "CREATE INDEX timetravel_words_gin ON timetravel_words USING gin (words)",
    ],
}


def create_index(apps: Any, editor: Any) -> None:
    for statement in STATEMENTS[editor.connection.vendor]:
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0003_search_logs_and_notes")]
    operations = [migrations.RunPython(create_index)]
