"""Calls share commits, and a run still never ends, or pays, before its rows are committed."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from tests.support import bank
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from timetravel.checkpointer import backlog
from timetravel.checkpointer.backlog import Sharing
from timetravel.checkpointer.lanes import Lanes
from timetravel.checkpointer.store import Store
from timetravel.formats import measures
from timetravel.formats.rows import CheckpointRow
from timetravel.models import Checkpoint, Thread, Write

RESULTS, RIDER = Sharing("here", lingers=True), Sharing("here", rides=True)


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


def test_a_run_fails_if_a_checkpoint_that_rode_along_does(
    patient, monkeypatch, bind, config, saver
):
    save = Store.save

    def refuse_one(store, offers):
        if any(b'"step": 1' in getattr(row, "metadata", ("", b""))[1] for row, _ in offers):
            raise OSError("no space left")
        save(store, offers)

    monkeypatch.setattr(Store, "save", refuse_one)
    with pytest.raises(OSError, match="no space left"):
        bind(steps(3)).invoke({}, config())
    assert sorted(Checkpoint.objects.values_list("step", flat=True)) == [-1, 0, 2, 3]
    saver._lanes.close()
    readings = saver._meter.take()
    assert (readings[measures.SAVE].count, readings[measures.SAVE_FAILED].count) == (4, 1)


def test_a_checkpoint_waits_for_its_commit_unless_its_own_results_do(saver, config):
    checkpoint, start = empty_checkpoint(), config(checkpoint_ns="")
    with ThreadPoolExecutor() as pool:
        with held(saver._lanes):
            put = pool.submit(saver.put, start, checkpoint, {}, {})
            for place, writes in (
                ({"checkpoint_id": "another"}, [("log", 1)]),
                ({"checkpoint_id": checkpoint["id"], "checkpoint_ns": "inner"}, [("log", 1)]),
                ({"checkpoint_id": checkpoint["id"]}, [("__error__", "failed")]),
            ):
                pool.submit(saver.put_writes, config(**place), writes, "task")
            with pytest.raises(TimeoutError):
                put.result(0.2)
            own = config(checkpoint_id=checkpoint["id"])
            results = pool.submit(saver.put_writes, own, [("log", 1)], "task")
            assert put.result(10)["configurable"]["checkpoint_id"] == checkpoint["id"]
            assert not (results.done() or Checkpoint.objects.exists())
        results.result()
        assert (Checkpoint.objects.count(), Write.objects.count()) == (1, 4)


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
