"""Graphs whose side effect is a line in a ledger file, which any process can count."""

import operator
import os
import time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict


class Transfer(TypedDict, total=False):
    amount: Decimal
    risk_score: float
    attempts: int
    urgent: bool
    speed: Literal["standard", "instant"]
    note: str
    tags: list[str]
    outcome: str
    log: Annotated[list[str], operator.add]


def pay(state, config):
    """Files in the application's folder make it fail before paying, or hang after."""
    folder = Path(config["configurable"]["folder"])
    if (folder / "fail").exists():
        raise ConnectionError("the bank is down")
    if state["risk_score"] > 0.8:
        return {"outcome": "held", "log": ["held"]}
    with (folder / "ledger").open("a") as ledger:
        ledger.write(f"{state['amount']!r}\n")
    (folder / "pid").write_text(str(os.getpid()))
    while (folder / "hang").exists():
        time.sleep(0.02)
    return {"outcome": "sent", "log": ["paid"]}


def assess(state):
    return {"attempts": 1, "log": ["assessed"]}


def confirm_and_pay(state, config):
    answer = interrupt({"question": "Send this transfer?", "amount": state["amount"]})
    if answer == "crash":
        raise ValueError("that answer makes no sense")
    return pay(state, config) if answer is True else {"outcome": f"declined: {answer!r}"}


def ask(question):
    return lambda state: {"log": [f"{question} {interrupt(question)}"]}


def ask_twice(state):
    return {"log": [interrupt("Name?"), interrupt("Age?")]}


def note(name):
    return lambda state: {"log": [name]}


def line(**nodes):
    return StateGraph(Transfer).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def _side_by_side():
    builder = StateGraph(Transfer)
    for name in ("legal", "finance"):
        builder.add_node(name, ask(f"{name}?")).add_edge(START, name)
    return builder.add_node("sign", note("signed")).add_edge(["legal", "finance"], "sign")


def _ask_while_paying():
    builder = StateGraph(Transfer).add_node("survey", ask("Happy?")).add_node("payout", pay)
    return builder.add_edge(START, "survey").add_edge(START, "payout")


busy = _ask_while_paying().compile()
transfer = line(assess=assess, transfer_funds=pay, notify=note("notified")).compile(
    interrupt_before=["transfer_funds"]
)
approval = line(prepare=assess, confirm=confirm_and_pay, receipt=note("receipt")).compile()
form = line(fill=ask_twice).compile()
signoff = _side_by_side().compile()
nested = line(open_case=assess, inner=approval, close_case=note("closed")).compile()
plain = line(first=note("first"), second=note("second"), third=note("third")).compile()

GRAPHS = ("transfer", "approval", "form", "signoff", "nested", "plain", "busy")
