"""What a thread's nodes and tools returned, for experiments to use in place of calling them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.formats import channels
from timetravel.formats.channels import EDITED_CALLS
from timetravel.formats.decoder import decode
from timetravel.formats.history import open_levels
from timetravel.formats.messages import Message, as_message
from timetravel.formats.rows import Encoded, Key
from timetravel.formats.tasks import Kind, Task, named_calls, read_send
from timetravel.formats.tool_calls import without_notice
from timetravel.formats.values import Unreadable, plain
from timetravel.runner.protocol.forks import JSON_LEVEL, UNROUTED, Recording, beside_talk

# A call further on than this counts as not recorded, so it asks first.
MAX_CHECKPOINTS = 300


def recordings_from(
    history: ArchivedHistory, start: Key, guarded: Callable[[str], bool], paths: Collection[str]
) -> list[Recording]:
    """Every tool's results from a checkpoint on, and those of the nodes whose path is guarded.

    `paths` are those of the graph's nodes and tasks, since a checkpoint does not name an `@task`.
    """
    later = history.thread.checkpoint_set.filter(checkpoint_id__gte=start.checkpoint_id)
    stored = list(later.order_by("checkpoint_id")[:MAX_CHECKPOINTS])
    history.preload(stored)
    calls = _calls(_messages(history.state(start).values.values()))
    found: list[Recording] = []
    for outer in open_levels(history, start)[1:]:
        for task in filter(lambda task: task.scheduled and task.finished, history.tasks(outer)):
            for last in _subgraph_ends(history, outer, task):
                found += _as_read(history, outer, task, _of_hand_off(history, last, task))
    for key in (checkpoint.key for checkpoint in stored):
        found += (one for one in _of_calls(history, key, paths) if guarded(one.name))
        for task in history.tasks(key):
            if not (task.scheduled and task.finished):
                continue
            if guarded(path := channels.node_path(key.ns, str(task.name))):
                found += _as_read(history, key, task, [_of_node(history, key, task, path)])
            messages = _written_messages(task)
            calls |= _calls(messages)
            # A node that also speaks for the model is an agent, whose own steps hold its calls.
            replies = [message for message in messages if message.role == "tool"]
            inner = _subgraph_ends(history, key, task)
            handed = [one for end in inner for one in _of_hand_off(history, end, task)]
            asked_here = _calls(messages).keys()
            replies = [reply for reply in replies if _call_id(reply) not in asked_here]
            of_tools = handed or _of_tools(history, key, task, replies, calls, bool(inner))
            found += _as_read(history, key, task, of_tools)
    return found


def _as_read(
    history: ArchivedHistory, key: Key, task: Task, recordings: Iterable[Recording]
) -> Iterator[Recording]:
    """A task's recordings, marked if they are JSON from a server's API.

    That has no routes. But a task that ran alone sent the run to whatever ran next.
    """
    outline = history.outline(key)
    for recording in recordings:
        if not (outline and outline.listing):
            yield recording
            continue
        if recording.kind == "tool" and any(isinstance(one, Unreadable) for one in task.answers):
            continue  # a reviewer may have changed the call
        later = history.thread.checkpoint_set.filter(ns=key.ns, parent_id=key.checkpoint_id)
        result = later.filter(origin="loop").order_by("checkpoint_id").first()
        following = [one for one in history.tasks(result.key) if one.scheduled] if result else []
        routed = result is not None and len(outline.listing.tasks) == 1
        routed &= all(one.kind == Kind.NODE for one in following)
        routes = [(f"branch:to:{one.name}", Encoded("null", b"")) for one in following if routed]
        marks = {JSON_LEVEL: channels.graph_path(key.ns), UNROUTED: not routed}
        yield replace(recording, writes=recording.writes + routes, step=recording.step | marks)


def _outputs(task: Task) -> list[tuple[str, Encoded]]:
    return [(w.channel, w.value) for w in task.writes if w.channel not in channels.CONTROL_WRITES]


def _of_node(history: ArchivedHistory, key: Key, task: Task, path: str) -> Recording:
    arguments = task.argument if task.kind == Kind.SEND else history.state(key).values
    if any(write.channel == "__end__" for write in task.writes):  # an @entrypoint reads its input
        arguments = history.state(key).input
    return Recording("node", path, plain(arguments), writes=_outputs(task))


def _of_calls(history: ArchivedHistory, key: Key, paths: Collection[str]) -> Iterator[Recording]:
    def names_in(caller: str) -> list[str]:
        parts = (path.rpartition("|") for path in paths)
        return [name for outer, _, name in parts if outer == caller]

    if outline := history.outline(key):
        for path, place, call in named_calls(outline, history.tasks(key), names_in):
            yield Recording("node", path, None, _outputs(call), step={"place": place})


def _messages(values: Iterable[Any]) -> list[Message]:
    """Those among the values, and among the items of any that are lists."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [message for message in map(as_message, items) if message]


def _written_messages(task: Task) -> list[Message]:
    return _messages(decode(w.value) for w in task.writes if channels.is_state(w.channel))


def _calls(messages: list[Message]) -> dict[str, dict[str, Any]]:
    calls = (plain(call) for message in messages for call in message.tool_calls)
    return {str(call.get("id")): call for call in calls if isinstance(call, dict)}


def _call_id(reply: Message) -> str:
    return str(reply.fields.get("tool_call_id"))


def _reply_parts(reply: Message) -> dict[str, Any]:
    parts = "content", "artifact", "status", "name"
    return {name: plain(reply.fields.get(name)) for name in parts}


def _subgraph_ends(history: ArchivedHistory, key: Key, task: Task) -> list[Key]:
    """The last checkpoint of each graph that the task ran."""
    own = f"{task.name}:{task.id}", task.name
    place = f"{key.ns}|" if key.ns else ""
    heads = history.subgraph_heads(key)
    return [head for head in heads if head.ns.removeprefix(place).partition("|")[0] in own]


def _of_tools(
    history: ArchivedHistory,
    key: Key,
    task: Task,
    replies: list[Message],
    calls: dict[str, dict[str, Any]],
    ran_graph: bool,
) -> Iterator[Recording]:
    """The replies, each under the call that really ran, which a reviewer may have changed."""
    if not replies:
        return
    values = history.state(key).values
    edited, state = _as_dict(values.get(EDITED_CALLS)), beside_talk(plain(values))
    decisions = [_as_dict(answer) for answer in task.answers]
    overruled = [d for d in decisions if d.get("type") in ("edit", "reject", "respond")]
    known = _messages(values.values())
    answered = {_call_id(message) for message in known if message.role == "tool"}
    replies = [reply for reply in replies if _call_id(reply) not in answered] or replies
    says_more = len(_written_messages(task)) > len(replies)
    step = {
        "calls": [calls[_call_id(reply)] for reply in replies if _call_id(reply) in calls],
        "messages": [message.id for message in known] if says_more else [],
        "field": next(w.channel for w in task.writes if replies[0] in _messages([decode(w.value)])),
        "ran_graph_in": channels.node_path(key.ns, str(task.name)) if ran_graph else "",
    }
    for reply in replies:
        ran = _as_dict(edited.get(_call_id(reply)))
        if overruled:
            ran = _as_dict(overruled[-1].get("edited_action")) if len(replies) == 1 else {}
        if call := ran or (not overruled and calls.get(_call_id(reply))):
            parts = _reply_parts(reply)
            if ran:
                parts["content"] = without_notice(parts["content"])
            name, arguments = str(call.get("name")), call.get("args")
            yield Recording("tool", name, arguments, _beside(task, replies), parts, state, step)


def _beside(task: Task, replies: list[Message]) -> list[tuple[str, Encoded]]:
    """What the task wrote, but for the writes that hold nothing except its tools' replies."""

    def holds_only_replies(stored: Encoded) -> bool:
        value = decode(stored)
        items = value if isinstance(value, list) else [value]
        return bool(items) and all(as_message(item) in replies for item in items)

    return [(name, value) for name, value in _outputs(task) if not holds_only_replies(value)]


def _of_hand_off(history: ArchivedHistory, end: Key, outer: Task) -> Iterator[Recording]:
    """The result of a tool that returned `Command(graph=PARENT)`, at the `end` of its graph.

    Its own task has no writes. They are on the task that ran that graph.
    """
    left = [task for task in history.tasks(end) if task.scheduled and not task.finished]
    if not left or any(task.error and "ParentCommand" not in task.error for task in left):
        return
    values = history.state(end).values
    known = _messages(values.values())
    asking = next((message for message in reversed(known) if message.tool_calls), None)
    later = known[known.index(asking) :] if asking else []
    done = [*later, *(m for task in history.tasks(end) for m in _written_messages(task))]
    waiting = _calls(later[:1])
    for message in done:
        waiting.pop(_call_id(message), None)
    sent = [read_send(decode(w.value))[1] for w in outer.writes if w.channel == channels.SENDS]
    carried = _messages(value for one in sent for value in _as_dict(one).values())
    handed = [*_written_messages(outer), *carried]
    replies = {_call_id(message): message for message in handed if message.role == "tool"}
    # Calls that ran beside the hand-off were cut short, and have no reply.
    candidates = [call for key, call in waiting.items() if key in replies] or [*waiting.values()]
    if len(candidates) != 1:
        return
    call = candidates[0]
    reply = replies.get(str(call.get("id")))
    yield Recording(
        "tool",
        str(call.get("name")),
        call.get("args"),
        _outputs(outer),
        _reply_parts(reply) if reply else {},
        beside_talk(plain(values)),
        {"calls": [call], "messages": [message.id for message in known], "hands_off": True},
    )


def _as_dict(value: Any) -> dict[str, Any]:
    return found if isinstance(found := plain(value), dict) else {}
