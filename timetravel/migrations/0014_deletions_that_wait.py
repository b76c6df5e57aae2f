from typing import Any

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


def cancel_emptied_runs(apps: Any, editor: Any) -> None:
    """A run whose cases were all deleted since has not passed."""
    runs = apps.get_model("timetravel", "SuiteRun").objects.using(editor.connection.alias)
    emptied = runs.filter(status="passed", results=None)
    emptied.update(status="cancelled", error="Its cases have been deleted.")


class Migration(migrations.Migration):
    dependencies = [
        ("timetravel", "0013_remembered_policies"),
    ]

    operations = [
        migrations.CreateModel(
            name="Deletion",
            fields=[
                (
                    "thread",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="timetravel.thread",
                    ),
                ),
                ("deleted_at", models.DateTimeField()),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("due", "Due"),
                            (
                                "restored",
                                "The store seems to have been restored from a backup, or replaced.",
                            ),
                            ("mass", "That is unusually many at once."),
                            ("kept", "Kept"),
                        ],
                        max_length=8,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RecentErasure",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.AddField(
            model_name="experiment",
            name="deleted",
            field=models.BooleanField(default=False),
        ),
        migrations.RunPython(cancel_emptied_runs, migrations.RunPython.noop),
    ]
