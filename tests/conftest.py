import os
import tempfile

import django
from hypothesis import settings

for name in [name for name in os.environ if name.startswith(("TIMETRAVEL_", "LANGGRAPH_"))]:
    del os.environ[name]
for prefix in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{prefix}_TRACING"] = os.environ[f"{prefix}_TRACING_V2"] = "false"

# A test that forgets the `archive` fixture finds no tables here, and never a developer's own data.
_home = tempfile.TemporaryDirectory(prefix="timetravel-home-")
os.environ["TIMETRAVEL_HOME"] = _home.name
os.environ["DJANGO_SETTINGS_MODULE"] = "timetravel.site.settings"
django.setup()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.fixtures", "tests.support.desks", "tests.support.browsers"]


def pytest_configure():
    from django.conf import settings

    settings.ALLOWED_HOSTS = [*settings.ALLOWED_HOSTS, "testserver"]
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
