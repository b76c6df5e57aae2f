from django.db import migrations, models
from django.utils import timezone

from timetravel.models.fields import AnyJson, AnyText, DerivedJson
from timetravel.models.kinds import kind_choices


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0018_forget_drafts")]
    operations = [
        migrations.AlterField(
            model_name="source",
            name="kind",
            field=models.CharField(choices=kind_choices, max_length=20),
        ),
        migrations.AddField(model_name="source", name="server_url", field=AnyText(default="")),
        migrations.AddField(
            model_name="source", name="server_headers", field=models.TextField(default="")
        ),
        migrations.AddField(
            model_name="source", name="owner", field=models.CharField(default="", max_length=20)
        ),
        migrations.AddField(
            model_name="source", name="resume_as_own_user", field=models.BooleanField(default=False)
        ),
        migrations.CreateModel(
            name="ServedGraph",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", AnyText()),
                ("info", AnyJson(default=dict)),
                (
                    "source",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=models.CASCADE,
                        related_name="served_graphs",
                        to="timetravel.source",
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("source", "name"), name="one_served_graph_per_name"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Submission",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("created_at", models.DateTimeField(db_index=True, default=timezone.now)),
                ("reply", models.TextField(null=True)),
                ("has_page", models.BooleanField(default=False)),
            ],
        ),
        migrations.AddField(
            model_name="note", name="changed_at", field=models.DateTimeField(null=True)
        ),
        migrations.AddField(model_name="note", name="withdrawn_by", field=AnyText(default="")),
        migrations.AddField(model_name="checkpoint", name="story", field=DerivedJson(null=True)),
        migrations.AddField(
            model_name="checkpoint", name="turns", field=models.IntegerField(null=True)
        ),
        migrations.AddField(
            model_name="checkpoint", name="tool_errors", field=models.IntegerField(null=True)
        ),
        migrations.AddField(model_name="thread", name="story", field=DerivedJson(null=True)),
        migrations.AddField(
            model_name="thread", name="turns", field=models.PositiveIntegerField(default=0)
        ),
        migrations.AddField(
            model_name="thread", name="tool_errors", field=models.PositiveIntegerField(default=0)
        ),
        migrations.AlterField(
            model_name="tag",
            name="kind",
            field=models.CharField(
                choices=[
                    ("key", "Key"),
                    ("node", "Node"),
                    ("error", "Error"),
                    ("tool", "Tool"),
                    ("failed", "Failed Tool"),
                    ("finding", "Finding"),
                ],
                max_length=8,
            ),
        ),
        migrations.AddField(model_name="review", name="request", field=DerivedJson(null=True)),
    ]
