"""The messages at a checkpoint as a chat, with each tool call joined to its result."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from timetravel.access.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key
from timetravel.formats.state import State
from timetravel.formats.values import Unreadable, same
from timetravel.models import Checkpoint

from . import chat
from .chat import Block, Reply, Request
from .reading import ABSENT, read_field
from .usage import Usage, add_up, thread_usage, usage_of

_MAX_NESTING = 10


@dataclass(frozen=True, slots=True)
class Result:
    """`reference` and `mark` are those of the message that carried it."""

    reply: Reply
    reference: str
    mark: str

    @property
    def blocks(self) -> list[Block]:
        data = chat.parsed(self.reply.content)
        if isinstance(self.reply.content, str) and not isinstance(data, str):
            return [Block("data", data=data)]
        return chat.blocks_of(self.reply.content)


@dataclass(slots=True)
class Call:
    request: Request
    result: Result | None = None

    @property
    def status(self) -> str:
        if self.request.problem:
            return "invalid"
        if self.result is None:
            return "unanswered"
        return "failed" if self.result.reply.failed else "answered"


@dataclass(slots=True)
class Turn:
    """`mark` is "new" or "edited" if this step did that. `strays` answer no call that is here."""

    index: int
    reference: str
    role: str
    mark: str
    name: str = ""
    model: str = ""
    usage: Usage | None = None
    blocks: list[Block] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    strays: list[Result] = field(default_factory=list)


@dataclass(slots=True)
class Conversation:
    """`key` is where the messages were read: an enclosing graph's step, if a subgraph has none."""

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
        end = sum(before is None or turn.index < before for turn in self.turns)
        start = max(0, end - size)
        return self.turns[start:end], start, len(self.turns) - end


def conversation_at(
    history: ArchivedHistory, selected: Checkpoint, name: str = "", masks: Masks | None = None
) -> Conversation:
    """Masked. `name` chooses among several lists of messages. By default it is the likeliest."""
    masks = masks or masks_for(history.thread.source)
    key, state, fields = _nearest_chat(history, selected)
    if not fields:
        lost = state.values.get("messages")
        problem = state.problem or (lost if isinstance(lost, Unreadable) else None)
        return Conversation(key, thread_usage=thread_usage(history, (), []), problem=problem)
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
    found.thread_usage = thread_usage(history, fields, at_hand)
    return found


def _nearest_chat(history: ArchivedHistory, selected: Checkpoint) -> tuple[Key, State, list[str]]:
    own = history.state(selected.key)
    place, state = selected, own
    for _ in range(_MAX_NESTING):
        if fields := [name for name, value in state.values.items() if chat.is_chat(value)]:
            return place.key, state, sorted(fields, key=lambda name: (name != "messages", name))
        outer = place.enclosing_id and history.stored(Key(place.enclosing_ns, place.enclosing_id))
        if state.problem or not outer:
            break
        place, state = outer, history.state(outer.key)
    return selected.key, own, []


def _compare(before: list[Any], after: list[Any]) -> tuple[dict[int, str], int]:
    """The mark of each position that is new or edited, and how many messages went."""

    def identity(item: Any) -> tuple[str, str]:
        message = chat.read_message(item)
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
    waiting: dict[str, list[Call]] = defaultdict(list)
    for index, item in enumerate(items):
        turn = _turn(index, item, marks.get(index, ""))
        # An ID may be used again, so a result answers the latest message that asked with it.
        for call in reversed(turn.calls):
            waiting[call.request.id or call.request.name].append(call)
        message = chat.read_message(item)
        replies = chat.replies_of(message) if message else []
        for reply in replies:
            result = Result(reply, turn.reference, turn.mark)
            if calls := waiting[reply.call_id or reply.name]:
                calls.pop().result = result
            else:
                turn.strays.append(result)
        if turn.blocks or turn.calls or turn.strays or not replies:
            turns.append(turn)
    return turns


def _turn(index: int, item: Any, mark: str) -> Turn:
    reference = chat.reference(item, index)
    if (message := chat.read_message(item)) is None:
        return Turn(index, reference, "other", mark, blocks=[Block("data", data=item)])
    fields = message.fields
    extra = chat.record(fields.get("additional_kwargs"))
    thought = chat.first_text(fields | extra, "reasoning_content")
    said = [] if message.role in ("tool", "function") else chat.blocks_of(message.content)
    return Turn(
        index,
        reference,
        message.role,
        mark,
        name=chat.first_text(fields, "name"),
        model=chat.first_text(chat.record(fields.get("response_metadata")), "model_name", "model"),
        usage=usage_of(message),
        blocks=[Block("reasoning", thought), *said] if thought else said,
        calls=list(map(Call, chat.requests_of(message))),
    )
