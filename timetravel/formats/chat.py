"""What a message says and which tools it calls or answers, in each provider's spelling."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from .json_input import unique_keys
from .messages import Message, as_message
from .values import unwrap

BLOCK_KINDS = (
    *("text", "reasoning", "refusal", "transcript", "document"),
    *("image", "file", "source", "data"),
)
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = (
    *("file", "input_file", "file_data", "document", "text-plain", "container_upload", "media"),
    *("audio", "input_audio", "audio_url", "video", "video_url", "document_url"),
)
_TEXTS = ("text", "input_text", "output_text", "guard_content")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking", "reasoning_content", "compaction")
_SOURCES = ("search_result", "web_search_result", "web_fetch_result")
# How the types of calls and of results end. Each of a provider's own tools has types of its own.
_CALLS = ("tool_use", "_call", "_call_chunk", "executable_code", "mcp_approval_request")
_RESULTS = ("tool_result", "_call_output", "tool_search_output", "code_execution_result")
# Parts that instruct the provider, and say nothing.
_SILENT = ("cache_point", "input_json_delta")
# Bedrock's and Gemini's own parts have no type, but one of these keys.
_UNTYPED = {
    "toolUse": "tool_use",
    "toolResult": "tool_result",
    "reasoningContent": "reasoning_content",
    "cachePoint": "cache_point",
    "image": "image",
    "video": "video",
    "document": "document",
}
_WRAPPERS = (
    *("image", "video", "document", "image_url", "audio_url", "video_url", "file", "input_audio"),
    "source",
)
_ARGUMENTS = ("args", "input", "arguments", "action", "queries", "code", "executable_code")
_OUTPUTS = ("content", "output", "outputs", "results", "code_execution_result", "tools", "error")
# What a message may say outside its content: in its own fields, or in `additional_kwargs`.
_ASIDES = ("reasoning_content", "reasoning", "thinking", "refusal", "audio", "tool_outputs")
_STOPPED = ("refusal", "content_filter", "guardrail_intervened", "SAFETY", "PROHIBITED_CONTENT")
_STOP_KEYS = ("stop_reason", "stopReason", "finish_reason")
_UNPARSED = "Its arguments could not be parsed."
_MAX_SOURCES = 20
_MAX_PARSED = 100_000


@dataclass(frozen=True, slots=True)
class Block:
    """A part of a message, of one of the `BLOCK_KINDS`.

    The `text` of an image, a file or a source is its name. A document's is its content.
    """

    kind: str
    text: str = ""
    url: str = ""
    data: Any = None
    title: str = ""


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


def spelled_out(items: list[Any]) -> list[Any]:
    """A chat with a record in place of each bare text and (role, text) pair, as LangChain reads."""

    def spell(item: Any) -> Any:
        if isinstance(item, str):
            return {"role": "user", "content": item}
        if isinstance(pair := unwrap(item), list) and read_message(pair):
            return {"role": pair[0], "content": pair[1]}
        return item

    return list(map(spell, items))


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
    return [block for part in parts if part not in ("", None) for block in _blocks(part)]


def said_in(message: Message) -> list[Block]:
    """All that a message says: its content, and what its provider keeps beside that."""
    said = blocks_of(message.content)
    kinds = {block.kind for block in said}
    beside = [block for block in asides_of(message) if block.kind not in kinds]
    thoughts = [block for block in beside if block.kind == "reasoning"]
    return [*thoughts, *said, *(block for block in beside if block.kind != "reasoning")]


def asides_of(message: Message) -> list[Block]:
    """The reasoning, refusal and transcript that a message has outside its content."""
    if not (kept := aside_fields(message)):
        return []
    found = kept | fields_of(kept.get("additional_kwargs"))
    blocks = []
    if thought := first_text(found, "reasoning_content", "reasoning", "thinking"):
        blocks.append(Block("reasoning", thought))
    elif summary := fields_of(found.get("reasoning")):
        blocks.append(Block("reasoning", _thought(summary)))
    if "audio" in found:
        transcript = first_text(fields_of(found["audio"]), "transcript")
        blocks.append(Block("transcript", transcript) if transcript else Block("file", "audio"))
    if refusal := first_text(found, "refusal"):
        blocks.append(Block("refusal", refusal))
    elif stop := fields_of(kept.get("response_metadata")):
        why = first_text(fields_of(stop.get("stop_details")), "explanation")
        reason = first_text(stop, *_STOP_KEYS)
        blocks.append(Block("refusal", why or f"The provider stopped this reply ({reason})."))
    return blocks


def aside_fields(message: Message) -> dict[str, Any]:
    """Only the fields that `asides_of` reads, in their places, so that no more need be masked."""

    def spoken(fields: dict[Any, Any]) -> dict[str, Any]:
        found = {name: fields[name] for name in _ASIDES if fields.get(name)}
        if audio := fields_of(found.get("audio")):
            found["audio"] = {"transcript": audio.get("transcript")}
        return found

    if message.role != "ai":
        return {}
    kept = spoken(message.fields)
    if extra := spoken(fields_of(message.fields.get("additional_kwargs"))):
        kept["additional_kwargs"] = extra
    reported = fields_of(message.fields.get("response_metadata"))
    if first_text(reported, *_STOP_KEYS) in _STOPPED:
        names = (*_STOP_KEYS, "stop_details")
        kept["response_metadata"] = {name: reported[name] for name in names if name in reported}
    return kept


def requests_of(message: Message) -> list[ToolRequest]:
    """A message's tool calls, each once, though providers repeat them in several places."""
    extra = fields_of(message.fields.get("additional_kwargs"))
    requests = list(map(_request, message.tool_calls))
    for call in _items(message.fields.get("invalid_tool_calls")):
        problem = first_text(fields_of(call), "error") or _UNPARSED
        requests.append(_request(call, problem))
    if not requests:
        single = extra.get("function_call") or message.fields.get("function_call")
        calls = _items(extra.get("tool_calls")) or ([single] if single else [])
        requests = list(map(_request, calls))
    listed = {request.id for request in requests}
    inline = [part for part in _parts(message) if part["type"].endswith(_CALLS)]
    return requests + [request for request in map(_request, inline) if request.id not in listed]


def replies_of(message: Message) -> list[ToolReply]:
    if message.role in ("tool", "function"):
        return [_reply(message.fields)]
    replies = []
    for part in _parts(message):
        if part["type"].endswith(_RESULTS):
            replies.append(_reply(part))
        elif part["type"].endswith("_call") and _has_ended(part):
            replies.append(_reply(part | {"call_id": _request(part).id}))
    return replies


def fields_of(value: Any) -> dict[Any, Any]:
    fields = unwrap(value)
    return fields if isinstance(fields, dict) else {}


def first_text(fields: dict[Any, Any], *names: str) -> str:
    return next((text for name in names if isinstance(text := fields.get(name), str) and text), "")


def _exact(digits: str) -> float:
    if repr(number := float(digits)) != digits:
        raise ValueError("it would be shown as another number")
    return number


def _typed(part: Any) -> dict[Any, Any]:
    """A part's fields, with a `type` that is text."""
    fields = fields_of(part)
    if fields.get("type") == "non_standard":
        fields = fields_of(fields.get("value")) or fields
    if isinstance(fields.get("type"), str):
        return fields
    if isinstance(fields.get("text"), str) and fields.keys() <= {"text", "thought"}:
        return fields | {"type": "text"}
    key = next(iter(fields)) if len(fields) == 1 else None
    if key in _UNTYPED and isinstance(fields[key], dict):
        return dict(fields[key]) | {"type": _UNTYPED[key]}
    return fields | {"type": ""}


def _parts(message: Message) -> list[dict[Any, Any]]:
    extra = fields_of(message.fields.get("additional_kwargs"))
    return list(map(_typed, _items(message.content) + _items(extra.get("tool_outputs"))))


def _has_ended(call: dict[Any, Any]) -> bool:
    """Whether a call is of a tool that OpenAI ran itself, whose part has its result too."""
    if "call_id" in call:  # the application answers it
        return False
    return call.get("status") in ("completed", "failed") or any(map(call.get, _OUTPUTS))


def _blocks(part: Any) -> list[Block]:
    if isinstance(part, str):
        return [Block("text", part)]
    fields = _typed(part)
    kind = fields["type"]
    if kind == "image_generation_call" and (image := first_text(fields, "result")):
        form = first_text(fields, "output_format") or "png"
        return [Block("image", url=f"data:image/{form};base64,{image}")]
    if kind.endswith((*_CALLS, *_RESULTS)) or kind in _SILENT:
        return []
    if kind in _THOUGHTS or (kind == "text" and fields.get("thought") is True):
        return [Block("reasoning", _thought(fields))]
    if kind in _TEXTS and isinstance(fields.get("text"), str):
        return [Block("text", fields["text"]), *_citations(fields)]
    if kind == "refusal":
        return [Block("refusal", first_text(fields, "refusal", "text"))]
    if kind in _SOURCES:
        return [_source(fields), *blocks_of(fields.get("content"))]
    if kind in (*_IMAGES, *_FILES):
        return _attachment(kind, fields)
    if kind == "mcp_list_tools":
        names = (first_text(fields_of(tool), "name") for tool in _items(fields.get("tools")))
        title = f"The tools of {first_text(fields, 'server_label') or 'a server'}"
        return [Block("document", ", ".join(names), title=title)]
    if kind in ("json", "") and fields.keys() == {"type", "json"}:
        return [Block("data", "json", data=fields["json"])]
    return [Block("data", kind, data=part)]


def _thought(fields: dict[Any, Any]) -> str:
    """The words of a reasoning part. There are none if the provider has withheld them."""
    for inner in ("reasoning_content", "reasoningText"):
        fields = fields | fields_of(fields.get(inner))
    if text := first_text(fields, "thinking", "reasoning", "reasoning_content", "text", "content"):
        return text
    lines = [
        line for name in ("summary", "content", "thinking") for line in _items(fields.get(name))
    ]
    texts = (
        line if isinstance(line, str) else first_text(fields_of(line), "text") for line in lines
    )
    return "\n\n".join(filter(None, texts))


def _source(fields: dict[Any, Any]) -> Block:
    name = first_text(fields, "title", "document_title", "filename")
    return Block("source", name, first_text(fields, "url", "source"))


def _citations(text: dict[Any, Any]) -> list[Block]:
    cited = _items(text.get("annotations")) + _items(text.get("citations"))
    sources = dict.fromkeys(_source(fields_of(one)) for one in cited[:_MAX_SOURCES])
    return [source for source in sources if source.text or source.url]


def _attachment(kind: str, fields: dict[Any, Any]) -> list[Block]:
    for inner in _WRAPPERS:
        fields = fields | fields_of(fields.get(inner))
    mime = first_text(fields, "mime_type", "media_type", "mimeType")
    if not mime and (form := first_text(fields, "format")):
        mime = f"image/{form}" if kind in _IMAGES else form
    name = first_text(fields, "filename", "title", "name", "file_id")
    # Encoded text stays encoded, since masks could not have found a secret in it.
    text = first_text(fields, "text", *(["data"] if fields["type"] == "text" else []))
    if fields.get("source_type") == "text":
        text = text or first_text(fields, "url")
    inner_parts = blocks_of(fields["content"]) if fields.get("content") else []
    if text or inner_parts:
        words = [first_text(fields, "context"), text]
        words += [block.text for block in inner_parts if block.kind == "text"]
        others = [block for block in inner_parts if block.kind != "text"]
        return [Block("document", "\n\n".join(filter(None, words)), title=name), *others]
    url = first_text(
        fields, "url", "image_url", "file_url", "file_uri", "file_data", "document_url"
    )
    encoded = first_text(fields, "base64", "data", "bytes")
    if isinstance(raw := fields.get("bytes", fields.get("data")), bytes):
        encoded = base64.b64encode(raw).decode()
    if not url and encoded:
        url = f"data:{mime};base64,{encoded}"
    is_image = kind in _IMAGES or (kind == "media" and mime.startswith("image/"))
    found = Block("image" if is_image else "file", name or mime, url)
    transcript = first_text(fields | fields_of(fields.get("extras")), "transcript")
    return [found, Block("transcript", transcript)] if transcript else [found]


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _request(call: Any, problem: str = "") -> ToolRequest:
    fields = fields_of(call) | fields_of(fields_of(call).get("function"))
    kind, own = first_text(fields, "type"), _own_tool(fields)
    unnamed = {} if own else call
    arguments = next((fields[key] for key in _ARGUMENTS if key in fields), unnamed)
    if kind == "invalid_tool_call":
        problem = problem or first_text(fields, "error") or _UNPARSED
    name = first_text(fields, "name") or own or "an unnamed tool"
    key = first_text(fields, "call_id", "id", "toolUseId")
    return ToolRequest(key, name, parsed(arguments), problem)


def _own_tool(fields: dict[Any, Any]) -> str:
    """The name of a provider's own tool, which only the type of its part tells."""
    kind = first_text(fields, "type")
    if kind in ("executable_code", "code_execution_result"):
        return "code_execution"
    name = kind.removesuffix("_call" if kind.endswith("_call") else "_tool_result")
    return "" if name == kind or name.endswith(("tool", "function", "server", "mcp")) else name


def _reply(fields: dict[Any, Any]) -> ToolReply:
    content = next((fields[key] for key in _OUTPUTS if fields.get(key) is not None), None)
    failed = (
        fields.get("status") in ("error", "failed")
        or fields.get("is_error") is True
        or fields.get("outcome") in (2, 3, "OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")
        or (fields.get("type") == "mcp_call" and bool(fields.get("error")))
        or first_text(fields_of(content), "type").endswith("_tool_result_error")
    )
    if first_text(fields_of(content), "type").endswith("code_execution_result"):
        content = {name: part for name, part in fields_of(content).items() if name != "type"}
    key = first_text(fields, "tool_call_id", "tool_use_id", "toolUseId", "call_id")
    return ToolReply(key, first_text(fields, "name") or _own_tool(fields), content, failed)
