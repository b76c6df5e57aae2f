import datetime as dt
import json
from typing import Any

import django.utils.timezone
from django.db import migrations, models

import timetravel.models.fields

LINK_LIFETIME = dt.timedelta(hours=24)


def read_the_trail(apps: Any, editor: Any) -> None:
    """The audit trail knows the last policies that were served, and who issued each link."""

    def rows(model: str) -> Any:
        return apps.get_model("timetravel", model).objects.using(editor.connection.alias)

    changes = rows("AuditPayload").filter(entry__event="policies.changed")
    if last := changes.select_related("entry").order_by("-entry_id").first():
        try:
            tables = {"sources": {}} | json.loads(last.text)["policies"]
        except (ValueError, KeyError, TypeError):
            pass  # it was tampered with, which only an upgraded archive can verify
        else:
            rows("Policies").create(pk=1, tables=tables, since=last.entry.at, served=True)
    issued = rows("AuditEntry").filter(event="user.link_issued").order_by("seq")
    for link in rows("SignInLink"):
        if entry := issued.filter(at__gte=link.expires_at - LINK_LIFETIME).first():
            link.issued_by = entry.actor
            link.save(update_fields=["issued_by"])


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0012_loaded_code")]

    operations = [
        migrations.CreateModel(
            name="Policies",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("tables", timetravel.models.fields.AnyJson()),
                ("path", timetravel.models.fields.AnyText(default="")),
                ("since", models.DateTimeField(default=django.utils.timezone.now)),
                ("served", models.BooleanField(default=False)),
            ],
        ),
        migrations.AddField(
            model_name="signinlink",
            name="issued_by",
            field=models.CharField(default="shell", max_length=40),
        ),
        migrations.RunPython(read_the_trail, migrations.RunPython.noop),
    ]
