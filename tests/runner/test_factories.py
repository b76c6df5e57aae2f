"""Factories get what the Agent Server would give them, and may need a thread's config."""

import asyncio
import threading
from contextlib import closing
from typing import Annotated, Any

import pytest
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph_sdk.runtime import ServerRuntime

from tests.experiments.support import ENGINEER, Experiments, before, values
from tests.runner.factories import regional
from tests.support.apps import REPOSITORY
from tests.support.dashboards import wait_for
from tests.support.reviews import signed_in
from timetravel.experiments.suites import runs
from timetravel.experiments.suites.actions import save_case
from timetravel.experiments.suites.runs import CaseRunner
from timetravel.experiments.suites.storage import pack
from timetravel.models import Graph
from timetravel.runner.loader import LoadedGraph
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs.graphs import registry
from timetravel.runs.graphs.reloads import LoadedCode
from timetravel.runs.process import GraphFailed, NeedsThread


class RuntimeSettings(dict):
    pass


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("cfg: dict | None = None", ["config"]),
        ("settings=None", ["config"]),
        ("config: RuntimeSettings", ["config"]),
        ("runtime", ["config"]),
        ("*, options: 'dict[str, Any]' = {}", ["config"]),
        ("config: ServerRuntime", ["runtime"]),
        ("rt: 'Annotated[ServerRuntime[dict], 1]'", ["runtime"]),
        ("rt: 'ServerRuntime[NotImported]'", ["runtime"]),
        ("a: ServerRuntime, b=None", ["runtime", "config"]),
        ("a, b: ServerRuntime", ["config", "runtime"]),
        # The Agent Server cannot run these.
        ("checkpointer=None", [None]),
        ("live=False", [False]),
        ("region: str | None = None", [None]),
        ("model=None, cfg: RunnableConfig | None = None", [None, "config"]),
    ],
)
def test_each_parameter_gets_its_argument(signature, expected):
    got = []
    names = {"RuntimeSettings": RuntimeSettings, "ServerRuntime": ServerRuntime, "got": got}
    names |= {"Annotated": Annotated, "Any": Any, "RunnableConfig": RunnableConfig}
    names["graph"] = regional({"configurable": {"region": "eu"}})
    exec(f"def make({signature}):\n got.extend(locals().values())\n return graph", names)
    opened(names["make"])
    kinds = {"dict": "config", "_ExecutionRuntime": "runtime"}
    assert [kinds.get(type(value).__name__, value) for value in got] == expected


def opened(factory):
    async def open_it():
        loaded = LoadedGraph(GraphSpec("shop", "app:make", "."), factory)
        async with loaded.open({"configurable": {"region": "eu"}}, to_run=True):
            pass

    asyncio.run(open_it())


def test_the_config_is_complete_and_is_what_get_config_gives():
    seen = {}

    def make():
        seen.update(get_config())
        return regional(seen)

    opened(make)
    assert seen["configurable"] == {
        "region": "eu",
        "graph_id": "shop",
        "__is_for_execution__": True,
    }
    assert {"tags", "metadata", "recursion_limit"} <= seen.keys()


class Shop(Experiments):
    def serve(self, factory, hook=""):
        hook = hook and f"tests.runner.factories:{hook}"
        self.spec = GraphSpec(
            f"shop_{factory}", f"tests.runner.factories:{factory}", str(REPOSITORY), (), {}, hook
        )
        self.specs = {self.spec.name: self.spec}
        registry.announce([self.spec])
        Graph.objects.exclude(name=self.spec.name).delete()
        self.code = LoadedCode([self.spec], threading.Event().is_set, shared=False)
        self.code.load(self.host)

    def order(self, thread_id="t-1", built_for="eu", **keys):
        config = {"configurable": {"thread_id": thread_id, **keys}}
        self.app.graph(regional({"configurable": {"region": built_for}})).invoke({}, config)
        self.sync()
        self.code.offer_new_threads(self.host)

    @property
    def state(self):
        return Graph.objects.get().state

    def outcome(self):
        return self.app.state(regional({"configurable": {"region": "eu"}})).values["outcome"]


@pytest.fixture
def shop(archive, app, host):
    with Shop(app, host) as found:
        yield found
    host.snapshots = None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "hook", "keys"),
    [("regional", "", {"region": "eu"}), ("by_tenant", "tenant_hook", {})],
)
def test_a_factory_that_needs_a_key_works_from_the_first_thread_on(shop, factory, hook, keys):
    shop.serve(factory, hook)
    assert shop.state == "waiting"
    assert "as soon as there is a thread" in signed_in("admin").get("/sources/").text
    shop.order(**keys)
    assert shop.state == "ready"
    assert list(Graph.objects.get().info["levels"][""]["fields"]) == ["outcome"]

    assert values(shop.fork("pack"))["outcome"] == "packed in eu"
    place = before(shop.thread(), "pack").checkpoint_id
    case = save_case(actor=ENGINEER, suite="s", thread=shop.thread(), checkpoint_id=place, name="c")
    run = runs.start_run(actor=ENGINEER, suite=case.suite, here=True)
    runs.perform(run, [shop.spec])
    assert [result.status for result in run.results.all()] == ["passed"]
    with closing(CaseRunner([shop.spec], ())) as runner:
        assert runner.run(pack(case), allowed=[]).status == "passed"

    assert shop.carry_out(shop.waiting()[0], answer="yes").status == "succeeded"
    assert shop.outcome() == "yes eu"


def test_threads_without_the_key_are_passed_over_and_breakpoints_then_open_reviews(shop):
    shop.serve("regional")
    shop.order("another graph's")
    assert shop.state == "waiting"
    shop.order(built_for="us", region="us")
    assert (shop.state, [review.node for review in shop.waiting()]) == ("ready", ["ship"])


def test_a_factory_that_fails_for_its_own_thread_is_broken_and_says_why(shop):
    shop.serve("keyless")
    with pytest.raises(NeedsThread, match="KeyError"):
        registry.describe(shop.host, shop.spec)
    shop.order(region="eu", graph_id="shop_keyless")
    assert (shop.state, Graph.objects.get().error) == ("broken", "RuntimeError: No API key is set.")
    with pytest.raises(GraphFailed, match="No API key"):
        registry.describe(shop.host, shop.spec)


@pytest.mark.slow
def test_a_server_that_started_before_the_first_thread_decides_it(dashboard, app):
    dashboard.env["PYTHONPATH"] = REPOSITORY
    dashboard.serve(app.address, "--graph", "shop=tests.runner.factories:regional")
    wait_for(lambda: dashboard.api("graphs/")[1]["results"][0]["state"] == "waiting")
    config = {"configurable": {"thread_id": "t-1", "region": "eu"}}
    graph = app.graph(regional(config))
    graph.invoke({}, config)
    (review,) = wait_for(dashboard.open_reviews)
    _, decided = dashboard.api(f"reviews/{review['id']}/decision/", {"answer": "yes"})
    assert dashboard.outcome(decided["run"]["id"])["status"] == "succeeded"
    assert graph.get_state(config).values == {"outcome": "yes eu"}
    assert (
        "graph shop loads"
        in dashboard.run("doctor", "--graph", "shop=tests.runner.factories:regional").stdout
    )
