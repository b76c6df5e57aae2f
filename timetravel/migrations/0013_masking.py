from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0012_people")]

    operations = []
