"""Sync of the rows of SQL savers. What holds for every backend is in `test_contract.py`."""

import pytest
from langgraph.types import Command

from tests.archive.reading import fresh_picture, ingest, open_reviews, picture, report, thread
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from timetravel.audit.events import SHELL
from timetravel.models import Checkpoint, Item, Review, Thread
from timetravel.sources.actions import change_source

pytestmark = on_both_stores


def closures():
    return list(Review.objects.order_by("pk").values_list("title", "closure"))


def hold_back(app, table):
    """Takes a table's rows out, and returns a function that writes them again."""
    table = "checkpoint_writes" if app.is_postgres and table == "writes" else table
    app.execute(f"CREATE TABLE held AS SELECT * FROM {table}")
    app.execute(f"DELETE FROM {table}")
    return lambda: app.execute(f"INSERT INTO {table} SELECT * FROM held")


@pytest.mark.parametrize("late", ["checkpoints", "writes"])
def test_writes_may_land_before_or_long_after_their_checkpoint(following, app, late):
    app.start("nested")
    land = hold_back(app, late)
    app.start("plain", "other")
    sync = following(app.address)
    app.start("plain", "later")
    sync.run()
    assert open_reviews() == []
    land()
    sync.run(census=False)
    assert len(open_reviews()) == 1
    assert picture(sync.source) == fresh_picture(app.address)


@pytest.mark.parametrize("graph", ["approval", "nested", "transfer"])
@pytest.mark.parametrize("closure", ["answered_elsewhere", "superseded", "moved", "deleted"])
def test_a_review_that_stops_waiting_says_why(following, app, graph, closure):
    app.start(graph)
    sync = following(app.address)
    change_source(actor=SHELL, source=sync.source, interrupt_before=["transfer_funds"])
    review = Review.objects.get(status="open")
    if closure == "answered_elsewhere":
        app.invoke(graph, "t-1", None if graph == "transfer" else Command(resume=True))
    elif closure == "superseded":
        app.start(graph)
    elif closure == "moved":
        app.graph(graph).update_state(app.config("t-1"), {"note": "edited"})
    else:
        app.saver.delete_thread("t-1")
    sync.run()
    review.refresh_from_db()
    assert (review.status, review.closure) == ("closed", closure)


@on_both_archives
def test_a_deleted_thread_is_kept_and_marked_and_its_id_can_be_used_again(following, app):
    app.start("approval")
    sync = following(app.address)
    app.saver.delete_thread("t-1")
    sync.run()
    assert (report()["deleted"], len(report()["checkpoints"])) == (True, 3)
    app.start("form")
    sync.run()
    assert (report()["deleted"], open_reviews()) == (False, ["Name?"])
    assert [found["deleted"] for found in report()["checkpoints"]] == [True] * 3 + [False] * 2


def test_a_stray_write_does_not_revive_a_deleted_thread(following, app):
    app.start("approval")
    sync, config = following(app.address), app.state("approval").config
    app.saver.delete_thread("t-1")
    sync.run()
    app.saver.put_writes(config, [("log", ["late"])], "a-slow-task")
    sync.run()
    assert (report()["deleted"], open_reviews()) == (True, [])


@on_both_archives
def test_a_source_that_follows_deletions_erases_the_thread(following, app):
    app.start("approval", tags=["long enough to be an item of its own" * 5])
    sync = following(app.address)
    change_source(actor=SHELL, source=sync.source, follow_deletions=True)
    assert Item.objects.exists()
    app.saver.delete_thread("t-1")
    sync.run()
    assert [model.objects.count() for model in (Thread, Checkpoint, Item, Review)] == [0] * 4


def test_pruned_checkpoints_are_kept_and_marked(archive, app):
    app.start("approval")
    ingest(app.address)
    if app.is_postgres:
        app.saver.prune(["t-1"])
    else:
        app.execute("DELETE FROM checkpoints WHERE rowid < 3")
    ingest(app.address)
    assert [found["deleted"] for found in report()["checkpoints"]] == [True, True, False]
    assert (thread().deleted_at, Review.objects.get().status) == (None, "open")
