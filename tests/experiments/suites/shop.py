"""A checkout, and later versions of it. Each run has its own IDs and times."""

import datetime as dt
import time
import uuid
from decimal import Decimal
from typing import Annotated

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command
from pydantic import BaseModel
from typing_extensions import TypedDict

from tests.experiments.graphs import effect


class Customer(BaseModel):
    name: str
    iban: str
    password: str


class Order(TypedDict, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    customer: Customer
    api_key: str
    amount: Decimal
    rate: Decimal | None
    rate_source: str
    total: Decimal
    receipt: str
    stamp: float
    due: dt.datetime


def order():
    return {
        "messages": [HumanMessage("Pay it from postgresql://me:planted-url@db/shop")],
        "customer": Customer(name="A. Customer", iban="XX-0042", password="planted-word"),
        "api_key": "planted-key",
        "amount": Decimal("50"),
    }


def fetch_rate(state):
    return {"rate": Decimal("1.5"), "rate_source": "live"}


def fallback(state):
    return {"rate": Decimal("1.2"), "rate_source": "fallback"}


def price(state):
    return {"total": state["amount"] * state["rate"]}


def pay(state):
    effect(f"paid {state['total']}")
    return {"receipt": f"paid {state['total']}"}


def reply(state, days=7):
    now = dt.datetime.now(dt.UTC)
    text = f"{state['customer'].name} owes {state['total']}. Ref {uuid.uuid4()} at {now}."
    return {"messages": [AIMessage(text)], "due": now + dt.timedelta(days), "stamp": time.time()}


def build(handler=lambda state: Command(goto="fallback"), **changed):
    builder = StateGraph(Order).add_node("fetch_rate", fetch_rate, error_handler=handler)
    for node in (fallback, price, reply):
        builder.add_node(node.__name__, changed.get(node.__name__, node))
    builder.add_node(pay, metadata={"timetravel_guarded": True})
    builder.add_conditional_edges(
        "fetch_rate", lambda state: "price" if state.get("rate") else "fallback"
    )
    builder.add_edge(START, "fetch_rate").add_edge("fallback", "price")
    return builder.add_edge("price", "reply").add_edge("reply", "pay").compile()


graph = build()
dearer = build(price=lambda state: {"total": state["amount"] * state["rate"] + 1})
later = build(reply=lambda state: reply(state, days=8))
no_fallback = build(handler=None)
crashing = build(price=lambda state: 1 / 0)
hanging = build(price=lambda state: time.sleep(600) if state["amount"] == 13 else price(state))
renamed = StateGraph(Order).add_node(fetch_rate).add_edge(START, "fetch_rate").compile()
VERSIONS = ["dearer", "later", "no_fallback", "crashing", "hanging", "renamed"]
