"""Graphs that run on every version. A side effect is a line in the file `ledger`."""

import asyncio
import datetime as dt
import operator
import os
import sys
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict


class Order(TypedDict, total=False):
    amount: int
    log: Annotated[list[str], operator.add]


def act(config, line):
    """Files in the application's folder make it fail before it acts, or hang after."""
    folder = Path(config["configurable"]["folder"])
    if (folder / "fail").exists():
        raise ConnectionError("the bank is down")
    with (folder / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")
    (folder / "pid").write_text(str(os.getpid()))
    while (folder / "hang").exists():
        time.sleep(0.02)
    return line


def marking(name):
    return lambda state: {"log": [name]}


def acting(name):
    return lambda state, config: {"log": [act(config, f"{name} {state['amount']}")]}


def asking(name):
    return lambda state, config: {
        "log": [act(config, f"{name} {interrupt(name)} {state['amount']}")]
    }


def line(**nodes):
    return StateGraph(Order).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def noting(name):
    return lambda state: {"log": [f"{name} {interrupt(name)} {state['amount']}"]}


order = line(pay=noting("pay"), ship=noting("ship")).compile()
approval = line(pay=asking("pay"), receipt=acting("receipt")).compile()
gated = line(pay=acting("pay"), ship=acting("ship"), close=acting("close")).compile(
    interrupt_before=["pay"], interrupt_after=["ship"]
)
two_gates = line(pay=acting("pay"), ship=acting("ship")).compile(interrupt_before=["pay", "ship"])
plain = line(check=marking("check"), pay=acting("pay"), close=marking("close")).compile()
nested = line(open=acting("open"), inner=approval, close=acting("close")).compile()


def side_by_side(**nodes):
    builder = StateGraph(Order)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


def _route(state):
    return Command(update={"log": ["routed"]}, goto=["pay", "reserve"])


routed = (
    StateGraph(Order)
    .add_node("route", _route, destinations=("pay", "reserve"))
    .add_node("pay", asking("pay"))
    .add_node("reserve", acting("reserve"))
    .add_node("receipt", acting("receipt"))
    .add_edge(START, "route")
    .add_edge(["pay", "reserve"], "receipt")
    .compile()
)
nested_siblings = line(
    inner=side_by_side(pay=asking("pay"), reserve=acting("reserve")).compile()
).compile()
nested_stateless = line(
    gate=marking("gate"),
    inner=line(pay=acting("pay"), ship=acting("ship")).compile(checkpointer=False),
    close=acting("close"),
).compile(interrupt_before=["gate"])
nested_steps = line(
    gate=marking("gate"), inner=line(pay=acting("pay"), ship=acting("ship")).compile()
).compile(interrupt_before=["gate"])


def _pay_in_silence(state, config):
    act(config, f"pay {interrupt('pay')}")


silent = side_by_side(pay=_pay_in_silence, ship=asking("ship")).compile()
nested_silent = line(inner=silent).compile()
fan_out = (
    StateGraph(Order)
    .add_node("pay", asking("pay"))
    .add_conditional_edges(START, lambda s: [Send("pay", {"amount": n}) for n in (1, 2)], ["pay"])
    .compile()
)


def _ask_twice(state, config):
    """The file `flaky` makes it fail once between its questions."""
    payee, flaky = interrupt("Payee?"), Path(config["configurable"]["folder"], "flaky")
    if flaky.exists():
        flaky.unlink()
        raise ConnectionError("the directory is down")
    if state["amount"] == 0:
        return {"log": [f"nothing for {payee}"]}
    return {"log": [act(config, f"pay {payee} {interrupt('When?')} {state['amount']}")]}


form = line(fill=_ask_twice).compile()
nested_form = line(inner=form).compile()
form_beside = side_by_side(fill=_ask_twice, ship=asking("ship")).compile()
_again = RetryPolicy(initial_interval=0.01, jitter=False)
retried_form = (
    StateGraph(Order)
    .add_node("fill", _ask_twice, retry_policy=_again)
    .add_edge(START, "fill")
    .compile()
)


@task
def _do(name):
    return act(get_config(), name)


@task
def _confirm():
    return f"{interrupt('Payee?')} {interrupt('When?')}"


@entrypoint()
def workflow(order):
    reserved, answers = _do("reserve").result(), _confirm().result()
    return [reserved, _do(f"pay {answers} {order['amount']}").result()]


async def _pay_async(state, config):
    await asyncio.sleep(0)
    return {"log": [await asyncio.to_thread(act, config, f"pay {state['amount']}")]}


async def _ask_async(state, config):
    return {"log": [act(config, f"pay {interrupt('pay')} {state['amount']}")]}


async_gated = line(pay=_pay_async, ship=acting("ship")).compile(interrupt_before=["pay"])
async_approval = line(pay=_ask_async, receipt=acting("receipt")).compile()


class Payee(BaseModel):
    name: str
    limit: Decimal


class Invoice(BaseModel):
    amount: int = 0
    due: dt.datetime = dt.datetime.fromisoformat("2030-01-01T00:00:00+00:00")
    payee: Payee | None = None
    lines: list[dict[str, int]] = []


@dataclass
class Branch:
    folder: str


def _settle(state: Invoice, runtime: Runtime[Branch]):
    said = f"{state.payee.limit!r} {state.due.isoformat()} {state.lines}"
    act({"configurable": {"folder": runtime.context.folder}}, said)


typed = (
    StateGraph(Invoice, context_schema=Branch)
    .add_node("fill", lambda state: {"payee": Payee(name="ACME", limit=5), "due": state.due})
    .add_node("settle", _settle)
    .add_edge(START, "fill")
    .add_edge("fill", "settle")
    .compile(interrupt_before=["settle"])
)


def made_for(config):
    """A factory of `approval`, whose last node names the thread that it was made for."""
    receipt = acting(f"receipt of {config['configurable'].get('thread_id')}")
    return line(pay=asking("pay"), receipt=receipt).compile()


class Signing(JsonPlusSerializer):
    """An application's own serializer, which signs each checkpoint."""

    def dumps_typed(self, value):
        if isinstance(value, dict) and "channel_versions" in value:
            value = {**value, "signed": value["id"]}
        return super().dumps_typed(value)


signed = line(pay=asking("pay"), receipt=acting("receipt")).compile(InMemorySaver(serde=Signing()))

KEY = "a key of sixteen"


def encrypting(config):
    """The serializer of an application that has pycryptodome, in its folder `lent`."""
    sys.path.append(str(Path(config["configurable"]["folder"], "lent")))
    return EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())


try:
    from langgraph.channels.delta import DeltaChannel
except ImportError:  # before LangGraph 1.2
    pass
else:

    def _extend(log, writes):
        return [*log, *(entry for write in writes for entry in write)]

    class Journal(TypedDict, total=False):
        amount: int
        log: Annotated[list[str], DeltaChannel(_extend)]

    journal = (
        StateGraph(Journal)
        .add_node("open", marking("open"))
        .add_node("pay", asking("pay"))
        .add_node("reserve", acting("reserve"))
        .add_edge(START, "open")
        .add_edge("open", "pay")
        .add_edge("open", "reserve")
        .compile()
    )
