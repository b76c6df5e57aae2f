"""Agents whose tools do more than reply: they change the state, hand off, or call a subagent."""

import operator
import os
from typing import Annotated

from deepagents import create_deep_agent
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import TodoListMiddleware, wrap_tool_call
from langchain.tools import InjectedToolCallId, ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send

from tests.experiments.graphs import effect

SAFE = {"timetravel_safe": True}


class Scripted(BaseChatModel):
    """Each turn is a list of calls, or a text. Like a real model, it makes up new IDs each time."""

    turns: list

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        asked = {call["id"] for m in messages for call in getattr(m, "tool_calls", ())}
        assert asked == {m.tool_call_id for m in messages if m.type == "tool"}
        turn = self.turns[min(sum(m.type == "ai" for m in messages), len(self.turns) - 1)]
        if isinstance(turn, str):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(turn))])
        calls = [{"name": name, "args": args, "id": os.urandom(6).hex()} for name, args in turn]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def says(*turns):
    return Scripted(turns=list(turns))


TODOS = [{"content": "Check the order", "status": "in_progress"}]
planner = create_agent(
    says([("write_todos", {"todos": TODOS})], "Planned."), [], middleware=[TodoListMiddleware()]
)


class Books(AgentState):
    paid: Annotated[list, operator.add]
    calls: Annotated[int, operator.add]


@tool
def pay(amount: int, call_id: Annotated[str, InjectedToolCallId]) -> Command:
    """Pay an amount."""
    effect(f"paid {amount}")
    reply = ToolMessage(f"sent {amount}", tool_call_id=call_id)
    return Command(update={"paid": [amount], "messages": [reply]})


@tool
def photograph(call_id: Annotated[str, InjectedToolCallId]) -> Command:
    """Take a picture, which follows the reply as a message of its own."""
    effect("photographed")
    reply = ToolMessage("see below", tool_call_id=call_id)
    return Command(update={"messages": [reply, HumanMessage("a picture")]})


@wrap_tool_call
def count_calls(request, handler):
    result = handler(request)
    update = result.update if isinstance(result, Command) else {"messages": [result]}
    return Command(update=update | {"calls": 1})


TWO = [("pay", {"amount": 1}), ("pay", {"amount": 2})]
counted = create_agent(says(TWO, "Paid."), [pay], middleware=[count_calls], state_schema=Books)
pictured = create_agent(says([("photograph", {})], "Seen."), [photograph])


def _loop(turn, tools_node, route=lambda state: "model"):
    model = says(turn, "Paid.")
    builder = StateGraph(Books)
    builder.add_node("model", lambda s: {"messages": [model.invoke(s["messages"])]}, metadata=SAFE)
    builder.add_node("tools", tools_node, metadata=SAFE)
    builder.add_node("receipt", lambda state: {"calls": 100}, metadata=SAFE)
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    return builder.add_conditional_edges("tools", route, ["model", "receipt", END]).compile()


def _by_hand(state):
    return [pay.invoke(call) for call in state["messages"][-1].tool_calls]


@tool
def escalate(call_id: Annotated[str, InjectedToolCallId]) -> Command:
    """Send the run elsewhere in the same graph."""
    effect("escalated")
    return Command(goto="receipt", update={"messages": [ToolMessage("ok", tool_call_id=call_id)]})


batch = _loop(TWO, ToolNode([pay]))
other_batch = _loop([TWO[0], ("pay", {"amount": 3})], ToolNode([pay]))
routed = _loop(TWO[:1], ToolNode([pay]), lambda state: "receipt" if state["paid"] else END)
rerouted = _loop(TWO[:1], ToolNode([pay]), lambda state: END)
by_hand = _loop(TWO[:1], _by_hand)
jumping = _loop([("escalate", {})], ToolNode([escalate]), lambda state: END)


class Team(MessagesState):
    active: str


def _team(hand_off):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand the customer to billing."""
        effect("transferred")
        reply = ToolMessage("transferred", tool_call_id=runtime.tool_call_id)
        return Command(graph=Command.PARENT, **hand_off(runtime.state["messages"], reply))

    builder = StateGraph(Team).add_edge(START, "front")
    builder.add_node("front", create_agent(says([("transfer", {})]), [transfer]))
    return builder.add_node("billing", create_agent(says("Billing here."), [])).compile()


swarm = _team(
    lambda talk, reply: {"goto": "billing", "update": {"messages": [*talk, reply], "active": "b"}}
)
pair = _team(lambda talk, reply: {"goto": "billing", "update": {"messages": [talk[-1], reply]}})
silent = _team(lambda talk, reply: {"goto": "billing"})
supervisor = _team(lambda talk, reply: {"goto": [Send("billing", {"messages": [*talk, reply]})]})


@tool
def look_up(order: str) -> str:
    """Look an order up."""
    effect("looked up")
    return "delivered"


deep = create_deep_agent(
    says(
        [("write_file", {"file_path": "/plan.md", "content": "one"})],
        [("edit_file", {"file_path": "/plan.md", "old_string": "one", "new_string": "two"})],
        [("task", {"description": "Research it", "subagent_type": "researcher"})],
        [("read_file", {"file_path": "/notes.md"})],
        "Done.",
    ),
    subagents=[
        {
            "name": "researcher",
            "description": "Researches.",
            "system_prompt": "Research.",
            "tools": [look_up],
            "model": says(
                [("look_up", {"order": "7"})],
                [("write_file", {"file_path": "/notes.md", "content": "delivered"})],
                "Found.",
            ),
        }
    ],
)
