"""A receipt says what became of each call, in every attempt."""

import pytest
from django.test import Client
from django.utils.html import strip_tags

from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.reviews.receipts import receipts_of

pytestmark = pytest.mark.slow


def fate(mishap, number=-1):
    (call,) = receipts_of(mishap.reviews.thread())[number].calls
    return [*call.earlier, call.outcome], call.executed and call.executed["amount"]


def page_of(run):
    return " ".join(signed_in("viewer").get(run.get_absolute_url(), follow=True).text.split())


@pytest.mark.parametrize("name", ["batched", "per_call", "deep", "deep_alone"])
def test_a_call_is_said_to_be_executed_only_once_it_has_returned(mishap, name):
    run = mishap.start(name).raises()
    assert fate(mishap) == (["raised"], None)
    assert "Executed" not in page_of(run)
    mishap.is_killed(lambda: mishap.ask("retry"))
    assert fate(mishap) == (["raised", "cut_off"], None)
    mishap.settle(took_effect=False)
    mishap.recover("retry")
    assert fate(mishap) == (["raised", "no_effect", "executed"], 150)
    assert "Executed" in page_of(run) and "In an earlier attempt it raised" in page_of(run)


@pytest.mark.parametrize("name", ["batched", "per_call", "deep", "deep_alone"])
def test_a_result_given_by_hand_is_shown_as_such(mishap, name):
    run = mishap.start(name).is_killed()
    assert "wire" in page_of(run) and "Middleware" not in page_of(run)
    mishap.settle(took_effect=True)
    mishap.recover("result", mishap.receipt())
    assert fate(mishap) == (["took_effect", "by_hand"], None)
    (call,) = receipts_of(mishap.reviews.thread())[0].calls
    assert (call.result, call.result_by_hand) == ("Ref 77", True)
    assert "Executed" not in page_of(run) and "result given by hand" in page_of(run)


@pytest.mark.parametrize("name", ["batched", "deep"])
def test_a_later_turn_does_not_make_a_call_that_raised_look_executed(mishap, name):
    mishap.start(name).raises()
    if name == "batched":  # deepagents answers open calls by itself
        mishap.recover("end")
    mishap.owner.invoke({"messages": [("user", "And now?")]})
    mishap.reviews.sync()
    assert (fate(mishap), mishap.review.status) == ((["raised"], None), "decided")


def test_a_call_that_returned_before_the_cancel_is_executed(mishap):
    mishap.start("batched").is_cancelled()
    assert fate(mishap) == (["executed"], 150)


def test_rejecting_does_not_hide_an_earlier_attempt(mishap):
    mishap.start("per_call").is_killed(took_effect=False)
    mishap.reviews.carry_out(mishap.review, answer={"type": "reject"}, confirm_repeat=True)
    assert [fate(mishap, 0), fate(mishap, 1)] == [
        (["no_effect"], None),
        (["no_effect", "not_run"], None),
    ]


def test_ending_at_a_breakpoint_shows_the_attempt_and_the_edit_before_it(mishap):
    mishap.start("gated")
    mishap.reviews.carry_out(mishap.review, action="save", edits={"amount": 15})
    mishap.raises()
    page = page_of(mishap.reviews.carry_out(mishap.review, action="reject"))
    assert "without running" not in page and "an earlier attempt had started pay" in page
    history = receipts_of(mishap.reviews.thread())[-1].history
    assert [(entry.did, entry.status, entry.edits) for entry in history] == [
        ("saved edits", "succeeded", {"amount": 15}),
        ("approved it", "failed", {}),
        ("rejected it", "succeeded", {}),
    ]


def test_the_api_lists_it_recovers_it_and_masks_what_was_given(mishap):
    token = create_token(actor=SHELL, name="script", role="admin")
    api = Client(headers={"Authorization": f"Bearer {token}"})
    mishap.start("batched").raises()
    (review,) = api.get("/api/v1/reviews/?status=needs_attention").json()["results"]
    path = f"/api/v1/threads/{review['thread']}"
    left = api.get(f"{path}/unfinished/").json()
    (work,) = left["work"]
    assert (review["status"], left["review"], left["refusal"]) == ("stuck", review["id"], None)
    assert (work["tool"], work["args"]["amount"], work["progress"]) == ("wire", 150, "raised")

    def post(**body):
        body = {"action": "result", "reason": "paid by phone", "seen": left["seen"]} | body
        return api.post(f"{path}/recover/", body, "application/json")

    for results in ({}, {"nope": {"result": "x"}}, {work["id"]: {}}, {work["id"]: {"result": ""}}):
        assert post(results=results).status_code == 400
    given = {work["id"]: {"result": "Paid with postgresql://bank:planted-secret@db/x"}}
    assert post(results=given, seen="stale").status_code == 409
    assert post(results=given).status_code == 202
    mishap.reviews.drain()
    assert api.get("/api/v1/reviews/?status=needs_attention").json()["results"] == []
    admin = signed_in("admin")
    urls = ["reviews/1/receipts/", "threads/1/operations/", "audit/"]
    shown = [api.get(f"/api/v1/{url}").text for url in urls]
    shown += [admin.get(url).text for url in ("/runs/1/", "/operations/2/", "/audit/")]
    assert all("Paid with" in text and "planted-secret" not in text for text in shown)
    assert "given its result by hand" in admin.post("/threads/1/evidence/report/").text


@pytest.mark.parametrize(
    ("action", "told"),
    [("result", "gave a result by hand"), ("end", "ended the run"), ("retry", "tried again")],
)
def test_a_plain_nodes_outcome_says_how_it_was_brought_to_an_end(mishap, action, told):
    run = mishap.start("question").raises()
    mishap.recover(action, mishap.receipt() if action == "result" else None)
    outcome = strip_tags(page_of(run).partition("<dt>Outcome</dt>")[2].partition("<dt>By</dt>")[0])
    assert "pay raised an error" in outcome and f"Then reviewer-1 {told} succeeded" in outcome
    assert ("Ref 77" in outcome) == (action == "result")
