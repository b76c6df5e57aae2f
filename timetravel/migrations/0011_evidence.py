from typing import Any

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields

REFUSAL = "audit entries are append-only"
# REPLACE and TRUNCATE go around a trigger on DELETE. A payload may be erased, but never changed.
STATEMENTS = {
    "sqlite": [
        "CREATE TRIGGER timetravel_audit_no_replace BEFORE INSERT ON timetravel_auditentry"
        " WHEN EXISTS (SELECT 1 FROM timetravel_auditentry WHERE seq = NEW.seq)"
        f" BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END",
        "CREATE TRIGGER timetravel_payload_no_update BEFORE UPDATE ON timetravel_auditpayload"
        f" BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END",
    ],
    "postgresql": [
        # An empty table may be truncated, as the tests of a surrounding Django project do.
        "CREATE FUNCTION timetravel_audit_refuse_unless_empty() RETURNS trigger LANGUAGE plpgsql"
        " AS $$ BEGIN IF EXISTS (SELECT 1 FROM timetravel_auditentry)"
        f" THEN RAISE EXCEPTION '{REFUSAL}'; END IF; RETURN NULL; END $$",
        "CREATE TRIGGER timetravel_audit_no_truncate BEFORE TRUNCATE ON timetravel_auditentry"
        " EXECUTE FUNCTION timetravel_audit_refuse_unless_empty()",
        "CREATE TRIGGER timetravel_payload_no_update BEFORE UPDATE ON timetravel_auditpayload"
        " FOR EACH ROW EXECUTE FUNCTION timetravel_audit_refuse()",
    ],
}


def refuse_more(apps: Any, editor: Any) -> None:
    for statement in STATEMENTS[editor.connection.vendor]:
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0010_operations")]

    operations = [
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
        migrations.AddField(
            model_name="outsideaction",
            name="thread",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="outside_actions",
                to="timetravel.thread",
            ),
        ),
        migrations.AddField(
            model_name="seal",
            name="thread",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="seals",
                to="timetravel.thread",
            ),
        ),
        migrations.AddConstraint(
            model_name="seal",
            constraint=models.UniqueConstraint(fields=("thread", "seq"), name="one_seal_per_entry"),
        ),
        migrations.RunPython(refuse_more),
    ]
