from typing import Any

from django.db import migrations

REFUSAL = "audit entries are append-only"
# REPLACE and TRUNCATE go around a trigger on DELETE. A payload may be erased, but never changed.
STATEMENTS = {
    "sqlite": [
        "CREATE TRIGGER timetravel_audit_no_replace BEFORE INSERT ON timetravel_auditentry"
        " WHEN EXISTS (SELECT 1 FROM timetravel_auditentry WHERE seq = NEW.seq)"
        f" BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END",
        "CREATE TRIGGER timetravel_payload_no_update BEFORE UPDATE ON timetravel_auditpayload"
        f" BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END",
    ],
    "postgresql": [
        # An empty table may be truncated, as the tests of a surrounding Django project do.
        "CREATE FUNCTION timetravel_audit_refuse_unless_empty() RETURNS trigger LANGUAGE plpgsql"
        " AS $$ BEGIN IF EXISTS (SELECT 1 FROM timetravel_auditentry)"
        f" THEN RAISE EXCEPTION '{REFUSAL}'; END IF; RETURN NULL; END $$",
        "CREATE TRIGGER timetravel_audit_no_truncate BEFORE TRUNCATE ON timetravel_auditentry"
        " EXECUTE FUNCTION timetravel_audit_refuse_unless_empty()",
        "CREATE TRIGGER timetravel_payload_no_update BEFORE UPDATE ON timetravel_auditpayload"
        " FOR EACH ROW EXECUTE FUNCTION timetravel_audit_refuse()",
    ],
}


def refuse_more(apps: Any, editor: Any) -> None:
    for statement in STATEMENTS[editor.connection.vendor]:
        editor.execute(statement)


def stamp_earlier_lines(apps: Any, editor: Any) -> None:
    """No rules have this digest, so the server indexes these lines again."""
    alias = editor.connection.alias
    if apps.get_model("timetravel", "LogLine").objects.using(alias).exists():
        apps.get_model("timetravel", "MaskStamp").objects.using(alias).create(rules=0)


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0006_desk_lab_and_retention")]

    operations = [migrations.RunPython(refuse_more), migrations.RunPython(stamp_earlier_lines)]
