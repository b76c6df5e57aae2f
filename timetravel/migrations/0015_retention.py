import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0014_suites")]

    operations = [
        migrations.CreateModel(
            name="Round",
            fields=[
                ("job", models.CharField(max_length=20, primary_key=True, serialize=False)),
                ("started_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("report", timetravel.models.fields.AnyJson(default=dict)),
            ],
        ),
        migrations.CreateModel(
            name="Thinning",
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
                (
                    "stage",
                    models.CharField(
                        choices=[
                            ("key", "its first, last and key checkpoints"),
                            ("final", "its final state"),
                        ],
                        default="",
                        max_length=8,
                    ),
                ),
                ("generation", models.PositiveBigIntegerField(default=0)),
                ("checked_at", models.DateTimeField(null=True)),
                ("removed", models.PositiveIntegerField(default=0)),
                ("removed_at", models.DateTimeField(null=True)),
                ("withheld", models.PositiveIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Tombstone",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("thinned", "Thinned"),
                            ("erased", "Erased"),
                            ("deleted", "Deleted"),
                        ],
                        max_length=8,
                    ),
                ),
                ("length", models.PositiveIntegerField(default=0)),
                ("after_id", timetravel.models.fields.AnyText(default="")),
            ],
        ),
        migrations.CreateModel(
            name="Trim",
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
                (
                    "action",
                    models.CharField(
                        choices=[("trim", "Trim"), ("delete", "Delete")], max_length=8
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("planned", "Planned"), ("done", "Done"), ("failed", "Failed")],
                        max_length=8,
                    ),
                ),
                ("head_id", timetravel.models.fields.AnyText()),
                ("error", timetravel.models.fields.AnyText(default="")),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="FormerKey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", timetravel.models.fields.AnyText()),
                ("value", timetravel.models.fields.AnyText()),
                ("digest", models.BigIntegerField(db_index=True)),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="former_keys",
                        to="timetravel.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Hold",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("reason", timetravel.models.fields.AnyText()),
                ("actor", models.CharField(max_length=40)),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("placed_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="holds",
                        to="timetravel.thread",
                    ),
                ),
            ],
        ),
    ]
