"""The messages at a checkpoint as a chat, with each tool call joined to its result.

Token usage is read in each provider's spelling, as `formats.chat` reads the messages themselves.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import is_
from typing import Any

from timetravel.accounts.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.chat import (
    Block,
    ToolReply,
    ToolRequest,
    blocks_of,
    fields_of,
    first_text,
    is_chat,
    parsed,
    read_message,
    replies_of,
    requests_of,
    said_in,
    spelled_out,
)
from timetravel.formats.decoder import decode
from timetravel.formats.history import Chat, State, chats_in
from timetravel.formats.masks import Masks
from timetravel.formats.messages import Message
from timetravel.formats.rows import Key
from timetravel.formats.values import Unreadable, same, unwrap
from timetravel.models import Checkpoint

from .states import WriteScan

_MAX_NESTING = 10
# How many turns from its call a result is looked for, beyond those that are shown.
_NEIGHBOURS = 4
MAX_DECODED_BYTES = 8 * 2**20
_SPELLINGS = (
    ("input_tokens", "output_tokens"),
    ("prompt_tokens", "completion_tokens"),
    ("promptTokens", "completionTokens"),
)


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
    masks: Masks
    name: str = ""
    fields: list[str] = field(default_factory=list)
    count: int = 0
    removed: int = 0
    step_usage: Usage = field(default_factory=Usage)
    thread_usage: Usage = field(default_factory=Usage)
    note: str = ""
    problem: Unreadable | None = None
    # As in `Chat`.
    path: tuple[str, ...] = ()
    is_field: bool = True
    # The messages, not yet masked, with the marks of their positions.
    _items: list[Any] = field(default_factory=list)
    _marks: dict[int, str] = field(default_factory=dict)
    # The positions of all but tools' results, which show under their calls.
    starts: list[int] = field(default_factory=list)

    @property
    def turns(self) -> list[Turn]:
        return self.window(None, self.count)[0]

    def take(self, items: list[Any], marks: dict[int, str]) -> None:
        self._items, self._marks = items, marks
        roles = (fields.get("role") or fields.get("type") for fields in map(fields_of, items))
        self.starts = [at for at, role in enumerate(roles) if role != "tool" or not at]

    def window(self, before: int | None, size: int) -> tuple[list[Turn], int, int]:
        """The last turns before a position, masked, and how many turns lie earlier and later.

        Only they and their neighbours are read, so a long chat takes no longer than a short one.
        """
        edges, total = [*self.starts, len(self._items)], len(self.starts)
        end = total if before is None else bisect_left(self.starts, before)
        start = max(0, end - size)
        first, last = edges[max(0, start - _NEIGHBOURS)], edges[min(total, end + _NEIGHBOURS)]
        shown = self.masks.value(spelled_out(self._items[first:last]), self.path)
        read = _turns(shown, self._marks, first)
        turns = [turn for turn in read if edges[start] <= turn.index < edges[end]]
        for call in (call for turn in turns for call in turn.calls):
            # Arguments that were stored as JSON text may have spelt a secret with escapes.
            call.request = replace(call.request, arguments=self.masks.value(call.request.arguments))
        return turns, start, total - end


def conversation_at(
    history: ArchivedHistory,
    selected: Checkpoint,
    name: str = "",
    masks: Masks | None = None,
    *,
    with_total: bool = True,
) -> Conversation:
    """The chat at a step. `name` chooses among several lists of messages.

    The thread's usage takes reading all its writes, so it is left out unless `with_total`.
    """
    masks = masks or masks_for(history.thread.source)
    key, state, chats = _nearest_chat(history, selected)
    if not (fields := list(chats)):
        lost = state.values.get("messages")
        problem = state.problem or (lost if isinstance(lost, Unreadable) else None)
        usage = _thread_usage(history, (), [])
        return Conversation(key, masks, thread_usage=usage, problem=problem)
    name = name if name in fields else fields[0]
    chat = chats[name]
    items = chat.items
    found = Conversation(key, masks, name, fields, len(items), note=state.notes.get(name, ""))
    found.path, found.is_field = chat.path, chat.is_field
    marks: dict[int, str] = {}
    if key == selected.key and (name in selected.summary.get("changed", ()) or not chat.is_field):
        marks, found.removed = _compare(_before(history, selected, name, chat), items)
    if masks.hides(chat.path):
        found.note = "These messages are masked."
    else:
        found.take(items, marks)
    # What a run is given as input was paid for elsewhere.
    if selected.summary.get("nodes") != ["__start__"] and selected.origin != "input":
        found.step_usage = add_up(items[index] for index, mark in marks.items() if mark == "new")
    if with_total:
        at_hand = [item for other in chats.values() for item in other.items]
        found.thread_usage = _thread_usage(history, fields, at_hand)
    return found


def reference_of(item: Any, index: int) -> str:
    """What names a message in an address: its ID or, failing that, its position."""
    message = read_message(item)
    return message.id if message and message.id else f"#{index}"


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


def _before(history: ArchivedHistory, selected: Checkpoint, name: str, chat: Chat) -> list[Any]:
    """The same list at the step before."""
    if not selected.parent_id:
        return []
    state = history.state(Key(selected.ns, selected.parent_id))
    before = state.values.get(name) if chat.is_field else unwrap(state.saved)
    if isinstance(before, dict) and not chat.is_field:
        before = before.get(name)
    return before if isinstance(before, list) else []


def _nearest_chat(
    history: ArchivedHistory, selected: Checkpoint
) -> tuple[Key, State, dict[str, Chat]]:
    own = history.state(selected.key)
    place, state = selected, own
    for _ in range(_MAX_NESTING):
        if chats := chats_in(history, place.key, state):
            return place.key, state, chats
        outer = place.enclosing_id and history.stored(Key(place.enclosing_ns, place.enclosing_id))
        if state.problem or not outer:
            break
        place, state = outer, history.state(outer.key)
    return selected.key, own, {}


def _compare(before: list[Any], after: list[Any]) -> tuple[dict[int, str], int]:
    """The mark of each position that is new or edited, and how many messages went."""

    def identity(item: Any) -> tuple[str, str]:
        message = read_message(item)
        return (message.id, "") if message and message.id else ("", ascii(item))

    shared = sum(takewhile(bool, map(is_, before, after)))  # `ViewedHistory` decodes them once
    earlier = defaultdict(list)
    for item in before[shared:]:
        earlier[identity(item)].append(item)
    marks = {}
    for index, item in enumerate(after[shared:], shared):
        if not (twins := earlier[identity(item)]):
            marks[index] = "new"
        elif (twin := twins.pop(0)) != item and not same(twin, item):
            marks[index] = "edited"
    return marks, sum(map(len, earlier.values()))


def _turns(items: list[Any], marks: dict[int, str], first: int) -> list[Turn]:
    turns = []
    waiting: dict[str, list[AnsweredCall]] = defaultdict(list)
    for index, item in enumerate(items, first):
        turn = _turn(index, item, marks.get(index, ""))
        # An ID may be used again, so a result answers the latest message that asked with it.
        for call in reversed(turn.calls):
            waiting[call.request.id or call.request.name].append(call)
        message = read_message(item)
        replies = replies_of(message) if message else []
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
    return Turn(
        index,
        reference,
        message.role,
        mark,
        name=first_text(fields, "name"),
        model=first_text(fields_of(fields.get("response_metadata")), "model_name", "model"),
        usage=_usage_of(message),
        blocks=[] if message.role in ("tool", "function") else said_in(message),
        calls=list(map(AnsweredCall, requests_of(message))),
    )


def _usage_of(message: Message) -> Usage | None:
    fields, reported = message.fields, fields_of(message.fields.get("response_metadata"))
    places = [fields.get("usage_metadata"), fields.get("usage")]
    places += [reported.get(name) for name in ("token_usage", "usage", "tokenUsage")]
    for counts in map(fields_of, filter(None, places)):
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
