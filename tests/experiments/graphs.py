"""Graphs to experiment on. A real effect is a line in the application's ledger file."""

import operator
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from threading import Thread
from typing import Annotated, Literal

from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.config import get_config, get_store
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from timetravel.runner.current import current_experiment


def folder():
    return Path(get_config()["configurable"]["folder"])


def effect(line, where=None):
    with ((where or folder()) / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")


def longest(old, new):
    return max(old, new, key=len)


class State(TypedDict, total=False):
    amount: Decimal
    total: Annotated[int, operator.add]
    word: Annotated[str, longest]
    items: list[int]
    seen: str
    log: Annotated[list[str], operator.add]


def note(name):
    return lambda state: {"log": [name]}


def line(schema=State, context=None, **nodes):
    builder = StateGraph(schema, context_schema=context).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes)))


def pay(state):
    effect(f"paid {state['amount']}")
    return {"seen": f"paid {state['amount']}", "log": ["pay"]}


def _routed():
    builder = StateGraph(State)
    builder.add_node("price", lambda state: {"total": 42, "word": "four", "log": ["price"]})
    for name in ("small", "large", "close"):
        builder.add_node(name, note(name))
    builder.add_conditional_edges("price", lambda s: "large" if s["amount"] > 100 else "small")
    return builder.add_edge(START, "price").add_edge("small", "close").add_edge("large", "close")


def _choose(state) -> Command[Literal["left", "right"]]:
    effect("chose")
    return Command(goto="right", update={"log": ["choose"]})


def _commanded():
    builder = StateGraph(State).add_node("choose", _choose).add_edge(START, "choose")
    for name in ("left", "right", "always"):
        builder.add_node(name, note(name))
    return builder.add_node("late", note("late"), defer=True).add_edge("choose", "always")


def _mapped():
    builder = StateGraph(State).add_node("plan", note("plan")).add_edge(START, "plan")
    builder.add_node("work", lambda item: effect(f"work {item}") or {"total": item})
    return builder.add_conditional_edges("plan", lambda s: [Send("work", i) for i in s["items"]])


class Inner(TypedDict, total=False):
    amount: Decimal
    seen: str
    turns: Annotated[list[str], operator.add]


def _inner(**options):
    def first(state):
        effect("first")
        return {"turns": [str(state["amount"])]}

    second = lambda state: {"seen": f"{state['amount']} after {','.join(state['turns'])}"}  # noqa: E731
    return line(Inner, first=first, second=second).compile(**options)


def _beside():
    builder = StateGraph(State).add_node("inner", _inner()).add_node("close", note("close"))
    builder.add_node("sibling", lambda state: effect("sibling") or {"log": ["sibling"]})
    builder.add_edge(START, "inner").add_edge(START, "sibling")
    return builder.add_edge(["inner", "sibling"], "close")


class Journal(TypedDict, total=False):
    log: Annotated[list[str], DeltaChannel(lambda old, new: sum(new, old), snapshot_frequency=3)]


class Order(BaseModel):
    quantity: int = Field(1, gt=0)
    doubled: int = 0


@dataclass
class Settings:
    prompt: str = "plain"
    limit: int = 1


def _configured(state, runtime):
    found, configurable = current_experiment(), get_config()["configurable"]
    where = f"{found.name} of {found.origin_thread_id}" if found else "live"
    return {"seen": f"{runtime.context} {configurable.get('model')} {where}"}


def _pay_within_limit(state, runtime):
    return {"seen": f"paid {runtime.context.limit}"}


@tool
def ask_model(config: RunnableConfig) -> str:
    """Say which model is configured."""
    return config["configurable"].get("model", "small")


@tool
def ring() -> str:
    """Ring a bell."""
    return "rang"


def _call_tools(state):
    calls = [{"name": name, "args": {}, "id": name} for name in ("ring", "ask_model")]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def _fanned():
    builder = StateGraph(State).add_node("plan", note("plan")).add_edge(START, "plan")
    builder.add_node("work", lambda given: {"log": [str(given["amount"])]})
    return builder.add_conditional_edges("plan", lambda s: [Send("work", {"amount": s["amount"]})])


class Chat(TypedDict):
    messages: Annotated[list[AnyMessage], add_messages]
    amounts: list[int]


@tool
def look_up(order: str) -> str:
    """Find an order."""
    effect(f"looked up {order}")
    return "found"


@tool
def refund(amount: int) -> str:
    """Pay a refund."""
    effect(f"refunded {amount}")
    return f"sent {amount}"


def _model(state):
    if state["messages"][-1].type == "tool":
        return {"messages": [AIMessage(", ".join(m.text for m in state["messages"][2:]))]}
    calls = [("look_up", {"order": "A"}), *(("refund", {"amount": a}) for a in state["amounts"])]
    calls = [{"name": name, "args": args, "id": os.urandom(6).hex()} for name, args in calls]
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    return {"messages": [AIMessage("", tool_calls=calls, usage_metadata=usage)]}


def _agent():
    builder = StateGraph(Chat).add_node("model", _model).add_edge(START, "model")
    builder.add_node("tools", ToolNode([look_up, refund], handle_tool_errors=True))
    return builder.add_conditional_edges("model", tools_condition).add_edge("tools", "model")


def _careless(state):
    """Asks, then calls a tool from a thread of its own, and ignores whatever that raises."""
    approved, config, results = interrupt("Refund?"), get_config(), []

    def call():
        try:
            results.append(refund.invoke({"amount": 7}, config))
        except Exception:
            results.append("ignored")

    worker = Thread(target=call)
    worker.start()
    worker.join()
    return {"seen": f"{approved} {results[0]}"}


def _remember(state):
    store = get_store()
    before = sorted(item.key for item in store.search(("notes",)))
    store.put(("notes",), "new", {"amount": str(state["amount"])})
    store.delete(("notes",), "old")
    return {"log": [",".join(before)]}


def _recall(state):
    return {"log": [",".join(item.key for item in get_store().search(("notes",)))]}


def _delegate(state):
    """Calls a graph as a thread of its own, with stores of its own, here and from a thread."""
    config = {"configurable": {"thread_id": "helper", "folder": str(folder())}}
    path = str(folder() / "helper.sqlite")
    with SqliteSaver.from_conn_string(path) as saver, ThreadPoolExecutor() as pool:
        helper = line(remember=_remember).compile(saver, store=_NOTES)
        helper.invoke({"amount": 1}, config)
        log = pool.submit(helper.invoke, {"amount": 2}, config).result()["log"]
    return {"log": log}


def _subagent(state):
    config = {"configurable": {"thread_id": "helper", "folder": str(folder())}}
    return {"messages": agent.invoke(state, config)["messages"][-1:]}


def _hang(state):
    if state.get("seen") == "hang":
        (folder() / "pid").write_text(str(os.getpid()))
        time.sleep(600)
    return {"log": ["hang"]}


def _flaky():
    builder = StateGraph(State).add_edge(START, "fetch")
    retry = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False, retry_on=TimeoutError)
    return builder.add_node(
        "fetch", note("fetch"), retry_policy=retry, error_handler=note("fallback")
    )


@task
def charge(amount):
    effect(f"charged {amount}")
    return amount * 2


@entrypoint()
def workflow(amount):
    return charge(amount).result() + 1


def fresh_store():
    store = InMemoryStore()
    store.put(("notes",), "old", {})
    return store


_NOTES = fresh_store()
routed = _routed().compile()
routed_v2 = line(price=note("price"), large=note("new large"), close=note("close")).compile()
commanded = _commanded().compile()
mapped = _mapped().compile()
beside = _beside().compile()
persistent = line(inner=_inner(checkpointer=True), close=note("close")).compile()
stateless = line(inner=_inner(checkpointer=False), close=note("close")).compile()
deep = line(middle=line(Inner, inner=_inner()).compile(), close=note("close")).compile()
journal = line(Journal, **{name: note(name) for name in "abcde"}).compile()
typed = line(Order, double=lambda order: {"doubled": order.quantity * 2}).compile()
configured = line(context=Settings, read=_configured).compile()
limited = line(context=Settings, work=note("work"), pay=_pay_within_limit).compile()
ringing = line(Chat, call=_call_tools, tools=ToolNode([ring, ask_model])).compile()
fanned = _fanned().compile()
paying = line(price=note("price"), pay=pay, close=note("close")).compile()
asking = line(
    ask=lambda state: {"seen": f"{interrupt('Name?')} {interrupt('Age?')}"}, close=note("close")
).compile(interrupt_before=["close"])
agent = _agent().compile()
serial_agent = agent.with_config(max_concurrency=1)
careless = line(refund=_careless).compile()
remembering = line(remember=_remember, recall=_recall).compile(store=fresh_store())
delegating = line(delegate=_delegate).compile()
supervisor = line(Chat, ask=_subagent).compile()
_called = _inner()
wrapping = line(pay=lambda state: pay(state) | {"seen": _called.invoke(state)["seen"]}).compile()
cached = (
    StateGraph(State)
    .add_node("pay", pay, cache_policy=CachePolicy())
    .add_edge(START, "pay")
    .compile(cache=InMemoryCache())
)
hanging = line(first=note("first"), hang=_hang).compile()
endless = (
    line(spin=lambda state: {"total": 1})
    .add_conditional_edges("spin", lambda state: "spin" if state["amount"] else END)
    .compile()
)
flaky = _flaky().compile()
