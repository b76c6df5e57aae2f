"""The server keeps corrections, whatever a browser sends."""

import pytest

from tests.support.reviews import REVIEWER, signed_in
from timetravel.formats.tool_calls import ToolDecision
from timetravel.models import Approval, Decision
from timetravel.reviews.actions import decide
from timetravel.reviews.bulk import BulkItem, decide_alike
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.validation import Proposal
from timetravel.runs.finish import cancel_run

MAIL = {"to": ["a"], "text": "Hi", "api_key": "sk-planted"}


def post(review, **fields):
    form = {"checkpoint_id": review.checkpoint_id, "action": "resume"} | fields
    return signed_in("reviewer").post(review.get_absolute_url(), form)


def answer(review, *decisions):
    return ReviewContext(review).calls.answer(list(decisions))


@pytest.mark.parametrize(
    "typed",
    [
        {"call.0": "approve", "call.0.args.amount": "15"},
        {"call.0": "approve", "call.0.args.amount": "fifteen"},
        {"call.0": "reject", "call.0.args.amount": "15"},
        {"call.0": "approve", "call.0.why": "Too much"},
        {"call.0": "approve", "call.0.response": "Done by phone"},
        {"call.0": "approve", "call.0.args.amount": "15", "discard": "on"},
    ],
)
def test_what_was_typed_under_another_verdict_stops_the_decision(ask, typed):
    (review,) = ask("batched", ("refund", {"order": "A1", "amount": 150}))
    reply = post(review, **typed)
    assert b"This would leave out" in reply.content
    assert (reply.status_code, Decision.objects.count()) == (400, 0)


@pytest.mark.slow
def test_a_form_that_started_from_a_voided_approval_is_not_sent(ask, queue, people):
    queue(two_approvals_when="true")
    (review,) = ask("batched", ("refund", {"order": "A1", "amount": 9000}))
    for person, amount in zip(people, (6000, 5000), strict=False):
        edit = ToolDecision("edit", "refund", {"order": "A1", "amount": amount})
        decide(actor=person, review=review, proposal=Proposal(answer=answer(review, edit)))
    voided, standing = Approval.objects.order_by("pk")
    for action in ("resume", "second"):
        assert post(review, approval=voided.pk, action=action).status_code == 409
    assert list(Approval.objects.filter(voided=False)) == [standing]


def test_a_masked_correction_outlives_the_second_approvers_own_edit(ask, queue, people):
    queue(two_approvals_when="true")
    (review,) = ask("batched", ("mail", MAIL))
    edit = ToolDecision("edit", "mail", MAIL | {"api_key": "sk-corrected"})
    decide(actor=people[0], review=review, proposal=Proposal(answer=answer(review, edit)))
    assert b"sk-corrected" not in signed_in("reviewer").get(review.get_absolute_url()).content
    post(review, approval=Approval.objects.get().pk, **{"call.0.args.text": "Hello"})
    (decision,) = Approval.objects.get(voided=False).answer["decisions"]
    assert decision["edited_action"]["args"] == edit.args | {"text": "Hello"}


def test_a_first_approvers_rejection_of_one_call_is_not_undone_unseen(ask, queue, people):
    queue(two_approvals_when="true")
    (review,) = ask("batched", *[("refund", {"order": "A1", "amount": 9})] * 2)
    mixed = answer(review, ToolDecision("reject"), ToolDecision("approve"))
    decide(actor=people[0], review=review, proposal=Proposal(answer=mixed))
    reply = post(review, approval=Approval.objects.get().pk, **{"call.0": "approve"})
    assert b"the earlier rejection of refund" in reply.content
    assert not Approval.objects.get().voided


@pytest.mark.slow
def test_a_correction_whose_run_did_not_go_through_is_the_next_reviewers_start(
    ask, reviews, people
):
    (review,) = ask("batched", ("refund", {"order": "A1", "amount": 150}))
    edit = ToolDecision("edit", "refund", {"order": "A1", "amount": 15})
    cancel_run(actor=REVIEWER, run=reviews.decide(review, answer=answer(review, edit)))
    review.refresh_from_db()
    (result,) = decide_alike(
        actor=people[1], items=[BulkItem(review)], choice="approve", reason="Ok"
    )
    assert "with changes" in result.error
    assert post(review, **{"call.0": "approve"}).status_code == 409
    assert b'value="15"' in signed_in("reviewer").get(review.get_absolute_url()).content
    assert post(review, attempt=Decision.objects.get().pk).status_code == 302
    reviews.drain()
    assert reviews.app.payments() == ["t-1 'refund' 'A1' 15.0 False"]
