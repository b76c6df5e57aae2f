"""A support agent whose refunds wait for a reviewer. Its model is scripted, so it needs no key."""

import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult

ACCOUNTS = {"u-1": "card ending 4242", "u-2": "card ending 1881"}


@dataclass
class Customer:
    """The run's context. No checkpoint keeps it, so whoever resumes has to supply it."""

    user_id: str
    account: str


def customer(user_id: str) -> Customer:
    return Customer(user_id, ACCOUNTS[user_id])


@tool
def refund(amount: int, runtime: ToolRuntime[Customer]) -> str:
    """Pay an amount back to the customer."""
    with Path(os.environ.get("CHAT_LEDGER", "refunds.txt")).open("a") as ledger:
        ledger.write(f"{runtime.context.user_id} {amount}\n")
    return f"Refunded {amount} to your {runtime.context.account}."


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> "ScriptedModel":
        return self

    def _generate(self, messages: list[BaseMessage], *more: Any, **options: Any) -> ChatResult:
        last = messages[-1]
        if last.type == "tool":
            receipt = re.search(r"Refunded .*", last.text)
            reply = AIMessage(receipt[0] if receipt else "We cannot refund that.")
        elif amount := re.search(r"refund\D*(\d{1,9})", last.text, re.IGNORECASE):
            call = {"name": "refund", "args": {"amount": int(amount[1])}, "id": uuid.uuid4().hex}
            reply = AIMessage("A colleague will check this refund.", tool_calls=[call])
        else:
            reply = AIMessage("I can help with refunds. How much is it?")
        return ChatResult(generations=[ChatGeneration(message=reply)])


def build_agent(checkpointer: Any) -> Any:
    review = HumanInTheLoopMiddleware({"refund": True})
    return create_agent(
        ScriptedModel(),
        [refund],
        middleware=[review],
        context_schema=Customer,
        checkpointer=checkpointer,
    )


# The dashboard's executor loads these two. A source that hands decisions over needs neither.


def graph() -> Any:
    return build_agent(None)


def context_for(thread_id: str, metadata: dict[str, Any], state: Any) -> dict[str, Any]:
    return {"context": customer(metadata["user_id"])}
