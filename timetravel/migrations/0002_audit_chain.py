"""Starts the audit chain, and makes the database itself refuse to change its entries."""

from typing import Any

from django.db import migrations

REFUSAL = "audit entries are append-only"
STATEMENTS = {
    "sqlite": [
        f"CREATE TRIGGER timetravel_audit_no_{verb} BEFORE {verb} ON timetravel_auditentry"
        f" BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
        for verb in ("update", "delete")
    ],
    "postgresql": [
        "CREATE FUNCTION timetravel_audit_refuse() RETURNS trigger LANGUAGE plpgsql"
        f" AS $$ BEGIN RAISE EXCEPTION '{REFUSAL}'; END $$",
        "CREATE TRIGGER timetravel_audit_append_only BEFORE UPDATE OR DELETE"
        " ON timetravel_auditentry FOR EACH ROW EXECUTE FUNCTION timetravel_audit_refuse()",
    ],
}


def start_chain(apps: Any, editor: Any) -> None:
    head = apps.get_model("timetravel", "AuditHead")
    head.objects.using(editor.connection.alias).create(seq=0, hash="0" * 64)
    for statement in STATEMENTS[editor.connection.vendor]:
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0001_initial")]
    operations = [migrations.RunPython(start_chain)]
