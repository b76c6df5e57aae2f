"""Threads that other LangGraph versions wrote replay to the state that they really reached."""

import asyncio
import shutil

import pytest

from tests.corpus import graphs
from tests.support.apps import REPOSITORY
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import SHELL
from timetravel.experiments.jobs import fork_job
from timetravel.formats.values import plain
from timetravel.runner.fork import run_fork
from timetravel.runner.loader import LoadedGraph
from timetravel.runner.protocol.forks import Guards
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

pytestmark = pytest.mark.slow

THREADS = {
    "conditional-long": graphs.conditional,
    "loop": graphs.loop,
    "fan-out": graphs.fan_out,
    "map-reduce": graphs.map_reduce,
    "command-goto": graphs.command_goto,
    "subgraph-done": graphs.subgraph,
}


@pytest.mark.parametrize("version", ["0.2.76", "0.3.34", "1.3.6"])
def test_a_replay_from_every_checkpoint_ends_alike(db, tmp_path, version):
    store = shutil.copy(REPOSITORY / f"tests/corpus/stores/{version}/store.sqlite", tmp_path)
    source = attach(actor=SHELL, address=str(store))
    sync_source(source)
    for thread_id, graph in THREADS.items():
        thread = source.threads.get(thread_id=thread_id)
        loaded = LoadedGraph(GraphSpec(thread_id, "", ""), graph)
        expected = plain(ArchivedHistory(thread).state(thread.head).values)
        for point in thread.checkpoint_set.all():
            job = fork_job(thread, point.key, thread_id="replay", guards=Guards(safe_nodes=["*"]))
            outcome = asyncio.run(run_fork(loaded, job))
            place = thread_id, point.ns, point.step
            assert (place, outcome.error, outcome.values) == (place, "", expected)
