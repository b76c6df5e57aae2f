from django.db import migrations, models

from timetravel.models.kinds import kind_choices


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0018_forget_drafts")]
    operations = [
        migrations.AlterField(
            model_name="source",
            name="kind",
            field=models.CharField(choices=kind_choices, max_length=20),
        ),
    ]
