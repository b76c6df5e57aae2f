"""Signs that a thread belongs to an Agent Server or Aegra, and timetravel's own threads on one."""

from .channels import RUN_TAG, is_from_server
from .history import History
from .rows import Key

_SCRATCH = "74696d65-7472-4"  # "timetr", and the version of a random UUID


def was_run_by_server(history: History, head: Key) -> bool:
    """Whether an Agent Server made the last run that led here, not counting timetravel's own.

    So a thread is free again once its application has left the server and run it by itself.
    """
    for outline in history.ancestry(head):
        if is_from_server(outline.metadata):
            return True
        if outline.origin in ("input", "loop") and RUN_TAG not in outline.metadata:
            break
    return False


def scratch_id(digits: str) -> str:
    """The ID of a claim or a scratch thread, from 18 hexadecimal digits or more."""
    return f"{_SCRATCH}{digits[:3]}-8{digits[3:6]}-{digits[6:18]}"


def is_scratch(thread_id: str) -> bool:
    """Whether timetravel made this thread on a server for a moment. Sync leaves those out."""
    return thread_id.startswith(_SCRATCH)
