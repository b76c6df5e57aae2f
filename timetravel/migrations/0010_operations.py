import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0009_lab")]

    operations = [
        migrations.CreateModel(
            name="BulkRetry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("error", models.BigIntegerField()),
                ("actor", models.CharField(max_length=40)),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("idempotency_key", models.CharField(default="", max_length=64)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("idempotency_key", ""), _negated=True),
                        fields=("actor", "idempotency_key"),
                        name="one_bulk_retry_per_idempotency_key",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="BulkResult",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("refusal", timetravel.models.fields.AnyText(default="")),
                (
                    "run",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.run",
                    ),
                ),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.thread",
                    ),
                ),
                (
                    "bulk",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="results",
                        to="timetravel.bulkretry",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("bulk", "thread"), name="one_bulk_result_per_thread"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Operation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("retry", "Retry the failed step"),
                            ("continue", "Continue the run"),
                            ("edit", "Edit the state"),
                            ("rollback", "Roll back"),
                            ("adopt", "Adopt the result"),
                        ],
                        max_length=10,
                    ),
                ),
                ("ns", timetravel.models.fields.AnyText(default="")),
                ("checkpoint_id", timetravel.models.fields.AnyText()),
                ("adopted_name", timetravel.models.fields.AnyText(default="")),
                ("edits", timetravel.models.fields.AnyJson(default=dict)),
                ("nodes", timetravel.models.fields.AnyJson(default=list)),
                ("seen", models.CharField(max_length=32)),
                ("confirm_stalled", models.BooleanField(default=False)),
                ("confirm_repeat", models.BooleanField(default=False)),
                ("reason", timetravel.models.fields.AnyText(default="")),
                ("actor", models.CharField(max_length=40)),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("idempotency_key", models.CharField(default="", max_length=64)),
                (
                    "adopted",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="timetravel.thread",
                    ),
                ),
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operation",
                        to="timetravel.run",
                    ),
                ),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operations",
                        to="timetravel.thread",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("idempotency_key", ""), _negated=True),
                        fields=("thread", "actor", "idempotency_key"),
                        name="one_operation_per_idempotency_key",
                    )
                ],
            },
        ),
    ]
