from typing import Any

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields


def count_shell_tokens_as_one(apps: Any, editor: Any) -> None:
    """So that a first approval which is waiting cannot be seconded by another such token."""
    approvals = apps.get_model("timetravel", "Approval").objects.using(editor.connection.alias)
    approvals.filter(person__startswith="token:").update(person="shell")


class Migration(migrations.Migration):
    dependencies = [
        ("timetravel", "0015_encrypted_values"),
    ]

    operations = [
        migrations.AddField(
            model_name="approval",
            name="action",
            field=models.CharField(
                choices=[("resume", "Resume"), ("save", "Save"), ("reject", "Reject")],
                default="resume",
                max_length=10,
            ),
        ),
        migrations.CreateModel(
            name="OperationApproval",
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
                            ("result", "Go on with a result given by hand"),
                            ("end", "End the run"),
                        ],
                        max_length=10,
                    ),
                ),
                ("ns", timetravel.models.fields.AnyText(default="")),
                ("checkpoint_id", timetravel.models.fields.AnyText()),
                ("edits", timetravel.models.fields.EncryptedJson(default=dict)),
                ("results", timetravel.models.fields.EncryptedJson(default=dict)),
                ("seen", models.CharField(max_length=32)),
                ("confirmed", timetravel.models.fields.AnyJson(default=list)),
                ("reason", timetravel.models.fields.EncryptedText(default="")),
                ("actor", models.CharField(max_length=40)),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("person", models.CharField(max_length=40)),
                ("idempotency_key", models.CharField(default="", max_length=64)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("voided", models.BooleanField(default=False)),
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
                    "operation",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="own_approval",
                        to="timetravel.operation",
                    ),
                ),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="operation_approvals",
                        to="timetravel.thread",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("operation", None), ("voided", False)),
                        fields=("thread",),
                        name="one_pending_operation_approval",
                    )
                ],
            },
        ),
        migrations.RunPython(count_shell_tokens_as_one, migrations.RunPython.noop),
    ]
