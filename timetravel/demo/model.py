"""A stand-in for a chat model: the caller scripts the words, and this adds what a provider does."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage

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
