"""What cannot be done to a thread that a server runs, with the reasons. No request is made here."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.formats.messages import is_conversation
from timetravel.formats.served import was_run_by_server
from timetravel.formats.values import types_in
from timetravel.models import Operation, Source, Thread

Action = Operation.Action

NO_SAVING = (
    "Edits cannot be saved by themselves on this thread's server, which would drop the pause or "
    "route the run anew. Send them together with the decision."
)
NO_SUBGRAPH_EDITS = (
    "This thread's server can edit only the outermost graph's state, and this pause is inside a "
    "subgraph. Put the change into the answer, if the question allows for that."
)
NO_ARGUMENT_EDITS = "This thread's server cannot change the argument of a task that was sent."
KEEPS_ITS_ANSWER = (
    "The server keeps the answer that the failed step was given, and would use that in place of a "
    "different one. Try the step again as it was answered, or end the run."
)
_NO_ACTION = {
    Action.EDIT: "This thread's server cannot edit a state without dropping its pause or routing "
    "the run anew. Edit it while deciding a review.",
    Action.ROLLBACK: "This thread's server can go back to a step only by running it again at once, "
    "past any review. Fork from here to try that.",
    Action.ADOPT: "This thread's server takes a state only as JSON and through its reducers, so it "
    "cannot be given an experiment's state as it is.",
    Action.RESULT: "This thread's server cannot take a result in place of one task. Try the step "
    "again, or end the run.",
}
# How JSON shows a Decimal, a UUID, and a date or time.
_RENDERED = re.compile(
    r"-?\d+\.\d+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}-\d\d-\d\d(T.*)?"
)
_CLASS_KEYWORDS = frozenset({"$ref", "format", "uniqueItems", "prefixItems"})


def why_behind_its_server(thread: Thread, history: ArchivedHistory | None = None) -> str:
    """Why the thread's store may not be written to although timetravel could, or an empty string.

    A write would leave the server's status and runs wrong, and a node would run with no user.
    """
    source = thread.source
    if source.server_url or not thread.head:
        return ""
    if not (source.owner or was_run_by_server(history or ArchivedHistory(thread), thread.head)):
        return ""
    way = "with --server URL, or in its settings on the Sources page"
    return (
        f"This thread is run by {source.owner or 'an Agent Server'}, and is never changed behind "
        f"that server's back. An admin can give the source {source} the server's address: {way}."
    )


def why_no_action(source: Source, action: str) -> str:
    """Why the source's server cannot do a live action safely, or an empty string."""
    if not source.server_url or action in (Action.RETRY, Action.CONTINUE, Action.END):
        return ""
    return _NO_ACTION.get(Action(action), "This thread's server cannot do that.")


def why_no_resume(tools: list[str], is_safe: Callable[[str], bool], question: Any) -> str:
    """Why a task that calls these tools may not be resumed by a server, or an empty string.

    The server makes every call again, and gives the answer to whichever asks first. That is
    harmless if only one call is not safe, unless the question shows that another one asked.
    """
    unsafe = [name for name in tools if not is_safe(name)]
    named = {part for part in _parts(question) if isinstance(part, str) and part in tools}
    if not unsafe or (len(unsafe) == 1 and (not named or unsafe[0] in named)):
        return ""
    return (
        f"One task makes {len(tools)} tool calls here ({', '.join(tools)}). The server would make "
        "them all again, also any that has finished, and an answer could reach the wrong one. "
        "Reject and end the run, or resume it from the application. If all but one are to tools "
        "that have no effect and ask nothing, an engineer can list those in safe_tools under "
        "[experiments]."
    )


def why_no_edit(source: Source, name: str, value: Any, schema: Any) -> str:
    """Why a field would change its type if it were set through the server, or an empty string.

    An edit travels as JSON, and the server hands it to the nodes as it is. `value` is the present
    one. Where that was read as JSON too, the field's schema and the look of the value must do.
    """
    if not source.server_url or is_conversation(value):
        return ""
    if source.capabilities.lossless and value:
        has_class = any(kind != "int" for _, kind in types_in(value))
    elif not schema and isinstance(value, dict):
        has_class = True
    else:
        parts = [part for part in _parts(schema) if isinstance(part, dict)]
        declared = any(_CLASS_KEYWORDS & part.keys() or _is_decimal(part) for part in parts)
        loose = not schema or any(part.get("type") == "object" or not part for part in parts)
        texts = [part for part in _parts(value) if isinstance(part, str)] if loose else []
        has_class = declared or any(map(_RENDERED.fullmatch, texts))
    if not has_class:
        return ""
    return (
        f"{name} cannot be edited through this thread's server. It may hold a Decimal, a date, a "
        "model or the like, which the graph would get back as plain JSON."
    )


def _is_decimal(schema: dict[str, Any]) -> bool:
    members = schema.get("anyOf") or ()
    return {"number", "string"} <= {str(m.get("type")) for m in members if isinstance(m, dict)}


def _parts(value: Any) -> Iterator[Any]:
    yield value
    for part in value.values() if isinstance(value, dict) else value if type(value) is list else ():
        yield from _parts(part)
