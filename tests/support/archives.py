"""Archives that a test has to itself, on SQLite or Postgres.

pytest-django's `db` rolls back one transaction, which no thread or child process can see into.
Its `transactional_db` flushes the tables, which the audit trail's triggers refuse. So a test that
commits gets a copy of a migrated archive instead, through the `archive` fixture.
"""

import hashlib
import shutil
import sqlite3
from contextlib import contextmanager, nullcontext
from pathlib import Path

import django
import pytest
from django.core.management import call_command
from django.db import connections

import timetravel
from timetravel.settings import database_settings

on_both_archives = pytest.mark.parametrize(
    "archive", ["sqlite", "postgres"], indirect=True, ids=["sqlite-archive", "postgres-archive"]
)
# Lifts pytest-django's ban on database access. The `allow_archives` fixture sets it.
unblock = nullcontext


def forget_connection():
    connections.close_all()
    connections["default"]  # it must exist to be deleted
    del connections["default"]


@contextmanager
def using(url):
    """Points Django at this archive, also in the threads that start meanwhile."""
    before = connections.settings["default"]

    def switch(settings):
        forget_connection()
        connections.settings["default"] = settings

    wanted = database_settings(url, None)
    if url.startswith("sqlite"):  # tests kill processes, but never the machine
        wanted["OPTIONS"]["init_command"] += "; PRAGMA synchronous=OFF"
    switch(connections.configure_settings({"default": wanted})["default"])
    try:
        with unblock():
            yield url
    finally:
        switch(before)


def schema_digest():
    """A digest of everything that decides what a newly migrated SQLite archive contains."""
    package = Path(timetravel.__file__).parent
    files = [*sorted(package.glob("migrations/*.py")), package / "models" / "fields.py"]
    parts = [django.__version__, sqlite3.sqlite_version, *(file.read_text() for file in files)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def migrate(url):
    with using(url):
        call_command("migrate", verbosity=0, skip_checks=True)


@contextmanager
def sqlite_archive(template, folder):
    path = folder / "archive.sqlite3"
    shutil.copy(template, path)
    with using(f"sqlite:///{path}") as url:
        yield url


@contextmanager
def postgres_archive(template, server):
    with server.database(template.rpartition("/")[2]) as url, using(url):
        yield url
