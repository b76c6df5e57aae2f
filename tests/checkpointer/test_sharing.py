"""Calls share commits, and a run still never ends, or pays, before its rows are committed."""

import asyncio
import json
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph

from tests.support import bank
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from timetravel.checkpointer import backlog
from timetravel.checkpointer.backlog import Backlog, Sharing
from timetravel.checkpointer.lanes import Lanes
from timetravel.checkpointer.store import Store
from timetravel.formats import measures
from timetravel.formats.rows import CheckpointRow
from timetravel.models import Checkpoint, Thread, Write

RESULTS, RIDER = Sharing("here", lingers=True), Sharing("here", rides=True)


class Deltas(TypedDict):
    log: Annotated[
        list, DeltaChannel(lambda log, writes: [*log, *(w for new in writes for w in new)])
    ]


def noting(function, results):
    return lambda *arguments: results.append(function(*arguments)) or results[-1]


@contextmanager
def held(lanes, thread_id="t-1"):
    """Jobs wait until this ends."""
    started, release = threading.Event(), threading.Event()
    lanes.submit(thread_id, lambda: started.set() or release.wait())
    started.wait()
    try:
        yield
    finally:
        release.set()


@pytest.fixture
def lanes(archive):
    yield (opened := Lanes())
    opened.close()


@pytest.fixture
def saves(monkeypatch):
    """For each commit, how many checkpoints it held."""
    save, counts = Store.save, []

    def counted(store, offers):
        save(store, offers)
        counts.append(sum(isinstance(row, CheckpointRow) for row, _ in offers))

    monkeypatch.setattr(Store, "save", counted)
    return counts


@pytest.fixture
def patient(monkeypatch):
    """A call that lingers in vain would now hang the test."""
    monkeypatch.setattr(backlog, "_LINGER_SECONDS", 60)
    monkeypatch.setattr(backlog, "_LONGEST_LINGER", 60)


def steps(count, node=lambda state: {"log": ["done"]}):
    return bank.line(**{f"step_{number}": node for number in range(count)}).compile()


@on_both_archives
@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_quick_run_takes_one_commit_and_ends_only_after_it(patient, saves, bind, config, way):
    running = getattr(bind(steps(3)), way)({}, config())
    if way == "ainvoke":
        asyncio.run(running)
    assert saves == [5]
    assert (Checkpoint.objects.count(), Thread.objects.get().standing) == (5, "done")


@on_both_archives
@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_with_sync_durability_each_node_starts_from_a_committed_checkpoint(
    patient, saves, bind, config, way
):
    graph = bind(steps(3, lambda state: {"log": [sum(saves)]}))
    running = getattr(graph, way)({}, config(), durability="sync")
    assert (asyncio.run(running) if way == "ainvoke" else running)["log"] == [2, 3, 4]


def test_a_slow_nodes_checkpoint_is_committed_while_it_runs(saves, bind, config):
    graph = bind(steps(1, lambda state: {"log": [wait_for(lambda: sum(saves) == 2)]}))
    assert graph.invoke({}, config())["log"] == [True]


def refuse_step(monkeypatch, step):
    """Only that checkpoint cannot be stored. The event is set once it has been refused alone."""
    save, refused = Store.save, threading.Event()

    def refusing(store, offers):
        points = [row for row, _ in offers if isinstance(row, CheckpointRow)]
        if any(json.loads(row.metadata.data)["step"] == step for row in points):
            if len(points) == 1:
                refused.set()
            raise OSError("no space left")
        save(store, offers)

    monkeypatch.setattr(Store, "save", refusing)
    return refused


def stored_steps():
    return sorted(Checkpoint.objects.values_list("step", flat=True))


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_nothing_is_stored_past_a_checkpoint_that_rode_along_and_failed(
    patient, monkeypatch, bind, config, saver, way
):
    refuse_step(monkeypatch, 1)
    invoke = getattr(bind(steps(3)), way)
    with pytest.raises(OSError, match="no space left"):
        asyncio.run(invoke({}, config())) if way == "ainvoke" else invoke({}, config())
    assert stored_steps() == [-1, 0]
    saver._lanes.close()
    readings = saver._meter.take()
    assert (readings[measures.SAVE].count, readings[measures.SAVE_FAILED].count) == (2, 3)


@pytest.mark.parametrize("parallel", [False, True], ids=["in a row", "side by side"])
def test_a_run_stops_before_its_next_step_once_a_checkpoint_has_failed(
    monkeypatch, bind, config, saver, parallel
):
    monkeypatch.setattr(backlog, "_LINGER_SECONDS", 0.1)  # long enough for `quick` to carry it
    monkeypatch.setattr(backlog, "_LONGEST_LINGER", 1)
    refused, paid = refuse_step(monkeypatch, 0), []

    def slow(state):
        assert refused.wait(60)
        saver._submit("t-1", bool).result()
        time.sleep(0.5)  # for LangGraph to note the error

    builder = bank.line(quick=lambda state: {"log": ["quick"]}).add_node("slow", slow)
    builder.add_edge(START if parallel else "quick", "slow")
    builder.add_node("pay", paid.append).add_edge("slow", "pay")
    with pytest.raises(OSError, match="no space left"):
        bind(builder.compile()).invoke({}, config())
    assert (paid, stored_steps()) == ([], [-1])


def test_a_paused_stream_starts_no_step_after_a_checkpoint_has_failed(
    monkeypatch, bind, config, saver
):
    monkeypatch.setattr(backlog, "_LINGER_SECONDS", 0.1)
    monkeypatch.setattr(backlog, "_LONGEST_LINGER", 1)
    refused, paid = refuse_step(monkeypatch, 0), []
    graph = bind(bank.line(quick=lambda state: {"log": ["quick"]}, pay=paid.append).compile())
    stream = graph.stream({}, config(), stream_mode=["updates", "custom"])
    next(stream)
    assert refused.wait(60)
    saver._submit("t-1", bool).result()
    with pytest.raises(OSError, match="no space left"):
        list(stream)
    assert (paid, stored_steps()) == ([], [-1])


def test_a_failure_is_forgotten_once_its_checkpoint_is_found_stored(saver, config):
    checkpoint = empty_checkpoint() | {"channel_versions": {"log": "1.0.5"}}
    saved = saver.put(config(), checkpoint, {}, {})
    (commit := Future()).set_exception(OSError("the reply was lost"))
    saver._accepted(config(), checkpoint, commit)
    assert saver.get_tuple(config()).config == saved
    assert saver.get_next_version("1.0.5", None).startswith(f"{2:032}.")
    saver.put(saved, empty_checkpoint(), {}, {})
    assert Checkpoint.objects.count() == 2


def test_a_child_waits_for_a_parent_in_a_lane_that_is_being_closed(lanes):
    calls = []
    with ThreadPoolExecutor() as pool, held(lanes):
        parent = lanes.submit("t-1", calls.extend, ["parent"])
        pool.submit(lanes.close)
        wait_for(lambda: not lanes.open)
        child = lanes.submit("t-1", calls.extend, ["child"], Sharing(after=parent))
        with pytest.raises(TimeoutError):
            child.result(0.2)
    child.result()
    assert calls == ["parent", "child"]


def test_a_checkpoint_waits_for_its_commit_unless_its_only_nodes_results_do(saver, config):
    checkpoint = empty_checkpoint() | {"channel_values": {"branch:to:pay": None}}
    here, node = {"checkpoint_id": checkpoint["id"]}, "~__pregel_pull, pay"
    with ThreadPoolExecutor(8) as pool:
        with held(saver._lanes):
            put = pool.submit(saver.put, config(), checkpoint, {"source": "loop"}, {})
            for place, channel, path in (
                ({"checkpoint_id": "another"}, "log", node),
                (here | {"checkpoint_ns": "inner"}, "log", node),
                (here, "__error__", node),
                (here, "__return__", "~__pregel_push, ~__pregel_pull, pay, 0000000002"),
            ):
                pool.submit(saver.put_writes, config(**place), [(channel, 1)], channel, path)
            with pytest.raises(TimeoutError):
                put.result(0.2)
            results = pool.submit(saver.put_writes, config(**here), [("log", 1)], "task", node)
            assert put.result(10)["configurable"]["checkpoint_id"] == checkpoint["id"]
            assert not (results.done() or Checkpoint.objects.exists())
        results.result()
    assert (Checkpoint.objects.count(), Write.objects.count()) == (1, 5)


@pytest.mark.parametrize("durability", ["async", "sync"])
@pytest.mark.parametrize("why", ["one thread", "deltas"])
def test_no_call_lingers_where_the_next_one_cannot_come(
    saver, bind, config, monkeypatch, why, durability
):
    graph, settings = bind(steps(3)), {"max_concurrency": 1}
    if why == "deltas":
        builder = StateGraph(Deltas).add_sequence([(n, lambda state: {"log": [1]}) for n in "ab"])
        graph, settings = bind(builder.add_edge(START, "a").compile()), {}
        graph.invoke({"log": [0]}, config("first"))  # which shows the saver the channel
    waits = []
    monkeypatch.setattr(Backlog, "_lingers", noting(Backlog._lingers, waits))
    graph.invoke({"log": [0]}, config() | settings, durability=durability)
    assert waits
    assert sum(waits) <= 2 * (why == "deltas" and durability == "async")


def test_results_that_come_out_of_order_do_not_reorder_their_checkpoints(lanes):
    calls = []
    with held(lanes):
        lanes.submit("t-1", calls.extend, ["child's results"], Sharing("child"))
        lanes.submit("t-1", bool)
        lanes.submit("t-1", calls.extend, ["results"], RESULTS)
        lanes.submit("t-1", calls.extend, ["parent"], RIDER)
        child = lanes.submit("t-1", calls.extend, ["child"], Sharing("child", rides=True))
    child.result().result()
    assert calls == ["parent", "results", "child", "child's results"]


@pytest.mark.parametrize("order", [1, -1], ids=["results first", "checkpoint first"])
def test_results_that_carry_a_checkpoint_can_no_longer_be_cancelled(lanes, order):
    calls, jobs = [], [("w", RESULTS), ("c", RIDER)][::order]
    with held(lanes):
        futures = {item: lanes.submit("t-1", calls.append, [item], how) for item, how in jobs}
        assert futures["c"].result(0) is futures["w"]
        assert not futures["w"].cancel()
    futures["w"].result()
    assert calls == [["c", "w"]]


@pytest.mark.parametrize(("first", "second"), [(RESULTS, RIDER), (RIDER, RESULTS)])
def test_nothing_is_shared_with_a_call_that_was_cancelled(lanes, first, second):
    calls = []
    with held(lanes):
        assert lanes.submit("t-1", calls.append, ["cancelled"], first).cancel()
        kept = lanes.submit("t-1", calls.append, ["kept"], second)
        assert not kept.done()
    assert (kept.result(), calls) == (None, [["kept"]])


def test_closing_ends_the_lingering(patient, lanes):
    calls = []
    lanes.submit("t-1", calls.append, ["w"], RESULTS)
    lanes.close()
    assert calls == [["w"]]
