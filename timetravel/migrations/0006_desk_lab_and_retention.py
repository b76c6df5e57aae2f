import uuid

import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
        ("timetravel", "0005_attempts"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="grant",
            name="one_grant_per_role",
        ),
        migrations.AddField(
            model_name="decision",
            name="draft",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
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
            model_name="grant",
            name="from_provider",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="grant",
            name="source",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="timetravel.source",
            ),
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
            name="queues",
            field=timetravel.models.fields.AnyJson(default=list),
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
        migrations.AddField(
            model_name="signinlink",
            name="limited_to",
            field=models.CharField(default="", max_length=40),
        ),
        migrations.AddField(
            model_name="source",
            name="hand_over",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="source",
            name="origin",
            field=models.OneToOneField(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="lab",
                to="timetravel.source",
            ),
        ),
        migrations.AddField(
            model_name="token",
            name="created_by",
            field=models.CharField(default="shell", max_length=40),
        ),
        migrations.AddField(
            model_name="token",
            name="created_by_name",
            field=models.TextField(default="command line"),
        ),
        migrations.AddField(
            model_name="token",
            name="everywhere",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="token",
            name="expires_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="token",
            name="last_used_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="grant",
            name="role",
            field=models.CharField(
                choices=[
                    ("viewer", "Viewer"),
                    ("reviewer", "Reviewer"),
                    ("engineer", "Engineer"),
                    ("operator", "Operator"),
                    ("auditor", "Auditor"),
                    ("admin", "Admin"),
                    ("agent", "Agent"),
                    ("application", "Application"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="kind",
            field=models.CharField(
                choices=[
                    ("decision", "Decision"),
                    ("preview", "Preview"),
                    ("handover", "Handover"),
                    ("experiment", "Experiment"),
                    ("fork_preview", "Fork Preview"),
                    ("operation", "Operation"),
                ],
                max_length=12,
            ),
        ),
        migrations.AlterField(
            model_name="source",
            name="kind",
            field=models.CharField(
                choices=[
                    ("sqlite", "SQLite"),
                    ("postgres", "Postgres"),
                    ("upload", "Upload"),
                    ("push", "Pushed"),
                    ("checkpointer", "Checkpointer"),
                    ("experiments", "Experiments"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="token",
            name="role",
            field=models.CharField(
                choices=[
                    ("viewer", "Viewer"),
                    ("reviewer", "Reviewer"),
                    ("engineer", "Engineer"),
                    ("operator", "Operator"),
                    ("auditor", "Auditor"),
                    ("admin", "Admin"),
                    ("agent", "Agent"),
                    ("application", "Application"),
                ],
                max_length=20,
            ),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(fields=["event", "seq"], name="audit_by_event"),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(fields=["actor", "seq"], name="audit_by_actor"),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(fields=["at"], name="audit_by_time"),
        ),
        migrations.AddConstraint(
            model_name="grant",
            constraint=models.UniqueConstraint(
                condition=models.Q(("source", None)),
                fields=("user", "role"),
                name="one_grant_per_role",
            ),
        ),
        migrations.AddConstraint(
            model_name="grant",
            constraint=models.UniqueConstraint(
                fields=("user", "role", "source"), name="one_grant_per_source"
            ),
        ),
        migrations.CreateModel(
            name="Alarm",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=20)),
                ("raised_at", models.DateTimeField(null=True)),
                ("turning_since", models.DateTimeField(null=True)),
                (
                    "source",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.source",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("source", "name"), name="one_alarm_each")
                ],
            },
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
        migrations.CreateModel(
            name="Bucket",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("measure", models.CharField(max_length=20)),
                ("label", timetravel.models.fields.AnyText(default="")),
                ("span", models.PositiveIntegerField()),
                ("start", models.BigIntegerField()),
                ("count", models.BigIntegerField(default=0)),
                ("total", models.FloatField(default=0)),
                ("bins", timetravel.models.fields.AnyJson(default=list)),
                ("peak", models.FloatField(default=0)),
                ("last", models.FloatField(default=0)),
                ("sampled_at", models.FloatField(default=0)),
                (
                    "source",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.source",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["measure", "source"], name="bucket_by_measure")],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("source", "span", "start", "measure", "label"),
                        name="one_bucket_each",
                    )
                ],
            },
        ),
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
            name="FeedEntry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uid", models.UUIDField(default=uuid.uuid4)),
                (
                    "kind",
                    models.CharField(
                        choices=[("run.ended", "Outcome"), ("decision.handed_over", "Decision")],
                        max_length=30,
                    ),
                ),
                ("data", models.TextField()),
                ("sealed", models.BooleanField(default=False)),
                ("position", models.BigIntegerField(null=True, unique=True)),
                (
                    "created_at",
                    models.DateTimeField(db_index=True, default=django.utils.timezone.now),
                ),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="feed_entries",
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
            ],
        ),
        migrations.CreateModel(
            name="Experiment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("ns", timetravel.models.fields.AnyText(default="")),
                ("checkpoint_id", timetravel.models.fields.AnyText()),
                ("origin_head", timetravel.models.fields.AnyText(default="")),
                ("name", timetravel.models.fields.AnyText()),
                ("reason", timetravel.models.fields.AnyText(default="")),
                ("actor", models.CharField(max_length=40)),
                ("actor_name", timetravel.models.fields.AnyText()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("batch", models.CharField(default="", max_length=32)),
                ("idempotency_key", models.CharField(default="", max_length=64)),
                ("graph", models.TextField(default="")),
                ("fork", timetravel.models.fields.AnyJson(default=dict)),
                ("timeout", models.FloatField(default=120)),
                ("step_limit", models.PositiveIntegerField(default=100)),
                ("code", timetravel.models.fields.AnyJson(default=dict)),
                ("ending", models.CharField(default="", max_length=12)),
                ("memory_codec", models.TextField(default="")),
                ("memory", models.BinaryField(default=b"")),
                ("holds_codec", models.TextField(default="")),
                ("holds", models.BinaryField(default=b"")),
                (
                    "origin",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="experiments",
                        to="timetravel.thread",
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.thread",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="timetravel.run",
                    ),
                ),
                (
                    "thread",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="experiment",
                        to="timetravel.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="FeedHead",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("position", models.BigIntegerField(default=0)),
                ("expired_through", models.BigIntegerField(default=0)),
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
            name="Handover",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("heard_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("report", timetravel.models.fields.AnyJson(default=dict)),
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="handover",
                        to="timetravel.run",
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
        migrations.CreateModel(
            name="Identity",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("issuer", models.CharField(max_length=255)),
                ("subject", models.CharField(max_length=255)),
                (
                    "user",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="timetravel_identity",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("issuer", "subject"), name="one_user_per_identity"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="ImportedBundle",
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
                ("manifest", timetravel.models.fields.AnyJson()),
                ("receipts", timetravel.models.fields.AnyJson()),
                ("entries", timetravel.models.fields.AnyJson()),
                ("key_checked", models.BooleanField()),
                ("imported_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="Lease",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField(unique=True)),
                ("holder", models.TextField()),
                ("since", models.DateTimeField()),
                ("until", models.DateTimeField()),
                ("details", timetravel.models.fields.AnyJson(default=dict)),
            ],
        ),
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
        migrations.CreateModel(
            name="OutsideAction",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("resume", "Resumed outside the dashboard"),
                            ("edit", "Edited outside the dashboard"),
                            ("fork", "Forked outside the dashboard"),
                        ],
                        max_length=10,
                    ),
                ),
                ("ns", timetravel.models.fields.AnyText()),
                ("checkpoint_id", timetravel.models.fields.AnyText()),
                ("review_key", models.BigIntegerField(null=True)),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="outside_actions",
                        to="timetravel.thread",
                    ),
                ),
            ],
        ),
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
            name="Seal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("seq", models.BigIntegerField()),
                ("salt", models.CharField(max_length=32)),
                ("leaves", models.BinaryField()),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="seals",
                        to="timetravel.thread",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("thread", "seq"), name="one_seal_per_entry")
                ],
            },
        ),
        migrations.CreateModel(
            name="Share",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.PositiveIntegerField()),
                ("checkpoints", models.PositiveBigIntegerField()),
                ("cursor", timetravel.models.fields.AnyJson(default=dict)),
                ("done", models.BooleanField(default=False)),
                ("faulty", models.BooleanField(default=False)),
                (
                    "source",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="shares",
                        to="timetravel.source",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("source", "number"), name="one_share_each")
                ],
            },
        ),
        migrations.CreateModel(
            name="SignInCount",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.CharField(max_length=64, unique=True)),
                ("method", models.CharField(max_length=20)),
                ("name", models.TextField(default="")),
                ("any_name", models.BooleanField(default=True)),
                ("address", models.CharField(default="", max_length=50)),
                ("count", models.PositiveIntegerField(default=0)),
                ("locked", models.BooleanField(default=False)),
                ("ends_at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Survey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("turn", models.PositiveBigIntegerField(default=0)),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_at", models.DateTimeField(null=True)),
                ("behind", models.BooleanField(default=False)),
                ("cursors", timetravel.models.fields.AnyJson(default=dict)),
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
            name="ThreadCount",
            fields=[
                (
                    "thread",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="counted",
                        serialize=False,
                        to="timetravel.thread",
                    ),
                ),
                ("size", models.BigIntegerField()),
                ("generation", models.PositiveBigIntegerField()),
                ("last_checkpoint", models.BigIntegerField()),
                ("last_write", models.BigIntegerField()),
                (
                    "source",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.source",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["source", "size"], name="count_by_source"),
                    models.Index(fields=["size"], name="count_by_size"),
                ],
            },
        ),
        migrations.CreateModel(
            name="TokenScope",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                (
                    "source",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.source",
                    ),
                ),
                (
                    "token",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="scopes",
                        to="timetravel.token",
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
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
            name="TrailQuota",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=40, unique=True)),
                ("ends_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("listed", models.PositiveIntegerField(default=0)),
                ("left_out", models.PositiveIntegerField(default=0)),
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
            name="Watermark",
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
                ("sealed", models.PositiveBigIntegerField(default=0)),
                ("noticed", models.PositiveBigIntegerField(default=0)),
            ],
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
                ("author", timetravel.models.fields.AnyText(default="")),
                ("graph", models.TextField(default="")),
                ("definition", timetravel.models.fields.AnyJson(default=dict)),
                ("guarded_nodes", timetravel.models.fields.AnyJson(default=list)),
                ("revision", models.PositiveIntegerField(default=0)),
                ("baseline", models.BinaryField(default=b"")),
                ("accepted_by", timetravel.models.fields.AnyText(default="")),
                ("accepted_at", models.DateTimeField(null=True)),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="cases",
                        to="timetravel.thread",
                    ),
                ),
                (
                    "suite",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="cases",
                        to="timetravel.suite",
                    ),
                ),
            ],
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
            options={
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("status__in", ["queued", "running"])),
                        fields=("suite",),
                        name="one_active_run_per_suite",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("uid", models.UUIDField(default=uuid.uuid4)),
                ("endpoint", timetravel.models.fields.AnyText()),
                ("mailbox", timetravel.models.fields.AnyText(default="")),
                ("kind", models.CharField(max_length=30)),
                ("data", timetravel.models.fields.AnyJson(default=dict)),
                (
                    "status",
                    models.CharField(
                        choices=[("waiting", "Waiting"), ("sent", "Sent"), ("failed", "Failed")],
                        default="waiting",
                        max_length=10,
                    ),
                ),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("error", timetravel.models.fields.AnyText(default="")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("sent_at", models.DateTimeField(null=True)),
                (
                    "review",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.review",
                    ),
                ),
                (
                    "thread",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="timetravel.thread",
                    ),
                ),
                (
                    "entry",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="timetravel.feedentry",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["status", "due_at"], name="delivery_due")],
            },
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
    ]
