from importlib import import_module
from typing import Any

from django.conf import settings
from django.db import migrations


def forget_drafts(apps: Any, editor: Any) -> None:
    """Clear what reviewers typed, which old sessions keep and an erasure would not find."""
    store = import_module(settings.SESSION_ENGINE).SessionStore
    installed = "django.contrib.sessions" in settings.INSTALLED_APPS
    if not (installed and hasattr(store, "get_model_class")):  # they are not in the database
        return
    model, connection = store.get_model_class(), editor.connection
    if model._meta.db_table not in connection.introspection.table_names():
        return
    sessions = model.objects.using(connection.alias)
    for key, stored in sessions.values_list("session_key", "session_data").iterator():
        data = store().decode(stored)
        kept = {name: value for name, value in data.items() if not _is_draft(name, value)}
        if kept != data:
            sessions.filter(session_key=key).update(session_data=store().encode(kept))


def _is_draft(name: str, value: object) -> bool:
    return name.startswith("timetravel") and isinstance(value, dict) and "run" in value


class Migration(migrations.Migration):
    dependencies = [("timetravel", "0017_encrypted_notes")]
    operations = [migrations.RunPython(forget_drafts, migrations.RunPython.noop)]
