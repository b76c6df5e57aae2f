"""Reading a SQLite store that another user writes to never gets in that user's way."""

import asyncio
import multiprocessing
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from tests.archive.reading import fresh_picture, ingest, open_reviews, picture, rows_of
from tests.support.apps import Application
from timetravel.errors import SourceError
from timetravel.runner.savers.sqlite import open_saver
from timetravel.sources import sync
from timetravel.sources.backends.base import Disturbed
from timetravel.sources.backends.sqlite import SqliteStore

APPLICATION, TIMETRAVEL, GROUP = 20001, 20002, 20000
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")


class User:
    """A function that runs in a process of its own, as another user."""

    def __init__(self, uid, work, *arguments, group=GROUP):
        def run():
            os.setgroups([GROUP])
            os.setgid(group)
            os.setuid(uid)
            try:
                sending.send(work(*arguments))
            except Exception as error:
                sending.send(repr(error))

        context = multiprocessing.get_context("fork")
        self._result, sending = context.Pipe(duplex=False)
        self.process = context.Process(target=run, daemon=True)
        self.process.start()

    def result(self):
        assert self._result.poll(120)
        self.process.join()
        return self._result.recv()


def save(path, *thread_ids):
    """Like an application that opens its store for each request."""
    for thread_id in thread_ids:
        with Application(str(path), path.parent) as app:
            app.start("form", thread_id)
    return "saved"


def count_threads(path):
    return len({row.thread_id for row in rows_of(path)})


def open_to_write(path):
    async def opening():
        async with open_saver(str(path), "", JsonPlusSerializer()):
            return "opened"

    return asyncio.run(opening())


@pytest.fixture
def theirs(tmp_path):
    """A closed store of the application's, in a folder that its group may write to."""
    save(tmp_path / "store.sqlite", "first")  # here, since other users may not reach our modules
    open_to_write(tmp_path / "store.sqlite")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(shutil.copy(tmp_path / "store.sqlite", folder))
        for each, mode in ((path, 0o644), (path.parent, 0o2775)):
            os.chown(each, APPLICATION, GROUP)
            each.chmod(mode)
        yield path


@pytest.fixture
def shared(tmp_path):
    """A closed store of ours that others may write to, which is read with the same care."""
    (path := tmp_path / "data" / "store.sqlite").parent.mkdir()
    save(path, "a", "b")
    path.chmod(0o664)
    return path


@as_root
def test_the_application_can_still_save_after_another_user_has_read(theirs):
    assert User(TIMETRAVEL, count_threads, theirs).result() == 1
    assert os.listdir(theirs.parent) == ["store.sqlite"]
    assert User(APPLICATION, save, theirs, "second").result() == "saved"
    assert User(TIMETRAVEL, count_threads, theirs).result() == 2


@as_root
@pytest.mark.slow
def test_an_application_that_keeps_opening_and_closing_loses_no_save_to_a_reader(theirs):
    def follow():
        counts = [0]
        while counts[-1] < 61:
            counts.append(len(list(SqliteStore(theirs).census())))
        return counts == sorted(counts)

    reader = User(TIMETRAVEL, follow)
    try:
        assert User(APPLICATION, save, theirs, *map(str, range(60))).result() == "saved"
        assert reader.result() is True
    finally:
        reader.process.kill()
    assert {file.stat().st_uid for file in theirs.parent.iterdir()} == {APPLICATION}


@as_root
def test_a_log_without_its_index_is_neither_skipped_nor_given_one(theirs, app):
    app.start("form")
    shutil.copyfile(app.address, theirs)
    os.chown(shutil.copy(f"{app.address}-wal", f"{theirs}-wal"), APPLICATION, GROUP)
    assert "which the file's owner must make" in User(TIMETRAVEL, count_threads, theirs).result()
    assert not Path(f"{theirs}-shm").exists()
    assert User(APPLICATION, count_threads, theirs).result() == 2


@as_root
def test_writing_is_refused_unless_the_owner_could_use_our_side_files(theirs):
    theirs.chmod(0o664)
    assert User(TIMETRAVEL, open_to_write, theirs, group=TIMETRAVEL).result() == "opened"
    theirs.parent.chmod(0o775)
    refusal = User(TIMETRAVEL, open_to_write, theirs, group=TIMETRAVEL).result()
    assert "files that its owner cannot write to" in refusal
    assert os.listdir(theirs.parent) == ["store.sqlite"]


def test_no_side_file_is_made_and_an_open_stores_log_is_read(archive, shared):
    ingest(shared)
    assert (os.listdir(shared.parent), len(open_reviews())) == (["store.sqlite"], 2)
    with Application(str(shared), shared.parent) as app:
        app.start("form", "c")
        ingest(shared)
        assert len(open_reviews()) == 3
    assert os.listdir(shared.parent) == ["store.sqlite"]


def save_into_the_file(path, thread_id):
    with Application(str(path), path.parent) as app:
        app.start("form", thread_id, note="makes the file grow " * 2000)
        app.execute("PRAGMA wal_checkpoint")


def test_no_row_is_given_out_once_the_file_has_changed_under_the_read(shared):
    with closing(SqliteStore(shared).rows(["a", "b"], None)) as rows:
        next(rows)
        save_into_the_file(shared, "c")
        with pytest.raises(Disturbed):
            next(rows)


def test_a_sync_that_was_disturbed_reads_again(archive, shared, monkeypatch):
    monkeypatch.setattr(sync, "BATCH_ROWS", 2)
    source = ingest(shared)
    once = iter([lambda: save_into_the_file(shared, "a")])
    sync.sync_source(source, full=True, progress=lambda done, total: next(once, bool)())
    assert picture(source) == fresh_picture(shared)


def test_a_store_without_a_log_is_read_under_sqlites_own_locks(shared):
    with closing(sqlite3.connect(shared)) as database:
        database.execute("PRAGMA journal_mode = DELETE")
    assert count_threads(shared) == 2


@as_root
def test_a_file_that_may_not_be_read_says_so(theirs):
    theirs.chmod(0o600)
    refusal = User(TIMETRAVEL, count_threads, theirs).result()
    assert refusal == repr(SourceError(f"{theirs} cannot be read: Permission denied."))
