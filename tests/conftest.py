"""Loads the shared fixtures, and sorts the tests into two tiers.

`make test` leaves out the tests that are marked `slow`, and `make test-all` runs them too. A test
gets that mark by itself if it needs Postgres, a browser or a served dashboard, or lies in one of
`SLOW_FOLDERS`. Mark a long sweep by hand. The mark `smoke` keeps a test in `make test` regardless.
"""

import compileall
import gc
import sys
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).parent
SLOW_FIXTURES = {"postgres", "browser", "dashboard", "module_dashboard"}
SLOW_FOLDERS = [TESTS / "browser", TESTS / "releases"]

pytest_plugins = ["tests.support.fixtures", "tests.support.reviews", "tests.support.browsers"]

# Python's default of 700 spends a third of an import in looking for garbage.
gc.set_threshold(50_000)
# Where bytecode is turned off, each of the processes that tests start would compile the package.
compileall.compile_dir(TESTS.parent / "timetravel", quiet=2)
_keeps_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, False

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return (
        not SLOW_FIXTURES.isdisjoint(item.fixturenames)
        or any(isinstance(value, str) and value == "postgres" for value in parameters)
        or any(item.path.is_relative_to(folder) for folder in SLOW_FOLDERS)
    )


def pytest_itemcollected(item):
    if is_slow(item) and not item.get_closest_marker("smoke"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    sys.dont_write_bytecode = _keeps_no_bytecode
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or pycryptodome's curves outlive their C library, and Python crashes at exit
