"""What a run noted in the store about the tool calls of a task that makes several.

`graphs/parallel_calls.py` writes the notes. Each names its task by path, and one of its calls.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .channels import CALL_NOTES
from .decoding import decode
from .messages import as_message
from .rows import WriteRow


def result_in(note: dict[str, Any]) -> Any:
    """A result is noted as an update of the messages, so that masks for that field apply to it."""
    update = note.get("result")
    lists = update.values() if isinstance(update, dict) else ()
    return next((result for listed in lists if isinstance(listed, list) for result in listed), None)


def replied_calls(writes: Iterable[WriteRow], path: str) -> set[str]:
    """The IDs of the task's calls that have their reply, though the task has not finished."""
    results = map(result_in, _notes(writes, path))
    return {str(reply.fields.get("tool_call_id")) for reply in map(as_message, results) if reply}


def waiting_calls(writes: Iterable[WriteRow], path: str) -> set[str]:
    """The IDs of the task's calls that stopped at a question whose turn has not come."""
    turns: dict[str, set[int]] = defaultdict(set)  # the numbers of the answers that are a call's
    stops: dict[str, set[int]] = defaultdict(set)  # how many answers it had, each time it asked
    for note in _notes(writes, path):
        if isinstance(note.get("number"), int):
            turns[str(note.get("call"))].add(note["number"])
        if isinstance(note.get("waits_after"), int):
            stops[str(note.get("call"))].add(note["waits_after"])
    waiting: set[str] = set()
    others: set[str] = set()  # some models give several calls one ID
    for name in {*turns, *stops}:
        found = waiting if len(turns[name]) in stops[name] else others
        found.add(name.rpartition(" ")[0])
    return waiting - others


def _notes(writes: Iterable[WriteRow], path: str) -> list[dict[str, Any]]:
    notes = [decode(write.value) for write in writes if write.channel == CALL_NOTES]
    return [note for note in notes if isinstance(note, dict) and note.get("task") == path]
