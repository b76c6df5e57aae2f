"""The graphs of an application that imports `timetravel.client`. They run on every version."""

import asyncio
import logging
from pathlib import Path

from graphs import Order, act, acting, asking, line
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

import timetravel.client
from timetravel.client import in_experiment, log_context

log = logging.getLogger("shop")


def saying(text):
    return lambda state: log.warning(text)


def saying_later(text):
    async def say():
        log.warning(text)

    async def node(state):
        await asyncio.gather(say())  # in a task of its own

    return node


def talkative(speaker):
    inner = line(check=speaker("in check")).compile()
    graph = line(quote=saying("in quote"), inner=inner)
    for name in ("left", "right"):
        graph.add_node(name, speaker(f"in {name}")).add_edge("inner", name)
    return graph.compile()


def describe(state):
    folder = Path(timetravel.client.__file__).parent
    return {"log": [str(folder), log_context().get("node"), f"experiment: {in_experiment()}"]}


@tool
def refund(cents: int, config: RunnableConfig) -> str:
    """Pay money back."""
    return act(config, f"refund {cents}")


def propose(state):
    call = {"name": "refund", "args": {"cents": 900}, "id": "call-1"}
    return {"messages": [AIMessage("", tool_calls=[call], id="m-1")]}


def sign(state):
    return {"log": [f"signed {interrupt('sign')}"]}


def ask_twice(state, config):
    return {"log": [act(config, f"{interrupt('staff')} {interrupt(('customer', 2))}")]}


interview = line(inner=line(ask=ask_twice).compile()).compile()
approval = line(pay=asking("pay"), describe=describe).compile()
transfer = line(quote=lambda state: None, transfer=acting("transfer")).compile(
    interrupt_before=["transfer"]
)
two_questions = (
    StateGraph(Order)
    .add_node("pay", asking("pay"))
    .add_node(sign)
    .add_edge(START, "pay")
    .add_edge(START, "sign")
    .compile()
)
agent = (
    StateGraph(MessagesState)
    .add_sequence([propose, ("tools", ToolNode([refund]))])
    .add_edge(START, "propose")
    .compile(interrupt_before=["tools"])
)
