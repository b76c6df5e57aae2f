"""Graphs for live actions. Each node notes in a file that it ran, so any process can count."""

import operator
import time
from pathlib import Path
from typing import Annotated

from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from tests.support.bank import Transfer, line, pay


def ran(name, config):
    folder = Path(config["configurable"]["folder"])
    with (folder / "ran").open("a") as file:
        file.write(f"{name}\n")
    return (folder / "ran").read_text().split().count(name)


def step(name, **update):
    def node(state, config):
        ran(name, config)
        return {"log": [name], **update}

    return node


payout = line(check=step("check"), send=pay, tell=step("tell")).compile()
checked = line(draft=step("draft"), remit=pay).compile(interrupt_after=["draft"])
wrapped = line(enter=step("enter"), inside=payout, leave=step("leave")).compile()
remembering = line(
    begin=step("begin"), memory=line(recall=step("recall")).compile(checkpointer=True)
).compile()


def _pay_after_sibling(state, config):
    """A failure would otherwise cancel the sibling before its result is stored."""
    saver = config["configurable"]["__pregel_checkpointer"]
    head = {"configurable": {"thread_id": config["configurable"]["thread_id"], "checkpoint_ns": ""}}
    while not any(channel == "note" for _, channel, _ in saver.get_tuple(head).pending_writes):
        time.sleep(0.01)
    return pay(state, config)


siblings = (
    StateGraph(Transfer)
    .add_node("email", step("email", note="emailed"))
    .add_node("charge", _pay_after_sibling)
    .add_node("close", step("close"))
    .add_edge(START, "email")
    .add_edge(START, "charge")
    .add_edge(["email", "charge"], "close")
    .compile()
)


def _route(state, config):
    ran("route", config)
    return Command(goto=[Send("work", {"n": 1}), Send("work", {"n": 2})], update={"log": ["route"]})


def _work(argument, config):
    ran("work", config)
    return {"log": [f"work {argument['n']}"]}


fan = (
    StateGraph(Transfer)
    .add_node("route", _route, destinations=("work",))
    .add_node("work", _work)
    .add_edge(START, "route")
    .compile()
)


def _extend(items, batches):
    return [*(items or []), *(item for batch in batches for item in batch)]


class Journal(TypedDict, total=False):
    log: Annotated[list[str], DeltaChannel(_extend)]
    note: str


journal = (
    StateGraph(Journal)
    .add_sequence([(name, step(name)) for name in ("one", "two", "three")])
    .add_edge(START, "one")
    .compile()
)


class Order(BaseModel):
    quantity: int = Field(gt=0)
    log: Annotated[list[str], operator.add] = []


typed = (
    StateGraph(Order)
    .add_sequence([("pick", step("pick")), ("pack", step("pack"))])
    .add_edge(START, "pick")
    .compile()
)


def _reply(state, config):
    return {"messages": [AIMessage(f"answer {ran('reply', config)}")]}


chat = StateGraph(MessagesState).add_node("reply", _reply).add_edge(START, "reply").compile()


class Account(TypedDict, total=False):
    login: dict[str, str]
    log: Annotated[list[str], operator.add]


account = StateGraph(Account).add_node("greet", step("greet")).add_edge(START, "greet").compile()


@task
def _reserve(folder):
    return ran("reserve", {"configurable": {"folder": folder}})


@entrypoint()
def workflow(order, config):
    _reserve(config["configurable"]["folder"]).result()
    return pay(order, config)
