"""The state and nodes from which these tests build their graphs."""

import operator
from typing import Annotated

from langgraph.graph import START
from langgraph.types import interrupt
from typing_extensions import TypedDict

from tests.runner.harness import wire


class Payment(TypedDict, total=False):
    amount: int
    note: str
    log: Annotated[list[str], operator.add]


TEN = {"amount": 10}


def mark(name):
    return lambda state: {"log": [name]}


def pay(state):
    return {"log": [f"paid {state['amount']}"]}


def ask(state):
    answer = interrupt({"pay": state["amount"]})
    if answer == "crash":
        raise RuntimeError("the bank is down")
    return {"log": [f"{answer} {state['amount']}"]}


def ask_twice(state):
    first, second = interrupt("first?"), interrupt("second?")
    if second == "crash":
        raise RuntimeError("the bank is down")
    return {"log": [f"{first} {second} {state['amount']}"]}


def approval(node=ask, **options):
    return wire(Payment, {"draft": mark("draft"), "ask": node, "pay": pay}).compile(**options)


def gated(node=pay, **options):
    options = options or {"interrupt_before": ["pay"]}
    return wire(Payment, {"draft": mark("draft"), "pay": node}).compile(**options)


def side_by_side(schema=Payment, **nodes):
    edges = [(START, name) for name in nodes]
    return wire(schema, {**nodes, "pay": pay}, *edges, (list(nodes), "pay")).compile()


class Outer(TypedDict, total=False):
    amount: int
    owner: str
    paid: int


def around(inner):
    nodes = {"open": lambda state: {"owner": "ada"}, "inner": inner}
    return wire(Outer, {**nodes, "close": lambda state: {"paid": state["amount"]}}).compile()
