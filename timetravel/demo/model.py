"""A stand-in for a chat model: the caller scripts the words, and this adds what a provider does."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

SYSTEM_PROMPT_TOKENS = 412


def say(history: Sequence[AnyMessage], text: str) -> AIMessage:
    return _message(history, text, [])


def call_tool(history: Sequence[AnyMessage], text: str, tool: str, **arguments: Any) -> AIMessage:
    call = {"name": tool, "args": arguments, "id": f"call_{tool}_{len(history)}"}
    return _message(history, text, [call])


def _message(history: Sequence[AnyMessage], text: str, calls: list[dict[str, Any]]) -> AIMessage:
    read = SYSTEM_PROMPT_TOKENS + sum(len(message.text) for message in history) // 4
    written = len(text) // 4 + 24 * len(calls)
    return AIMessage(
        text,
        tool_calls=calls,
        usage_metadata={
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
        },
        response_metadata={
            "model_name": "scripted",
            "finish_reason": "tool_calls" if calls else "stop",
        },
    )


def _list_results(results: list[ToolMessage]) -> str:
    lines = [f"- {result.text.splitlines()[-1]}" for result in results]
    return "\n".join(["Here is what happened:", *lines])


class Scripted(BaseChatModel):
    """A chat model that answers with the calls that `plan` gives, then reports their results."""

    plan: Callable[[str], list[tuple[str, dict[str, Any]]]]
    opening: str = "I will see to that."
    report: Callable[[list[ToolMessage]], str] = _list_results

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **options: Any) -> Self:
        return self

    def _generate(self, messages: list[Any], *arguments: Any, **options: Any) -> ChatResult:
        if messages[-1].type == "human" and (plan := self.plan(messages[-1].text)):
            calls = [
                {"name": name, "args": args, "id": f"call_{len(messages)}_{at}"}
                for at, (name, args) in enumerate(plan)
            ]
            reply = _message(messages, self.opening, calls)
        else:
            results = takewhile(lambda message: message.type == "tool", reversed(messages))
            reply = say(messages, self.report(list(results)[::-1]))
        return ChatResult(generations=[ChatGeneration(message=reply)])
