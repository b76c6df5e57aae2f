from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0016_scale")]

    operations = []
