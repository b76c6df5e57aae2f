import pytest

from timetravel.formats.questions import expected_answer, headline
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.tasks import Interrupt
from timetravel.formats.tool_calls import ToolDecision


def offered(value, schema=None, node="ask"):
    return [answer for _, answer in expected_answer(Interrupt(value, schema=schema), node).choices]


@pytest.mark.parametrize(
    "value",
    [
        "Go on?",
        "Is this correct?",
        "Wire 9,000.50 to ACME Ltd.?",
        "The order is 3 days late. Do you want to refund it?",
        "Please approve the refund",
        "Approve or reject?",
        "Confirm the transfer.",
        "Approve this payment?\nType: wire",
        {"question": "Send this transfer?", "amount": 5},
        {"type": "approval", "amount": 5},
    ],
)
def test_a_closed_question_offers_yes_and_no(value):
    assert offered(value) == [True, False]


@pytest.mark.parametrize(
    "value",
    [
        "Please tell me your birthdate?",
        "Can you tell me your birthdate?",
        "Could I have your order number?",
        "What is your name?",
        "Which plan should I approve?",
        "Please confirm your e-mail address",
        "Do you want the train or the plane?",
        "Email address?",
        "Age?",
        "¿Cuál es su fecha de nacimiento?",
        {"task": "Review and edit the summary", "summary": "Is it good?"},
        {"field": "birthdate"},
        None,
    ],
)
def test_any_other_question_offers_neither(value):
    assert offered(value) == []


def test_the_schema_outranks_the_wording_which_outranks_the_nodes_name():
    assert offered("Your birthdate?", {"type": "boolean"}) == [True, False]
    assert offered("Go on?", {"type": "string"}) == []
    assert offered({"amount": 5}, node="human_approval") == [True, False]
    assert offered("What is the limit?", node="human_approval") == []


def test_a_question_that_spells_out_its_answers_gets_those_words():
    assert offered("Proceed? (yes/no)") == ["yes", "no"]
    assert offered("Type 'yes' or 'no'") == ["yes", "no"]
    assert offered("Overwrite [y/N]") == ["y", "n"]


def test_a_langchain_js_request_is_answered_in_its_own_spelling():
    config = {"actionName": "refund", "allowedDecisions": ["approve", "edit"], "argsSchema": {}}
    value = {"actionRequests": [{"name": "refund", "args": {"n": 40}}], "reviewConfigs": [config]}
    asked, edit = read_calls(Interrupt(value)), ToolDecision("edit", "refund", {"n": 4})
    assert (headline(value), asked.calls[0].allowed) == ("Allow refund (40)?", ("approve", "edit"))
    action = {"name": "refund", "args": {"n": 4}}
    assert asked.answer([edit]) == {"decisions": [{"type": "edit", "editedAction": action}]}
    assert asked.decisions(asked.answer([edit])) == [edit]
