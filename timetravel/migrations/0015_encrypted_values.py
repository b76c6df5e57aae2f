from typing import Any

from django.db import migrations

from timetravel.models.fields import EncryptedJson, EncryptedText

# The columns stay as they are. The application encrypts their rows, since that takes its keys.
FIELDS: dict[str, dict[str, Any]] = {
    "approval": {
        "answer": None,
        "edits": dict,
        "argument_edits": dict,
        "recovery": dict,
        "reason": "",
    },
    "case": {"definition": dict},
    "decision": {
        "answer": None,
        "edits": dict,
        "argument_edits": dict,
        "reason": "",
        "shown": dict,
        "draft": dict,
    },
    "experiment": {"fork": dict},
    "handover": {"report": dict},
    "importedbundle": {"receipts": list, "entries": list},
    "operation": {"edits": dict, "results": dict, "reason": ""},
    "run": {"request": dict, "error": "", "traceback": "", "result": dict},
}


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0014_deletions_that_wait")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model,
                    name,
                    (EncryptedText if default == "" else EncryptedJson)(default=default),
                )
                for model, fields in FIELDS.items()
                for name, default in fields.items()
            ]
        )
    ]
