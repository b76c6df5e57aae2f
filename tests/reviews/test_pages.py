import re

import pytest
from django.urls import reverse
from django.utils.html import strip_tags

from tests.reviews import shapes
from tests.support.reviews import REVIEWER, signed_in
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.conf import QueueConfig
from timetravel.models import Review, Run
from timetravel.reviews.actions import request_preview
from timetravel.reviews.validation import Proposal


def words(reply):
    return " ".join(strip_tags(reply.text).split())


@pytest.mark.slow
def test_the_decided_list_and_each_review_say_what_was_decided_and_by_whom(reviews):
    decided = {
        "Approved": reviews.carry_out(reviews.pause("transfer", "t-1")),
        "Rejected": reviews.carry_out(reviews.pause("transfer", "t-2"), action="reject"),
        "Answered “No”": reviews.decide(reviews.pause("approval", "t-3"), answer=False),
    }
    client = signed_in("viewer")
    listed = words(client.get("/reviews/?view=decided"))
    assert re.findall(r"(t-\d) bank \S+ (.*?) by reviewer-1", listed) == [
        ("t-3", "Answered “No” queued"),
        ("t-2", "Rejected"),
        ("t-1", "Approved"),
    ]
    for verb, run in decided.items():
        shown = words(client.get(run.review.get_absolute_url()))
        assert re.search(rf"{verb} by reviewer-1, [^.]+\. This review no longer waits", shown)
        assert ("Its run: queued" in shown) == (verb == "Answered “No”")


@pytest.mark.slow
def test_every_form_for_a_decision_shows_the_instructions_that_its_receipt_records(
    reviews, configure
):
    policy = QueueConfig(instructions="Ring the **customer** first.", require_reason=True)
    configure(queues={"refunds": policy})
    reviews.load(shapes.SPECS["per_call"])
    calls = [("refund", {"order": order, "amount": 10}) for order in "AB"]
    reviews.app.invoke(shapes.per_call, "t-1", shapes.asking(*calls))
    reviews.sync()
    keys, client = [review.pk for review in reviews.waiting()], signed_in("reviewer")
    for reply in (
        client.get(f"/reviews/{keys[0]}/"),
        client.get(f"/reviews/{keys[0]}/together/"),
        client.post("/reviews/bulk/", {"review": keys, "verdict": "approve"}),
    ):
        assert reply.text.count("Ring the <strong>customer</strong> first.") == 1
        assert "Reason required" in words(reply)


def test_runs_that_were_cut_off_share_one_notice_in_the_queue(reviews):
    runs = [reviews.decide(reviews.pause("transfer", f"t-{number}")) for number in range(3)]
    Run.objects.filter(pk=runs[0].pk).update(status="unknown")
    assert "A run of t-0 was cut off" in words(signed_in("reviewer").get("/reviews/"))
    Run.objects.update(status="unknown")
    page = signed_in("reviewer").get("/reviews/")
    assert words(page).count("cut off") == 1 and "3 runs were cut off" in words(page)
    assert f'href="{runs[0].get_absolute_url()}">Settle the oldest' in page.text


@pytest.mark.parametrize(
    ("graph", "condition", "edits", "warned"),
    [
        ("transfer", "state.amount > 500", {"amount": "9000"}, True),
        ("transfer", "state.amount > 500", {"amount": "300"}, False),
        ("approval", "state.amount > 500", {"amount": "9000"}, True),
        ("approval", "answer == true", {"amount": "300"}, False),
    ],
)
def test_the_preview_says_when_an_edit_takes_two_approvals(
    reviews, configure, graph, condition, edits, warned
):
    configure(queues={"big": QueueConfig(two_approvals_when=condition, require_reason=True)})
    run = request_preview(
        actor=REVIEWER, review=reviews.pause(graph), proposal=Proposal(edits=edits)
    )
    reviews.drain()
    shown = words(signed_in("reviewer").get(reverse("timetravel:preview", args=[run.pk])))
    assert "Runs next" in shown and ("it takes two approvals" in shown) == warned


def test_the_queue_page_and_the_api_have_the_same_lists(reviews):
    decided, waiting = reviews.pause("transfer", "t-1"), reviews.pause("transfer", "t-2")
    reviews.decide(decided)
    client, secret = signed_in("viewer"), create_token(actor=SHELL, name="t", role="viewer")

    def from_api(query):
        return client.get(f"/api/v1/reviews/?{query}", HTTP_AUTHORIZATION=f"Bearer {secret}").json()

    for query, expected in {
        "view=waiting": [waiting.pk],
        "view=decided&queue=-": [decided.pk],
        "view=waiting&queue=other": [],
    }.items():
        rows = re.findall(r'id="review-(\d+)"', client.get(f"/reviews/?{query}").text)
        assert list(map(int, rows)) == [r["id"] for r in from_api(query)["results"]] == expected
    refusal = {"detail": 'status: "late" is not a valid choice.', "field": "status"}
    assert from_api("status=late") == refusal
    assert f'id="review-{waiting.pk}"' in client.get("/reviews/?view=late").text


def test_a_reason_and_a_comment_may_have_any_character(reviews):
    review, client = reviews.pause("transfer"), signed_in("reviewer")
    client.post(f"/reviews/{review.pk}/team/", {"do": "comment", "text": "a\x00b"})
    sent = {"action": "resume", "checkpoint_id": review.checkpoint_id, "reason": " a\x00\r\nb"}
    client.post(review.get_absolute_url(), sent)
    assert (review.comments.get().text, review.decisions.get().reason) == ("a\x00b", " a\x00\nb")


@pytest.mark.parametrize(("queue", "dismissed"), [("", 1), ("-", 1), (" ", 0), ("\x00", 0)])
@pytest.mark.slow
def test_only_the_named_queues_backlog_is_dismissed(reviews, queue, dismissed):
    reviews.pause("transfer")
    Review.objects.update(backlog=True)
    signed_in("reviewer").post(reverse("timetravel:backlog-dismiss"), {"queue": queue})
    assert Review.objects.filter(dismissed=True).count() == dismissed
