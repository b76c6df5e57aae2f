from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0014_suites")]

    operations = []
