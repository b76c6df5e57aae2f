import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0006_scopes_and_kinds")]

    operations = [
        migrations.AddField(
            model_name="decision",
            name="failure_told",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="decision",
            name="shown",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
        migrations.AddField(
            model_name="review",
            name="backlog",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="review",
            name="default_tried",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="review",
            name="dismissed",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="review",
            name="escalated",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="review",
            name="for_end_user",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="review",
            name="held_until",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="review",
            name="holder",
            field=models.CharField(default="", max_length=40),
        ),
        migrations.AddField(
            model_name="review",
            name="holder_name",
            field=timetravel.models.fields.AnyText(default=""),
        ),
        migrations.AddField(
            model_name="review",
            name="queue",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="review",
            name="queued_at",
            field=models.DateTimeField(default=django.utils.timezone.now),
        ),
        migrations.AddField(
            model_name="review",
            name="routed_by",
            field=models.CharField(default="", max_length=16),
        ),
        migrations.AddField(
            model_name="review",
            name="told",
            field=models.PositiveSmallIntegerField(
                choices=[(0, "Nothing"), (1, "New"), (2, "Overdue")], default=0
            ),
        ),
        migrations.CreateModel(
            name="Comment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("text", timetravel.models.fields.AnyText()),
                ("actor", models.CharField(max_length=40)),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "review",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="comments",
                        to="timetravel.review",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Approval",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("checkpoint_id", timetravel.models.fields.AnyText()),
                ("answer", timetravel.models.fields.AnyJson(default=None)),
                ("edits", timetravel.models.fields.AnyJson(default=dict)),
                ("argument_edits", timetravel.models.fields.AnyJson(default=dict)),
                ("reason", timetravel.models.fields.AnyText(default="")),
                ("actor", models.CharField(max_length=40)),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("person", models.CharField(max_length=40)),
                ("idempotency_key", models.CharField(default="", max_length=64)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("voided", models.BooleanField(default=False)),
                (
                    "decision",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="approval",
                        to="timetravel.decision",
                    ),
                ),
                (
                    "review",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="approvals",
                        to="timetravel.review",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("decision", None), ("voided", False)),
                        fields=("review",),
                        name="one_pending_approval",
                    )
                ],
            },
        ),
        migrations.AddField(
            model_name="decision",
            name="draft",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
        migrations.AddField(
            model_name="review",
            name="queues",
            field=timetravel.models.fields.AnyJson(default=list),
        ),
    ]
