"""Agents whose tools take whole numbers. What a tool receives goes into the ledger."""

import json
from decimal import Decimal

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, field_validator

from tests.reviews.shapes import mail, received
from tests.support import bank
from tests.support.apps import REPOSITORY
from timetravel.demo.model import Scripted
from timetravel.runner.protocol.specs import spec_from_target

MODEL = Scripted(plan=json.loads)


class Credit(BaseModel):
    account: str
    cents: int

    @field_validator("account")
    @classmethod
    def known(cls, account):
        if not account.startswith("A-"):
            raise ValueError("no such account")
        return account


@tool(args_schema=Credit)
def credit(account: str, cents: int, config: RunnableConfig) -> str:
    """Credit an account."""
    received(config, "credit", account, cents)
    return "Credited"


@tool("credit")
def credit_in_words(account: str, cents: str) -> str:
    """Another agent's tool of the same name."""
    return "Noted"


def agent(name, mode="batched"):
    review = HumanInTheLoopMiddleware({"credit": True}, interrupt_mode=mode)
    return create_agent(MODEL, [credit, mail], middleware=[review], name=name)


batched, per_call, clerk = agent("batched"), agent("per_call", "per_call"), agent("clerk")


@tool
def delegate(description: str, subagent_type: str) -> str:
    """Hand the work to the clerk."""
    return clerk.invoke({"messages": [("user", description)]})["messages"][-1].text


def _subagent(name, tools):
    spec = {"name": name, "description": name, "system_prompt": name, "model": MODEL}
    return spec | {"tools": tools, "interrupt_on": {"credit": True}}


manager = create_agent(MODEL, [delegate], name="manager")
deep = create_deep_agent(
    MODEL,
    subagents=[_subagent("scribe", [credit_in_words]), _subagent("clerk", [credit, mail])],
    name="deep",
)
stopped = create_agent(MODEL, [credit], name="stopped", interrupt_before=["tools"])


def _request(name, args):
    flags = {"allow_accept": True, "allow_edit": True}
    return [{"action_request": {"action": name, "args": args}, "config": flags}]


def ask_inbox_to_credit(state, config):
    (call, *_) = MODEL.invoke(state["messages"]).tool_calls
    (response,) = interrupt(_request(call["name"], call["args"]))
    credit.invoke(response["args"]["args"], config)


def ask_inbox_to_pay(state, config):
    args = {"amount": Decimal("40.10"), "express": False, "to": ["a"], "cap": None}
    (response,) = interrupt(_request("pay", args))
    received(config, response["args"]["args"])


def ask_like_javascript(state, config):
    allowed = {"actionName": "pay", "allowedDecisions": ["approve", "edit"]}
    request = {"actionRequests": [{"name": "pay", "args": {"n": 4}}], "reviewConfigs": [allowed]}
    received(config, interrupt(request))


_inbox = StateGraph(MessagesState).add_node(ask_inbox_to_credit)
inbox = _inbox.add_edge(START, "ask_inbox_to_credit").compile()
typed_inbox = bank.line(ask_inbox_to_pay=ask_inbox_to_pay).compile()
camel = bank.line(ask_like_javascript=ask_like_javascript).compile()


def spec(name):
    return spec_from_target(f"credit_{name}={__name__}:{name}", REPOSITORY)
