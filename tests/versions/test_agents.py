"""Tool calls and prebuilt agents, on each version."""

import pytest

from tests.versions.agents import asking_for
from tests.versions.harness import AGENTS, on
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.values import plain

WITH_LANGCHAIN = ("1.0", "1.1", "1.2", "newest")


def paying(to, *call_id):
    return ["confirm_and_wire", {"to": to}, *call_id]


def answer_each(old):
    """Gives each question an answer that names it, until none waits."""
    while waiting := old.waiting():
        old.succeed(waiting[0], answer=f"yes to {waiting[0].title}")


@pytest.mark.parametrize("call_id", [(), ("the same",)])
def test_each_call_of_one_task_gets_its_own_answer_and_is_made_once(old, call_id):
    calls = [paying(to, *call_id) for to in "ABC"]
    old.pause(f"{AGENTS}:one_task", asking_for(calls))
    answer_each(old)
    values, paid = old.app.result()
    expected = [f"{to} yes to Pay {to}?" for to in "ABC"]
    assert (sorted(paid), [text for _, text in values["messages"][2:]]) == (expected, expected)


def test_the_prebuilt_agents_calls_are_answered_and_the_application_goes_on(old):
    old.pause(f"{AGENTS}:react", asking_for([paying("A"), paying("B")], [paying("C")]))
    for _ in "AB":
        old.succeed(answer="yes")
    old.app.answer("theirs")
    values, paid = old.app.result()
    assert (sorted(paid), values["messages"][-1]) == (
        ["A yes", "B yes", "C theirs"],
        ["ai", "Done."],
    )


@on(*WITH_LANGCHAIN)
def test_the_review_middleware_runs_an_edited_call_and_not_a_rejected_one(old):
    calls = [["wire", {"amount": 1}], ["wire", {"amount": 2}]]
    old.pause(f"{AGENTS}:reviewed", asking_for(calls))
    edit = {"type": "edit", "edited_action": {"name": "wire", "args": {"amount": 5}}}
    old.succeed(answer={"decisions": [edit, {"type": "reject", "message": "No."}]})
    values, paid = old.app.result()
    assert (paid, values["messages"][-1]) == (["wired 5"], ["ai", "Done."])


def test_edited_arguments_are_checked_without_jsonschema(old):
    old.load(old.spec(f"{AGENTS}:gated", name="gated_graph"))
    calls = [["wire", {"amount": 1}], ["untyped", {"amount": 1}]]
    old.pause(f"{AGENTS}:gated_graph", asking_for(calls))
    rows, thread = old.app.rows(), old.thread()

    def edited(position, args):
        messages = plain(ArchivedHistory(thread).state(thread.head).values["messages"])
        messages[-1]["tool_calls"][position]["args"] = args
        return {"messages": messages}

    for position, args, reason in [
        (0, {"amount": 2.5}, "at amount, Input should be a valid integer"),
        (0, {"amount": "2"}, "at amount, Input should be a valid integer"),
        (0, {"amount": True}, "at amount, Input should be a valid integer"),
        (0, {"amount": 2, "amont": 3}, "no argument named 'amont'"),
        (0, {}, "'amount' is a required property"),
        (0, {"amount": 2, "address": {}}, "at address.city, Field required"),
        (1, {"amount": 2}, "they cannot be checked"),
    ]:
        run = old.carry_out(old.waiting()[0], edits=edited(position, args))
        assert (run.status, reason in run.error) == ("refused", True), run.error
    assert old.app.rows() == rows
    old.succeed(edits=edited(0, {"amount": 2, "address": {"city": "Oslo"}}))
    assert old.app.result()[1] == ["wired 2"]
