from decimal import Decimal

import pytest
from django.test import Client

from tests.support.reviews import signed_in
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.safeguards import remember_policies
from timetravel.accounts.tokens import actor_for_token, create_token
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL
from timetravel.conf import QueueConfig
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.values import plain
from timetravel.models import AuditEntry, Graph, Review, Run
from timetravel.reviews import queries
from timetravel.reviews.actions import decide
from timetravel.reviews.checks import policy_problems
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.receipts import receipts_of
from timetravel.reviews.tasks import reroute, tend_queues
from timetravel.reviews.validation import Proposal
from timetravel.reviews.warnings import cautions_of
from timetravel.runs.finish import cancel_run, settle_run

REFUND = ("refund", {"order": "A1", "amount": 900})


def by(actor, review, reason="", **proposal):
    return decide(actor=actor, review=review, proposal=Proposal(**proposal), reason=reason)


def edit(**args):
    action = {"name": "refund", "args": REFUND[1] | args}
    return {"decisions": [{"type": "edit", "edited_action": action}]}


def api(name, maker=SHELL):
    token = create_token(actor=maker, name=name, role="reviewer")
    return Client(headers={"Authorization": f"Bearer {token}"})


def test_a_review_joins_the_first_queue_that_it_matches(reviews, configure):
    queues = {
        "elsewhere": QueueConfig(sources=["shop"]),
        "large": QueueConfig(graphs=["approval"], when="payload.amount > 1000"),
        "risky": QueueConfig(when="state.risk_score > 0.5 and keys.order_id == 'ORD-7'"),
        "gated": QueueConfig(sources=["bank"], nodes=["transfer_funds"]),
    }
    configure(queues=queues)
    found = [
        reviews.pause("approval", "a", amount=Decimal("1000.01"), risk_score=0.9),
        reviews.pause("approval", "b", amount=Decimal("1000.00")),
        reviews.pause("transfer", "c", risk_score=0.9),
        reviews.pause("transfer", "d"),
    ]
    assert [review.queue for review in found] == ["large", "", "risky", "gated"]

    reviews.carry_out(found[3], action="save", edits={"risk_score": 0.7})
    assert found[3].queue == "risky"
    configure(queues={"all": QueueConfig()})
    reroute()
    assert {review.queue for review in Review.objects.all()} == {"all"}


def test_only_a_queues_reviewers_decide_in_it_or_have_it_counted(reviews, queue, people):
    queue(reviewers=["reviewer-1", "token:script"])
    review = reviews.pause("transfer")
    assert [queries.waiting_count(person) for person in people[:2]] == [1, 0]
    namesake = actor_for_token(create_token(actor=SHELL, name="reviewer-1", role="reviewer"))
    for stranger in (people[1], namesake):
        with pytest.raises(Forbidden, match="Only the reviewers of q"):
            by(stranger, review)
    assert (
        api("script").post("/api/v1/reviews/1/decision/", {}, "application/json").status_code == 202
    )


def test_a_question_for_the_end_user_stays_out_of_the_queue(reviews, queue, people):
    queue(nodes=["fill"], for_end_user=True)
    review, client = reviews.pause("form"), api("script")
    assert queries.waiting_count(people[0]) == 0
    assert client.get("/api/v1/reviews/?status=open").json()["results"] == []
    assert len(client.get("/api/v1/reviews/?status=open&queue=q").json()["results"]) == 1
    with pytest.raises(Forbidden, match="meant for the end user"):
        by(SHELL, review, answer="Ada")


def test_a_queue_limits_edits_and_needs_a_reason(reviews, queue, people):
    queue(editable=["note"], require_reason=True)
    review = reviews.pause("transfer")
    with pytest.raises(Invalid, match=r"amount may not be edited in this queue\. Allowed: note"):
        by(people[0], review, "why", edits={"amount": "9", "note": "x"})
    with pytest.raises(Invalid, match="needs a reason"):
        by(people[0], review, " ", edits={"note": "x"})
    assert by(people[0], review, "why", edits={"amount": "250.00", "note": "x"})


@pytest.mark.slow
def test_a_queue_limits_edits_to_a_tools_arguments_and_name(ask, queue, people):
    queue(editable=["args.amount"])
    (review,) = ask("batched", REFUND)
    other_tool = edit()
    other_tool["decisions"][0]["edited_action"] = {"name": "mail", "args": {"to": [], "text": ""}}
    for answer in (edit(order="B2"), edit(express=True), other_tool):
        with pytest.raises(Invalid, match="may not be edited"):
            by(people[0], review, answer=answer)
    assert by(people[0], review, answer=edit(amount=5))


def test_an_edit_cannot_slip_past_the_queue_that_its_values_belong_to(reviews, configure, people):
    large = QueueConfig(
        when="state.amount > 1000", reviewers=["reviewer-2"], two_approvals_when="true"
    )
    configure(queues={"large": large})
    review = reviews.pause("transfer")
    with pytest.raises(Forbidden, match="only the reviewers of large"):
        by(people[0], review, edits={"amount": "5000"})
    assert by(people[1], review, edits={"amount": "5000"}) is None


def test_two_different_people_approve_the_same_thing_before_anything_runs(reviews, queue, people):
    queue(two_approvals_when="state.amount > 100")
    review, edits = reviews.pause("transfer"), {"amount": "240.00"}
    assert by(people[0], review, edits=edits) is None
    with pytest.raises(Conflict, match="must come from somebody else"):
        by(people[0], review, edits=edits)
    assert not Run.objects.exists()
    run = by(people[1], review, edits=edits)
    reviews.drain()
    assert (run.decision.approval.actor_name, reviews.app.payments()) == (
        "reviewer-1",
        ["Decimal('240.00')"],
    )


def test_a_token_is_not_a_second_person(reviews, queue, people):
    queue(two_approvals_when="true")
    review = reviews.pause("transfer")
    admin = actor_for(set_roles(actor=SHELL, name="admin", roles=["admin"]))
    assert by(admin, review) is None
    with pytest.raises(Conflict, match="somebody else"):
        by(actor_for_token(create_token(actor=admin, name="mine", role="reviewer")), review)


def test_a_changed_answer_or_edit_voids_the_first_approval(reviews, queue, people):
    queue(two_approvals_when="true")
    review, (one, two, three) = reviews.pause("approval"), people
    assert by(one, review, answer=True) is None
    assert by(two, review, answer=1) is None
    assert by(one, review, answer=1, edits={"note": "x"}) is None
    assert by(three, review, action="save", edits={"note": "y"})
    reviews.drain()
    assert by(two, review, answer=1, edits={"note": "x"}) is None
    assert AuditEntry.objects.filter(event="review.approval_voided").count() == 3
    assert by(one, review, answer=1, edits={"note": "x"})


@pytest.mark.parametrize(
    ("amount", "proposal", "takes_two"),
    [
        (100, {"answer": {"decisions": [{"type": "approve"}]}}, False),
        (900, {"answer": {"decisions": [{"type": "approve"}]}}, True),
        (900, {"answer": {"decisions": [{"type": "reject"}]}}, False),
        (100, {"answer": edit(amount=501)}, True),
        (900, {"answer": edit(amount=1)}, True),
        ("a lot", {"answer": {"decisions": [{"type": "approve"}]}}, True),
        (100, {"answer": edit(amount=5), "edits": {"structured_response": "x"}}, True),
    ],
)
def test_the_threshold_holds_before_and_after_edits_and_when_in_doubt(
    ask, queue, people, amount, proposal, takes_two
):
    queue(two_approvals_when="args.amount > 500")
    (review,) = ask("batched", ("refund", {"order": "A1", "amount": amount}))
    assert (by(people[0], review, **proposal) is None) == takes_two


def test_the_api_has_no_run_until_the_second_approval_and_repeats_its_first_reply(reviews, queue):
    queue(two_approvals_when="true")
    reviews.pause("approval")
    admin = actor_for(set_roles(actor=SHELL, name="admin", roles=["admin"]))
    first, second = api("one"), api("two", admin)

    def post(client, key):
        body, headers = {"answer": True}, {"Idempotency-Key": key}
        reply = client.post(
            "/api/v1/reviews/1/decision/", body, "application/json", headers=headers
        )
        return reply.status_code, reply.json().get("run")

    assert [post(first, "a"), post(first, "a"), post(first, "b")] == [(202, None)] * 2 + [
        (409, None)
    ]
    assert second.get("/api/v1/reviews/1/").json()["first_approval"]["by"] == "one"
    assert [post(second, "a"), post(first, "a")] == [(202, {"id": 1}), (202, None)]


def test_a_change_of_policy_is_recorded_once_and_a_misspelt_name_is_reported(reviews, queue):
    remember_policies(serving=True)
    queue(nodes=["transfer_fund"], graphs=["transfer"], reviewers=["nobody"])
    remember_policies(serving=True)
    remember_policies(serving=True)
    assert AuditEntry.objects.filter(event="policies.changed").count() == 1
    assert list(policy_problems(list(Graph.objects.all()))) == [
        "queues.q names the node 'transfer_fund', and there is none of that name.",
        "queues.q names the user 'nobody', and there is none of that name.",
    ]


def test_a_batch_must_satisfy_the_queue_of_each_of_its_calls(ask, configure, people):
    refunds = QueueConfig(nodes=["tools"], when="tool == 'refund'")
    mail = QueueConfig(when="tool == 'mail'", reviewers=["reviewer-2"], two_approvals_when="true")
    configure(queues={"refunds": refunds, "mail": mail})
    (review,) = ask("batched", REFUND, ("mail", {"to": [], "text": "hi"}))
    answer = {"decisions": [{"type": "approve"}] * 2}
    assert review.queues == ["mail", "refunds"]
    with pytest.raises(Forbidden, match="Only the reviewers of mail"):
        by(people[0], review, answer=answer)
    assert by(people[1], review, answer=answer) is None


def test_a_default_never_approves_a_call_that_belongs_elsewhere(ask, queue, let_pass):
    queue(when="tool == 'mail'", default_after=1, default="approve")
    (review,) = ask("batched", REFUND, ("mail", {"to": [], "text": "hi"}))
    let_pass(2)
    tend_queues()
    assert "belong to another queue" in review.comments.get().text


def test_a_call_that_is_edited_in_the_messages_shows_as_such_and_passes_no_policy(
    ask, reviews, configure, queue, people
):
    (review,) = ask("batched", REFUND)
    messages, approve = plain(ReviewContext(review).state.values["messages"]), [{"type": "approve"}]
    messages[-1]["tool_calls"][0]["args"]["amount"] = 7777
    reviews.carry_out(review, action="save", edits={"messages": messages})
    assert "Approving runs those" in cautions_of(ReviewContext(review))[1]
    queue()
    with pytest.raises(Invalid, match="would differ from those in the question"):
        by(people[0], review, answer={"decisions": approve})
    configure(queues={})
    reviews.carry_out(review, answer={"decisions": approve})
    (call,) = receipts_of(reviews.thread())[-1].calls
    assert (call.proposed["amount"], call.executed["amount"]) == (900, 7777)
    assert reviews.app.payments() == ["t-1 'refund' 'A1' 7777.0 False"]


def test_a_parallel_question_is_no_way_round_a_queue(reviews, queue, people):
    queue(nodes=["finance"], editable=["note"], two_approvals_when="state.note == 'large'")
    reviews.pause("signoff", note="small")
    finance, legal = reviews.waiting()
    with pytest.raises(Invalid, match="A question in q rests on the same state"):
        by(people[0], legal, action="save", edits={"amount": "77000"})
    reviews.carry_out(legal, action="save", edits={"note": "large"})
    finance.refresh_from_db()
    assert "edited after this was asked (note)" in cautions_of(ReviewContext(finance))[0]
    assert by(people[0], legal, answer="ok") is None


def test_only_a_queues_reviewers_cancel_or_settle_its_runs(reviews, queue, people):
    queue(reviewers=["reviewer-1"])
    run = by(people[0], reviews.pause("transfer"))
    with pytest.raises(Forbidden, match="Only the reviewers"):
        cancel_run(actor=people[1], run=run)
    with pytest.raises(Forbidden, match="Only the reviewers"):
        settle_run(actor=people[1], run=run, took_effect=False, reason="checked")
    cancel_run(actor=people[0], run=run)


def test_a_first_approval_lapses_with_its_approvers_right_to_decide(reviews, queue, people):
    queue(two_approvals_when="true")
    review = reviews.pause("transfer")
    by(people[0], review)
    queue(two_approvals_when="true", reviewers=["reviewer-2", "reviewer-3"])
    assert by(people[1], review) is None
    assert "reviewer-2 approved, 1 of 2" in signed_in("viewer").get("/reviews/").text
    set_roles(actor=SHELL, name="reviewer-2", roles=["viewer"])
    assert "1 of 2" not in signed_in("viewer").get("/reviews/").text
    assert by(people[2], review) is None
