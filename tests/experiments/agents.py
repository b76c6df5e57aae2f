"""Real `create_agent` graphs. The model calls the tool that the person names."""

import os
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.prebuilt import InjectedState

from tests.experiments.graphs import effect, refund


class Obedient(BaseChatModel):
    @property
    def _llm_type(self):
        return "obedient"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        last, key = messages[-1], os.urandom(6).hex()
        reply = AIMessage(last.text)
        if last.type == "human":  # as Anthropic's models do, with the call in the content too
            args = {"amount": 10} if last.text == "refund" else {}
            block = {"type": "tool_use", "id": key, "name": last.text, "input": args}
            reply = AIMessage([block], tool_calls=[{"id": key, "name": last.text, "args": args}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Account(AgentState):
    due: int
    note: str


@tool
def by_runtime(runtime: ToolRuntime) -> str:
    """Pay what is due."""
    effect(f"paid {runtime.state['due']}")
    return f"sent {runtime.state['due']}"


@tool
def by_field(due: Annotated[int, InjectedState("due")]) -> str:
    """Pay what is due."""
    effect(f"paid {due}")
    return f"sent {due}"


def _reviewed(mode):
    middleware = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)
    return create_agent(Obedient(), [refund], middleware=[middleware])


cashier = create_agent(Obedient(), [refund, by_runtime, by_field], state_schema=Account)
batched, per_call = _reviewed("batched"), _reviewed("per_call")
