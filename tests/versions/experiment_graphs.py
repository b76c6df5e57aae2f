"""Graphs to experiment on, for every version. A real effect is a line in the file `ledger`.

On Python 3.10 an async node inherits no config, so these pass it on by hand.
"""

import asyncio
import operator
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from enum import Enum
from importlib.util import find_spec
from typing import Annotated

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolNode, create_react_agent
from langgraph.pregel import _runner
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, RetryPolicy, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from tests.versions.graphs import Order, act, acting, line

GUARDED, SAFE = {"timetravel_guarded": True}, {"timetravel_safe": True}


def note(name):
    return lambda state: {"log": [name]}


def where():
    from timetravel.client import in_experiment

    return "experiment" if in_experiment() else "real"


# Nodes, routes and subgraphs


def _ask(state):
    return {"log": [f"{interrupt('Name?')} {interrupt('Age?')}"]}


def _wire(state, config):
    act(config, f"wire {interrupt('Wire?')}")


def _pay_as_told(state, config):
    return {"log": [refund.invoke({"amount": state["amount"], "way": interrupt("How?")}, config)]}


def _crowded():
    builder = StateGraph(Order).add_node("ask", _ask).add_node("wire", _wire, metadata=GUARDED)
    builder.add_node("pay", _pay_as_told)
    return builder.add_edge(START, "ask").add_edge(START, "wire").add_edge(START, "pay")


def _size(state, runtime):
    return "pay" if state["amount"] <= (runtime.context or {}).get("small", 100) else "escalate"


def _shop():
    builder = StateGraph(Order).add_edge(START, "price")
    retry = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False, retry_on=TimeoutError)
    builder.add_node("price", note("price"), retry_policy=retry)
    builder.add_node("pay", acting("pay"), metadata=GUARDED).add_node("escalate", note("escalate"))
    builder.add_node("ask", _ask)
    builder.add_node("close", note("close")).add_conditional_edges("price", _size)
    return builder.add_edge("pay", "ask").add_edge("escalate", "ask").add_edge("ask", "close")


class Inner(TypedDict, total=False):
    amount: int
    paid: Annotated[list[str], operator.add]


def _paying(name):
    return lambda state, config: {"paid": [act(config, f"{name} {state['amount']}")]}


def _billing():
    builder = StateGraph(Inner)
    for name in ("card", "cash"):
        builder.add_node(name, _paying(name), metadata=GUARDED).add_edge(START, name)
    return builder.compile()


def _tally(state):
    return {"paid": [str(state["amount"])]}


_counting = StateGraph(Inner).add_node("tally", _tally).add_edge(START, "tally").compile(True)


def _count(state, config):
    return {"log": [",".join(_counting.invoke({"amount": state["amount"]}, config)["paid"])]}


_steps = line(one=note("one"), two=note("two")).compile()


def _careless(state, config):
    with suppress(Exception):
        return {"log": _steps.invoke({"amount": 0}, config)["log"]}
    return {"log": ["carried on"]}


async def _apay(state, config):
    return acting("pay")(state, config)


async def _bill(state, config):
    own = {"configurable": {"folder": config["configurable"]["folder"]}}
    with suppress(Exception):
        return {"log": (await _billing().ainvoke({"amount": state["amount"]}, own))["paid"]}
    return {"log": ["carried on"]}


def unguardable():
    """Makes this process look like a version whose tasks start in another way."""
    vars(_runner).pop("arun_with_retry", None)
    return shop


def _spin(state):
    time.sleep(0.02)
    return {"log": ["spin"]}


shop = _shop().compile(interrupt_before=["close"])
async_shop = (
    StateGraph(Order)
    .add_node("pay", _apay, metadata=GUARDED)
    .add_node("bill", _bill)
    .add_edge(START, "pay")
    .add_edge("pay", "bill")
    .compile()
)
crowded = _crowded().compile()
nested = line(billing=_billing(), count=_count, careless=_careless).compile()
endless = (
    line(spin=_spin)
    .add_conditional_edges("spin", lambda state: "spin" if state["amount"] else END)
    .compile()
    .with_config(recursion_limit=10_000)
)


# Tools, by each way of calling one


class Chat(MessagesState):
    amount: int


@tool
def refund(amount: int, way: str, config: RunnableConfig) -> str:
    """Pay a refund."""
    return act(config, f"{way} {amount}")


@tool
async def arefund(amount: int, way: str, config: RunnableConfig) -> str:
    """Pay a refund, without blocking."""
    return act(config, f"{way} {amount}")


@tool
def whereabouts() -> str:
    """Say whether this is an experiment."""
    return where()


whereabouts.metadata = SAFE


def _in_thread(function, *arguments):
    with ThreadPoolExecutor() as pool:  # its thread inherits no context
        return pool.submit(function, *arguments).result()


def _in_executor(function, *arguments):
    return asyncio.get_running_loop().run_in_executor(None, function, *arguments)


SYNC_WAYS = {
    "direct": lambda tool, *given: tool.invoke(*given),
    "thread": lambda tool, *given: _in_thread(tool.invoke, *given),
}
ASYNC_WAYS = {
    "awaited": lambda tool, *given: tool.ainvoke(*given),
    "task": lambda tool, *given: asyncio.create_task(tool.ainvoke(*given)),
    "executor": lambda tool, *given: _in_executor(tool.invoke, *given),
}


def _calling(way, chosen):
    """A node that makes the last message's call, and ignores whatever that raises."""

    def call(state, config):
        with suppress(Exception):
            return {"messages": [SYNC_WAYS[way](chosen, *state["messages"][-1].tool_calls, config)]}

    async def acall(state, config):
        with suppress(Exception):
            made = ASYNC_WAYS[way](chosen, *state["messages"][-1].tool_calls, config)
            return {"messages": [await made]}

    if way == "node":
        return ToolNode([chosen], handle_tool_errors=True)
    return call if way in SYNC_WAYS else acall


def _asking_for(way, chosen):
    def ask(state):
        call = {"name": chosen.name, "args": {"amount": state["amount"], "way": way}}
        return {"messages": [AIMessage("", tool_calls=[call | {"id": os.urandom(8).hex()}])]}

    return ask


def _ways(ways, last):
    nodes = []
    for way, chosen in ways.items():
        nodes += [(f"ask_{way}", _asking_for(way, chosen)), (way, _calling(way, chosen))]
    return StateGraph(Chat).add_sequence([*nodes, ("places", last)]).add_edge(START, nodes[0][0])


def _places(state):
    found = [where(), *(call(whereabouts, {}) for call in SYNC_WAYS.values())]
    return {"messages": [AIMessage(" ".join(sorted(set(found))))]}


async def _aplaces(state):
    found = [where(), *[await call(whereabouts, {}) for call in ASYNC_WAYS.values()]]
    return {"messages": [AIMessage(" ".join(sorted(set(found))))]}


sync_tools = _ways(dict.fromkeys(["node", *SYNC_WAYS], refund), _places).compile()
async_tools = _ways(
    {"node": arefund, "awaited": arefund, "task": refund, "executor": refund}, _aplaces
).compile()


@task
def charge(amount, folder):
    return act({"configurable": {"folder": folder}}, f"charge {amount}")


@entrypoint()
def workflow(amount, config):
    return charge(amount, config["configurable"]["folder"]).result()


# A graph that a node builds, with a saver, a store and a cache of its own


class EitherSaver(SqliteSaver):
    async def aget_tuple(self, config):
        return self.get_tuple(config)

    async def alist(self, config, **options):
        for saved in list(self.list(config, **options)):
            yield saved

    async def aput(self, *arguments):
        return self.put(*arguments)

    async def aput_writes(self, *arguments):
        return self.put_writes(*arguments)


class Store(InMemoryStore):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def batch(self, ops):
        if any(isinstance(op, PutOp) for op in ops):
            act(self.config, "stored")
        return super().batch(ops)


class Cache(InMemoryCache):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def set(self, keys):
        act(self.config, "cached")
        super().set(keys)


def _remember(state, runtime):
    runtime.store.put(("notes",), "last", {"amount": state["amount"]})
    return {"log": [f"noted {runtime.store.get(('notes',), 'last').value['amount']}"]}


@contextmanager
def _helper(config):
    """A graph, and the config of a thread of its own."""
    path = os.path.join(config["configurable"]["folder"], "helper.sqlite")
    builder = StateGraph(Order).add_node("remember", _remember, cache_policy=CachePolicy())
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        parts = {"store": Store(config), "cache": Cache(config)}
        helper = builder.add_edge(START, "remember").compile(EitherSaver(connection), **parts)
        yield helper, {"configurable": {"thread_id": "helper"}}


def _delegate(state, config):
    with _helper(config) as (helper, own):
        helper.invoke({"amount": state["amount"]}, own)
        _in_thread(helper.update_state, own, {"log": ["updated"]})
        _in_thread(helper.invoke, {"amount": 0}, own)
        latest = _in_thread(lambda: list(helper.get_state_history(own)))[0]
        assert latest.values == _in_thread(helper.get_state, own).values
        return {"log": latest.values["log"]}


async def _adelegate(state, config):
    async def look():
        await helper.aupdate_state(own, {"log": ["updated"]})
        await helper.ainvoke({"amount": 0}, own)
        latest = [past async for past in helper.aget_state_history(own)][0]  # noqa: RUF015
        assert latest.values == (await helper.aget_state(own)).values
        return latest.values["log"]

    with _helper(config) as (helper, own):
        await asyncio.create_task(helper.ainvoke({"amount": state["amount"]}, own))
        return {"log": await _in_executor(asyncio.run, look())}


delegating = line(delegate=_delegate).compile()
async_delegating = line(delegate=_adelegate).compile()


# The version's own agents


class Obedient(BaseChatModel):
    """Calls the tool that the user names, and then repeats its reply."""

    @property
    def _llm_type(self):
        return "obedient"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        reply = AIMessage(messages[-1].content)
        if messages[-1].type == "human":
            name, amount = messages[-1].content.split()
            call = {"name": name, "args": {"amount": int(amount)}, "id": os.urandom(8).hex()}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def credit(amount: int, state: Annotated[dict, InjectedState], config: RunnableConfig) -> str:
    """Credit the customer."""
    return act(config, f"credit {amount} after {len(state['messages'])}")


@tool
def jot(amount: int, store: Annotated[object, InjectedStore]) -> str:
    """Keep a note."""
    store.put(("notes",), "last", {"amount": amount})
    return "jotted"


jot.metadata = SAFE


def _consult(state, config):
    own = create_react_agent(Obedient(), [jot], store=Store(config), checkpointer=False)
    reply = _in_thread(own.invoke, {"messages": [("user", "jot 1")]})["messages"][-1]
    return {"log": [reply.content]}


def _agent():
    if not find_spec("langchain"):
        return create_react_agent(Obedient(), [credit], post_model_hook=lambda state: {})
    from langchain.agents import create_agent
    from langchain.agents.middleware import (
        ModelCallLimitMiddleware,
        ToolRetryMiddleware,
        after_model,
    )

    @after_model
    def own_hook(state, runtime):
        return None

    middleware = [ModelCallLimitMiddleware(run_limit=9), ToolRetryMiddleware(initial_delay=0)]
    return create_agent(Obedient(), [credit], middleware=[*middleware, own_hook])


agent = _agent()
consulting = line(consult=_consult).compile()


# For suites


class Tier(Enum):
    GOLD = "gold"


class Customer(BaseModel):
    tier: Tier


class Invoice(Order, total=False):
    customer: Customer | None
    total: int


def _invoice(rate):
    builder = StateGraph(Invoice).add_edge(START, "find").add_edge("price", "pay")
    builder.add_node("find", lambda state: {"customer": Customer(tier=Tier.GOLD)})
    builder.add_node("price", lambda state: {"total": state["amount"] * rate})
    builder.add_node("pay", acting("pay"), input_schema=Order, metadata=GUARDED)
    builder.add_node("ask", _ask)
    return builder.add_edge("find", "price").add_edge("pay", "ask").compile()


invoice, dearer = _invoice(2), _invoice(3)
