"""What a message says and which tools it calls or answers, in each provider's spelling."""

import json
from dataclasses import dataclass
from typing import Any

from .json_input import unique_keys
from .messages import Message, as_message
from .values import unwrap

_FILES = ("file", "input_file", "document", "audio", "input_audio", "video", "text-plain")
_CALLS = ("tool_use", "tool_call", "function_call", "server_tool_use", "server_tool_call")
_RESULTS = ("tool_result", "server_tool_result", "web_search_tool_result")
_MAX_PARSED = 100_000


@dataclass(frozen=True, slots=True)
class Block:
    """A part of a message: text, reasoning, image, file or data. A file's `text` is its name."""

    kind: str
    text: str = ""
    url: str = ""
    data: Any = None


@dataclass(frozen=True, slots=True)
class ToolRequest:
    """A tool call. `problem` is set if the model wrote one that could not be parsed."""

    id: str
    name: str
    arguments: Any
    problem: str = ""


@dataclass(frozen=True, slots=True)
class ToolReply:
    call_id: str
    name: str
    content: Any
    failed: bool


def read_message(value: Any) -> Message | None:
    """As `as_message`, and also ("user", "Hi") and a tool call that has no content."""
    match unwrap(value):
        case [str(role), str() | list() as content]:
            value = {"role": role, "content": content}
        case {"role": str(), "tool_calls": list()} as fields:
            value = {"content": "", **fields}
    return as_message(value)


def is_chat(value: Any) -> bool:
    """Whether it is a list that is mostly messages, going by its ends."""
    if not isinstance(value, list) or not value:
        return False
    sample = value[:10] + value[-10:]
    return 2 * sum(1 for item in sample if read_message(item) is not None) >= len(sample)


def parsed(value: Any) -> Any:
    """A tool's JSON text as data, which reads better, unless that would alter anything."""
    if not isinstance(value, str) or len(value) > _MAX_PARSED or not value.startswith(("{", "[")):
        return value
    try:
        data = json.loads(
            value, parse_float=_exact, parse_constant=_exact, object_pairs_hook=unique_keys
        )
    except (ValueError, RecursionError):
        return value
    return data if value.count("[") + value.count("{") < 200 else value


def blocks_of(content: Any) -> list[Block]:
    """A message's content as blocks, without its tool calls and results."""
    parts = content if isinstance(content, list) else [content]
    return [
        _block(part)
        for part in parts
        if part not in ("", None) and fields_of(part).get("type") not in (*_CALLS, *_RESULTS)
    ]


def requests_of(message: Message) -> list[ToolRequest]:
    """A message's tool calls, each once, though providers repeat them in several places."""
    extra = fields_of(message.fields.get("additional_kwargs"))
    requests = list(map(_request, message.tool_calls))
    for call in _items(message.fields.get("invalid_tool_calls")):
        problem = first_text(fields_of(call), "error") or "Its arguments could not be parsed."
        requests.append(_request(call, problem))
    if not requests:
        single = extra.get("function_call") or message.fields.get("function_call")
        calls = _items(extra.get("tool_calls")) or ([single] if single else [])
        requests = list(map(_request, calls))
    listed = {request.id for request in requests}
    inline = [part for part in _items(message.content) if fields_of(part).get("type") in _CALLS]
    return requests + [request for request in map(_request, inline) if request.id not in listed]


def replies_of(message: Message) -> list[ToolReply]:
    if message.role in ("tool", "function"):
        return [_reply(message.fields)]
    parts = map(fields_of, _items(message.content))
    return [_reply(part) for part in parts if part.get("type") in _RESULTS]


def fields_of(value: Any) -> dict[Any, Any]:
    fields = unwrap(value)
    return fields if isinstance(fields, dict) else {}


def first_text(fields: dict[Any, Any], *names: str) -> str:
    return next((text for name in names if isinstance(text := fields.get(name), str) and text), "")


def _exact(digits: str) -> float:
    if repr(number := float(digits)) != digits:
        raise ValueError("it would be shown as another number")
    return number


def _block(part: Any) -> Block:
    if isinstance(part, str):
        return Block("text", part)
    fields = fields_of(part)
    kind = first_text(fields, "type")
    if kind in ("text", "input_text", "output_text") and isinstance(fields.get("text"), str):
        return Block("text", fields["text"])
    if kind in ("thinking", "reasoning", "redacted_thinking"):
        summary = [first_text(fields_of(line), "text") for line in _items(fields.get("summary"))]
        text = first_text(fields, "thinking", "reasoning", "text") or "\n\n".join(summary)
        return Block("reasoning", text)
    if kind in ("image", "image_url", "input_image", *_FILES):
        return _attachment(kind, fields)
    return Block("data", kind, data=part)


def _attachment(kind: str, fields: dict[Any, Any]) -> Block:
    for inner in ("source", "image_url", "file", "input_audio"):
        fields = fields | fields_of(fields.get(inner))
    mime = first_text(fields, "mime_type", "media_type", "mimeType")
    url = first_text(fields, "url", "image_url", "file_url", "file_data")
    if not url and (encoded := first_text(fields, "base64", "data")):
        url = f"data:{mime};base64,{encoded}"
    name = first_text(fields, "filename", "title", "name", "file_id") or mime
    return Block("file" if kind in _FILES else "image", name, url)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _request(call: Any, problem: str = "") -> ToolRequest:
    fields = fields_of(call) | fields_of(fields_of(call).get("function"))
    arguments = next((fields[key] for key in ("args", "input", "arguments") if key in fields), call)
    name = first_text(fields, "name") or "an unnamed tool"
    return ToolRequest(first_text(fields, "call_id", "id"), name, parsed(arguments), problem)


def _reply(fields: dict[Any, Any]) -> ToolReply:
    return ToolReply(
        first_text(fields, "tool_call_id", "tool_use_id"),
        first_text(fields, "name"),
        fields.get("content", fields.get("output")),
        fields.get("status") == "error" or fields.get("is_error") is True,
    )
