"""What a thread's nodes and tools returned, for experiments to use in place of calling them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from timetravel.formats import channels
from timetravel.formats.decoding import decode
from timetravel.formats.gist import EDITED_CALLS
from timetravel.formats.messages import Message, as_message
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind, Task
from timetravel.formats.values import plain
from timetravel.graphs.forks import Recording, beside_talk

from .history import ArchivedHistory

# A call further on than this counts as not recorded, so it asks first.
MAX_CHECKPOINTS = 300
# What HumanInTheLoopMiddleware puts before the reply to a call that a reviewer changed.
_NOTICE = re.compile(r".*? Executed instead: .*?(?:\n\nTool response:\n?|$(?!\n))", re.S)


def recordings_from(
    history: ArchivedHistory, start: Key, guarded: Callable[[str], bool]
) -> list[Recording]:
    """Every tool's results from a checkpoint on, and those of the nodes whose path is guarded."""
    later = history.thread.checkpoint_set.filter(checkpoint_id__gte=start.checkpoint_id)
    stored = list(later.order_by("checkpoint_id")[:MAX_CHECKPOINTS])
    history.preload(stored)
    calls = _calls([m for v in history.state(start).values.values() for m in _messages(v) if m])
    found: list[Recording] = []
    for key in (checkpoint.key for checkpoint in stored):
        for task in history.tasks(key):
            if not (task.scheduled and task.finished):
                continue
            path = f"{channels.graph_path(key.ns)}|{task.name}".removeprefix("|")
            if guarded(path):
                found.append(_of_node(history, key, task, path))
            written = [decode(w.value) for w in task.writes if channels.is_state(w.channel)]
            messages = [message for value in written for message in _messages(value)]
            calls |= _calls([message for message in messages if message])
            # A tool that also changed the state cannot be stood in for by its reply alone.
            if all(message and message.role == "tool" for message in messages):
                replies = [message for message in messages if message]
                found += _of_tools(history, key, task, replies, calls) if replies else ()
    return found


def _of_node(history: ArchivedHistory, key: Key, task: Task, path: str) -> Recording:
    arguments = task.argument if task.kind == Kind.SEND else history.state(key).values
    outputs = [
        (w.channel, w.value) for w in task.writes if w.channel not in channels.CONTROL_WRITES
    ]
    return Recording("node", path, plain(arguments), writes=outputs)


def _messages(value: Any) -> list[Message | None]:
    return list(map(as_message, value if isinstance(value, list) else [value]))


def _calls(messages: list[Message]) -> dict[str, dict[str, Any]]:
    calls = (plain(call) for message in messages for call in message.tool_calls)
    return {str(call.get("id")): call for call in calls if isinstance(call, dict)}


def _of_tools(
    history: ArchivedHistory,
    key: Key,
    task: Task,
    replies: list[Message],
    calls: dict[str, dict[str, Any]],
) -> Iterator[Recording]:
    """A reply is kept under the call that really ran, which a reviewer may have changed."""
    values = history.state(key).values
    edited, state = _record(values.get(EDITED_CALLS)), beside_talk(plain(values))
    decisions = [_record(answer) for answer in task.answers]
    overruled = [d for d in decisions if d.get("type") in ("edit", "reject", "respond")]
    for reply in replies:
        call_id = str(reply.fields.get("tool_call_id"))
        ran = _record(edited.get(call_id))
        if overruled:
            ran = _record(overruled[-1].get("edited_action")) if len(replies) == 1 else {}
        if call := ran or (not overruled and calls.get(call_id)):
            parts = {
                name: plain(reply.fields.get(name)) for name in ("content", "artifact", "status")
            }
            if ran:
                parts["content"] = _without_notice(parts["content"])
            name, arguments = str(call.get("name")), call.get("args")
            yield Recording("tool", name, arguments, message=parts, state=state)


def _record(value: Any) -> dict[str, Any]:
    return found if isinstance(found := plain(value), dict) else {}


def _without_notice(content: Any) -> Any:
    if isinstance(content, list) and content:
        first = content[0].get("text") if isinstance(content[0], dict) else content[0]
        return content[1:] if _without_notice(first) != first else content
    found = _NOTICE.match(content) if isinstance(content, str) else None
    return content[found.end() :] if found else content
