from typing import Any

import django.db.models.deletion
from django.db import migrations, models


def stamp_earlier_lines(apps: Any, editor: Any) -> None:
    """No rules have this digest, so the server indexes these lines again."""
    alias = editor.connection.alias
    if apps.get_model("timetravel", "LogLine").objects.using(alias).exists():
        apps.get_model("timetravel", "MaskStamp").objects.using(alias).create(rules=0)


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0012_people")]

    operations = [
        migrations.CreateModel(
            name="MaskStamp",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("rules", models.BigIntegerField(db_index=True)),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="timetravel.thread",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("thread", "rules"), name="one_stamp_each")
                ],
            },
        ),
        migrations.RunPython(stamp_earlier_lines, migrations.RunPython.noop),
    ]
