import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0016_scale")]

    operations = [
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
    ]
