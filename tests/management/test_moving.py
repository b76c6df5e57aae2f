"""The steps of docs/backups.md, run as they are written."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from django.apps import apps

from tests.support import archives
from tests.support.apps import REPOSITORY
from tests.support.archives import on_both_archives
from timetravel.archive.erasure import erase_thread
from timetravel.archive.fulltext import matching, text_of
from timetravel.archive.schema import move_archive
from timetravel.audit.events import SHELL
from timetravel.audit.seals.actions import seal
from timetravel.errors import Conflict, Invalid
from timetravel.formats.words import joined_words
from timetravel.models import AuditEntry, Passage, Source, Thread

pytestmark = pytest.mark.slow


def contents():
    """Every row of every table, less the words that only Postgres keeps for its index."""

    def cell(value):
        return bytes(value) if isinstance(value, memoryview) else value

    found = {}
    for model in apps.get_models(include_auto_created=True):
        names = [field.attname for field in model._meta.fields if field is not Passage.words.field]
        rows = [tuple(map(cell, row)) for row in model._base_manager.values_list(*names)]
        found[model._meta.label] = sorted(rows, key=repr)
    return found


def work(reviews):
    reviews.carry_out(
        reviews.pause("transfer", "paid", note="the heron\x00"), edits={"amount": "9.10"}
    )
    waiting = reviews.pause("approval", "waiting")
    erased = reviews.pause("approval", "erased").thread
    seal()
    erase_thread(actor=SHELL, thread=erased, reason="asked")
    return waiting, erased.pk


def test_an_archive_moves_to_postgres_whole_and_goes_on_working(
    archive, reviews, postgres, postgres_template, dashboard
):
    (waiting, erased), path = work(reviews), Path(archive.removeprefix("sqlite:///"))
    before = contents()
    with archives.postgres_archive(postgres_template, postgres) as url:
        with closing(sqlite3.connect(path)) as server:
            server.execute("SELECT 1 FROM timetravel_source").fetchall()
            with pytest.raises(Conflict, match="is in use"):
                move_archive(path)
        with pytest.raises(Invalid, match="is not a timetravel archive"):
            sqlite3.connect(other := path.with_name("other")).execute(
                "CREATE TABLE t (a)"
            ).connection.close()
            move_archive(other)
        refused = dashboard.run("move", path)
        assert "Set TIMETRAVEL_DATABASE_URL to the Postgres" in refused.stderr
        dashboard.env["TIMETRAVEL_DATABASE_URL"] = url
        path.with_name("secret_key").write_text("the old installation's")
        moved = dashboard.run("move", path)
        assert moved.stdout.startswith("Moved")
        assert "The secret key is not the one in" in moved.stderr

        after, grown = contents(), {"timetravel.AuditEntry", "timetravel.AuditPayload"}
        assert all(set(before[name]) < set(after[name]) for name in grown)
        assert {name for name in before if before[name] != after[name]} == grown | {
            "timetravel.AuditHead"
        }
        assert AuditEntry.objects.latest("seq").event == "archive.moved"
        assert all(found.words == joined_words(text_of(found)) for found in Passage.objects.all())
        assert matching(["heron"]).get().thread.thread_id == "paid"
        assert reviews.carry_out(waiting, answer=True).status == "succeeded"
        assert reviews.pause("approval", "new").thread_id > erased
        assert dashboard.run("audit", "verify").returncode == 0
        with pytest.raises(Conflict, match="already holds an archive"):
            move_archive(path)
    dashboard.env["TIMETRAVEL_DATABASE_URL"] = archive
    assert "was moved to Postgres" in dashboard.run("history").stderr


@on_both_archives
def test_a_backup_is_restored_by_the_documented_steps(archive, reviews, tmp_path, request):
    kind = "SQLite" if archive.startswith("sqlite") else "Postgres"
    page = (REPOSITORY / "docs/backups.md").read_text()
    back_up, restore = re.findall(rf"```sh\n# A {kind} archive\n(.*?)```", page, re.S)
    (waiting, _), home, backup = work(reviews), tmp_path / "home", tmp_path / "backup"
    before = contents()

    def follow(steps, folder, url):
        env = os.environ | {"TIMETRAVEL_HOME": str(folder), "BACKUP": str(backup)}
        env |= {
            "PATH": f"{Path(sys.executable).parent}:{env['PATH']}",
            "TIMETRAVEL_DATABASE_URL": url,
        }
        done = subprocess.run(["sh", "-ec", steps], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    home.mkdir()
    backup.mkdir()
    (home / "secret_key").write_text("k" * 60)
    if kind == "SQLite":  # a wrong folder must not give an empty backup, which would verify
        with pytest.raises(AssertionError, match="unable to open"):
            follow(back_up, home, archive)
    (home / "timetravel.sqlite3").symlink_to(archive.removeprefix("sqlite:///"))
    follow(back_up, home, archive)
    assert reviews.carry_out(waiting, answer=True).status == "succeeded"

    restored = tmp_path / "restored"
    url = f"sqlite:///{restored}/timetravel.sqlite3"
    if kind == "Postgres":
        url = reviews.enter_context(request.getfixturevalue("postgres").database())
    follow(restore, restored, url)
    with archives.using(url):
        assert contents() == before
        reviews.source = Source.objects.get()
        reviews.sync()
        assert (reviews.waiting("waiting"), len(reviews.app.payments())) == ([], 2)
        assert Thread.objects.count() == 2
