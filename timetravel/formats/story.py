"""What a step did, in a few masked lines: what was said, which tools ran, and what went wrong.

Lists and timelines show these lines in place of the names of nodes. Everything is masked whole
before it is cut short, since half a secret would match no rule.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from . import channels
from .chat import (
    Block,
    ToolReply,
    aside_fields,
    blocks_of,
    is_chat,
    parsed,
    read_message,
    replies_of,
    requests_of,
    said_in,
    spelled_out,
)
from .decoder import decode
from .history import History, read_state
from .masks import Masks
from .messages import Message
from .outline import Contents, Outline, changed_fields
from .questions import prompt_of
from .review_shapes import read_calls
from .rows import Key
from .tasks import Interrupt, Task
from .texts import appended, error_signature, field_of
from .tool_calls import without_notice
from .values import MASK, Typed, Unreadable, one_line, plain, unwrap

# The kinds of line. They are stored, so a change needs a new `archive.derived.VERSION`.
HUMAN, REPLY, CALL, RESULT = "human", "reply", "call", "result"
HANDS_OVER, SUBAGENT = "hands-over", "subagent"
FAILED = "failed"  # a tool's result that says it failed
DECLINED = "declined"  # what the model is told of a call that a reviewer rejected
RAISED, TOOL_RAISED = "raised", "tool-raised"
QUESTION, APPROVAL, ANSWER = "question", "approval", "answer"
VALUE = "value"
MORE = "more"
SPOKEN = frozenset({HUMAN, REPLY, CALL, RESULT, HANDS_OVER, SUBAGENT, FAILED, DECLINED})

_WIDTH, _BRIEF = 140, 48
_MAX_MESSAGES, _MAX_VALUES, _MAX_PARTS, _MAX_TASKS = 5, 5, 4, 5
_MAX_VALUE_BYTES = 4000
_SHOWN = (
    "role",
    "type",
    "name",
    "content",
    "status",
    "tool_calls",
    "invalid_tool_calls",
    "function_call",
)
_NOT_PLAIN = ("name", "tool_calls", "invalid_tool_calls", "function_call", "additional_kwargs")
_UNSPOKEN = ("reasoning", "source")
_OLD_CALLS = {"tool_calls", "function_call"}
_NAMES = {"__end__": "result", channels.ROOT: "state", channels.START: "input"}
_DECIDED = {"approve": "Approved", "edit": "Edited", "reject": "Rejected", "respond": "Answered"}


class Line(NamedTuple):
    """One thing that happened. `name` is that of the tool, subagent, node or field."""

    kind: str
    name: str
    text: str

    @property
    def signature(self) -> str:
        """The same for errors that differ only in IDs and numbers, wherever they were cut."""
        return error_signature(self.text)[:100]


@dataclass(slots=True)
class Story:
    """A step's lines. `turns` is None if it has no messages, and else how many a person sent."""

    lines: list[Line] = field(default_factory=list)
    turns: int | None = None
    tools: set[str] = field(default_factory=set)
    # The tool of each call that failed.
    failures: list[str] = field(default_factory=list)


def is_middleware(node: str) -> bool:
    """Whether a node is one that `create_agent` makes for a middleware's hook."""
    return node.endswith((".before_agent", ".before_model", ".after_model", ".after_agent"))


def node_words(nodes: str | Iterable[str]) -> str:
    """Nodes as a reviewer knows them. A middleware's is a part of the agent."""
    names = (nodes if isinstance(nodes, str) else ", ".join(nodes)).split(", ")
    return ", ".join(dict.fromkeys("the agent" if is_middleware(name) else name for name in names))


def node_subject(nodes: Iterable[str]) -> str:
    """The same, to begin a sentence with. A node's own name keeps its case."""
    words = node_words(nodes)
    return f"T{words[1:]}" if words.startswith("the agent") else words


def read_changes(history: History, outline: Outline, base: Outline | None, masks: Masks) -> Story:
    """The messages and values that a checkpoint has gained since `base`."""
    story, contents = Story(), history.contents(outline.key)
    if contents is None or outline.problem or (base and base.problem):
        return story
    # A server's API shows the fields that nothing has written yet, as empty.
    if outline.origin == "input" and base is None and (outline.listing or not outline.fields):
        story.lines = [] if outline.key.ns else _input(contents.value(channels.START), masks)
        return story
    if outline.origin == "fork":  # it changes nothing, but says where the thread stands again
        base = None
    changed = changed_fields(base, outline)
    for name in _chat_fields(outline, contents, changed):
        new, edited = _gained(history, outline, base, name)
        if new or edited:
            _tell(story, history, outline, name, new, edited, masks)
            changed = [other for other in changed if other != name]
            break
    small = [name for name in changed if _is_small(outline, contents, name)][:50]
    story.lines += _values({name: field_of(contents, name) for name in small}, masks)
    return story


def read_stops(history: History, key: Key, masks: Masks) -> Story:
    """The errors and questions of the tasks that start from a checkpoint."""
    story = Story()
    for task in history.tasks(key):
        lines = []
        if interrupts := task.interrupts:
            lines += [line for asked in interrupts for line in question_lines(asked, masks)]
            if (task.finished or task.error is not None) and (answers := task.answers):
                lines += _answer_lines(interrupts[-1], answers[-1], masks)
        if error := failure_line(history, key, task, masks):
            lines.append(error)
            story.failures += [error.name] if error.kind == TOOL_RAISED else []
        story.lines += [line for line in lines if line not in story.lines]
    story.lines = at_most(story.lines, 2 * _MAX_TASKS)
    return story


def question_lines(interrupt: Interrupt, masks: Masks) -> list[Line]:
    """A line for each tool call that is to be approved, or else for the question."""
    if interrupt.value is None or isinstance(interrupt.value, Unreadable):
        return []
    value = masks.value(interrupt.value)
    if asked := read_calls(Interrupt(value, schema=interrupt.schema)):
        return [Line(APPROVAL, _name(c.name), in_brief(masks.value(c.args))) for c in asked.calls]
    return [Line(QUESTION, "", one_line(prompt_of(plain(value)) or in_brief(value), _WIDTH))]


def error_line(task: Task, masks: Masks) -> Line | None:
    """A task's error, unless it was only cancelled because another raised."""
    if (error := task.error) is None or error.startswith("CancelledError("):
        return None
    return Line(RAISED, task.name or "A node", one_line(masks.text(error), _WIDTH))


def failure_line(history: History, key: Key, task: Task, masks: Masks) -> Line | None:
    """The same, under the name of the task's tool if that can be told."""
    if (line := error_line(task, masks)) and (tool := _tool_of(history, key, task)):
        return Line(TOOL_RAISED, _tool_name(tool, "messages", masks), line.text)
    return line


def _tool_of(history: History, key: Key, task: Task) -> str:
    """The tool that a task was sent to call, or else the only one that a tool node had to call."""
    match unwrap(task.argument):
        case [{"name": str(tool), "args": _}] | {"tool_call": {"name": str(tool)}}:
            return tool
        case {"name": str(tool), "type": "tool_call"}:
            return tool
    if not task.name or "tool" not in task.name.lower() or is_middleware(task.name):
        return ""
    answered: set[str] = set()
    for message in reversed(_messages(read_state(history, key).values.get("messages"), "messages")):
        if message.role != "tool":
            names = {call.name for call in requests_of(message) if call.id not in answered}
            return names.pop() if len(names) == 1 else ""
        answered.update(reply.call_id for reply in replies_of(message))
    return ""


def _tool_name(tool: str, field: str, masks: Masks) -> str:
    return _name(masks.value(tool, (*_path(field), "tool_calls", "name")))


def in_brief(value: Any) -> str:
    """A masked value in few words. Of a record, the shortest parts stay, and so its amounts."""
    data = plain(value)
    if not isinstance(data, dict):
        return one_line(data, _WIDTH)
    width = _WIDTH if len(data) == 1 else _BRIEF
    parts = [f"{_name(name)} {_glimpse(part, width)}" for name, part in data.items()]
    kept = sorted(sorted(range(len(parts)), key=lambda at: len(parts[at]))[:_MAX_PARTS])
    return ", ".join([parts[at] for at in kept] + (["…"] if len(kept) < len(parts) else []))


def at_most(lines: list[Line], count: int) -> list[Line]:
    if len(lines) <= count:
        return lines
    return [*lines[:count], Line(MORE, "", f"and {len(lines) - count:,} more")]


def _name(name: str) -> str:
    return one_line(name, 64)


def _glimpse(data: Any, width: int) -> str:
    if isinstance(data, list) and len(data) > 1 and isinstance(data[0], dict | list):
        return f"{len(data):,} items"
    if isinstance(data, list) and data and all(isinstance(item, str) for item in data):
        data = ", ".join(data[:20])
    return one_line(data, width) or '""'


def _answer_lines(interrupt: Interrupt, answer: Any, masks: Masks) -> list[Line]:
    if isinstance(answer, Unreadable):
        return []
    if (asked := read_calls(interrupt)) is None:
        return [Line(ANSWER, "Answered", in_brief(masks.value(answer)))]
    shown = read_calls(Interrupt(masks.value(interrupt.value), schema=interrupt.schema))
    lines = []
    for call, decision in shown.decided(plain(masks.value(answer))) if shown else ():
        said = in_brief(decision.args if decision.kind == "edit" else decision.message)
        tool = _name(decision.name or call.name)
        named = len(asked.calls) > 1 or tool != call.name
        verb = _DECIDED.get(decision.kind, "Answered")
        lines.append(Line(ANSWER, f"{verb} {tool}" if named else verb, said))
    return lines


def _input(given: Any, masks: Masks) -> list[Line]:
    """What a thread was first given, for as long as no step has taken it in."""
    fields = unwrap(given)
    if not isinstance(fields, dict) or read_message(given):
        fields = {channels.START: given}
    lines = []
    for name, value in fields.items():
        last = value[-1] if is_chat(value) else value
        if (message := read_message(last)) and (shown := _masked(message, str(name), masks)):
            lines.append(Line(VALUE, "", _text(shown.content)))
    return lines[:1] or _values(dict(list(fields.items())[:50]), masks)


def _is_small(outline: Outline, contents: Contents, name: str) -> bool:
    encoded = contents.encoded.get(name)
    return name in outline.fields and (encoded is None or len(encoded.data) <= _MAX_VALUE_BYTES)


def _values(fields: dict[Any, Any], masks: Masks) -> list[Line]:
    """The most telling of these fields: sentences, then numbers and words, and then the rest."""
    ranked = []
    for name, value in fields.items():
        if not isinstance(name, str) or isinstance(value, Unreadable | bytes) or is_chat(value):
            continue
        if (data := plain(masks.value(value, (name,)))) in (None, "", [], {}, MASK):
            continue
        if isinstance(data, dict | list):
            rank = 3
        elif name.endswith(("_id", "_at", "_date")):
            rank = 2
        else:
            rank = 0 if isinstance(data, str) and " " in data else 1
        text = in_brief(data) if isinstance(data, dict) else _glimpse(data, _WIDTH)
        shown = _NAMES.get(name) or _name(masks.text(name))
        ranked.append((rank, Line(VALUE, shown, one_line(text, _WIDTH if rank == 0 else 80))))
    return [line for _, line in sorted(ranked)[:_MAX_VALUES]]


def _chat_fields(outline: Outline, contents: Contents, changed: list[str]) -> list[str]:
    """The fields in which a step may have added to the conversation."""
    if "messages" in outline.fields or "messages" in outline.deltas:
        return ["messages"] if "messages" in changed else []
    if channels.SAVED in contents.names:
        return [channels.SAVED] if changed or outline.origin == "loop" else []
    return changed


def _gained(
    history: History, outline: Outline, base: Outline | None, name: str
) -> tuple[list[Message], list[Message]]:
    """A field's new messages, and those that were changed. Lists that only grew are not decoded."""
    key = outline.key
    if name in outline.deltas or (base and name in base.deltas):
        if base and base.key == outline.parent:
            writes = sorted(history.writes(base.key), key=lambda write: write.order)
            updates = [decode(write.value) for write in writes if write.channel == name]
            written = [item for update in updates for item in _listed(update)]
            found = _messages(written, name)
            # Middleware, an edit, or a node that writes what a person said may repeat old messages.
            adds = len(found) == len(written) and all(m.role in ("ai", "tool") for m in found)
            nodes = history.producers(outline)
            adds = adds and outline.origin == "loop" and not any(map(is_middleware, nodes))
            if adds or (not found and name != "messages") or nodes == [channels.START]:
                return found, []
        after = _messages(read_state(history, key).values.get(name), name)
        before = read_state(history, base.key).values.get(name) if base else None
        return _compare(_messages(before, name), after)
    contents, earlier = history.contents(key), history.contents(base.key) if base else None
    assert contents is not None
    encoded = contents.encoded.get(name)
    clear = encoded.data if encoded and encoded.codec in ("msgpack", "json") else None
    if name != "messages" and clear is not None and b"content" not in clear:
        return [], []
    if (added := appended(contents, earlier, name)) is not None:
        return _messages(added, name), []
    after = _messages(field_of(contents, name), name)
    return _compare(_messages(field_of(earlier, name), name) if after and earlier else [], after)


def _listed(update: Any) -> list[Any]:
    """An update as a list. A lone (role, text) pair is stored as one, but is a single message."""
    return update if isinstance(update, list) and not read_message(update) else [update]


def _messages(value: Any, name: str) -> list[Message]:
    if name == channels.SAVED and isinstance(value, dict):
        value = value.get("messages")
    if not (is_chat(value) or (name == "messages" and isinstance(value, list))):
        return []
    return list(filter(None, map(read_message, spelled_out(value))))


def _compare(before: list[Message], after: list[Message]) -> tuple[list[Message], list[Message]]:
    def said(message: Message) -> str:
        return ascii((message.role, message.content, message.tool_calls))

    known = {message.id: message for message in before if message.id}
    unnamed = Counter(said(message) for message in before if not message.id)
    new, edited = [], []
    for message in after:
        if earlier := known.get(message.id or ""):
            if (earlier.content, earlier.tool_calls) != (message.content, message.tool_calls):
                edited.append(message)
        elif unnamed and unnamed[said(message)]:
            unnamed[said(message)] -= 1
        else:
            new.append(message)
    return new, edited


def _tell(
    story: Story,
    history: History,
    outline: Outline,
    name: str,
    new: list[Message],
    edited: list[Message],
    masks: Masks,
) -> None:
    nodes, ns = history.producers(outline), outline.key.ns
    asks = [message for message in new if _is_from_a_person(message)]
    story.turns = 0
    if outline.origin == "fork":
        shown = new[-1:]
    elif nodes == [channels.START] and ns:  # what a subgraph is handed
        agent = _name(masks.text(str(outline.given.get("lc_agent_name", ""))))
        briefs = filter(None, (_masked(message, name, masks) for message in asks[-1:]))
        story.lines = [Line(SUBAGENT, agent, _text(brief.content)) for brief in briefs]
        return
    else:
        story.turns = 0 if ns or (nodes and all(map(is_middleware, nodes))) else len(asks)
        failing = [message for message in new if _failures(message, nodes)]
        # Calls and results that come together, from an input or a subgraph, were made elsewhere.
        elsewhere = nodes == [channels.START] or (
            any(map(requests_of, new))
            and any(channels.node_path(ns, node) in history.shapes for node in nodes)
        )
        if not elsewhere:
            _count_tools(story, new, nodes, name, masks)
        every = [*edited, *new]
        kept = set(map(id, [*asks[:1], *failing[:_MAX_MESSAGES], *every[-_MAX_MESSAGES:]]))
        shown = [message for message in every if id(message) in kept]
        if left_out := len(every) - len(shown):
            story.lines.append(Line(MORE, "", f"{left_out:,} of its messages are left out here"))
    for message in shown:
        if line := _plain_line(message, name, masks):
            story.lines.append(line)
        elif masked := _masked(message, name, masks):
            story.lines += at_most(list(_lines_of(masked, message, nodes, masks)), _MAX_MESSAGES)


def _plain_line(message: Message, name: str, masks: Masks) -> Line | None:
    """A quicker way to the line of a message that is only text, as most are."""
    fields, kind = message.fields, {"human": HUMAN, "ai": REPLY}.get(message.role)
    if kind is None or not isinstance(message.content, str) or any(map(fields.get, _NOT_PLAIN)):
        return None
    if aside_fields(message):
        return None
    return Line(kind, "", one_line(masks.value(message.content, (*_path(name), "content")), _WIDTH))


def _path(name: str) -> tuple[str, ...]:
    """The path by which masks know a chat. An entrypoint's goes by that of any other, too."""
    return (name, "messages") if name == channels.SAVED else (name,)


def _is_from_a_person(message: Message) -> bool:
    """False for the summary that replaces older messages, and for results under a person's role."""
    if message.role != "human":
        return False
    extra = message.fields.get("additional_kwargs")
    if isinstance(extra, dict) and extra.get("lc_source"):
        return False
    return not replies_of(message) or bool(blocks_of(message.content))


def _kind_of(reply: ToolReply, nodes: list[str]) -> str:
    """A rejected call, and one that a run left without a result, are also errors to the model."""
    if not reply.failed or nodes == ["PatchToolCallsMiddleware.before_agent"]:
        return RESULT
    rejected = isinstance(reply.content, str) and reply.content.startswith("User rejected the")
    return DECLINED if rejected or nodes == ["HumanInTheLoopMiddleware.after_model"] else FAILED


def _failures(message: Message, nodes: list[str]) -> list[ToolReply]:
    return [reply for reply in replies_of(message) if _kind_of(reply, nodes) == FAILED]


def _count_tools(
    story: Story, new: list[Message], nodes: list[str], name: str, masks: Masks
) -> None:
    shown = partial(_tool_name, field=name, masks=masks)
    for message in new:
        story.tools.update(shown(request.name) for request in requests_of(message))
        story.failures += [shown(reply.name) for reply in _failures(message, nodes)]


def _masked(message: Message, name: str, masks: Masks) -> Message | None:
    """The parts of a message that a line shows, or None if the whole field is masked."""
    fields = {part: message.fields[part] for part in _SHOWN if message.fields.get(part)}
    fields |= aside_fields(message)
    extra = message.fields.get("additional_kwargs")
    if isinstance(extra, dict) and not message.tool_calls and extra.keys() & _OLD_CALLS:
        fields["additional_kwargs"] = extra
    shown = masks.value(fields, _path(name))
    return Message(message.role, None, shown) if isinstance(shown, dict) else None


def _lines_of(shown: Message, stored: Message, nodes: list[str], masks: Masks) -> Iterator[Line]:
    requests = requests_of(shown)
    if stored.role == "human" and _is_from_a_person(stored):
        yield Line(HUMAN, "", _text(shown.content))
    elif stored.role == "ai" and ((text := _text(shown.content, said_in(shown))) or not requests):
        yield Line(REPLY, "", text)
    for request in requests:
        # Arguments and results that were stored as JSON text may spell a secret with escapes.
        match arguments := masks.value(request.arguments):
            case {"subagent_type": str(agent), "description": str(brief)}:
                yield Line(HANDS_OVER, _name(agent), one_line(brief, _WIDTH))
            case _:
                yield Line(CALL, _name(request.name), in_brief(arguments))
    for reply, whole in zip(replies_of(shown), replies_of(stored), strict=False):
        content = without_notice(reply.content, known_edited=False)
        kind, data = _kind_of(whole, nodes), parsed(content)
        text = _text(data) if data is content else in_brief(masks.value(data))
        yield Line(kind, _name(reply.name), "" if kind == DECLINED else text)


def _text(content: Any, blocks: list[Block] | None = None) -> str:
    """What a message says, with a word in brackets for each attachment."""
    if isinstance(content, Typed | dict):
        return in_brief(content)
    words = [
        block.text if block.kind in ("text", "refusal", "transcript") else f"[{block.kind}]"
        for block in (blocks_of(content) if blocks is None else blocks)
        if block.kind not in _UNSPOKEN
    ]
    return one_line(" ".join(words), _WIDTH)
