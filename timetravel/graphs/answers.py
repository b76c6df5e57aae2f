"""A decision's answer, checked against the loaded graph before anything is written."""

import copy
from typing import Any

from timetravel.errors import Invalid
from timetravel.formats.arguments import NUL_ANSWER, edits_in_answer
from timetravel.formats.calls import Calls, Producer, read_calls
from timetravel.formats.validation import brings_nul
from timetravel.formats.values import plain

from .editing import blame
from .forms import equal, members, shown
from .loading import Graph
from .merging import merge, require_fitted
from .pauses import Paused
from .reading import Reader
from .tools import require_fitting


def checked_answer(scratch: Reader, paused: Paused) -> Any:
    """The answer to send. Raises if the store cannot hold it, or a tool cannot take it."""
    question, answer = paused.question, copy.deepcopy(paused.job.answer)
    if question is None:
        return answer
    if _on_postgres(scratch.root, paused) and brings_nul(answer, plain(question.interrupt.value)):
        raise Invalid(NUL_ANSWER, field="answer")
    asked = read_calls(question.interrupt)
    require_fitting(scratch.root, paused, list(edits_in_answer(asked, answer)), "answer")
    if asked and asked.producer == Producer.INBOX:
        loaded = scratch.saver.serde.loads_typed(question.stored)
        value = loaded[question.position].value if isinstance(loaded, list) else None
        _restore_arguments(asked, answer, value if isinstance(value, list) else [value])
    return answer


def _on_postgres(graph: Graph, paused: Paused) -> bool:
    """A mirrored thread's rows do not show it, but its application's own saver does."""
    row, saver = paused.history.row(paused.key), graph.checkpointer
    kinds = type(getattr(saver, "wrapped", saver)).__mro__
    return bool(row and row.body.codec == "jsonb") or any(
        kind.__module__.startswith("langgraph.checkpoint.postgres") for kind in kinds
    )


def _restore_arguments(asked: Calls, answer: Any, requests: list[Any]) -> None:
    """An Agent Inbox node acts on the arguments in the answer, so a Decimal must stay one."""
    actions = [(members(request) or {}).get("action_request") for request in requests]
    originals = [(members(action) or {}).get("args") for action in actions]
    for call, action in asked.actions(answer):
        for original in originals:
            if equal(shown(original), call.args):
                with blame("answer"):
                    action["args"] = merge(action["args"], original, call.name)
                    require_fitted(action["args"])
                break
