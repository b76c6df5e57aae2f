import django.db.models.deletion
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0015_retention")]

    operations = [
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
    ]
