import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.types import Command

from tests.archive.reading import fresh_picture, ingest, open_reviews, picture, report, thread
from tests.support.apps import Application
from tests.support.dashboards import wait_for
from timetravel.models import Source, Thread


def test_rowids_used_again_after_a_delete_are_read(following, app):
    for name in ("kept", "deleted"):
        app.start("plain", name)
    sync = following(app.address)
    app.saver.delete_thread("deleted")
    app.start("plain", "same size")
    sync.run(census=False)
    assert (report("deleted")["deleted"], report("same size")["status"]) == (True, "done")
    assert picture(sync.source)["same size"] == fresh_picture(app.address)["same size"]


def test_rowids_renumbered_by_vacuum_hide_nothing(following, app):
    for name in ("deleted", "t-1"):
        app.start("form", name)
    sync = following(app.address)
    app.saver.delete_thread("deleted")
    app.execute("VACUUM")
    for table in ("checkpoints", "writes"):  # which VACUUM is free to do
        app.execute(f"UPDATE {table} SET rowid = rowid - 2")
    app.invoke("form", "t-1", Command(resume="Ada"))
    sync.run(census=False)
    assert open_reviews() == ["Age?"]


@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile])
def test_another_store_put_in_its_place_is_read_in_full(following, app, tmp_path, replace):
    app.start("approval", "old")
    app.close()
    with Application(str(tmp_path / "other.sqlite"), tmp_path) as other:
        other.start("form", "new")
    sync = following(app.address)
    replace(other.address, app.address)
    sync.run(census=False)
    assert (report("old")["deleted"], open_reviews()) == (True, ["Name?"])


@pytest.mark.parametrize("how", ["renamed", "copied", "restored"])
@pytest.mark.parametrize("answers", [["Ada"], ["Ada", 36]])
def test_an_older_backup_brings_its_question_back(following, app, tmp_path, how, answers):
    app.start("form")
    app.start("plain", "later")
    backup = tmp_path / "backup.sqlite"
    with closing(sqlite3.connect(backup)) as copy:
        app.saver.conn.backup(copy)
    sync = following(app.address)
    for answer in answers:
        app.invoke("form", "t-1", Command(resume=answer))
    sync.run()
    assert "Name?" not in open_reviews()
    if how == "restored":
        with closing(sqlite3.connect(backup)) as copy:
            copy.backup(app.saver.conn)
    else:
        app.close()
        (os.replace if how == "renamed" else shutil.copyfile)(backup, app.address)
    sync.run(census=False)
    assert open_reviews() == ["Name?"]


def test_an_application_that_closes_can_fold_its_log_into_the_file(following, app):
    app.start("form")
    following(app.address)
    app.close()
    assert not Path(f"{app.address}-wal").exists()


def test_a_file_that_vanishes_is_reported_and_read_when_it_returns(watcher, app, tmp_path):
    app.start("form")
    app.close()
    ingest(app.address)
    watcher.start()
    os.replace(app.address, tmp_path / "away.sqlite")
    wait_for(lambda: "does not exist" in Source.objects.get().error)
    assert (thread().deleted_at, open_reviews()) == (None, ["Name?"])
    with Application(str(tmp_path / "away.sqlite"), tmp_path) as away:
        away.invoke("form", "t-1", Command(resume="Ada"))
    os.replace(away.address, app.address)
    wait_for(lambda: open_reviews() == ["Age?"] and not Source.objects.get().error)


def test_a_read_only_folder_is_read_without_side_files(following, tmp_path, monkeypatch):
    folder = tmp_path / "locked"
    folder.mkdir()
    path = str(folder / "store.sqlite")
    with Application(path, tmp_path) as app:
        app.start("form")
    # Permissions do not bind root, so the check is told what another user would find.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    sync = following(path)
    assert (os.listdir(folder), open_reviews()) == (["store.sqlite"], ["Name?"])
    with Application(path, tmp_path) as app:
        app.start("plain", "t-2")
        sync.run(census=False)
    assert Thread.objects.count() == 2
