"""Agents that run on every version. The model makes the calls that each user message lists."""

import json
import warnings
from typing import Annotated

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, create_react_agent
from langgraph.types import interrupt
from pydantic import BaseModel

from tests.versions.graphs import act, acting, line


def asking_for(*rounds):
    """The input. Each round is a list of calls: [tool, arguments] or [tool, arguments, ID]."""
    return {"messages": [["user", json.dumps(rounds)]]}


class Model(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        rounds, made = json.loads(messages[0].content), sum(m.type == "ai" for m in messages)
        calls = [
            {"name": name, "args": args, "id": next(iter(given), f"call-{made}-{number}")}
            for number, (name, args, *given) in enumerate(rounds[made] if rounds[made:] else [])
        ]
        reply = AIMessage("" if calls else "Done.", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def confirm_and_wire(to: str, config: RunnableConfig, state: Annotated[dict, InjectedState]) -> str:
    """Asks, and then pays."""
    assert state["messages"][0].type == "human"
    return act(config, f"{to} {interrupt(f'Pay {to}?')}")


class Address(BaseModel):
    city: str


@tool
def wire(amount: int, config: RunnableConfig, address: Address | None = None) -> str:
    """Pays."""
    return act(config, f"wired {amount}")


_fulfilment = line(pay=acting("pay"), ship=acting("ship")).compile()


@tool
def fulfil(config: RunnableConfig) -> str:
    """Runs a subgraph."""
    return ", ".join(_fulfilment.invoke({"amount": 250}, config)["log"])


untyped = StructuredTool(
    name="untyped",
    description="A tool of the kind that an MCP server gives.",
    args_schema={"type": "object", "properties": {"amount": {"type": "integer"}}},
    func=lambda amount: "done",
)
TOOLS = [confirm_and_wire, wire, untyped]


def _react_agent(**options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated from 1.0 on
        return create_react_agent(Model(), TOOLS, **options)


react = _react_agent()
one_task = (
    StateGraph(MessagesState)
    .add_node("model", lambda state: {"messages": [Model().invoke(state["messages"])]})
    .add_node("tools", ToolNode(TOOLS))
    .add_edge(START, "model")
    .add_edge("model", "tools")
    .compile()
)


def gated(config):
    """A factory, so that the server knows no schema of its tools, and only the runner checks."""
    return gated_graph


gated_graph = _react_agent(version="v1", interrupt_before=["tools"])

try:
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
except ImportError:  # beside LangGraph 0.6
    pass
else:
    agent = create_agent(Model(), TOOLS)
    reviewed = create_agent(Model(), TOOLS, middleware=[HumanInTheLoopMiddleware({"wire": True})])
    delegating = create_agent(
        Model(),
        [fulfil],
        middleware=[ToolRetryMiddleware(initial_delay=0)],
        interrupt_before=["tools"],
    )
