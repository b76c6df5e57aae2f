"""Two gated payments. Each adds a line to a ledger file, which no fault can take back."""

import os
import time
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict


class Payment(TypedDict, total=False):
    amount: int
    seconds: float  # how long the bank takes, before it pays and again before it answers
    outcome: str
    filed: bool


def pay(state: Payment, config: RunnableConfig) -> dict[str, Any]:
    with open(f"{os.environ['FAULTS_LEDGER']}.starts", "a") as starts:
        starts.write(f"{config['configurable']['thread_id']} {time.time()}\n")
    time.sleep(state["seconds"])
    with open(os.environ["FAULTS_LEDGER"], "a") as ledger:
        ledger.write(f"{config['configurable']['thread_id']} {state['amount']}\n")
    time.sleep(state["seconds"])
    return {"outcome": "paid"}


def confirm(state: Payment, config: RunnableConfig) -> dict[str, Any]:
    return pay(state, config) if interrupt("Pay?") is True else {"outcome": "declined"}


def receipt(state: Payment) -> dict[str, Any]:
    return {"filed": True}


asking = StateGraph(Payment).add_sequence([confirm, receipt]).add_edge(START, "confirm").compile()
pausing = (
    StateGraph(Payment)
    .add_sequence([pay, receipt])
    .add_edge(START, "pay")
    .compile(interrupt_before=["pay"])
)
