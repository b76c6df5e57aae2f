import django.db.models.deletion
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("timetravel", "0009_setup_answers"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="approval",
            name="one_pending_approval",
        ),
        migrations.AddField(
            model_name="approval",
            name="operation",
            field=models.OneToOneField(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="approval",
                to="timetravel.operation",
            ),
        ),
        migrations.AddField(
            model_name="approval",
            name="recovery",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
        migrations.AddField(
            model_name="operation",
            name="results",
            field=timetravel.models.fields.AnyJson(default=dict),
        ),
        migrations.AddField(
            model_name="review",
            name="trouble_told",
            field=models.BooleanField(default=True),
        ),
        migrations.AlterField(
            model_name="operation",
            name="action",
            field=models.CharField(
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
        migrations.AlterField(
            model_name="review",
            name="status",
            field=models.CharField(
                choices=[
                    ("open", "Open"),
                    ("decided", "Decided"),
                    ("failed", "Failed"),
                    ("stuck", "Stuck"),
                    ("closed", "Closed"),
                ],
                default="open",
                max_length=10,
            ),
        ),
        migrations.AddConstraint(
            model_name="approval",
            constraint=models.UniqueConstraint(
                condition=models.Q(("decision", None), ("operation", None), ("voided", False)),
                fields=("review",),
                name="one_pending_approval",
            ),
        ),
    ]
