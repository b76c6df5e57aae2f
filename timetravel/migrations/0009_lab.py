import django.db.models.deletion
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0008_delivery")]

    operations = [
        migrations.AddField(
            model_name="experiment",
            name="batch",
            field=models.CharField(default="", max_length=32),
        ),
        migrations.AddField(
            model_name="experiment",
            name="code",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
        migrations.AddField(
            model_name="experiment",
            name="ending",
            field=models.CharField(default="", max_length=12),
        ),
        migrations.AddField(
            model_name="experiment",
            name="fork",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
        migrations.AddField(
            model_name="experiment",
            name="graph",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="experiment",
            name="holds",
            field=models.BinaryField(default=b""),
        ),
        migrations.AddField(
            model_name="experiment",
            name="holds_codec",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="experiment",
            name="memory",
            field=models.BinaryField(default=b""),
        ),
        migrations.AddField(
            model_name="experiment",
            name="memory_codec",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="experiment",
            name="origin_head",
            field=timetravel.models.fields.AnyText(default=""),
        ),
        migrations.AddField(
            model_name="experiment",
            name="root",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="timetravel.thread",
            ),
        ),
        migrations.AddField(
            model_name="experiment",
            name="run",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to="timetravel.run",
            ),
        ),
        migrations.AddField(
            model_name="experiment",
            name="step_limit",
            field=models.PositiveIntegerField(default=100),
        ),
        migrations.AddField(
            model_name="experiment",
            name="timeout",
            field=models.FloatField(default=120),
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
        migrations.AddField(
            model_name="experiment",
            name="idempotency_key",
            field=models.CharField(default="", max_length=64),
        ),
    ]
