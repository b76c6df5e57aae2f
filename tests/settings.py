"""Django's settings for the tests: the real ones, cut off from the developer's own data."""

import os
import tempfile

for name in [name for name in os.environ if name.startswith(("TIMETRAVEL_", "LANGGRAPH_"))]:
    del os.environ[name]
os.environ.pop("VIRTUAL_ENV", None)  # or it would choose the interpreter that runs graphs
for prefix in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{prefix}_TRACING"] = os.environ[f"{prefix}_TRACING_V2"] = "false"

_home = tempfile.TemporaryDirectory(prefix="timetravel-home-")
os.environ["TIMETRAVEL_HOME"] = _home.name
# The processes that tests start get the real settings, and keep the variables that they are given.
os.environ["DJANGO_SETTINGS_MODULE"] = "timetravel.settings"

from timetravel.settings import *  # noqa: E402, F403

DB_FILE = f"{_home.name}/db.sqlite3"
DATABASES["default"]["NAME"] = DB_FILE  # noqa: F405
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # or each test client would list every static file
