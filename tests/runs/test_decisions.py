from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from langgraph.types import Command

from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER
from timetravel.audit.events import SHELL
from timetravel.audit.log import details_of, find_entries
from timetravel.errors import Conflict, Unconfirmed
from timetravel.models import Review, Run
from timetravel.reviews.actions import request_preview
from timetravel.reviews.validation import Proposal
from timetravel.sources.actions import change_source


@on_both_archives
@on_both_stores
def test_a_corrected_transfer_is_sent_and_the_application_sees_it(reviews):
    review = reviews.pause("transfer", risk_score=0.91)
    edits = {"risk_score": 0.12, "amount": "99.50", "note": "checked", "urgent": False}
    run = reviews.carry_out(review, edits=edits, reason="the score was stale")

    assert (run.status, run.error, review.status) == ("succeeded", "", "decided")
    state = reviews.app.state("transfer")
    assert (state.next, state.values["outcome"], state.values["note"]) == ((), "sent", "checked")
    assert state.values["log"] == ["assessed", "paid", "notified"]
    assert state.metadata["order_id"] == "ORD-7"
    assert reviews.app.payments() == ["Decimal('99.50')"]
    assert reviews.thread().status == "done"

    details = details_of(find_entries(event="review.decided").get())
    assert (details["actor"], details["reason"]) == ("reviewer-1", "the score was stale")
    assert details["changes"] == {
        "risk_score": {"before": 0.91, "after": 0.12},
        "amount": {"before": "250.00", "after": "99.50"},
        "note": {"after": "checked"},
    }


@pytest.mark.parametrize("answer", [None, False, {}, "", 0, [1, {"a": None}]])
def test_an_answer_reaches_the_node_exactly(reviews, answer):
    assert reviews.carry_out(reviews.pause("approval"), answer=answer).status == "succeeded"
    assert reviews.app.state("approval").values["outcome"] == f"declined: {answer!r}"


def test_a_nodes_second_question_is_a_new_review(reviews):
    first = reviews.pause("form")
    assert reviews.carry_out(first, answer="A", edits={"note": "one"}).status == "succeeded"
    (second,) = reviews.waiting()
    assert (second.title, second.number, first.status) == ("Age?", 1, "decided")
    assert reviews.carry_out(second, answer="7", edits={"note": "two"}).status == "succeeded"
    assert reviews.app.state("form").values["log"] == ["A", "7"]
    assert Review.objects.count() == 2


@on_both_stores
def test_a_question_inside_a_subgraph_takes_an_edit_and_an_answer(reviews):
    review = reviews.pause("nested")
    assert (review.node, review.ns.partition(":")[0]) == ("confirm", "inner")
    assert reviews.carry_out(review, answer=True, edits={"amount": "5"}).status == "succeeded"
    assert reviews.app.state("nested").values["amount"] == Decimal(5)
    assert (reviews.app.payments(), reviews.waiting()) == (["Decimal('5')"], [])


@pytest.mark.parametrize("graph", ["transfer", "approval", "nested"])
def test_saving_edits_keeps_the_same_review_open(reviews, graph):
    review = reviews.pause(graph)
    before = review.checkpoint_id
    for note in ("one", "two"):
        assert reviews.carry_out(review, action="save", edits={"note": note}).status == "succeeded"
    reviews.sync()
    assert (list(Review.objects.all()), review.status) == ([review], "open")
    assert review.checkpoint_id != before
    assert reviews.app.payments() == []
    answer = {} if graph == "transfer" else {"answer": True}
    assert reviews.carry_out(review, **answer).status == "succeeded"
    assert (reviews.app.state(graph).values["note"], len(reviews.app.payments())) == ("two", 1)


def test_rejecting_ends_the_run_without_the_gated_node(reviews):
    assert reviews.carry_out(reviews.pause("transfer"), action="reject").status == "succeeded"
    assert (reviews.app.state("transfer").next, reviews.app.payments()) == ((), [])
    assert (reviews.thread().status, reviews.waiting()) == ("done", [])


def test_parallel_questions_are_answered_in_order(reviews):
    reviews.pause("signoff")
    runs = [reviews.decide(review, answer="ok") for review in reviews.waiting()]
    reviews.drain()
    assert [Run.objects.get(pk=run.pk).status for run in runs] == ["succeeded"] * 2
    assert reviews.app.state("signoff").values["log"] == ["finance? ok", "legal? ok", "signed"]
    assert Review.objects.count() == 2


def test_a_decision_made_before_a_colleagues_edit_is_asked_for_again(reviews):
    reviews.pause("signoff")
    finance, legal = reviews.waiting()
    reviews.decide(finance, answer="ok", edits={"amount": "9999"})
    assert reviews.carry_out(legal, answer="ok").status == "refused"
    assert reviews.waiting() == [legal]
    assert reviews.carry_out(legal, answer="fine").status == "succeeded"
    assert reviews.app.state("signoff").values["log"] == ["finance? ok", "legal? fine", "signed"]


@on_both_stores
def test_a_decision_on_a_thread_that_the_application_has_resumed_is_refused(reviews):
    review = reviews.pause("transfer")
    reviews.app.invoke("transfer", "t-1", None)
    before = reviews.app.rows()
    run = reviews.carry_out(review, edits={"amount": "1"})
    assert (run.status, run.started_at) == ("refused", None)
    assert "answered elsewhere" in run.error
    assert (review.status, review.closure) == ("closed", "answered_elsewhere")
    assert (reviews.app.rows(), len(reviews.app.payments())) == (before, 1)


def test_an_approval_does_not_answer_the_question_that_replaced_its_own(reviews):
    review = reviews.pause("approval")
    reviews.app.start("approval", amount=Decimal(1_000_000))
    assert reviews.carry_out(review, answer=True).status == "refused"
    assert (review.closure, reviews.app.payments()) == ("superseded", [])
    (new,) = reviews.waiting()
    assert new.interrupt.value["amount"].value == "1000000"
    with pytest.raises(Conflict, match="superseded by new input"):
        reviews.decide(review, answer=True)


def test_an_edit_that_the_rehearsal_refuses_writes_nothing_and_reopens_the_review(reviews):
    reviews.pause("signoff")
    finance, legal = reviews.waiting()
    reviews.carry_out(finance, answer="ok")
    before = reviews.app.rows()
    run = reviews.carry_out(
        legal, answer="ok", edits={"log": ["what finance wrote would undo this"]}
    )
    assert (run.status, run.result["field"], legal.status) == ("refused", "edits.log", "open")
    assert reviews.app.rows() == before


def test_a_store_that_cannot_be_read_refuses_the_run(reviews, tmp_path):
    review = reviews.pause("transfer")
    (tmp_path / "store.sqlite").rename(tmp_path / "moved")
    run = reviews.carry_out(review)
    assert (run.status, review.status) == ("refused", "open")
    assert "does not exist" in run.error
    assert not (tmp_path / "store.sqlite").exists()


def test_a_source_made_read_only_after_the_decision_is_not_written(reviews):
    review, before = reviews.pause("transfer"), reviews.app.rows()
    run = reviews.decide(review)
    change_source(actor=SHELL, source=reviews.source, read_only=True)
    reviews.drain()
    assert (Run.objects.get(pk=run.pk).status, reviews.app.rows()) == ("refused", before)


@pytest.mark.parametrize(("graph", "answer"), [("transfer", {}), ("approval", {"answer": True})])
def test_a_node_that_fails_keeps_its_traceback_and_is_only_retried_on_purpose(
    reviews, graph, answer
):
    review = reviews.pause(graph)
    (reviews.app.folder / "fail").touch()
    run = reviews.carry_out(review, edits={"note": "x"}, **answer)
    assert (run.status, run.error) == ("failed", "ConnectionError: the bank is down")
    assert "in pay" in run.traceback
    reviews.sync()
    assert (reviews.waiting(), review.status, reviews.thread().status) == (
        [review],
        "failed",
        "failed",
    )

    (reviews.app.folder / "fail").unlink()
    with pytest.raises(Unconfirmed, match=r"may repeat its effects: confirm that\.$"):
        reviews.decide(review, **answer)
    assert reviews.carry_out(review, confirm_repeat=True, **answer).status == "succeeded"
    assert len(reviews.app.payments()) == 1


def test_an_answer_that_crashed_its_node_can_be_replaced(reviews):
    review = reviews.pause("nested")
    assert reviews.carry_out(review, answer="crash").status == "failed"
    assert reviews.carry_out(review, answer=False, confirm_repeat=True).status == "succeeded"
    assert reviews.app.state("nested").values["outcome"] == "declined: False"


def test_breakpoints_passed_with_the_call_hold_on_resuming_when_they_are_configured(reviews):
    reviews.app.invoke("plain", "t-1", {"note": ""}, interrupt_before=["second", "third"])
    reviews.sync()
    assert (reviews.waiting(), reviews.thread().status) == ([], "running")
    change_source(actor=SHELL, source=reviews.source, interrupt_before=["second", "third"])
    assert reviews.carry_out(reviews.waiting()[0]).status == "succeeded"
    assert [review.title for review in reviews.waiting()] == ["Paused before third"]


def test_a_preview_shows_the_result_and_touches_nothing(reviews):
    review, before = reviews.pause("transfer"), reviews.app.rows()
    proposal = Proposal(edits={"log": ["only this"]})
    run = request_preview(actor=REVIEWER, review=review, proposal=proposal)
    reviews.drain()
    run.refresh_from_db()
    rehearsal = run.result["rehearsal"]
    assert (rehearsal["edited"], rehearsal["next"]) == ({"log": ["only this"]}, ["transfer_funds"])
    assert (reviews.app.rows(), reviews.app.payments(), reviews.waiting()) == (before, [], [review])


def test_a_question_that_the_application_is_busy_answering_is_not_answered_twice(reviews):
    review = reviews.pause("approval")
    run = reviews.decide(review, answer=True)
    (reviews.app.folder / "hang").touch()
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(reviews.app.invoke, "approval", "t-1", Command(resume=True))
            wait_for(lambda: reviews.app.payments() and "__resume__" in str(reviews.app.rows()))
            reviews.drain()
            assert Run.objects.get(pk=run.pk).status == "refused"
            with pytest.raises(Conflict, match="already started"):
                reviews.decide(review, answer=True)
        finally:
            (reviews.app.folder / "hang").unlink()
    reviews.sync()
    assert (reviews.waiting(), len(reviews.app.payments())) == ([], 1)


def test_a_second_question_is_ours_to_answer_after_the_application_answered_the_first(reviews):
    reviews.app.start("form")
    reviews.app.invoke("form", "t-1", Command(resume="A"))
    reviews.sync()
    assert reviews.carry_out(reviews.waiting()[0], answer="7").status == "succeeded"
    assert reviews.app.state("form").values["log"] == ["A", "7"]


def test_an_answer_does_not_restart_a_sibling_that_the_application_is_still_running(reviews):
    (reviews.app.folder / "hang").touch()
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(reviews.app.start, "busy")
            (review,) = wait_for(lambda: (reviews.sync(), reviews.waiting())[1])
            with pytest.raises(Conflict, match="payout was already started"):
                reviews.decide(review, answer="yes")
        finally:
            (reviews.app.folder / "hang").unlink()
    reviews.sync()
    assert reviews.carry_out(review, answer="yes").status == "succeeded"
    assert len(reviews.app.payments()) == 1
