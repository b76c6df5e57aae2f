"""Turning "set this field" into an update that a server applies, and ending a run on one.

An update goes through the field's reducer. `{"__overwrite__": VALUE}` gets past a reducer, but a
field without one would keep that very record. No route says which fields have reducers, so each
edit is rehearsed on a scratch thread, where no node runs.
"""

from typing import Any

from timetravel.errors import Conflict, Invalid
from timetravel.formats.messages import REMOVE_ALL, as_message, is_conversation
from timetravel.formats.values import plain, same
from timetravel.runner.protocol.jobs import Ending, GivenReply
from timetravel.sources.agent_servers.connection import ServerError

from .remote import Json, RemoteThread

START, END = "__start__", "__end__"
# `add_messages` would move these into `additional_kwargs`, and from there to a model's API.
_NOT_IN_A_MESSAGE = ("usage_metadata", "invalid_tool_calls")


def quiet_node(drawing: Json) -> str:
    """A node in whose name a state can be written without calling any of the graph's routers.

    One that leads only to the end is best, since it schedules nothing either.
    """
    edges = drawing["edges"]
    routed = {edge["source"] for edge in edges if edge.get("conditional")}
    leading_on = {edge["source"] for edge in edges if edge["target"] != END}
    nodes = [node["id"] for node in drawing["nodes"] if node["id"] not in (*routed, END)]
    if not nodes:
        raise Conflict(
            "Every node of this graph has a router, which its server would call on any write to "
            "the state. So nothing but an answer can be sent."
        )
    return str(min(nodes, key=lambda node: (node == START, node in leading_on)))


def _has_message_objects(value: Any) -> bool:
    """Whether these are LangChain's messages, and not plain records that look like them."""
    return is_conversation(value) and all("additional_kwargs" in item for item in value)


def _gist(messages: Any) -> Any:
    """What must hold of messages after a trip through `add_messages`, which fills in the rest."""
    return [
        (
            message.role,
            message.content,
            message.fields.get("tool_call_id"),
            [[call.get(part) for part in ("id", "name", "args")] for call in message.tool_calls],
        )
        for message in filter(None, map(as_message, messages if type(messages) is list else ()))
    ]


def holds(values: Json, name: str, wanted: Any) -> bool:
    """Whether a state, as the server shows it, has this value in this field."""
    found: Any = values.get(name)
    if _has_message_objects(found):
        return bool(_gist(found) == _gist(wanted)) and len(found) == len(wanted)
    return (
        name in values and found == wanted and isinstance(found, bool) == isinstance(wanted, bool)
    )


def _removal(message_id: Any) -> Json:
    return {"type": "remove", "id": message_id, "content": ""}


def _sendable(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return {part: value for part, value in message.items() if part not in _NOT_IN_A_MESSAGE}


def _changed_messages(shown: Any, wanted: Any) -> Any:
    """Only what differs from the messages that the person saw, so that the rest stay whole."""
    if not isinstance(wanted, list):
        return wanted
    before = {message.get("id"): message for message in plain(shown)}
    ids = [message.get("id") if isinstance(message, dict) else None for message in wanted]
    changed = [new for key, new in zip(ids, wanted, strict=True) if not same(before.get(key), new)]
    return [*(_removal(key) for key in before if key not in ids), *map(_sendable, changed)]


def rehearse(remote: RemoteThread, node: str, values: Json, shown: Json, edits: Json) -> Json:
    """The update that sets each edited field. Raises Invalid where there is none.

    `values` is the state as the server shows it, and `shown` as the archive does.
    """
    talks = {name for name in values if _has_message_objects(values[name])}
    first = {
        name: _changed_messages(shown.get(name, []), value) if name in talks else value
        for name, value in edits.items()
    }
    # Only `add_messages` takes the removal out again. It alone turns JSON back into messages.
    copy = {
        name: [_removal(REMOVE_ALL), *map(_sendable, value)] if name in talks else value
        for name, value in values.items()
    }
    with remote.scratch() as scratch:
        _fill(scratch, node, copy, edits)
        copied = scratch.state()["values"] or {}
        unlike = {
            name for name in edits if name in values and not holds(copied, name, values[name])
        }
        if fixed := unlike & talks:
            raise _unsettable(min(fixed))
        after = _tried(scratch, node, first)
        reduced = {name for name in edits if name in unlike or not holds(after, name, edits[name])}
        if fixed := {
            name for name in reduced if name in talks or _has_message_objects(after.get(name))
        }:
            raise _unsettable(min(fixed))
        forced = {name: {"__overwrite__": edits[name]} for name in reduced}
        after = _tried(scratch, node, forced) if forced else after
    for name, value in edits.items():
        if not holds(after, name, value):
            raise _unsettable(name)
    return first | forced


def _fill(scratch: RemoteThread, node: str, values: Json, edits: Json) -> None:
    """Copy the whole state or, if some reducer does not take its own value, the edited fields."""
    try:
        scratch.update(values, node)
    except ServerError as error:
        if error.status not in (400, 422, 500):
            raise
        _tried(scratch, node, {name: values[name] for name in edits.keys() & values.keys()})


def _tried(scratch: RemoteThread, node: str, update: Json) -> Json:
    try:
        scratch.update(update, node)
        return dict(scratch.state()["values"] or {})
    except ServerError as error:
        if error.status not in (400, 422, 500):
            raise
        raise Invalid(
            f"The graph did not take the edits, in a rehearsal on its server. {error}",
            field="edits",
        ) from None


def _unsettable(name: str) -> Invalid:
    return Invalid(
        f"{name} cannot be set to this through the thread's server: in a rehearsal there, it came "
        "out as something else.",
        field=f"edits.{name}",
    )


def replies_to_open_calls(values: Json, ending: Ending) -> Json:
    """An update with a reply to each tool call that has none, as models require."""
    given = {reply.call_id: reply for reply in ending.replies}
    for name, talk in values.items():
        answered = set()
        for message in map(as_message, reversed(talk)) if _has_message_objects(talk) else ():
            if message and message.role == "tool":
                answered.add(message.fields.get("tool_call_id"))
            elif message and message.role == "ai":
                replies = [
                    given.get(call["id"]) or GivenReply(call["id"], call["name"], ending.note, True)
                    for call in message.tool_calls
                    if call.get("id") and call["id"] not in answered
                ]
                if replies:
                    return {name: list(map(_tool_message, replies))}
                break
    return {}


def _tool_message(reply: GivenReply) -> Json:
    return {
        "type": "tool",
        "content": reply.text,
        "name": reply.tool,
        "tool_call_id": reply.call_id,
        "status": "error" if reply.failed else "success",
    }
