"""What a run noted in the store about the tool calls of a task that makes several.

`graphs/parallel_calls.py` writes the notes. Each names its task by path, and one of its calls.
"""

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
    notes = [decode(write.value) for write in writes if write.channel == CALL_NOTES]
    results = [result_in(n) for n in notes if isinstance(n, dict) and n.get("task") == path]
    return {str(reply.fields.get("tool_call_id")) for reply in map(as_message, results) if reply}
