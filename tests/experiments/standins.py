"""Graphs whose guarded parts choose a route, read a conversation, or are tasks."""

from dataclasses import dataclass
from typing import Literal
from uuid import uuid4

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send

from tests.experiments.graphs import effect


class State(MessagesState):
    amount: int
    paid: int


@dataclass
class Context:
    locale: str = "en"


def declared(state) -> Command[Literal["pay", "__end__"]]:
    effect("escalated")
    return Command(goto="pay")


def undeclared(state):
    effect("escalated")
    return Command(goto="pay")


def _escalating(escalate):
    builder = StateGraph(State).add_node("check", lambda state: {})
    builder.add_node("escalate", escalate).add_node("pay", lambda state: {"paid": state["amount"]})
    builder.add_conditional_edges("check", lambda s: "escalate" if s["amount"] > 100 else "pay")
    return builder.add_edge(START, "check").compile()


def model(state):
    call = {"name": "refund", "args": {"cents": state["amount"]}, "id": f"call_{uuid4().hex[:6]}"}
    return {"messages": [AIMessage("secret", tool_calls=[call])]}


def redact(state):
    effect("redacted")
    return {"messages": [state["messages"][-1].model_copy(update={"content": "clean"})]}


def tools(state):
    effect("refunded")
    (call,) = state["messages"][-1].tool_calls
    return {"messages": [ToolMessage("sent", tool_call_id=call["id"])]}


@task
def mail(to):
    effect("mailed")
    return f"sent {to}"


@task
def notify(people):
    return [sent.result() for sent in [mail(to) for to in people]]


@task
def charge(amount):
    effect("charged")
    return {"receipt": amount}


@entrypoint()
def checkout(amount):
    return [charge(amount).result(), notify("abc").result()]


def send(to):
    return {"messages": [AIMessage(mail(to).result())]}


declaring, silent = _escalating(declared), _escalating(undeclared)
talking = StateGraph(State).add_sequence([model, redact, tools]).add_edge(START, "model").compile()
_local = StateGraph(State, Context).add_node("check", lambda state: {"paid": state["amount"]})
localised = _local.add_edge(START, "check").compile()
_fanning = StateGraph(State).add_node("check", lambda state: {}).add_node(send)
_fanning.add_conditional_edges("check", lambda state: [Send("send", to) for to in "abc"])
fanning = _fanning.add_edge(START, "check").compile()
