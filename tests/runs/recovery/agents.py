"""Agents and graphs whose approved step can raise or hang. Only the model is scripted.

Files in the application's folder steer them: `fail` makes the wire raise before it pays, and
`hang` keeps it running after it has.
"""

import asyncio
import json
import operator
import os
import time
from pathlib import Path
from typing import Annotated, Literal

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt
from pydantic import BaseModel, Field
from typing_extensions import TypedDict


class Scripted(BaseChatModel):
    """Makes the calls that the last message lists as JSON, and then repeats their results.

    Like a provider, it refuses a conversation in which a call has no result.
    """

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        asked = {call["id"] for said in messages for call in getattr(said, "tool_calls", ())}
        if asked != {said.tool_call_id for said in messages if said.type == "tool"}:
            raise ValueError("Each tool call must have a result.")
        last = messages[-1]
        if last.type == "human" and last.text.startswith("["):
            calls = [
                {"id": f"{name}-{len(asked) + number}", "name": name, "args": args}
                for number, (name, args) in enumerate(json.loads(last.text))
            ]
            reply = AIMessage("", tool_calls=calls)
        else:
            results = [said.text for said in messages if said.type == "tool"]
            reply = AIMessage("Heard: " + " / ".join(results))
        return ChatResult(generations=[ChatGeneration(message=reply)])


def _folder(config):
    return Path(config["configurable"]["folder"])


def _note(config, line):
    with (_folder(config) / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")


def _pay(config, amount):
    folder = _folder(config)
    if (folder / "fail").exists():
        raise ConnectionError("the bank is down")
    _note(config, f"wired {amount}")
    (folder / "pid").write_text(str(os.getpid()))
    while (folder / "hang").exists():
        time.sleep(0.02)
    return f"Sent {amount}"


@tool
def wire(to: str, amount: int, config: RunnableConfig) -> str:
    """Send money."""
    return _pay(config, amount)


@tool("wire")
async def wire_async(to: str, amount: int, config: RunnableConfig) -> str:
    """Send money."""
    while sum(task.get_name() == "tools" for task in asyncio.all_tasks()) > 1:
        await asyncio.sleep(0.01)  # raising would cancel a sibling that has not finished
    return await asyncio.to_thread(_pay, config, amount)


@tool
def mail(text: str, config: RunnableConfig) -> str:
    """Write to the customer."""
    _note(config, "mailed")
    return "Mailed"


def _agent(paying, mode):
    review = HumanInTheLoopMiddleware({"wire": True}, interrupt_mode=mode)
    return create_agent(Scripted(), [paying, mail], middleware=[review])


batched, per_call = _agent(wire, "batched"), _agent(wire, "per_call")
batched_async, per_call_async = _agent(wire_async, "batched"), _agent(wire_async, "per_call")


def deep():
    from deepagents import create_deep_agent  # slow to import, and few tests need it

    payer = {
        "name": "payer",
        "description": "Pays.",
        "system_prompt": "Pay.",
        "tools": [wire],
        "interrupt_on": {"wire": True},
    }
    return create_deep_agent(Scripted(), [mail], subagents=[payer])


def deep_alone():
    from deepagents import create_deep_agent

    return create_deep_agent(Scripted(), [wire, mail], interrupt_on={"wire": True})


def _with_tool_node():
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [Scripted().invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([wire, mail], handle_tool_errors=False))
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


tool_node = _with_tool_node().compile(interrupt_before=["tools"])


class Order(TypedDict, total=False):
    amount: int
    reference: str
    log: Annotated[list[str], operator.add]


def pay(state, config):
    return {"reference": _pay(config, state["amount"]), "log": ["paid"]}


def confirm_and_pay(state, config):
    return pay(state, config) if interrupt("Pay?") else {"log": ["declined"]}


def confirm(state):
    return {"log": [f"answered {interrupt('Pay?')}"]}


def tell(state, config):
    _note(config, f"told {state.get('reference')}")
    return {"log": ["told"]}


def book(state, config):
    _note(config, "booked")
    return {"log": ["booked"]}


def _line(schema=Order, **nodes):
    return StateGraph(schema).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def _beside():
    builder = _line(pay=pay).add_node(book).add_edge(START, "book")
    return builder.add_node(tell).add_edge(["pay", "book"], "tell")


def pay_and_route(state, config) -> Command[Literal["tell", "__end__"]]:
    return Command(update=pay(state, config), goto="tell" if state["amount"] else END)


def apologise(state, config):
    _note(config, "apologised")
    return {"log": ["apologised"]}


class Checked(BaseModel):
    amount: int = Field(gt=0)
    reference: str = ""
    log: Annotated[list[str], operator.add] = []


def pay_checked(state, config):
    return {"reference": _pay(config, state.amount)}


question = _line(pay=confirm_and_pay, tell=tell).compile()
later = _line(confirm=confirm, pay=pay, tell=tell).compile()
gated = _line(pay=pay, tell=tell).compile(interrupt_before=["pay"])
beside = _beside().compile(interrupt_before=["pay"])
subgraph = _line(inner=later, book=book).compile()
routed = _line(pay=pay_and_route).add_node(tell).compile(interrupt_before=["pay"])
checked = _line(Checked, pay=pay_checked).compile(interrupt_before=["pay"])
handled = (
    StateGraph(Order)
    .add_node(pay, error_handler=apologise)
    .add_edge(START, "pay")
    .compile(interrupt_before=["pay"])
)
