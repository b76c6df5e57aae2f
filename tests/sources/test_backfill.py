import threading

import pytest

from tests.support.apps import on_both_stores
from tests.support.dashboards import wait_for
from timetravel.archive.leases import standing
from timetravel.audit.events import SHELL
from timetravel.models import Checkpoint, Review, Source
from timetravel.sources import sync, watcher
from timetravel.sources.actions import attach
from timetravel.sources.backends import open_source

pytestmark = pytest.mark.parametrize("archive", ["postgres"], indirect=True)


@pytest.fixture
def source(archive, app, monkeypatch):
    monkeypatch.setattr(watcher, "SHARE_CHECKPOINTS", 9)
    for number in range(12):
        app.start("approval", f"t-{number}")
    return attach(actor=SHELL, address=app.address)


def lead(source, check=lambda done, total: None):
    source.refresh_from_db()
    with open_source(source) as store:
        watcher.lead_first_read(sync.Sync(source, store), "leader", check, threading.Event())
    source.refresh_from_db()


def cut_off(source):
    def check(done, total):
        if source.shares.filter(done=True).exists():
            raise sync.Stopping

    with pytest.raises(sync.Stopping):
        lead(source, check)
    source.refresh_from_db()


@on_both_stores
def test_a_first_read_is_split_resumes_and_loses_no_later_change(source, app, monkeypatch):
    cut_off(source)
    assert (source.cursor, source.shares.count()) == ({}, 4)
    assert 0 < source.progress[0] < source.progress[1] == 36
    app.start("approval", "newcomer")

    watcher.help_reading(threading.Event(), "helper")
    assert not source.shares.filter(done=False).exists()
    assert Source.objects.get().cursor == {}
    app.start("approval", "t-0")  # after its share was read, and before the cursor is saved

    with monkeypatch.context() as patch:
        patch.setattr(sync.Sync, "read_whole", lambda *_: pytest.fail("a share was read again"))
        lead(source)
    assert source.cursor and not source.shares.exists()
    with open_source(source) as store:
        assert sync.Sync(source, store).run(census=False).checkpoints >= 3
    assert Checkpoint.objects.count() == len(app.execute("SELECT 1 FROM checkpoints"))
    assert Review.objects.filter(status="open").count() == 13


def test_a_thread_that_a_helper_could_not_archive_is_reported(source, monkeypatch):
    cut_off(source)
    held = set(source.threads.values_list("thread_id", flat=True))
    bad, write_rows = min({f"t-{number}" for number in range(12)} - held), sync.write_rows

    def refuse(source, rows, **options):
        if any(row.thread_id == bad for row in rows):
            raise ValueError("too odd")
        return write_rows(source, rows, **options)

    monkeypatch.setattr(sync, "write_rows", refuse)
    watcher.help_reading(threading.Event(), "helper")
    lead(source)
    assert list(source.cursor["skipped"]) == [bad]
    assert "too odd" in source.error
    assert source.threads.count() == 11


def test_one_worker_watches_a_source_and_hands_it_on_when_it_stops(source, app):
    stops = {"a": threading.Event(), "b": threading.Event()}
    workers = [
        threading.Thread(target=watcher.share_sources, args=[stop, name])
        for name, stop in stops.items()
    ]
    try:
        for worker in workers:
            worker.start()
        wait_for(lambda: Source.objects.get().synced_at)
        first = standing().get().holder[0]
        stops[first].set()
        wait_for(standing().exclude(holder__startswith=first).exists)
        app.start("approval", "newcomer")
        wait_for(lambda: Review.objects.count() == 13)
    finally:
        for stop, worker in zip(stops.values(), workers, strict=True):
            stop.set()
            worker.join()
