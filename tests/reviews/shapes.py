"""A graph for each shape of pause. What a tool or node receives goes into the ledger."""

import datetime as dt
import json
from decimal import Decimal
from pathlib import Path
from typing import Literal

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt
from pydantic import BaseModel, Field

from tests.support import bank
from tests.support.apps import REPOSITORY
from timetravel.demo.model import Scripted
from timetravel.runner.protocol.specs import spec_from_target


def received(config, *values):
    with (Path(config["configurable"]["folder"]) / "ledger").open("a") as ledger:
        ledger.write(f"{config['configurable']['thread_id']} {' '.join(map(repr, values))}\n")


@tool
def refund(order: str, amount: float, config: RunnableConfig, express: bool = False) -> str:
    """Refund an order."""
    received(config, "refund", order, amount, express)
    return f"Refunded {amount}"


@tool
def mail(to: list[str], text: str, config: RunnableConfig, api_key: str = "") -> str:
    """Send a message."""
    received(config, "mail", to, text, api_key)
    return "Sent"


def agent(name, mode):
    """The person's message is the list of calls that the model then makes."""
    allowed = {"refund": True, "mail": {"allowed_decisions": ["approve", "edit"]}}
    return create_agent(
        Scripted(plan=json.loads),
        [refund, mail],
        middleware=[HumanInTheLoopMiddleware(allowed, interrupt_mode=mode)],
        name=name,
    )


def asking(*calls):
    return {"messages": [("user", json.dumps(calls))]}


def ask_inbox(state, config):
    flags = {"allow_accept": True, "allow_edit": True, "allow_respond": True, "allow_ignore": False}
    request = {"action_request": {"action": "refund", "args": {"order": "A1", "amount": 10}}}
    request |= {"config": flags, "description": "Is **this** right?"}
    received(config, interrupt(json.dumps(request) if state.get("urgent") else [request]))


class Card(BaseModel):
    method: Literal["card"]
    last_four: str


class Cheque(BaseModel):
    method: Literal["cheque"]
    post_on: dt.date


class Line(BaseModel):
    sku: str
    count: int = Field(gt=0)


class Settlement(BaseModel):
    grade: Literal["a", "b"]
    total: Decimal
    share: float
    final: bool
    note: str | None
    memo: str = "none"
    pay_by: Card | Cheque = Field(discriminator="method")
    lines: list[Line]


def ask_settlement(state, config):
    answer = interrupt("How do we settle?", response_schema=Settlement)
    received(config, answer.model_dump(exclude_unset=True))


def ask_anything(state, config):
    received(config, interrupt({"question": "Go on?", "amount": state["amount"]}))


@tool
def ask_first(city: str) -> str:
    """Book a trip."""
    return str(interrupt(f"Book {city}?"))


def _plan_trips(state):
    calls = [{"name": "ask_first", "args": {"city": city}, "id": city} for city in ("Oslo", "Rome")]
    return {"messages": [AIMessage("", tool_calls=calls)]}


batched, per_call = agent("batched", "batched"), agent("per_call", "per_call")
inbox = bank.line(ask_inbox=ask_inbox).compile()
typed = bank.line(ask_settlement=ask_settlement).compile()
anything = bank.line(ask_anything=ask_anything).compile()
buttoned = bank.line(ask_with_buttons=ask_anything).compile()
_trips = StateGraph(MessagesState).add_sequence(
    [("plan", _plan_trips), ("book", ToolNode([ask_first]))]
)
trips = _trips.add_edge(START, "plan").compile()

NAMES = ("batched", "per_call", "inbox", "typed", "anything", "buttoned", "trips")
SPECS = {name: spec_from_target(f"{__name__}:{name}", REPOSITORY) for name in NAMES}
