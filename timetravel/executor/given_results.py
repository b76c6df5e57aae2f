"""What a person gave for unfinished work, as the stand-ins or the ending of a job."""

import json
from itertools import groupby
from typing import Any

from timetravel.formats.rows import Key
from timetravel.formats.tasks import Task
from timetravel.graphs.operation_jobs import Ending, Reply, StandIn

from .position import Position
from .unfinished import Progress, Work, callers_of, finished_inner_calls

_ENDED = "A person ended the run."


def stand_ins(position: Position, results: dict[str, Any]) -> list[StandIn]:
    given = [work for work in position.work if work.id in results]
    found = []
    for (key, path), group in groupby(given, lambda work: (work.key, work.task.path)):
        first, *others = group
        if first.call_id:
            replies = [_given_reply(work, results[work.id]) for work in (first, *others)]
            partial = has_waiting_calls(position, first.task)
            found.append(
                StandIn(key, path, first.node, first.conversation, replies, partial=partial)
            )
        else:
            said = results[first.id]
            parts = {"goto": said.get("goto", ""), "error": said.get("error", "")}
            found.append(StandIn(key, path, first.node, update=said.get("result") or {}, **parts))
    return found


def has_waiting_calls(position: Position, task: Task) -> bool:
    """Such a task runs even when it is given results, so that its other calls can ask."""
    return any(work.waits and work.task is task for work in position.work)


def _given_reply(work: Work, said: dict[str, Any]) -> Reply:
    text = said["error"] if "error" in said else said["result"]
    if work.edited:  # or the model would take it for the result of the call that it made
        arguments = json.dumps(work.args, ensure_ascii=False)
        text = f"A reviewer changed this call to {work.tool} with {arguments}.\n\n{text}"
    return Reply(work.call_id, work.tool, text, failed="error" in said)


def ending(position: Position, results: dict[str, Any]) -> Ending:
    """Each open call is told what is known of it, so that the model does not make it again.

    A subgraph's messages end with the run, so the call that started it is told of its calls.
    """
    replies = []
    inner = [
        (key, f"{_named(call['name'], call['args'])}: This call had already been dealt with.")
        for key, call in finished_inner_calls(position.history)
    ]
    for work in position.work:
        if work.id in results:
            reply = _given_reply(work, results[work.id])
        else:
            took_effect = position.took_effect and work.progress != Progress.NOT_STARTED
            certain = bool(took_effect) and _only_one_started(position)
            text = f"{_ENDED} {_fate(work, position)}"
            reply = Reply(work.call_id, work.tool, text, failed=not certain)
        if work.key.ns and work.call_id:
            fate = reply.text.removeprefix(_ENDED).strip()
            inner.append((work.key, f"{_named(work.tool, work.args)}: {fate}"))
        elif work.call_id:
            replies.append(reply)
    if len(position.standing.heads) == 1:
        return Ending(replies, f"{_ENDED} This call has no result.")
    return _with_inner_calls(position, replies, inner)


def _with_inner_calls(
    position: Position, replies: list[Reply], inner: list[tuple[Key, str]]
) -> Ending:
    """Each caller of a subgraph gets the lines about its own. The rest go in the shared note."""
    note = f"{_ENDED} This call did not finish, but part of its work may have been done."
    told: dict[str, Reply] = {}
    shared = [note]
    for key, line in inner:
        match callers_of(position.history, key):
            case [caller]:
                so_far = told[caller["id"]].text if caller["id"] in told else note
                text = f"{so_far}\n{line}"
                told[caller["id"]] = Reply(caller["id"], caller.get("name", ""), text, failed=True)
            case []:
                shared.append(line)
            case _:
                shared.append(f"By this call or one beside it, {line}")
    return Ending([*told.values(), *replies], "\n".join(shared))


def _named(tool: str, args: Any) -> str:
    """A subagent's caller never saw its calls, and may have several of one tool to tell apart."""
    return f"{tool} with {json.dumps(args, ensure_ascii=False)}"


def _only_one_started(position: Position) -> bool:
    return len([work for work in position.work if work.progress != Progress.NOT_STARTED]) == 1


def _fate(work: Work, position: Position) -> str:
    if work.progress == Progress.NOT_STARTED:
        return "This call was not made."
    if position.took_effect:
        effect = "took effect" if _only_one_started(position) else "may have taken effect"
        return f"This call {effect}, but its result was lost. Do not repeat it."
    if work.progress == Progress.RAISED:
        return "This call raised an error, and may have done part of its work."
    if position.had_no_effect:
        return "This call was cut off, and had no effect."
    return "This call was cut off, and may have taken effect."
