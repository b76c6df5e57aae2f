from timetravel.experiments.suites.results import drift_between
from timetravel.formats.trace import Trace


def asking(call_id, amount):
    """As HumanInTheLoopMiddleware asks in its `per_call` mode."""
    call = {"type": "tool_call", "id": call_id, "name": "refund", "args": {"amount": amount}}
    question = {"tool_call_id": call_id, "name": "refund", "args": {"amount": amount}}
    return Trace(ending="question", questions=[question], values={"pending": call})


def test_a_calls_id_is_no_drift_outside_a_message_either():
    assert drift_between(asking("call_a", 10), asking("call_b", 10), [], []).parts == []
    changed = drift_between(asking("call_a", 10), asking("call_b", 11), [], [])
    assert changed.parts == ["how it ends", "pending"]
