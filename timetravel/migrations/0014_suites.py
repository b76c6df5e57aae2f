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
    ]
