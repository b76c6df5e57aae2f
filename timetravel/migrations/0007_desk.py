from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0006_scopes_and_kinds")]

    operations = []
