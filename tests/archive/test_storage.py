import math
import sqlite3
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from tests.archive.reading import head, ingest, open_reviews, picture, report, rows_of, thread
from tests.formats import stored
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.recipes import Rebuilder
from timetravel.archive.writer import write_rows
from timetravel.formats.rows import CheckpointRow, Encoded, WriteRow
from timetravel.models import Checkpoint, Item, Review, Revision, Source, Thread, Write
from timetravel.sources.sync import sync_source


def rebuilt(found):
    rebuilder = Rebuilder(found)
    checkpoints = [rebuilder.checkpoint(row) for row in found.checkpoint_set.order_by("pk")]
    return checkpoints, rebuilder.writes(list(found.write_set.order_by("pk")))


@pytest.mark.slow
@on_both_archives
@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.lists(stored.values, max_size=3), st.integers(0, 70)), max_size=5),
    st.text(max_size=8),
    st.randoms(use_true_random=True),
)
def test_any_rows_are_rebuilt_byte_for_byte(archive, steps, name, random):
    def damaged(value):
        data = stored.mutate(value.data, random) if random.random() < 0.3 else value.data
        return Encoded(random.choice([value.codec] * 6 + ["json", "msgpack+aes", name]), data)

    source = Source.objects.create(name=str(Source.objects.count()), kind="push")
    items, checkpoints, writes = [], [], []
    for step, (more, padding) in enumerate([([], 0), *steps]):
        items = items[random.choice([0, 0, 0, 1]) :] + more + [f"{n:060}" for n in range(padding)]
        body = damaged(stored.dump({"v": 4, "channel_values": {"log": items, name: more}}))
        metadata, blobs = damaged(stored.as_json({"step": step})), {name: stored.dump(items)}
        parent = str(step - 1) if step else None
        checkpoints.append(CheckpointRow(name, "", str(step), parent, body, metadata, blobs))
        channel = random.choice([name, "__interrupt__", "__resume__", "__error__"])
        value = damaged(stored.dump(more))
        writes.append(WriteRow(name, "", str(step), name, step, name, channel, value))
        write_rows(source, [checkpoints[-1], writes[-1]])
    assert rebuilt(source.threads.get()) == (checkpoints, writes)


@pytest.mark.slow
@on_both_stores
def test_a_growing_chat_is_stored_in_linear_space(db, app):
    def reply(state):
        return {"messages": [AIMessage(str(7 ** (900 + len(state["messages"]))))]}

    chat = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()
    sizes = []
    for _ in range(2):
        for _ in range(20):
            app.invoke(chat, "t-1", {"messages": ["And then?"]})
        ingest(app.address)
        parts = [Item.objects.values_list("data", flat=True)]
        parts += [model.objects.values_list("stored", flat=True) for model in (Checkpoint, Write)]
        sizes.append(sum(len(data) for part in parts for data in part))
    assert sizes[1] < 2.2 * sizes[0]
    assert sizes[1] < sum(row.size for row in rows_of(app.address)) / 10
    assert len(head()["values"]["messages"]) == 80


@on_both_archives
@on_both_stores
def test_ingest_copies_exactly_changes_nothing_and_can_be_repeated(archive, app):
    app.start("nested")
    before = app.rows()
    source = ingest(app.address)
    first, counts = picture(source), [m.objects.count() for m in (Item, Review, Revision)]
    again = sync_source(source, full=True)
    assert (again.checkpoints, again.writes) == (0, 0)
    assert (picture(source), app.rows()) == (first, before)
    assert [m.objects.count() for m in (Item, Review, Revision)] == counts
    checkpoints, writes = rebuilt(thread())
    copies = {row.digest() for row in (*checkpoints, *writes)}
    assert copies == {row.digest() for row in rows_of(app.address)}


@on_both_archives
@on_both_stores
def test_a_row_changed_in_place_keeps_what_it_was(archive, app):
    app.start("form")
    ingest(app.address)
    old = Write.objects.get(channel="__interrupt__")
    app.invoke("form", "t-1", Command(resume="Ada"))
    ingest(app.address)
    assert Write.objects.get(channel="__interrupt__").revision == 1
    kept = Revision.objects.get()
    assert (kept.stored, kept.digest, kept.revision) == (old.stored, old.digest, 0)
    assert b"Name?" in Rebuilder(thread()).writes([old])[0].value.data


@on_both_archives
def test_nul_nan_and_huge_integers_survive(archive, app):
    odd = {"nul\x00": "a\x00b", "nan": math.nan, "huge": 2**64 - 1}
    graph = StateGraph(dict).add_node("ask\x00", lambda state: interrupt("Pay\x00?"))
    config = app.config("t-1", huge=10**30, nan=math.nan)
    app.graph(graph.add_edge(START, "ask\x00").compile()).invoke(
        dict(odd), config, durability="sync"
    )
    ingest(app.address)
    assert head()["values"] == odd | {"nan": "NaN"}
    assert head()["types"] == {"/nan": "float", "/huge": "int"}
    assert (thread().keys["huge"], thread().keys["nan"]) == (10**30, "NaN")
    assert (thread().next, Review.objects.get().interrupt.value) == (["ask\x00"], "Pay\x00?")


@on_both_archives
def test_odd_thread_ids_stay_apart(archive, app):
    names = ["a\x00b", "a\x00c", "a", "a\uffff0000b", " a", "%s'\\{}", "", str(7**4000) * 9]
    for name in [*names, "invalid", "blob"]:
        app.start("approval", name or "empty")
    changes = {"empty": "''", "invalid": "CAST(x'61ff' AS TEXT)", "blob": "x'6262'"}
    for table in ("checkpoints", "writes"):
        for old, new in changes.items():
            app.execute(f"UPDATE {table} SET thread_id = {new} WHERE thread_id = ?", old)
    assert ingest(app.address).error == ""
    names += ["a\udcff", "bb"]
    assert sorted(Thread.objects.values_list("thread_id", flat=True)) == sorted(names)
    assert {report(name)["status"] for name in names} == {"interrupted"}
    assert len(open_reviews()) == len(names)


@on_both_stores
def test_a_dict_state_shows_as_ordinary_fields(db, app):
    graph = StateGraph(dict).add_node("add", lambda state: state | {"b": 2}).add_edge(START, "add")
    app.invoke(graph.compile(), "t-1", {"a": 1})
    ingest(app.address)
    assert (head()["values"], head()["changed"]) == ({"a": 1, "b": 2}, ["b"])


@on_both_stores
def test_a_graph_without_fields_has_steps_and_no_state(db, app):
    class Nothing(dict):
        __annotations__ = {}

    graph = StateGraph(Nothing).add_node("idle", lambda state: None).add_edge(START, "idle")
    app.invoke(graph.compile(), "t-1", {})
    ingest(app.address)
    assert (report()["status"], head()["nodes"], head()["values"]) == ("done", ["idle"], {})
    assert ArchivedHistory(thread()).shape("").fields == set()


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_sqlite_file_keeps_its_bytes(archive, app, tmp_path, journal):
    app.start("approval")
    app.close()
    with closing(sqlite3.connect(app.address)) as db:
        db.execute(f"PRAGMA journal_mode = {journal}")
    before = (tmp_path / "store.sqlite").read_bytes()
    ingest(app.address)
    assert report()["status"] == "interrupted"
    assert (tmp_path / "store.sqlite").read_bytes() == before
