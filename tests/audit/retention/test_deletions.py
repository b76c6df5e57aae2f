"""Following a store's deletions, which a restore must not set off."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.archive.reading import ingest, rows_of
from tests.audit.retention.support import command
from tests.audit.retention.test_erasing import push
from tests.support.api import Api
from tests.support.apps import on_both_stores
from tests.support.reviews import signed_in
from timetravel.audit import tasks
from timetravel.audit.events import SHELL
from timetravel.audit.retention.erasure import waiting_deletions
from timetravel.models import AuditEntry, Source, Thread
from timetravel.sources.actions import change_source
from timetravel.sources.sync import sync_source

pytestmark = pytest.mark.slow


def start(app, *names):
    for name in names:
        app.start("plain", name)


def following(app):
    return change_source(
        actor=SHELL, source=ingest(app.address, name="bank"), follow_deletions=True
    )


def catch_up(source):
    for _ in range(2):
        sync_source(source)
        tasks.follow_overdue_deletions()
    return Thread.objects.count(), sum(len(each.threads) for each in waiting_deletions(SHELL))


def back_up(app, name):
    app.execute(f"VACUUM INTO '{app.folder / name}'")
    return app.folder / name


def restore(app, backup):
    with closing(sqlite3.connect(backup)) as old, closing(sqlite3.connect(app.address)) as live:
        old.backup(live)


def test_even_one_thread_that_a_restore_took_waits_and_can_come_back(archive, app):
    start(app, "old")
    older = back_up(app, "older")
    start(app, "new")
    source, newer = following(app), back_up(app, "newer")
    restore(app, older)
    assert catch_up(source) == (2, 1)
    restore(app, newer)
    assert catch_up(source) == (2, 0)
    app.saver.delete_thread("new")
    assert catch_up(source) == (1, 0)


def test_a_backup_that_is_copied_over_the_store_is_known_by_what_it_lacks(archive, app):
    start(app, "old")
    app.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copyfile(app.address, app.folder / "backup")
    start(app, "new-1", "new-2")
    source = following(app)
    app.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copyfile(app.folder / "backup", app.address)
    assert catch_up(source) == (3, 2)


@pytest.mark.parametrize("app", ["postgres"], indirect=True)
def test_tables_that_are_emptied_to_be_restored_erase_nothing(archive, app):
    start(app, "t-1")
    source = following(app)
    app.execute("TRUNCATE checkpoints, checkpoint_blobs, checkpoint_writes")
    assert catch_up(source) == (1, 1)


@on_both_stores
def test_a_few_deletions_are_followed_and_a_mass_waits(archive, app):
    start(app, *(f"t-{number}" for number in range(14)))
    source = following(app)
    for number in range(2):
        app.saver.delete_thread(f"t-{number}")
    assert catch_up(source) == (12, 0)
    for number in range(2, 13):
        app.saver.delete_thread(f"t-{number}")
    assert catch_up(source) == (12, 11)
    (waiting,) = Api("admin").get("retention/")[1]["waiting_deletions"]
    assert (waiting["source"], waiting["reason"]) == ("bank", "That is unusually many at once.")
    assert "Erased 11 threads" in command("erase", "--deleted", "--source", "bank", "--yes")
    assert Thread.objects.get().thread_id == "t-13"


def test_a_mass_that_is_pushed_one_at_a_time_is_stopped(archive, app):
    start(app, *(names := [f"t-{number}" for number in range(12)]))
    push("agent", rows_of(app.address))
    Source.objects.update(follow_deletions=True)
    for name in names:
        push("agent", deleted=[name])
    tasks.follow_overdue_deletions()
    assert len(waiting_deletions(SHELL)[0].threads) == Thread.objects.count() == 3


@pytest.mark.parametrize("choice", ["keep", "keep by command", "erase"])
def test_an_admin_keeps_or_erases_what_waits(archive, app, choice):
    start(app, "old")
    backup = back_up(app, "backup")
    start(app, "new-1", "new-2")
    source, client = following(app), signed_in("admin")
    restore(app, backup)
    catch_up(source)
    for page in ("/retention/", "/sources/"):
        assert "restored from a backup" in client.get(page).text
    address = f"/sources/{source.pk}/deletions"
    if choice == "erase":
        assert "Erase 2 threads" in client.get(f"{address}/erase/").text
        assert "Erased 2 threads" in client.post(f"{address}/erase/", {"confirm": "erase"}).text
        assert catch_up(source) == (1, 0)
        return
    if choice == "keep":
        assert client.post(f"{address}/keep/").status_code == 302
    else:
        assert "keeps 2 threads" in command("retention", "keep", "--source", "bank")
    assert "No deletion in bank waits" in client.post(f"{address}/keep/", follow=True).text
    assert catch_up(source) == (3, 0)
    assert AuditEntry.objects.filter(event="source.deletions_declined").count() == 1
    app.saver.delete_thread("old")
    assert catch_up(source) == (2, 0)
