"""A call returns only once its rows are committed."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from tests.support import bank
from tests.support.apps import REPOSITORY
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from timetravel.formats import measures
from timetravel.formats.rows import CheckpointRow
from timetravel.models import Checkpoint, Thread, Write
from timetravel.sources.checkpointer.store import ArchiveStore

both_ways = pytest.mark.parametrize("way", ["invoke", "ainvoke"])

KILLED_AT_THE_FIFTH_PUT = """
import os, timetravel
from tests.support import bank

class Mortal(timetravel.Checkpointer):
    puts = 0

    def put(self, config, checkpoint, *more):
        saved = super().put(config, checkpoint, *more)
        print(checkpoint["id"], flush=True)
        Mortal.puts += 1
        if Mortal.puts == 5:
            os.kill(os.getpid(), 9)
        return saved

nodes = {f"step_{number}": bank.note("done") for number in range(8)}
bank.line(**nodes).compile(Mortal()).invoke({}, {"configurable": {"thread_id": "t-1"}})
"""


def steps(count, node=lambda state: {"log": ["done"]}):
    return bank.line(**{f"step_{number}": node for number in range(count)}).compile()


def run(graph, way, config, **options):
    result = getattr(graph, way)({}, config, **options)
    return asyncio.run(result) if way == "ainvoke" else result


@contextmanager
def held(saver):
    """The saver commits nothing for thread t-1 until this ends."""
    started, release = threading.Event(), threading.Event()
    saver._db_threads.submit("t-1", lambda: started.set() or release.wait())
    started.wait()
    try:
        yield
    finally:
        release.set()


def waiting_calls(saver):
    return sum(len(thread.backlog._jobs) for thread in saver._db_threads.open.values())


@pytest.fixture
def committed(monkeypatch):
    """For each commit so far, the rows that it held."""
    save, commits = ArchiveStore.save, []

    def noted(store, offers):
        save(store, offers)
        commits.append([row for row, _ in offers])

    monkeypatch.setattr(ArchiveStore, "save", noted)
    return commits


def checkpoints_in(commits):
    return [row.checkpoint_id for rows in commits for row in rows if isinstance(row, CheckpointRow)]


@pytest.mark.slow
@on_both_archives
def test_every_put_that_returned_survives_a_kill(archive):
    env = os.environ | {"TIMETRAVEL_DATABASE_URL": archive, "PYTHONPATH": str(REPOSITORY)}
    command = [sys.executable, "-c", KILLED_AT_THE_FIFTH_PUT]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGKILL, done.stderr
    kept = Checkpoint.objects.order_by("checkpoint_id").values_list("checkpoint_id", flat=True)
    assert (len(kept), list(kept)) == (5, done.stdout.split())


@on_both_archives
@pytest.mark.parametrize("prefix", ["", "a"], ids=["sync", "async"])
def test_calls_that_wait_together_share_a_commit_and_none_returns_before_it(
    saver, config, committed, prefix
):
    def call(name, *arguments):
        result = getattr(saver, prefix + name)(*arguments)
        return asyncio.run(result) if prefix else result

    checkpoint = empty_checkpoint() | {"channel_values": {"branch:to:pay": None}}
    here = config(checkpoint_id=checkpoint["id"])
    with ThreadPoolExecutor() as pool:
        with held(saver):
            calls = [
                pool.submit(call, "put", config(), checkpoint, {"source": "loop"}, {}),
                pool.submit(call, "put_writes", here, [("log", 1)], "task", "~__pregel_pull, pay"),
            ]
            wait_for(lambda: waiting_calls(saver) == 2)
            assert [each.done() for each in calls] == [False, False]
        for each in calls:
            each.result()
    assert (len(committed), Checkpoint.objects.count(), Write.objects.count()) == (1, 1, 1)


@on_both_archives
@pytest.mark.parametrize("together", [False, True], ids=["in turn", "in one commit"])
def test_the_first_write_under_a_task_wins(saver, config, together):
    here = saver.put(config(), empty_checkpoint(), {}, {})
    with ThreadPoolExecutor() as pool:
        if together:
            with held(saver):
                for count, name in enumerate(("first", "second"), 1):
                    pool.submit(saver.put_writes, here, [("claim", name)], "task")
                    wait_for(lambda count=count: waiting_calls(saver) == count)
        else:
            for name in ("first", "second"):
                saver.put_writes(here, [("claim", name)], "task")
    assert saver.get_tuple(here).pending_writes == [("task", "claim", "first")]


@on_both_archives
@both_ways
def test_with_sync_durability_each_node_starts_from_a_committed_checkpoint(
    committed, bind, config, way
):
    graph = bind(steps(3, lambda state: {"log": [len(checkpoints_in(committed))]}))
    assert run(graph, way, config(), durability="sync")["log"] == [2, 3, 4]
    assert Thread.objects.get().standing == "done"


def test_a_slow_nodes_checkpoint_is_committed_while_it_runs(committed, bind, config):
    def slow(state):
        return {"log": [wait_for(lambda: len(checkpoints_in(committed)) == 2)]}

    assert bind(steps(1, slow)).invoke({}, config())["log"] == [True]


@both_ways
def test_a_checkpoint_that_cannot_be_stored_fails_its_run_and_has_no_descendants(
    monkeypatch, bind, config, saver, way
):
    save = ArchiveStore.save

    def refusing(store, offers):
        points = [row for row, _ in offers if isinstance(row, CheckpointRow)]
        if any(json.loads(row.metadata.data)["step"] == 1 for row in points):
            raise OSError("no space left")
        save(store, offers)

    monkeypatch.setattr(ArchiveStore, "save", refusing)
    with pytest.raises(OSError, match="no space left"):
        run(bind(steps(3)), way, config())
    assert sorted(Checkpoint.objects.values_list("step", flat=True)) == [-1, 0]
    readings = saver._meter.take()
    assert (readings[measures.SAVE].count, readings[measures.SAVE_FAILED].count) == (2, 1)


def test_a_call_that_was_cancelled_while_it_waited_is_not_made(saver):
    calls = []
    with held(saver):
        assert saver._db_threads.submit("t-1", calls.append, ["cancelled"]).cancel()
        kept = saver._db_threads.submit("t-1", calls.append, ["kept"])
    assert (kept.result(), calls) == (None, [["kept"]])
