"""A bad answer never uses up a review, and a good one keeps its types."""

import json

import pytest

from tests.reviews import agents, shapes
from tests.support.apps import on_both_stores
from tests.support.reviews import signed_in
from timetravel.errors import Invalid
from timetravel.formats.tool_calls import ToolDecision
from timetravel.formats.values import plain
from timetravel.models import Decision
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.warnings import cautions_of

ARGS = {"account": "A-1", "cents": 900}
CALLS = [("credit", ARGS), ("mail", {"to": ["a"], "text": "Paid"})]
DELEGATED = {"description": json.dumps(CALLS), "subagent_type": "clerk"}


def pause(reviews, name):
    tool = {"manager": "delegate", "deep": "task"}.get(name)
    calls = [(tool, DELEGATED)] if tool else CALLS[: 1 if name == "stopped" else 2]
    reviews.load(agents.spec(name))
    reviews.app.invoke(getattr(agents, name), "t-1", shapes.asking(*calls))
    reviews.sync()
    return reviews.waiting()[0]


def edit(review, name="credit", **changes):
    args = {key: value for key, value in (ARGS | changes).items() if value is not ...}
    return ReviewContext(review).calls.answer([ToolDecision("edit", name, args)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batched", "per_call", "inbox", "manager", "deep"])
def test_arguments_that_the_tool_would_refuse_leave_the_review_open(reviews, name):
    review = pause(reviews, name)
    before = reviews.app.rows(), reviews.app.payments()
    for changes, cause in [
        ({"cents": 2.5}, "2.5 is not of type 'integer'"),
        ({"cents": "many"}, "is not of type 'integer'"),
        ({"cents": ...}, "'cents' is a required property"),
        ({"cent": 2}, "'cent'"),
    ]:
        with pytest.raises(Invalid, match=cause):
            reviews.decide(review, answer=edit(review, **changes))
    run = reviews.carry_out(review, answer=edit(review, account="B-2"))
    assert (run.status, run.result["field"], review.status) == ("refused", "answer", "open")
    assert "no such account" in run.error
    assert (reviews.app.rows(), reviews.app.payments()) == before
    assert reviews.carry_out(review, answer=edit(review, cents=250)).status == "succeeded"
    assert "t-1 'credit' 'A-1' 250" in reviews.app.payments()


def test_an_edit_cannot_name_a_tool_that_the_agent_lacks(reviews):
    review = pause(reviews, "batched")
    with pytest.raises(Invalid, match=r"no tool named 'debit' here\. There are: credit, mail"):
        reviews.decide(review, answer=edit(review, "debit"))
    with pytest.raises(Invalid, match="do not fit the tool mail"):
        reviews.decide(review, answer=edit(review, "mail"))


def test_a_call_that_is_edited_in_the_messages_is_checked_too(reviews):
    review = pause(reviews, "batched")
    messages = plain(ReviewContext(review).state.values["messages"])
    args = messages[-1]["tool_calls"][0]["args"]
    args["cents"] = 2.5
    with pytest.raises(Invalid, match="do not fit the tool credit: at cents"):
        reviews.decide(review, action="save", edits={"messages": messages})
    args |= {"cents": 2, "account": "B-2"}
    run = reviews.carry_out(review, action="save", edits={"messages": messages})
    assert (run.status, run.result["field"]) == ("refused", "edits.messages")


def test_the_page_and_its_preview_name_the_argument(reviews):
    review, client = pause(reviews, "batched"), signed_in("reviewer")
    form = {"checkpoint_id": review.checkpoint_id, "call.0": "edit", "call.0.args.cents": "2.5"}
    preview = client.post(f"{review.get_absolute_url()}preview/", form)
    page = client.post(review.get_absolute_url(), form | {"action": "resume"})
    assert all(b"at cents, 2.5 is not of type" in reply.content for reply in (preview, page))
    assert (page.status_code, Decision.objects.count()) == (400, 0)


@on_both_stores
def test_a_nul_is_refused_only_where_the_store_cannot_hold_it(reviews):
    review = reviews.pause("form")
    if reviews.app.is_postgres:
        with pytest.raises(Invalid, match="NUL character"):
            reviews.decide(review, answer={"note": ["con\0rmed"]})
    answer = "confirmed" if reviews.app.is_postgres else "con\0rmed"
    assert reviews.carry_out(review, answer=answer).status == "succeeded"


@pytest.mark.parametrize("kind", ["approve", "edit", "as text"])
def test_agent_inbox_arguments_keep_their_types(reviews, kind):
    reviews.load(agents.spec("typed_inbox"))
    review = reviews.pause(agents.typed_inbox)
    asked, amount = ReviewContext(review).calls, "5.50" if kind == "edit" else "40.10"
    args = asked.calls[0].args | {"amount": amount}
    answer = asked.answer([ToolDecision("edit" if kind == "edit" else "approve", "pay", args)])
    if kind == "as text":
        answer[0]["args"]["args"] = args | {"express": "false", "to": '["a"]', "cap": "null"}
    assert reviews.carry_out(review, answer=answer).status == "succeeded"
    assert reviews.app.payments() == [
        f"t-1 {{'amount': Decimal('{amount}'), 'express': False, 'to': ['a'], 'cap': None}}"
    ]


def test_a_camel_case_request_is_edited_on_the_page_in_its_own_spelling(reviews):
    reviews.load(agents.spec("camel"))
    review = reviews.pause(agents.camel)
    with pytest.raises(Invalid, match="'editedAction' is a required property"):
        action = {"name": "pay", "args": {"n": 2}}
        reviews.decide(review, answer={"decisions": [{"type": "edit", "edited_action": action}]})
    form = {"checkpoint_id": review.checkpoint_id, "call.0": "edit", "call.0.args.n": "2"}
    signed_in("reviewer").post(review.get_absolute_url(), form | {"action": "resume"})
    reviews.drain()
    decision = {"type": "edit", "editedAction": action}
    assert reviews.app.payments() == [f"t-1 {{'decisions': [{decision}]}}"]


def test_a_tool_nodes_questions_are_reviewed_one_after_another_with_no_caution(ask, reviews):
    titles, waiting = [], ask("trips")
    while waiting:
        (review,) = waiting
        assert cautions_of(ReviewContext(review)) == []
        assert reviews.carry_out(review, answer=review.title).status == "succeeded"
        titles, waiting = [*titles, review.title], reviews.waiting()
    replies = reviews.app.state(shapes.trips).values["messages"][-2:]
    assert titles == [reply.text for reply in replies] == ["Book Oslo?", "Book Rome?"]
    assert reviews.thread().status == "done"
