"""A graph is called with `invoke` or `ainvoke`, whichever its application has to use."""

import asyncio
import sqlite3
import threading
from dataclasses import replace
from typing import TypedDict

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint
from langgraph.graph import END, START
from langgraph.types import interrupt

from tests.experiments.agents import Obedient
from tests.runner.harness import Thread, runs, wire
from timetravel.errors import Invalid
from timetravel.runner.call_mode import mode_of
from timetravel.runner.loader import LoadedGraph
from timetravel.runner.protocol.jobs import GraphSpec

APPROVE = {"decisions": [{"type": "approve"}]}
ASKS = {"messages": [{"role": "user", "content": "refund"}]}


class Quote(TypedDict, total=False):
    answer: str
    price: int


@tool
def refund(amount: int) -> str:
    """Refund an order."""
    runs["refund"] += 1
    return f"refunded {amount}"


@tool("refund")
async def async_refund(amount: int) -> str:
    """Refund an order."""
    return refund.func(amount)


class AsyncRefund(BaseTool):
    name: str = "refund"
    description: str = "Refund an order."

    def _run(self, amount: int):
        raise NotImplementedError

    async def _arun(self, amount: int):
        return refund.func(amount)


def passing(request, handler):
    return handler(request)


async def awaiting(request, handler):
    return await handler(request)


@before_model
async def async_hook(state, runtime):
    return None


@before_model
def sync_hook(state, runtime):
    return None


def agent(pay, *middleware):
    review = HumanInTheLoopMiddleware({"refund": True})
    return create_agent(Obedient(), [pay], middleware=[*middleware, review])


def deep(pay, *middleware):
    return create_deep_agent(
        Obedient(), [pay], middleware=middleware, interrupt_on={"refund": True}
    )


def delegating(pay, *middleware):
    clerk = {"name": "clerk", "description": "Refunds.", "system_prompt": "Refund."}
    clerk |= {"tools": [pay], "middleware": list(middleware)}
    return create_deep_agent(Obedient(), subagents=[clerk])


def around(node):
    return wire(Quote, {"only": RunnableLambda(node) if callable(node) else node}).compile()


def mode(graph):
    return mode_of(LoadedGraph(GraphSpec("shop", "", ""), graph), graph)


AGENTS = {
    "plain": ("sync", lambda: agent(refund)),
    "def wrap_model_call": ("sync", lambda: agent(refund, wrap_model_call(passing))),
    "def wrap_tool_call": ("sync", lambda: agent(refund, wrap_tool_call(passing))),
    "async wrap_model_call": ("async", lambda: agent(refund, wrap_model_call(awaiting))),
    "async wrap_tool_call": ("async", lambda: agent(refund, wrap_tool_call(awaiting))),
    "async hook": ("async", lambda: agent(refund, async_hook)),
    "async tool, def hook": ("async", lambda: agent(async_refund, sync_hook)),
    "async tool class": ("async", lambda: agent(AsyncRefund())),
    "deep": ("sync", lambda: deep(refund, wrap_tool_call(passing))),
    "deep, async tool": ("async", lambda: deep(async_refund)),
}


def paused(store, graph, way, given):
    thread = Thread(store, graph)
    if way == "async":
        return thread.invoke(given)
    with SqliteSaver.from_conn_string(store.address) as saver:
        graph.copy({"checkpointer": saver}).invoke(given, thread.config)
    return thread


@pytest.mark.parametrize("name", AGENTS)
def test_an_approved_agent_pays_once_and_replies(sqlite_store, name):
    way, build = AGENTS[name]
    thread = paused(sqlite_store, build(), way, ASKS)
    assert mode(thread.graph) == way
    thread.decide(answer=APPROVE)
    assert (runs["refund"], thread.values["messages"][-1].text) == (1, "refunded 10")


def test_a_subagents_parts_count_for_its_parent():
    assert mode(delegating(refund, wrap_model_call(passing))) == "sync"
    assert mode(delegating(async_refund)) == "async"
    with pytest.raises(Invalid, match="the tool refund is only async"):
        mode(delegating(async_refund, wrap_model_call(passing)))


def test_routers_subgraphs_and_entrypoints_count():
    async def route(state):
        return END

    @entrypoint()
    async def workflow(given):
        return given

    routed = wire(Quote, {"a": dict}).add_conditional_edges("a", route).compile()
    assert [mode(routed), mode(around(routed)), mode(workflow)] == ["async"] * 3
    assert mode(entrypoint()(lambda given: given)) == "sync"


def test_a_function_calls_its_own_subgraph_in_its_own_way():
    inner = agent(async_refund)
    assert mode(around(lambda state: asyncio.run(inner.ainvoke(ASKS)))) == "sync"


def test_an_agent_that_can_run_neither_way_is_refused_before_it_pays(sqlite_store):
    thread = paused(sqlite_store, agent(refund), "sync", ASKS)
    thread.load(agent(async_refund, wrap_model_call(passing)))
    error = thread.refusal(answer=APPROVE).error
    assert "the tool refund is only async" in error
    assert "wrap_model_call of the middleware passing is only sync" in error
    assert "[graphs.test]" in error


def quoting(quote):
    ask = {"ask": lambda state: {"answer": interrupt("Quote it?")}}
    return wire(Quote, ask | {"quote": quote}).compile()


def test_a_sync_node_has_the_main_thread_and_its_loop(store):
    prices = sqlite3.connect(":memory:")  # only its own thread may use it

    async def fetch():
        return prices.execute("SELECT 42").fetchone()[0]

    def quote(state):
        first = asyncio.get_event_loop().run_until_complete(fetch())
        return {"price": first + asyncio.run(fetch())}

    thread = Thread(store, quoting(quote)).invoke({})
    thread.decide(answer="yes")
    assert thread.values["price"] == 84


def test_the_setting_overrules_what_the_parts_say(sqlite_store):
    def quote(state):
        return {"price": int(threading.current_thread() is threading.main_thread())}

    thread = Thread(sqlite_store, quoting(quote)).invoke({})
    thread.loaded.spec = replace(thread.loaded.spec, invoke="async")
    thread.decide(answer="yes")
    assert thread.values["price"] == 0


def test_a_factory_may_start_a_loop_or_need_one(sqlite_store):
    graph = wire(Quote, {"ask": lambda state: {"answer": interrupt("?")}}, (START, "ask")).compile()

    def starts_one():
        return asyncio.run(asyncio.sleep(0, graph))

    def needs_one():
        return asyncio.get_running_loop() and graph

    for factory in (starts_one, needs_one):
        thread = Thread(sqlite_store, graph).invoke({})
        thread.load(factory)
        thread.decide(answer="yes")
        assert thread.values["answer"] == "yes"
