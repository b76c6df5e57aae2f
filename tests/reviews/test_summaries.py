"""What the queue says is being approved, and what it says was decided."""

from decimal import Decimal
from functools import partial

from django.db import connection
from django.test.utils import CaptureQueriesContext
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from tests.audit.retention.support import tables_with
from tests.reviews import shapes
from tests.support import bank
from tests.support.api import Api
from tests.support.pages import hidden_inputs
from tests.support.reviews import signed_in
from tests.threads import agents
from tests.threads.test_pages import words
from timetravel.archive.status import derive_threads
from timetravel.conf import MaskingConfig
from timetravel.formats.excerpts import excerpt_of
from timetravel.models import Attempt, Review, Thread
from timetravel.reviews.actions import decide
from timetravel.reviews.validation import Proposal
from timetravel.threads.tasks import mask_threads_again


def propose(reviews, thread_id, *calls):
    reviews.app.invoke(shapes.batched, thread_id, shapes.asking(*calls))
    reviews.sync()
    return reviews.waiting(thread_id)[0]


def test_an_excerpt_keeps_the_amount_and_owns_up_to_all_that_it_leaves_out():
    many = {f"n{at}": at for at in range(9)} | {"payment": {"amount": "8000.00"}}
    found = excerpt_of(many)
    assert ("payment.amount", "8000.00") in found.parts and found.omission == "and 5 more values"
    long = excerpt_of(
        {"to": ["a@example.com"] * 9, "text": "Please send them all of the sum of 8000000"}
    )
    assert long.parts == [("to", "9 items"), ("text", "Please send them all of the sum of …")]
    assert long.omission == "shortened"
    assert excerpt_of({"amount": 5, "urgent": False}).omission == ""


def test_the_queue_and_the_bulk_page_show_what_is_approved_with_no_query_for_a_row(reviews):
    client = signed_in("reviewer")

    def queue():
        with CaptureQueriesContext(connection) as queries:
            return words(client.get("/reviews/")), len(queries)

    small = reviews.pause("transfer", "t-1", amount=Decimal("100"))
    queue()
    _, asked = queue()
    large = reviews.pause("transfer", "t-2", amount=Decimal("8000"))
    plain = reviews.pause("approval", "t-3", amount=Decimal("77"))
    mail = "mail", {"to": ["a@example.com"], "text": "Hi " * 50, "api_key": "hunter22"}
    propose(reviews, "t-4", ("refund", {"order": "A", "amount": 40}), mail)
    shown, count = queue()
    assert count == asked
    assert "Paused before transfer_funds state amount 100 " in shown and "amount 8000 " in shown
    assert "amount 77" in shown and "Allow mail, refund? refund order A amount 40 mail" in shown
    assert "api_key ********** shortened" in shown and "Middleware" not in shown

    def confirmation(*chosen):
        sent = {"review": [review.pk for review in chosen], "verdict": "approve"}
        return words(client.post("/reviews/bulk/", sent, follow=True))

    assert "state amount 8000 " in confirmation(small, large)
    assert "77" in confirmation(plain)
    mixed = confirmation(small, *reviews.waiting("t-4"))
    assert "Only like reviews" in mixed and "Middleware" not in mixed


def test_a_request_follows_saved_edits_and_masks_and_its_verdict_names_the_edit(reviews, configure):
    client, review = signed_in("viewer"), reviews.pause("transfer", amount=Decimal("100"))
    reviews.carry_out(review, action="save", edits={"amount": "8000"})
    assert "state amount 8000 " in words(client.get("/reviews/"))
    reviews.carry_out(review, edits={"amount": "650"})
    for _ in range(2):
        shown = words(client.get("/reviews/?view=decided"))
        assert "state amount 8000 " in shown and "Approved with edits set amount 650 by" in shown
        derive_threads(Thread.objects.all())
    configure(masking=MaskingConfig(fields=["amount"]))
    for _ in range(2):
        shown = words(client.get("/reviews/?view=decided"))
        assert "8000" not in shown and "650" not in shown
        mask_threads_again()
    assert "state amount **********" in shown


def test_the_decided_list_says_what_became_of_each_tool_call(reviews):
    reviews.load(shapes.SPECS["batched"])
    refund = "refund", {"order": "A", "amount": 40}
    edited = {"name": "refund", "args": {"order": "A", "amount": 4}}
    verdicts = {
        "Approved": [{"type": "approve"}],
        "Rejected queued refund Too much": [{"type": "reject", "message": "Too much"}],
        "Edited and approved queued refund set amount 4": [
            {"type": "edit", "edited_action": edited}
        ],
        "Approved, rejected queued refund approved refund rejected": [
            {"type": "approve"},
            {"type": "reject"},
        ],
    }
    for at, decisions in enumerate(verdicts.values()):
        review = propose(reviews, f"t-{at}", *[refund] * len(decisions))
        reviews.decide(review, answer={"decisions": decisions})
    shown = words(signed_in("viewer").get("/reviews/?view=decided"))
    assert [said for said in verdicts if f"the agent {said} " not in shown] == []


def test_a_breakpoint_before_tools_shows_the_calls_and_names_no_middleware(reviews):
    reviews.source.interrupt_before = nodes = ["HumanInTheLoopMiddleware.after_model"]
    reviews.source.save()
    graph, config = reviews.app.graph(agents.agent()), reviews.app.config("t-1")
    graph.invoke(agents.say("A hotel in Rome"), config, interrupt_before=nodes)
    reviews.sync()
    shown = words(signed_in("viewer").get("/reviews/"))
    assert "Paused before a step of the agent find_hotel city Rome nights 2" in shown
    assert "Middleware" not in shown


def test_an_encrypted_stores_request_is_not_kept_in_clear(reviews, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "0123456789abcdef")
    graph = reviews.app.graph(bank.transfer)
    monkeypatch.setattr(graph.checkpointer, "serde", EncryptedSerializer.from_pycryptodome_aes())
    graph.invoke({"amount": Decimal("5"), "note": "quince"}, reviews.app.config("t-1"))
    reviews.sync()
    assert "note quince" in words(signed_in("viewer").get("/reviews/"))
    assert not tables_with("quince")


def test_only_the_api_names_the_key_that_confirms_a_repeat(reviews):
    review = reviews.pause("transfer")
    Attempt.objects.create(digest=Attempt.digest_of(review))
    sent = {"review": [review.pk], "verdict": "approve", "confirmed": "1", "reason": "Checked"}
    sent[f"at.{review.pk}"] = review.checkpoint_id
    shown = words(signed_in("reviewer").post("/reviews/bulk/", sent, follow=True))
    assert "confirm that. Open the review" in shown and "confirm_repeat" not in shown
    status, reply = Api("reviewer").post(f"reviews/{review.pk}/decision/", {})
    assert (status, reply["field"]) == (409, "confirm_repeat")
    assert "(confirm_repeat)" in reply["detail"] and Review.objects.get().status == "open"


def test_whoever_loses_the_race_for_the_second_approval_is_told_who_won(reviews, queue, people):
    queue(two_approvals_when="true")
    review, loser = reviews.pause("transfer"), signed_in("reviewer")
    approve = partial(decide, review=review, proposal=Proposal())
    approve(actor=people[0])
    sent = hidden_inputs(loser.get(review.get_absolute_url())) | {"action": "second"}
    sent = {name: sent[name] for name in ("approval", "checkpoint_id", "action")}
    approve(actor=people[1])
    shown = words(loser.post(review.get_absolute_url(), sent, follow=True))
    assert "already been decided by reviewer-2" in shown and "approval was changed" not in shown
    (reviews.app.folder / "fail").touch()
    reviews.drain()
    shown = words(loser.post(review.get_absolute_url(), sent, follow=True))
    assert (
        "reviewer-2 gave the second approval before you" in shown
        and "approval was changed" not in shown
    )


def test_the_button_promises_no_resuming_where_a_second_approval_may_be_due(reviews, queue):
    client, asked = signed_in("reviewer"), reviews.pause("approval", "t-2")
    stopped = reviews.pause("transfer")
    queue(two_approvals_when="state.absent > 5")
    shown = words(client.get(stopped.get_absolute_url()))
    assert "Give the first approval" in shown and "and resume" not in shown
    queue(two_approvals_when="answer == true")
    shown = words(client.get(asked.get_absolute_url()))
    assert "Send answer" in shown and "and resume" not in shown
    queue(two_approvals_when="state.amount > 99999")
    reviews.source.hand_over = True
    reviews.source.save()
    reviews.load()  # with no graph, no preview tells what an edit would take
    assert "and resume" not in words(client.get(asked.get_absolute_url()))
