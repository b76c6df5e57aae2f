"""The messages at a checkpoint as a chat, with each tool call joined to its result.

Messages are read in each provider's spelling, and so is the token usage that they state.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from timetravel.accounts.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.decoder import decode
from timetravel.formats.history import State
from timetravel.formats.json_input import unique_keys
from timetravel.formats.masks import Masks
from timetravel.formats.messages import Message, as_message
from timetravel.formats.rows import Key
from timetravel.formats.values import Unreadable, same, unwrap
from timetravel.models import Checkpoint

from .states import ABSENT, WriteScan, read_field

_FILES = ("file", "input_file", "document", "audio", "input_audio", "video", "text-plain")
_CALLS = ("tool_use", "tool_call", "function_call", "server_tool_use", "server_tool_call")
_RESULTS = ("tool_result", "server_tool_result", "web_search_tool_result")
_MAX_PARSED = 100_000
_MAX_NESTING = 10
MAX_DECODED_BYTES = 8 * 2**20
_SPELLINGS = (
    ("input_tokens", "output_tokens"),
    ("prompt_tokens", "completion_tokens"),
    ("promptTokens", "completionTokens"),
)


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


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens used. `replies` counts the messages that state any: with none, nothing is known."""

    input: int = 0
    output: int = 0
    replies: int = 0
    complete: bool = True

    @property
    def total(self) -> int:
        return self.input + self.output


@dataclass(frozen=True, slots=True)
class CallResult:
    """A tool's result, with the `reference` and `mark` of the message that carried it."""

    reply: ToolReply
    reference: str
    mark: str

    @property
    def blocks(self) -> list[Block]:
        data = parsed(self.reply.content)
        if isinstance(self.reply.content, str) and not isinstance(data, str):
            return [Block("data", data=data)]
        return blocks_of(self.reply.content)


@dataclass(slots=True)
class AnsweredCall:
    request: ToolRequest
    result: CallResult | None = None

    @property
    def status(self) -> str:
        if self.request.problem:
            return "invalid"
        if self.result is None:
            return "unanswered"
        return "failed" if self.result.reply.failed else "answered"


@dataclass(slots=True)
class Turn:
    """One message. `mark` is "new" or "edited" if this step did that.

    `strays` are results that answer no call that is here.
    """

    index: int
    reference: str
    role: str
    mark: str
    name: str = ""
    model: str = ""
    usage: Usage | None = None
    blocks: list[Block] = field(default_factory=list)
    calls: list[AnsweredCall] = field(default_factory=list)
    strays: list[CallResult] = field(default_factory=list)


@dataclass(slots=True)
class Conversation:
    """A list of messages. `key` is an enclosing graph's step, if a subgraph has none."""

    key: Key
    name: str = ""
    fields: list[str] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    count: int = 0
    removed: int = 0
    step_usage: Usage = field(default_factory=Usage)
    thread_usage: Usage = field(default_factory=Usage)
    note: str = ""
    problem: Unreadable | None = None

    def window(self, before: int | None, size: int) -> tuple[list[Turn], int, int]:
        """The last turns before a position, and how many turns lie earlier and later."""
        end = sum(1 for turn in self.turns if before is None or turn.index < before)
        start = max(0, end - size)
        return self.turns[start:end], start, len(self.turns) - end


def conversation_at(
    history: ArchivedHistory, selected: Checkpoint, name: str = "", masks: Masks | None = None
) -> Conversation:
    """The masked chat at a step. `name` chooses among several lists of messages."""
    masks = masks or masks_for(history.thread.source)
    key, state, fields = _nearest_chat(history, selected)
    if not fields:
        lost = state.values.get("messages")
        problem = state.problem or (lost if isinstance(lost, Unreadable) else None)
        return Conversation(key, thread_usage=_thread_usage(history, (), []), problem=problem)
    name = name if name in fields else fields[0]
    items = state.values[name]
    found = Conversation(key, name, fields, count=len(items), note=state.notes.get(name, ""))
    marks: dict[int, str] = {}
    if key == selected.key and name in selected.summary.get("changed", ()):
        parent = Key(selected.ns, selected.parent_id)
        before = read_field(history, parent, name).value if selected.parent_id else ABSENT
        marks, found.removed = _compare(before if isinstance(before, list) else [], items)
    if masks.hides((name,)):
        found.note = "These messages are masked."
    else:
        found.turns = _turns(masks.value(items, (name,)), marks)
    for call in (call for turn in found.turns for call in turn.calls):
        # Arguments that were stored as JSON text may have spelt a secret with escapes.
        call.request = replace(call.request, arguments=masks.value(call.request.arguments))
    # What a run is given as input was paid for elsewhere.
    if selected.summary.get("nodes") != ["__start__"] and selected.origin != "input":
        found.step_usage = add_up(items[index] for index, mark in marks.items() if mark == "new")
    at_hand = [item for other in fields for item in state.values[other]]
    found.thread_usage = _thread_usage(history, fields, at_hand)
    return found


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


def reference_of(item: Any, index: int) -> str:
    """What names a message in an address: its ID or, failing that, its position."""
    message = read_message(item)
    return message.id if message and message.id else f"#{index}"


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
        if part not in ("", None) and _fields(part).get("type") not in (*_CALLS, *_RESULTS)
    ]


def add_up(items: Iterable[Any], *, complete: bool = True) -> Usage:
    """The usage of messages, each counted once. One with no ID yet is known by its words."""
    named: dict[str, Usage] = {}
    unnamed: dict[object, Usage] = {}
    twins = set()
    for message in filter(None, map(read_message, items)):
        if usage := _usage_of(message):
            likeness = (usage, ascii(message.content)[:500], ascii(message.tool_calls)[:500])
            if message.id:
                named.setdefault(message.id, usage)
                twins.add(likeness)
            else:
                unnamed[likeness] = usage
    found = [*named.values(), *(usage for key, usage in unnamed.items() if key not in twins)]
    read, written = sum(usage.input for usage in found), sum(usage.output for usage in found)
    return Usage(read, written, len(found), complete)


def _nearest_chat(history: ArchivedHistory, selected: Checkpoint) -> tuple[Key, State, list[str]]:
    own = history.state(selected.key)
    place, state = selected, own
    for _ in range(_MAX_NESTING):
        if fields := [name for name, value in state.values.items() if is_chat(value)]:
            return place.key, state, sorted(fields, key=lambda name: (name != "messages", name))
        outer = place.enclosing_id and history.stored(Key(place.enclosing_ns, place.enclosing_id))
        if state.problem or not outer:
            break
        place, state = outer, history.state(outer.key)
    return selected.key, own, []


def _compare(before: list[Any], after: list[Any]) -> tuple[dict[int, str], int]:
    """The mark of each position that is new or edited, and how many messages went."""

    def identity(item: Any) -> tuple[str, str]:
        message = read_message(item)
        return (message.id, "") if message and message.id else ("", ascii(item))

    earlier = defaultdict(list)
    for item in before:
        earlier[identity(item)].append(item)
    marks = {}
    for index, item in enumerate(after):
        if not (twins := earlier[identity(item)]):
            marks[index] = "new"
        elif (twin := twins.pop(0)) != item and not same(twin, item):
            marks[index] = "edited"
    return marks, sum(map(len, earlier.values()))


def _turns(items: list[Any], marks: dict[int, str]) -> list[Turn]:
    turns = []
    waiting: dict[str, list[AnsweredCall]] = defaultdict(list)
    for index, item in enumerate(items):
        turn = _turn(index, item, marks.get(index, ""))
        # An ID may be used again, so a result answers the latest message that asked with it.
        for call in reversed(turn.calls):
            waiting[call.request.id or call.request.name].append(call)
        message = read_message(item)
        replies = _replies_of(message) if message else []
        for reply in replies:
            result = CallResult(reply, turn.reference, turn.mark)
            if calls := waiting[reply.call_id or reply.name]:
                calls.pop().result = result
            else:
                turn.strays.append(result)
        if turn.blocks or turn.calls or turn.strays or not replies:
            turns.append(turn)
    return turns


def _turn(index: int, item: Any, mark: str) -> Turn:
    reference = reference_of(item, index)
    if (message := read_message(item)) is None:
        return Turn(index, reference, "other", mark, blocks=[Block("data", data=item)])
    fields = message.fields
    extra = _fields(fields.get("additional_kwargs"))
    thought = _first_text(fields | extra, "reasoning_content")
    said = [] if message.role in ("tool", "function") else blocks_of(message.content)
    return Turn(
        index,
        reference,
        message.role,
        mark,
        name=_first_text(fields, "name"),
        model=_first_text(_fields(fields.get("response_metadata")), "model_name", "model"),
        usage=_usage_of(message),
        blocks=[Block("reasoning", thought), *said] if thought else said,
        calls=list(map(AnsweredCall, _requests_of(message))),
    )


def _fields(value: Any) -> dict[Any, Any]:
    fields = unwrap(value)
    return fields if isinstance(fields, dict) else {}


def _first_text(fields: dict[Any, Any], *names: str) -> str:
    return next((text for name in names if isinstance(text := fields.get(name), str) and text), "")


def _exact(digits: str) -> float:
    if repr(number := float(digits)) != digits:
        raise ValueError("it would be shown as another number")
    return number


def _block(part: Any) -> Block:
    if isinstance(part, str):
        return Block("text", part)
    fields = _fields(part)
    kind = _first_text(fields, "type")
    if kind in ("text", "input_text", "output_text") and isinstance(fields.get("text"), str):
        return Block("text", fields["text"])
    if kind in ("thinking", "reasoning", "redacted_thinking"):
        summary = [_first_text(_fields(line), "text") for line in _items(fields.get("summary"))]
        text = _first_text(fields, "thinking", "reasoning", "text") or "\n\n".join(summary)
        return Block("reasoning", text)
    if kind in ("image", "image_url", "input_image", *_FILES):
        return _attachment(kind, fields)
    return Block("data", kind, data=part)


def _attachment(kind: str, fields: dict[Any, Any]) -> Block:
    for inner in ("source", "image_url", "file", "input_audio"):
        fields = fields | _fields(fields.get(inner))
    mime = _first_text(fields, "mime_type", "media_type", "mimeType")
    url = _first_text(fields, "url", "image_url", "file_url", "file_data")
    if not url and (encoded := _first_text(fields, "base64", "data")):
        url = f"data:{mime};base64,{encoded}"
    name = _first_text(fields, "filename", "title", "name", "file_id") or mime
    return Block("file" if kind in _FILES else "image", name, url)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _requests_of(message: Message) -> list[ToolRequest]:
    """A message's tool calls, each once, though providers repeat them in several places."""
    extra = _fields(message.fields.get("additional_kwargs"))
    requests = list(map(_request, message.tool_calls))
    for call in _items(message.fields.get("invalid_tool_calls")):
        problem = _first_text(_fields(call), "error") or "Its arguments could not be parsed."
        requests.append(_request(call, problem))
    if not requests:
        single = extra.get("function_call") or message.fields.get("function_call")
        calls = _items(extra.get("tool_calls")) or ([single] if single else [])
        requests = list(map(_request, calls))
    listed = {request.id for request in requests}
    inline = [part for part in _items(message.content) if _fields(part).get("type") in _CALLS]
    return requests + [request for request in map(_request, inline) if request.id not in listed]


def _request(call: Any, problem: str = "") -> ToolRequest:
    fields = _fields(call) | _fields(_fields(call).get("function"))
    arguments = next((fields[key] for key in ("args", "input", "arguments") if key in fields), call)
    name = _first_text(fields, "name") or "an unnamed tool"
    return ToolRequest(_first_text(fields, "call_id", "id"), name, parsed(arguments), problem)


def _replies_of(message: Message) -> list[ToolReply]:
    if message.role in ("tool", "function"):
        return [_reply(message.fields)]
    parts = map(_fields, _items(message.content))
    return [_reply(part) for part in parts if part.get("type") in _RESULTS]


def _reply(fields: dict[Any, Any]) -> ToolReply:
    return ToolReply(
        _first_text(fields, "tool_call_id", "tool_use_id"),
        _first_text(fields, "name"),
        fields.get("content", fields.get("output")),
        fields.get("status") == "error" or fields.get("is_error") is True,
    )


def _usage_of(message: Message) -> Usage | None:
    fields, reported = message.fields, _fields(message.fields.get("response_metadata"))
    places = [fields.get("usage_metadata"), fields.get("usage")]
    places += [reported.get(name) for name in ("token_usage", "usage", "tokenUsage")]
    for counts in map(_fields, filter(None, places)):
        for names in _SPELLINGS:
            read, written = (counts.get(name) for name in names)
            if type(read) is int and type(written) is int:
                return Usage(read, written, 1)
    return None


def _thread_usage(history: ArchivedHistory, fields: Collection[str], at_hand: list[Any]) -> Usage:
    """The usage of every branch and subgraph. Writes still have the removed messages."""
    scan, written, decoded = WriteScan(history.thread, {*fields, "messages"}), [], 0
    for _, stored in scan.containing(b"_tokens", b"promptTokens"):
        if decoded > MAX_DECODED_BYTES:
            scan.complete = False
            break
        decoded += len(stored.data)
        value = decode(stored)
        written += value if isinstance(value, list) else [value]
    if not written and (head := history.thread.head):  # durability="exit" stores no writes
        chats = filter(is_chat, history.state(head).values.values())
        written = [item for chat in chats for item in chat]
    return add_up([*at_hand, *written], complete=scan.complete)
