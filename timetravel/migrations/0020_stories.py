from django.db import migrations, models

from timetravel.models.fields import DerivedJson


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0019_more_sources")]
    operations = [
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
    ]
