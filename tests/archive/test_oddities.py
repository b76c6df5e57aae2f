"""What SQLite stores in public repositories turn out to hold."""

import json
import sqlite3
from contextlib import closing

import pytest
from langgraph.types import Command

from tests.archive.reading import head, ingest, open_reviews, report, thread
from tests.support.apps import on_both_stores
from timetravel.errors import SourceError
from timetravel.models import Review, Source, Thread


def insert(app, checkpoint_id, body, metadata=None, ns="", parent=None):
    columns = "thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint, metadata"
    values = ns, checkpoint_id, parent, json.dumps(body), metadata and json.dumps(metadata)
    statement = f"INSERT INTO checkpoints (type, {columns}) VALUES ('json', 't-1', ?, ?, ?, ?, ?)"
    app.execute(statement, *values)


def test_a_thread_begun_in_format_1_and_continued_in_format_4_reads_as_one(db, app):
    old = {"v": 1, "id": "1ef00000-0000-6000-8000-000000000000", "ts": "2024-06-01T10:00:00+00:00"}
    old["channel_values"] = {"log": ["old"], "greet": "greet"}
    old["channel_versions"] = {"log": "2.a", "greet": "2.a", "start:greet": "1.a"}
    old["versions_seen"] = {"greet": {"start:greet": "1.a"}}
    insert(app, old["id"], old, {"source": "loop", "step": 1, "writes": {"greet": {}}})
    app.start("approval")
    ingest(app.address)
    first = report()["checkpoints"][0]
    assert (first["values"], first["nodes"]) == ({"log": ["old"]}, ["greet"])
    assert head()["values"].keys() == app.state("approval").values.keys()
    assert head()["values"]["log"] == ["old", "assessed"]
    assert Review.objects.get().node == "confirm"


@pytest.mark.parametrize("missing", ["v", "ts", "channel_versions", "versions_seen", "metadata"])
def test_a_checkpoint_that_lacks_a_key_shows_the_rest(db, app, missing):
    body = {"v": 4, "ts": "2025-01-01T00:00:00", "channel_versions": {}, "versions_seen": {}}
    body["channel_values"] = {"a": 1, "branch:to:pay": None}
    body.pop(missing, None)
    insert(app, "1", {})
    insert(app, "2", body, None if missing == "metadata" else {"step": 0}, parent="1")
    ingest(app.address)
    assert (head()["values"], head()["next"], thread().unreadable_count) == ({"a": 1}, ["pay"], 0)


def test_one_id_in_two_namespaces_is_two_checkpoints(db, app):
    for ns in ("", "inner:1"):
        insert(app, "same", {"v": 4, "channel_values": {"where": ns}}, ns=ns)
    ingest(app.address)
    assert [c["values"]["where"] for c in report()["checkpoints"]] == ["", "inner:1"]


def test_the_applications_own_tables_and_a_missing_writes_table_do_no_harm(db, app):
    app.start("plain")
    app.execute("DROP TABLE writes")
    app.execute("CREATE TABLE orders (id)")
    ingest(app.address)
    assert (thread().status, head()["nodes"]) == ("done", ["third"])
    app.execute("CREATE TABLE writes (author, title)")
    assert ingest(app.address).error == ""


@on_both_stores
def test_a_store_without_checkpoints_is_attached_and_fills_later(db, app):
    ingest(app.address)
    assert not Thread.objects.exists()
    app.start("approval")
    ingest(app.address)
    assert len(open_reviews()) == 1


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("", "no tables"),
        ("CREATE TABLE orders (id)", "no checkpoints table"),
        ("CREATE TABLE checkpoints (epoch, loss)", "other columns"),
    ],
)
def test_a_database_that_is_no_store_is_refused(db, tmp_path, script, message):
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.executescript(script)
    with pytest.raises(SourceError, match=message):
        ingest(tmp_path / "other.db")
    assert not Source.objects.exists()


@on_both_stores
def test_tasks_are_named_without_task_path(db, app):
    app.start("signoff")
    app.start("nested", "t-2")
    app.invoke("signoff", "t-1", Command(resume={app.state("signoff").interrupts[0].id: "ok"}))
    (waiting,) = [task.name for task in app.state("signoff").tasks if task.interrupts]
    table = "checkpoint_writes" if app.is_postgres else "writes"
    app.execute(f"ALTER TABLE {table} DROP task_path")
    ingest(app.address)
    assert [found["node"] for found in report()["interrupts"]] == [waiting]
    assert [found["node"] for found in report("t-2")["interrupts"]] == ["confirm"]
