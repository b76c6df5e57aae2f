from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0010_operations")]

    operations = []
