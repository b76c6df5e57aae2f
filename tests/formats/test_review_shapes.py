import pytest

from timetravel.formats import review_shapes
from timetravel.formats.questions import expected_answer, headline
from timetravel.formats.review_shapes import ReviewShape, edits_in_answer, read_calls
from timetravel.formats.tasks import Interrupt
from timetravel.formats.tool_calls import KINDS, Call, EditedCall, ToolDecision
from timetravel.formats.validation import schema_errors

CALL = {"name": "refund", "args": {"n": 40}}
FLAGS = dict.fromkeys(["allow_accept", "allow_edit", "allow_ignore", "allow_respond"], True)
QUESTIONS = {
    "BatchedMiddleware": {
        "action_requests": [CALL],
        "review_configs": [{"action_name": "refund", "allowed_decisions": list(KINDS)}],
    },
    "JavaScriptMiddleware": {
        "actionRequests": [CALL],
        "reviewConfigs": [{"actionName": "refund", "allowedDecisions": list(KINDS)}],
    },
    "PerCallMiddleware": {"type": "tool_approval", **CALL},
    "AgentInbox": [{"action_request": {"action": "refund", "args": {"n": 40}}, "config": FLAGS}],
}


@pytest.mark.parametrize("shape", review_shapes.SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_shape_allows_and_reads_back_the_answers_that_it_builds(shape, kind):
    asked = read_calls(Interrupt(QUESTIONS[shape.__name__]))
    args, message = {"n": 4 if kind == "edit" else 40}, "Done" if kind == "respond" else ""
    answer = asked.answer([decision := ToolDecision(kind, "refund", args, message)])
    assert (type(asked), asked.calls) == (shape, [Call("refund", {"n": 40}, KINDS)])
    assert not schema_errors(asked.answer_schema(None), answer)
    assert asked.decisions(answer) == [decision]


class Gate(ReviewShape):
    @classmethod
    def read(cls, value, schema):
        return [Call(value["gate"], value["with"], KINDS)] if "gate" in value else None

    def answer(self, decisions):
        return {"do": decisions[0].kind}

    def answer_schema(self, declared):
        return {"required": ["do"]}

    def read_decision(self, call, item):
        return ToolDecision(item["do"], call.name, item.get("with", call.args))


def test_a_new_shape_takes_one_class(monkeypatch):
    monkeypatch.setattr(review_shapes, "SHAPES", (*review_shapes.SHAPES, Gate))
    question = Interrupt({"gate": "refund", "with": {"n": 40}})
    assert headline(question.value) == "Allow refund (40)?"
    assert expected_answer(question).choices == [
        ("Approve", {"do": "approve"}),
        ("Reject", {"do": "reject"}),
    ]
    edits = edits_in_answer(read_calls(question), {"do": "edit", "with": {"n": 4}})
    assert list(edits) == [EditedCall("refund", {"n": 4}, {"n": 40})]
