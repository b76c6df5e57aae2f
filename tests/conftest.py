"""Loads the shared fixtures, and sorts the tests into two tiers.

`make test` leaves out the tests that are marked `slow`, and `make test-all` runs them too.
A test gets that mark by itself if it:

- needs Postgres, MongoDB, a browser, an application's environment or the `timetravel` script,
- lies in one of `SLOW_FOLDERS`, or
- uses `archive` or a runner, and is not the first of its parametrised cases.

Mark by hand any other test that takes most of a second or more, such as a sweep. The mark `smoke`
keeps a test in `make test`, unless it needs a database server.
"""

import compileall
import gc
import re
import sys
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).parent
SLOW_FIXTURES = {"browser", "cloned", "dashboard", "module_dashboard", "old_app"}
FIRST_CASE_FIXTURES = {"archive", "host"}
SLOW_FOLDERS = [TESTS / "browser", TESTS / "releases"]
# A parameter that names a database server, or one of the corpus's Postgres dumps.
DATABASE_PARAMETER = re.compile(r"postgres|mongodb(_set)?|[\w.]+/store\.sql(\.expected\.json)?")

pytest_plugins = [
    "tests.support.mongodb",
    "tests.support.fixtures",
    "tests.support.reviews",
    "tests.support.browsers",
    "tests.support.agent_servers",
    "tests.support.served_reviews",
    "tests.versions.harness",
]

# Python's default of 700 spends a third of an import in looking for garbage.
gc.set_threshold(50_000)
# Where bytecode is turned off, each of the processes that tests start would compile the package.
compileall.compile_dir(TESTS.parent / "timetravel", quiet=2)
_keeps_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, False

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def needs_database(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [value for value in parameters if isinstance(value, str)]
    return "postgres" in item.fixturenames or any(map(DATABASE_PARAMETER.fullmatch, names))


def is_slow(item):
    is_later_case = hasattr(item, "callspec") and any(item.callspec.indices.values())
    return (
        not SLOW_FIXTURES.isdisjoint(item.fixturenames)
        or any(item.path.is_relative_to(folder) for folder in SLOW_FOLDERS)
        or (is_later_case and not FIRST_CASE_FIXTURES.isdisjoint(item.fixturenames))
    )


def pytest_itemcollected(item):
    if needs_database(item) or (is_slow(item) and not item.get_closest_marker("smoke")):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    sys.dont_write_bytecode = _keeps_no_bytecode
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or pycryptodome's curves outlive their C library, and Python crashes at exit
