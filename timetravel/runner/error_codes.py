"""The errors that decisions and live actions share, by code, and how each of the two words them.

A check raises its error in the words for a decision. A live action words it afresh from the
error's `code` and `params`.
"""

from collections.abc import Mapping
from typing import Literal

from timetravel.errors import Conflict, Invalid, TimetravelError

Code = Literal[
    "moved", "edit_refused", "cannot_edit", "overwritten", "overtaken", "out_of_order", "idle"
]
Wording = Mapping[str, str]

_CANNOT_EDIT = "The state cannot be edited here, as {cause}: "
_OVERWRITTEN = (
    "The edit is refused: {node} has already written {name} in this step, and that write would be "
    "applied over it. "
)
_OUT_OF_ORDER = "A new checkpoint sorts before its parent, so the thread still looks paused. "
_CLOCK = "correct this machine's clock, and check what the run did."

FOR_DECISIONS: Wording = {
    "moved": "The thread has moved on since it was reviewed: reload it and decide again.",
    "edit_refused": "The edit is refused: {cause}.",
    "cannot_edit": _CANNOT_EDIT + "decide without edits.",
    "overwritten": _OVERWRITTEN + "Edit it at a later pause.",
    "overtaken": "The application moved the thread first, so the decision had no effect.",
    "out_of_order": f"{_OUT_OF_ORDER}Do not decide again: {_CLOCK}",
    "idle": "The run did not pass the breakpoint, and no node ran.",
    # A warning, so no error has this code.
    "stopped_early": "The run stopped before any node ran: the pause still stands.",
}
FOR_LIVE_ACTIONS: Wording = {
    **FOR_DECISIONS,
    "moved": "The thread has moved on since it was previewed: look at it again.",
    "cannot_edit": _CANNOT_EDIT + "roll back to an earlier step, and edit the state there.",
    "overwritten": _OVERWRITTEN + "Roll back to this step with the edit instead.",
    "overtaken": "The application moved the thread first, so this had no effect.",
    "out_of_order": f"{_OUT_OF_ORDER}Do not try again: {_CLOCK}",
    "idle": "The run ended, though no node ran.",
    "stopped_early": "The run stopped before any node ran: the thread is as it was.",
}


def invalid(code: Code, *, field: str = "", **params: object) -> Invalid:
    return Invalid(FOR_DECISIONS[code].format(**params), field=field, code=code, params=params)


def conflict(code: Code) -> Conflict:
    return Conflict(FOR_DECISIONS[code], code=code)


def worded(error: TimetravelError, wording: Wording) -> str:
    return wording[error.code].format(**error.params) if error.code in wording else str(error)
