import pytest
from django.test import Client
from langgraph.types import Command

from tests.reviews import shapes
from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.formats.values import MASK, plain
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.receipts import receipts_of
from timetravel.reviews.warnings import cautions_of

REFUND = ("refund", {"order": "A1", "amount": 10})
MAIL = ("mail", {"to": ["a@x.example"], "text": "hi", "api_key": "sk-planted-secret"})


def edit(name, args):
    return {"type": "edit", "edited_action": {"name": name, "args": args}}


@pytest.fixture
def api(archive):
    token = create_token(actor=SHELL, name="script", role="reviewer")
    return Client(headers={"Authorization": f"Bearer {token}"})


@pytest.mark.parametrize("graph", ["batched", "per_call"])
def test_a_receipt_shows_what_ran_though_the_message_keeps_what_was_proposed(ask, reviews, graph):
    (review,) = ask(graph, REFUND)
    answer = edit("refund", {"order": "A1", "amount": 5})
    answer = {"decisions": [answer]} if graph == "batched" else answer
    run = reviews.carry_out(review, answer=answer, reason="half")
    (receipt,) = receipts_of(reviews.thread())
    (call,) = receipt.calls
    assert (
        reviews.app.state(getattr(shapes, graph))
        .values["messages"][1]
        .tool_calls[0]["args"]["amount"]
        == 10
    )
    assert (call.proposed["amount"], call.verdict, call.executed["amount"]) == (10, "edited", 5)
    assert call.result.endswith("Refunded 5.0")
    assert (receipt.decided_by.reason, "tools" in receipt.ran, receipt.stored_answer) == (
        "half",
        True,
        answer,
    )
    timeline = signed_in("viewer").get(reviews.thread().get_absolute_url()).text
    assert f'href="{run.get_absolute_url()}"' in timeline and "reviewer-1 answered" in timeline


def test_an_answer_that_was_replaced_after_a_crash_is_not_shown_as_stored(reviews):
    review = reviews.pause("approval")
    reviews.carry_out(review, answer="crash", edits={"note": "x"})
    assert receipts_of(reviews.thread())[0].stored_answer == "crash"
    reviews.carry_out(review, answer=True, confirm_repeat=True)
    first, second = receipts_of(reviews.thread())
    assert (first.status, first.stored, first.edits) == ("failed", False, {"note": {"after": "x"}})
    assert (first.confirmed, second.confirmed, second.ran) == (False, True, ["confirm", "receipt"])


@pytest.mark.parametrize("edits", [{}, {"note": "x"}], ids=["as it is", "edited"])
def test_a_parallel_node_that_had_finished_is_not_said_to_have_run(reviews, edits):
    reviews.pause("signoff")
    finance, legal = reviews.waiting()
    reviews.carry_out(finance, answer="yes")
    reviews.carry_out(legal, answer="yes", edits=edits)
    assert receipts_of(reviews.thread())[-1].ran == ["legal", "sign"]
    reviews.carry_out(reviews.pause("busy", "t-2"), answer="yes", edits=edits)
    assert receipts_of(reviews.thread("t-2"))[0].ran == ["survey"]


@pytest.mark.slow
def test_a_masked_argument_is_never_shown_and_reaches_the_tool_whole(ask, reviews, api):
    (review,) = ask("batched", MAIL)
    shown = api.get("/api/v1/reviews/1/").json()["value"]["action_requests"][0]["args"]
    assert shown["api_key"] == MASK
    for changed, status in (({"copy": MASK}, 400), ({"text": "hello"}, 202)):
        body = {"answer": {"decisions": [edit("mail", shown | changed)]}}
        reply = api.post("/api/v1/reviews/1/decision/", body, "application/json")
        assert reply.status_code == status
    reviews.drain()
    assert reviews.app.payments() == ["t-1 'mail' ['a@x.example'] 'hello' 'sk-planted-secret'"]
    pages = [
        signed_in("reviewer").get(url)
        for url in ("/reviews/1/", "/runs/1/", "/reviews/?view=decided")
    ]
    replies = [api.get(f"/api/v1/{url}") for url in ("reviews/", "reviews/1/receipts/", "runs/1/")]
    assert [reply.status_code for reply in pages + replies] == [200] * 6
    assert not any("planted" in reply.text for reply in pages + replies)
    assert "planted" not in review.title


@pytest.mark.parametrize(
    ("graph", "answer"),
    [
        ("batched", [{"type": "accept"}]),
        ("batched", {"decisions": [{"type": "approve"}]}),
        ("batched", {"decisions": [{"type": "approve"}, {"type": "reject"}]}),
        ("batched", {"decisions": [{"type": "respond"}, {"type": "approve"}]}),
        ("batched", {"decisions": [{"type": "edit"}, {"type": "approve"}]}),
        ("per_call", edit("refund", {"order": "A1", "amount": "ten"})),
        ("per_call", edit("mail", MAIL[1])),
        ("per_call", {"decisions": [{"type": "approve"}]}),
        ("inbox", [{"type": "ignore", "args": None}]),
        ("inbox", [{"type": "response", "args": {}}]),
        ("inbox", [{"type": "edit", "args": {"amount": 5}}]),
        ("inbox", [{"type": "accept", "args": {"action": "refund", "args": {"amount": "99"}}}]),
        ("inbox", [{"type": "accept"}] * 2),
    ],
)
def test_the_api_refuses_an_answer_that_its_producer_could_not_take(ask, api, graph, answer):
    review = ask(graph, REFUND, MAIL)[0]
    reply = api.post(
        f"/api/v1/reviews/{review.pk}/decision/", {"answer": answer}, "application/json"
    )
    assert (reply.status_code, reply.json()["field"]) == (400, "answer")


def test_an_action_that_was_rejected_before_is_pointed_out(ask, reviews):
    (review,) = ask("batched", REFUND)
    assert cautions_of(ReviewContext(review)) == []
    reviews.carry_out(review, answer={"decisions": [{"type": "reject"}]}, reason="a duplicate")
    (again,) = ask("batched", ("refund", {"order": "A1", "amount": 11}), REFUND)
    assert cautions_of(ReviewContext(again)) == [
        "reviewer-1 already rejected refund with these arguments in this thread. "
        "Their reason: a duplicate"
    ]


def test_a_rejection_made_in_the_application_is_pointed_out_too(ask, reviews):
    ask("batched", REFUND)
    reviews.app.invoke(shapes.batched, "t-1", Command(resume={"decisions": [{"type": "reject"}]}))
    (again,) = ask("batched", REFUND)
    assert cautions_of(ReviewContext(again)) == [
        "refund was already rejected with these arguments in this thread."
    ]


def test_a_breakpoint_that_was_rejected_before_is_pointed_out(reviews):
    reviews.carry_out(reviews.pause("transfer"), action="reject")
    assert cautions_of(ReviewContext(reviews.pause("transfer"))) == [
        "reviewer-1 already rejected this in this thread."
    ]


def test_a_receipt_says_when_the_tool_refused_its_arguments(ask, reviews):
    (review,) = ask("batched", ("refund", {"order": "A1", "amount": "lots"}))
    reviews.carry_out(review, answer={"decisions": [{"type": "approve"}]})
    assert (receipts_of(reviews.thread())[0].calls[0].failed, reviews.app.payments()) == (True, [])


def test_a_receipt_follows_a_call_that_the_same_decision_edited_in_the_messages(ask, reviews):
    (review,) = ask("batched", REFUND)
    messages = plain(ReviewContext(review).state.values["messages"])
    messages[-1]["tool_calls"][0]["args"]["amount"] = 77
    reviews.carry_out(
        review, answer={"decisions": [{"type": "approve"}]}, edits={"messages": messages}
    )
    (receipt,) = receipts_of(reviews.thread())
    assert (receipt.stored, receipt.calls[0].executed["amount"]) == (True, 77)
