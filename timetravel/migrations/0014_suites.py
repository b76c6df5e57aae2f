import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0013_masking")]

    operations = [
        migrations.CreateModel(
            name="Case",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("ns", timetravel.models.fields.AnyText(default="")),
                ("checkpoint_id", timetravel.models.fields.AnyText()),
                ("name", timetravel.models.fields.AnyText(default="")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="cases",
                        to="timetravel.thread",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="case",
            name="accepted_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="case",
            name="accepted_by",
            field=timetravel.models.fields.AnyText(default=""),
        ),
        migrations.AddField(
            model_name="case",
            name="author",
            field=timetravel.models.fields.AnyText(default=""),
        ),
        migrations.AddField(
            model_name="case",
            name="baseline",
            field=models.BinaryField(default=b""),
        ),
        migrations.AddField(
            model_name="case",
            name="definition",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
        migrations.AddField(
            model_name="case",
            name="graph",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="case",
            name="revision",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.CreateModel(
            name="Suite",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=80, unique=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "source",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="suites",
                        to="timetravel.source",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="case",
            name="suite",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="cases",
                to="timetravel.suite",
            ),
        ),
        migrations.CreateModel(
            name="SuiteRun",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("passed", "Passed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="queued",
                        max_length=12,
                    ),
                ),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("error", timetravel.models.fields.AnyText(default="")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("lease_until", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "suite",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="timetravel.suite",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="CaseResult",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("revision", models.PositiveIntegerField(default=0)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("waiting", "Not run"),
                            ("passed", "Passed"),
                            ("drifted", "Drifted"),
                            ("failed", "Failed"),
                            ("error", "Could not finish"),
                        ],
                        default="waiting",
                        max_length=12,
                    ),
                ),
                ("headline", timetravel.models.fields.AnyText(default="")),
                ("code", timetravel.models.fields.AnyJson(default=dict)),
                ("seconds", models.FloatField(default=0)),
                ("accepted", models.BooleanField(default=False)),
                ("report", models.BinaryField(default=b"")),
                (
                    "case",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="results",
                        to="timetravel.case",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="results",
                        to="timetravel.suiterun",
                    ),
                ),
            ],
        ),
        migrations.AddConstraint(
            model_name="suiterun",
            constraint=models.UniqueConstraint(
                condition=models.Q(("status__in", ["queued", "running"])),
                fields=("suite",),
                name="one_active_run_per_suite",
            ),
        ),
        migrations.AddField(
            model_name="case",
            name="guarded_nodes",
            field=timetravel.models.fields.AnyJson(default=list),
        ),
    ]
