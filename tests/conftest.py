import compileall
import gc
import os
import sys
import tempfile
from pathlib import Path

import django
from hypothesis import settings

# Python's default of 700 spends a third of an import in looking for garbage.
gc.set_threshold(50_000)
# Where bytecode is turned off, each of the processes that tests start would compile the package.
compileall.compile_dir(Path(__file__).parents[1] / "timetravel", quiet=2)
_keeps_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, False

for name in [name for name in os.environ if name.startswith(("TIMETRAVEL_", "LANGGRAPH_"))]:
    del os.environ[name]
for prefix in ("LANGSMITH", "LANGCHAIN"):
    os.environ[f"{prefix}_TRACING"] = os.environ[f"{prefix}_TRACING_V2"] = "false"

# A test that forgets the `archive` fixture finds no tables here, and never a developer's own data.
_home = tempfile.TemporaryDirectory(prefix="timetravel-home-")
os.environ["TIMETRAVEL_HOME"] = _home.name
os.environ["DJANGO_SETTINGS_MODULE"] = "timetravel.settings"
django.setup()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.fixtures", "tests.support.reviews", "tests.support.browsers"]


def pytest_configure():
    from django.conf import settings

    settings.ALLOWED_HOSTS = [*settings.ALLOWED_HOSTS, "testserver"]
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    settings.WHITENOISE_AUTOREFRESH = True  # or each test client would list every static file


def pytest_collection_finish():
    sys.dont_write_bytecode = _keeps_no_bytecode
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or pycryptodome's curves outlive their C library, and Python crashes at exit
