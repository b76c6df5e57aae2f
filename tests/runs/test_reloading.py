"""Experiments run the files as they are. Live runs keep the loaded code until it is reloaded."""

import os
import runpy
import threading
from contextlib import closing, contextmanager

import pytest

from tests.experiments.support import ENGINEER, before, values
from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER, signed_in
from timetravel import conf
from timetravel.audit.events import SHELL
from timetravel.errors import Forbidden
from timetravel.experiments.actions import start_experiment
from timetravel.models import AuditEntry, Graph, Review, Run, Thread
from timetravel.models.experiments import Experiment
from timetravel.reviews.actions import decide
from timetravel.reviews.validation import Proposal
from timetravel.runner.protocol.forks import Fork
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs.graphs import registry
from timetravel.runs.graphs.reloads import CodeStatus, LoadedCode, reload_graphs
from timetravel.runs.process import RunnerProcess
from timetravel.runs.workers import Executor
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spawned_runners")]

SHOP = """
import os, pathlib, time
from typing import TypedDict
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

HERE = pathlib.Path(__file__).parent
PROMPT = (HERE / "prompt.txt").read_text()

class State(TypedDict, total=False):
    order: str
    price: str

def ask(state):
    interrupt("Sell?")

def price(state, config):
    from shop_rates import RATE
    if state["order"] == "crash":
        os._exit(1)
    while state["order"] == "slow" and not (HERE / "go").exists():
        time.sleep(0.02)
    return {"price": f"{RATE} {config['configurable'].get('fee')} {PROMPT} v1"}

SAFE = {"timetravel_safe": True}
builder = StateGraph(State).add_node(ask, metadata=SAFE).add_node(price, metadata=SAFE)
graph = builder.add_edge(START, "ask").add_edge("ask", "price").compile()
"""
HEAVY = """
import pathlib, time
from langgraph.graph import START, StateGraph

while pathlib.Path(__file__).with_name("stall").exists():
    time.sleep(0.05)
graph = StateGraph(dict).add_node("other", lambda state: {}).add_edge(START, "other").compile()
"""
HOOK = "def supply(**facts):\n    return {'configurable': {'fee': 'fee1'}}\n"


class Shop:
    def __init__(self, app):
        self.app, self.folder = app, app.folder
        files = {"shop.py": SHOP, "shop_rates.py": "RATE = 'rate1'", "shop_hook.py": HOOK}
        for name, text in (files | {"prompt.txt": "prompt1"}).items():
            (self.folder / name).write_text(text)
        self.graph = runpy.run_path(str(self.folder / "shop.py"))["graph"]
        self.spec = GraphSpec(
            "shop", "shop.py:graph", str(self.folder), context_hook="shop_hook.py:supply"
        )
        self.source = attach(actor=SHELL, address=app.address, name="shop")

    def edit(self, name, old, new):
        """As an edit within the second of the last one looks to Python's cache of bytecode."""
        file = self.folder / name
        stat = file.stat()
        file.write_text(file.read_text().replace(old, new))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    @contextmanager
    def served(self, *others):
        executor = Executor([self.spec, *others])
        executor.start()
        try:
            assert executor.published.wait(120)
            yield
        finally:
            (self.folder / "go").touch()
            executor.stop()

    def pause(self, order):
        self.app.invoke(self.graph, order, {"order": order})
        sync_source(self.source)
        return Review.objects.get(thread__thread_id=order)

    def approve(self, order):
        return decide(actor=REVIEWER, review=self.pause(order), proposal=Proposal(answer=True))

    def price_after(self, run):
        wait_for(lambda: Run.objects.get(pk=run.pk).finished_at)
        return self.app.state(self.graph, run.thread.thread_id).values.get("price")

    def fork(self, order, node, **parts):
        thread = Thread.objects.get(thread_id=order)
        place = before(thread, node).checkpoint_id
        key = start_experiment(
            actor=ENGINEER, thread=thread, checkpoint_id=place, name="now", fork=Fork(**parts)
        ).pk
        wait_for(lambda: not Experiment.objects.get(pk=key).active)
        return Experiment.objects.get(pk=key)


def status():
    return CodeStatus(list(Graph.objects.all()))


def reload():
    reload_graphs(actor=ENGINEER)
    wait_for(lambda: not status().reloading)


@pytest.fixture
def shop(archive, app, configure):
    experiments = type(conf.current().experiments)(workers=1)
    configure(workers=1, experiments=experiments)
    return Shop(app)


def test_experiments_follow_each_kind_of_file_and_live_runs_wait_for_a_reload(shop):
    with shop.served():
        assert shop.price_after(shop.approve("first")) == "rate1 fee1 prompt1 v1"
        old = shop.fork("first", "price")
        assert (values(old)["price"], status().stale) == ("rate1 fee1 prompt1 v1", False)

        shop.edit("shop_rates.py", "rate1", "rate2")
        new = shop.fork("first", "price")
        assert values(new)["price"] == "rate2 fee1 prompt1 v1"
        assert new.code["digest"] != old.code["digest"]
        shop.edit("shop_hook.py", "fee1", "fee2")
        shop.edit("prompt.txt", "prompt1", "prompt2")
        assert values(shop.fork("first", "price"))["price"] == "rate2 fee2 prompt2 v1"
        assert shop.price_after(shop.approve("second")) == "rate1 fee1 prompt1 v1"

        wait_for(lambda: status().changed == ["prompt.txt", "shop_hook.py", "shop_rates.py"])
        page = signed_in("reviewer").get(shop.pause("waits").get_absolute_url()).text
        assert "The loaded code is stale" in page and "Reload the graphs" not in page
        with pytest.raises(Forbidden):
            reload_graphs(actor=REVIEWER)
        reload()
        assert shop.price_after(shop.approve("third")) == "rate2 fee2 prompt2 v1"
        assert (status().stale, Graph.objects.get().edited) == (False, {})
    (entry,) = AuditEntry.objects.filter(event="graph.reloaded")
    assert entry.actor == ENGINEER.key


def test_a_replaced_child_runs_the_loaded_code_even_what_was_not_imported_yet(shop):
    with shop.served():
        loaded = Graph.objects.get().info["code"]
        shop.edit("shop.py", " v1", " v2")
        shop.edit("shop_rates.py", "rate1", "rate2")
        (shop.folder / "shop_hook.py").write_text("raise RuntimeError('half written')")
        assert shop.price_after(shop.approve("crash")) is None
        run = shop.approve("next")
        assert shop.price_after(run) == "rate1 fee1 prompt1 v1"
        assert Run.objects.get(pk=run.pk).result["code"] == loaded


def test_a_reload_lets_a_running_node_finish_and_keeps_the_old_code_if_the_new_fails(shop):
    with shop.served():
        slow = shop.approve("slow")
        wait_for(lambda: Run.objects.get(pk=slow.pk).started_at)
        shop.edit("shop.py", "def ask(state):", "def ask(state)")
        reload()
        assert "shop did not load: SyntaxError" in status().reload_error
        assert Graph.objects.get().state == "ready"
        shop.edit("shop.py", "def ask(state)", "def ask(state):")
        shop.edit("shop.py", " v1", " v2")
        reload()
        assert (status().reload_error, Run.objects.get(pk=slow.pk).status) == ("", "running")
        (shop.folder / "go").touch()
        assert shop.price_after(slow) == "rate1 fee1 prompt1 v1"
        assert shop.price_after(shop.approve("next")) == "rate1 fee1 prompt1 v2"


def test_a_fork_can_go_to_a_node_that_only_the_changed_file_has(shop):
    with shop.served():
        shop.pause("first")
        added = 'builder.add_node("gift", lambda s: {"price": "free"}, metadata=SAFE)\ngraph = '
        shop.edit("shop.py", "graph = ", added)
        wait_for(lambda: Graph.objects.get().edited)
        assert values(shop.fork("first", "ask", goto=["gift"]))["price"] == "free"
        assert "gift" not in Graph.objects.get().info["levels"][""]["nodes"]


def test_a_graph_that_failed_to_import_is_cured_by_a_reload(shop):
    shop.edit("shop.py", "import os,", "import no_such_package, os,")
    with shop.served():
        assert Graph.objects.get().state == "broken"
        shop.edit("shop.py", "no_such_package, ", "")
        wait_for(lambda: status().changed == ["shop.py"])
        reload()
        assert shop.price_after(shop.approve("first")) == "rate1 fee1 prompt1 v1"


def test_an_experiment_tries_a_graph_that_failed_to_import_with_no_wait_or_reload(shop):
    shop.edit("shop.py", "import os,", "import shop_missing, os,")
    with shop.served():
        shop.pause("first")
        thread = Thread.objects.get(thread_id="first")
        form = f"{thread.get_absolute_url()}fork/?checkpoint={thread.head_id}"
        assert "will be tried again" in signed_in("engineer").get(form).text
        assert "shop_missing" in shop.fork("first", "ask").run.error
        (shop.folder / "shop_missing.py").touch()
        assert shop.fork("first", "ask").status == "interrupted"
        assert Graph.objects.get().state == "broken"  # for live runs, until a reload


def test_one_of_several_workers_takes_the_experiments_of_a_graph_that_none_could_load(
    shop, monkeypatch
):
    monkeypatch.setattr("timetravel.runs.cluster.processes", list)
    monkeypatch.setattr("timetravel.runs.cluster.wait_for_writers", lambda: None)
    shop.edit("shop.py", "import os,", "import shop_missing, os,")
    registry.announce_beside_others([shop.spec])
    worker = LoadedCode([shop.spec], threading.Event().is_set, shared=True)
    with closing(RunnerProcess()) as host:
        worker.load(host)
    assert (worker.runnable(), worker.runnable(experiments=True)) == ([], [shop.spec])
    Graph.objects.update(state="ready")  # another worker has it
    assert worker.runnable(experiments=True) == []


def test_a_free_worker_takes_a_waiting_run_before_it_imports_the_other_graphs(shop, configure):
    configure(workers=2)
    (shop.folder / "heavy.py").write_text(HEAVY)
    with shop.served(GraphSpec("heavy", "heavy.py:graph", str(shop.folder))):
        (shop.folder / "stall").touch()
        slow = shop.approve("slow")
        wait_for(lambda: Run.objects.get(pk=slow.pk).started_at)
        assert shop.price_after(shop.approve("next")) == "rate1 fee1 prompt1 v1"


def test_workers_that_loaded_at_different_times_are_told_apart_and_all_reload(shop, monkeypatch):
    from timetravel.runs import cluster as presence

    names = ["early:1", "late:1"]
    alive = [presence.Process(name, True, None, None, name=name) for name in names]
    monkeypatch.setattr(presence, "processes", lambda: alive)
    monkeypatch.setattr(presence, "wait_for_writers", lambda: None)  # which asks Postgres
    registry.announce_beside_others([shop.spec])
    workers = [LoadedCode([shop.spec], threading.Event().is_set, shared=True) for _ in names]
    for name, worker in zip(names, workers, strict=True):
        worker._process = name
        with closing(RunnerProcess()) as host:
            worker.load(host)
        shop.edit("shop.py", " v1", " v2")
    workers[0].watch()
    assert (status().mixed, status().changed) == (True, ["shop.py"])
    reload_graphs(actor=ENGINEER)
    reload_graphs(actor=ENGINEER)  # a double click
    workers[1].watch()
    assert (status().reloading, Graph.objects.get().reloads) == (True, 1)
    gone = alive.pop(0)
    assert (status().reloading, status().stale) == (False, False)
    alive.append(gone)
    workers[0].watch()
    assert (status().reloading, status().stale, len(status().loads)) == (False, False, 2)
