"""An application as an Agent Server or Aegra serves it. It knows nothing of timetravel.

Each side effect is a line of JSON in the file `ledger`. The files `fail-THREAD` and `hang-THREAD`
make a thread's payment fail beforehand, or hang afterwards. All lie in the server's folder.
"""

import datetime as dt
import json
import operator
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict


class Transfer(TypedDict, total=False):
    amount: int
    note: str
    outcome: str
    log: Annotated[list[str], operator.add]
    fees: Annotated[int, operator.add]


@dataclass
class Context:
    tenant: str = "default"


def book(**entry):
    configurable = get_config()["configurable"]
    thread = configurable["thread_id"]
    if Path(f"fail-{thread}").exists():
        raise ConnectionError("the bank is down")
    user = configurable.get("langgraph_auth_user")
    entry |= {"thread": thread, "region": configurable.get("region")}
    entry["user"] = user and user.identity
    with Path("ledger").open("a") as ledger:
        ledger.write(json.dumps(entry) + "\n")
    while Path(f"hang-{thread}").exists():
        time.sleep(0.02)


def prepare(state):
    return {"log": ["prepared"], "fees": 1}


def pay(state, runtime: Runtime[Context]):
    tenant = runtime.context.tenant if runtime.context else "default"
    book(amount=state["amount"], fees=state["fees"], log=state["log"], tenant=tenant)
    return {"outcome": "sent", "log": ["paid"]}


def confirm(state, runtime: Runtime[Context]):
    answer = interrupt({"question": "Send this transfer?", "amount": state["amount"]})
    return pay(state, runtime) if answer is True else {"outcome": f"declined: {answer!r}"}


def ask(question):
    return lambda state: {"log": [f"{question} {interrupt(question)}"]}


def ask_twice(state):
    return {"log": [interrupt("Name?"), interrupt("Age?")]}


def note(name):
    return lambda state: {"log": [name]}


def line(**nodes):
    builder = StateGraph(Transfer, context_schema=Context).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes)))


def side_by_side():
    builder = StateGraph(Transfer)
    for name in ("legal", "finance"):
        builder.add_node(name, ask(f"{name}?")).add_edge(START, name)
    return builder.add_node("sign", note("signed")).add_edge(["legal", "finance"], "sign")


@tool
def refund(order: str, cents: int) -> str:
    """Pays an order back."""
    book(order=order, cents=cents)
    return f"Refunded {cents} cents"


class Scripted(BaseChatModel):
    """Asks for one refund, and then repeats what the tool said."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        usage = {"input_tokens": 12, "output_tokens": 5, "total_tokens": 17}
        if messages[-1].type == "tool":
            reply = AIMessage(f"Done: {messages[-1].content}", usage_metadata=usage)
        else:
            arguments = {"order": "ORD-7", "cents": 900}
            call = {"name": "refund", "args": arguments, "id": f"call-{len(messages)}"}
            reply = AIMessage("", tool_calls=[call], usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])


payment = line(prepare=prepare, confirm=confirm, receipt=note("receipt")).compile()
breakpoint = line(prepare=prepare, pay=pay, receipt=note("receipt")).compile(
    interrupt_before=["pay"]
)
unasked = line(prepare=prepare, pay=pay, receipt=note("receipt")).compile()
nested = line(open_case=note("opened"), inner=payment, close_case=note("closed")).compile()
signoff = side_by_side().compile()
form = line(fill=ask_twice).compile()
agent = create_agent(
    Scripted(), [refund], middleware=[HumanInTheLoopMiddleware(interrupt_on={"refund": True})]
)


@tool
def delegate(order: str, cents: int) -> str:
    """Has another agent see to a refund."""
    return agent.invoke({"messages": [("user", f"Refund {order}")]})["messages"][-1].content


delegating = create_agent(Scripted(), [delegate.model_copy(update={"name": "refund"})])


@tool
def wire(order: str, cents: int) -> str:
    """Asks, and then pays."""
    if interrupt({"cents": cents}) is True:
        book(order=order, cents=cents)
    return "Asked"


@tool
def look_up(order: str, cents: int) -> str:
    """Has no effect."""
    return "Found"


def make_calls(state):
    names = enumerate(state["messages"][-1].content.split(), 1)
    calls = [{"name": name, "args": {"order": "A", "cents": n}, "id": f"c{n}"} for n, name in names]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def calling():
    """Calls the tools that the user names, all in one task."""
    tools = ToolNode([refund, wire, look_up, delegate])
    builder = StateGraph(MessagesState).add_sequence([("model", make_calls), ("act", tools)])
    return builder.add_edge(START, "model")


batched = calling().compile()


class Line(BaseModel):
    sku: str
    price: Decimal


class Invoice(TypedDict, total=False):
    amount: int
    due: dt.date
    lines: Annotated[list[Line], operator.add]
    total: Decimal
    scan: bytes
    log: Annotated[list[str], operator.add]


def quote(state):
    return {"due": dt.date(2030, 1, 31), "lines": [Line(sku="kettle", price=Decimal("2.50"))]}


def add_up(state):
    total = sum(line.price for line in state["lines"]) * state["amount"]
    return Command(update={"total": total}, goto="remind" if total else "attach")


def remind(state):
    return {"log": [f"{state['total'] + 1} by {state['due'] + dt.timedelta(days=1)}"]}


def invoicing():
    builder = StateGraph(Invoice).add_sequence([quote, add_up]).add_node(remind)
    builder.add_node("attach", lambda state: {"scan": b"PDF"}).add_node("file", note("filed"))
    return builder.add_edge(START, "quote").add_edge("attach", "file")


def spreading():
    """Two Sends, and then a join whose one side is a step ahead of the other."""
    builder = StateGraph(Transfer)
    for name in ("split", "quick", "slow", "slower", "join"):
        builder.add_node(name, note(name))
    builder.add_node("part", lambda sent: {"fees": sent["amount"]}).add_edge(START, "split")
    builder.add_conditional_edges("split", lambda _: [Send("part", {"amount": n}) for n in (1, 2)])
    builder.add_edge("part", "quick").add_edge("part", "slow").add_edge("slow", "slower")
    return builder.add_edge(["quick", "slower"], "join")


invoice = invoicing().compile()
spread = spreading().compile()
counter = (
    line(count=lambda state: {"fees": 1})
    .add_conditional_edges("count", lambda state: ["count"] * (state["fees"] < state["amount"]))
    .compile()
)
