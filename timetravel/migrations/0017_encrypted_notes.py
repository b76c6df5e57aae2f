from django.db import migrations

from timetravel.models.fields import EncryptedText


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0016_two_people")]

    # The columns stay as they are. The application encrypts their rows, since that takes its keys.
    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField("comment", "text", EncryptedText()),
                migrations.AlterField("note", "text", EncryptedText()),
            ]
        )
    ]
