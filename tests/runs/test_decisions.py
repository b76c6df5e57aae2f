from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from langgraph.types import Command

from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.desks import REVIEWER
from timetravel.audit.events import SHELL
from timetravel.audit.log import details_of, find_entries
from timetravel.errors import Conflict
from timetravel.models import Review, Run
from timetravel.reviews.actions import request_preview
from timetravel.reviews.validation import Proposal
from timetravel.sources.actions import change_source


@on_both_archives
@on_both_stores
def test_a_corrected_transfer_is_sent_and_the_application_sees_it(desk):
    review = desk.pause("transfer", risk_score=0.91)
    edits = {"risk_score": 0.12, "amount": "99.50", "note": "checked", "urgent": False}
    run = desk.carry_out(review, edits=edits, reason="the score was stale")

    assert (run.status, run.error, review.status) == ("succeeded", "", "decided")
    state = desk.app.state("transfer")
    assert (state.next, state.values["outcome"], state.values["note"]) == ((), "sent", "checked")
    assert state.values["log"] == ["assessed", "paid", "notified"]
    assert state.metadata["order_id"] == "ORD-7"
    assert desk.app.payments() == ["Decimal('99.50')"]
    assert desk.thread().status == "done"

    details = details_of(find_entries(event="review.decided").get())
    assert (details["actor"], details["reason"]) == ("reviewer-1", "the score was stale")
    assert details["changes"] == {
        "risk_score": {"before": 0.91, "after": 0.12},
        "amount": {"before": "250.00", "after": "99.50"},
        "note": {"after": "checked"},
    }


@pytest.mark.parametrize("answer", [None, False, {}, "", 0, [1, {"a": None}]])
def test_an_answer_reaches_the_node_exactly(desk, answer):
    assert desk.carry_out(desk.pause("approval"), answer=answer).status == "succeeded"
    assert desk.app.state("approval").values["outcome"] == f"declined: {answer!r}"


def test_a_nodes_second_question_is_a_new_review(desk):
    first = desk.pause("form")
    assert desk.carry_out(first, answer="A", edits={"note": "one"}).status == "succeeded"
    (second,) = desk.waiting()
    assert (second.title, second.number, first.status) == ("Age?", 1, "decided")
    assert desk.carry_out(second, answer="7", edits={"note": "two"}).status == "succeeded"
    assert desk.app.state("form").values["log"] == ["A", "7"]
    assert Review.objects.count() == 2


@on_both_stores
def test_a_question_inside_a_subgraph_takes_an_edit_and_an_answer(desk):
    review = desk.pause("nested")
    assert (review.node, review.ns.partition(":")[0]) == ("confirm", "inner")
    assert desk.carry_out(review, answer=True, edits={"amount": "5"}).status == "succeeded"
    assert desk.app.state("nested").values["amount"] == Decimal(5)
    assert (desk.app.payments(), desk.waiting()) == (["Decimal('5')"], [])


@pytest.mark.parametrize("graph", ["transfer", "approval", "nested"])
def test_saving_edits_keeps_the_same_review_open(desk, graph):
    review = desk.pause(graph)
    before = review.checkpoint_id
    for note in ("one", "two"):
        assert desk.carry_out(review, action="save", edits={"note": note}).status == "succeeded"
    desk.sync()
    assert (list(Review.objects.all()), review.status) == ([review], "open")
    assert review.checkpoint_id != before
    assert desk.app.payments() == []
    answer = {} if graph == "transfer" else {"answer": True}
    assert desk.carry_out(review, **answer).status == "succeeded"
    assert (desk.app.state(graph).values["note"], len(desk.app.payments())) == ("two", 1)


def test_rejecting_ends_the_run_without_the_gated_node(desk):
    assert desk.carry_out(desk.pause("transfer"), action="reject").status == "succeeded"
    assert (desk.app.state("transfer").next, desk.app.payments()) == ((), [])
    assert (desk.thread().status, desk.waiting()) == ("done", [])


def test_parallel_questions_are_answered_in_order(desk):
    desk.pause("signoff")
    runs = [desk.decide(review, answer="ok") for review in desk.waiting()]
    desk.drain()
    assert [Run.objects.get(pk=run.pk).status for run in runs] == ["succeeded"] * 2
    assert desk.app.state("signoff").values["log"] == ["finance? ok", "legal? ok", "signed"]
    assert Review.objects.count() == 2


def test_a_decision_made_before_a_colleagues_edit_is_asked_for_again(desk):
    desk.pause("signoff")
    finance, legal = desk.waiting()
    desk.decide(finance, answer="ok", edits={"amount": "9999"})
    assert desk.carry_out(legal, answer="ok").status == "refused"
    assert desk.waiting() == [legal]
    assert desk.carry_out(legal, answer="fine").status == "succeeded"
    assert desk.app.state("signoff").values["log"] == ["finance? ok", "legal? fine", "signed"]


@on_both_stores
def test_a_decision_on_a_thread_that_the_application_has_resumed_is_refused(desk):
    review = desk.pause("transfer")
    desk.app.invoke("transfer", "t-1", None)
    before = desk.app.rows()
    run = desk.carry_out(review, edits={"amount": "1"})
    assert (run.status, run.started_at) == ("refused", None)
    assert "answered elsewhere" in run.error
    assert (review.status, review.closure) == ("closed", "answered_elsewhere")
    assert (desk.app.rows(), len(desk.app.payments())) == (before, 1)


def test_an_approval_does_not_answer_the_question_that_replaced_its_own(desk):
    review = desk.pause("approval")
    desk.app.start("approval", amount=Decimal(1_000_000))
    assert desk.carry_out(review, answer=True).status == "refused"
    assert (review.closure, desk.app.payments()) == ("superseded", [])
    (new,) = desk.waiting()
    assert new.interrupt.value["amount"].value == "1000000"
    with pytest.raises(Conflict, match="superseded by new input"):
        desk.decide(review, answer=True)


def test_an_edit_that_the_rehearsal_refuses_writes_nothing_and_reopens_the_review(desk):
    desk.pause("signoff")
    finance, legal = desk.waiting()
    desk.carry_out(finance, answer="ok")
    before = desk.app.rows()
    run = desk.carry_out(legal, answer="ok", edits={"log": ["what finance wrote would undo this"]})
    assert (run.status, run.result["field"], legal.status) == ("refused", "edits.log", "open")
    assert desk.app.rows() == before


def test_a_store_that_cannot_be_read_refuses_the_run(desk, tmp_path):
    review = desk.pause("transfer")
    (tmp_path / "store.sqlite").rename(tmp_path / "moved")
    run = desk.carry_out(review)
    assert (run.status, review.status) == ("refused", "open")
    assert "does not exist" in run.error
    assert not (tmp_path / "store.sqlite").exists()


def test_a_source_made_read_only_after_the_decision_is_not_written(desk):
    review, before = desk.pause("transfer"), desk.app.rows()
    run = desk.decide(review)
    change_source(actor=SHELL, source=desk.source, read_only=True)
    desk.drain()
    assert (Run.objects.get(pk=run.pk).status, desk.app.rows()) == ("refused", before)


@pytest.mark.parametrize(("graph", "answer"), [("transfer", {}), ("approval", {"answer": True})])
def test_a_node_that_fails_keeps_its_traceback_and_is_only_retried_on_purpose(desk, graph, answer):
    review = desk.pause(graph)
    (desk.app.folder / "fail").touch()
    run = desk.carry_out(review, edits={"note": "x"}, **answer)
    assert (run.status, run.error) == ("failed", "ConnectionError: the bank is down")
    assert "in pay" in run.traceback
    desk.sync()
    assert (desk.waiting(), review.status, desk.thread().status) == ([review], "failed", "failed")

    (desk.app.folder / "fail").unlink()
    with pytest.raises(Conflict, match="may repeat its effects"):
        desk.decide(review, **answer)
    assert desk.carry_out(review, confirm_repeat=True, **answer).status == "succeeded"
    assert len(desk.app.payments()) == 1


def test_an_answer_that_crashed_its_node_can_be_replaced(desk):
    review = desk.pause("nested")
    assert desk.carry_out(review, answer="crash").status == "failed"
    assert desk.carry_out(review, answer=False, confirm_repeat=True).status == "succeeded"
    assert desk.app.state("nested").values["outcome"] == "declined: False"


def test_breakpoints_passed_with_the_call_hold_on_resuming_when_they_are_configured(desk):
    desk.app.invoke("plain", "t-1", {"note": ""}, interrupt_before=["second", "third"])
    desk.sync()
    assert (desk.waiting(), desk.thread().status) == ([], "running")
    change_source(actor=SHELL, source=desk.source, interrupt_before=["second", "third"])
    assert desk.carry_out(desk.waiting()[0]).status == "succeeded"
    assert [review.title for review in desk.waiting()] == ["Paused before third"]


def test_a_preview_shows_the_result_and_touches_nothing(desk):
    review, before = desk.pause("transfer"), desk.app.rows()
    proposal = Proposal(edits={"log": ["only this"]})
    run = request_preview(actor=REVIEWER, review=review, proposal=proposal)
    desk.drain()
    run.refresh_from_db()
    rehearsal = run.result["rehearsal"]
    assert (rehearsal["edited"], rehearsal["next"]) == ({"log": ["only this"]}, ["transfer_funds"])
    assert (desk.app.rows(), desk.app.payments(), desk.waiting()) == (before, [], [review])


def test_a_question_that_the_application_is_busy_answering_is_not_answered_twice(desk):
    review = desk.pause("approval")
    run = desk.decide(review, answer=True)
    (desk.app.folder / "hang").touch()
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(desk.app.invoke, "approval", "t-1", Command(resume=True))
            wait_for(lambda: desk.app.payments() and "__resume__" in str(desk.app.rows()))
            desk.drain()
            assert Run.objects.get(pk=run.pk).status == "refused"
            with pytest.raises(Conflict, match="already started"):
                desk.decide(review, answer=True)
        finally:
            (desk.app.folder / "hang").unlink()
    desk.sync()
    assert (desk.waiting(), len(desk.app.payments())) == ([], 1)


def test_a_second_question_is_ours_to_answer_after_the_application_answered_the_first(desk):
    desk.app.start("form")
    desk.app.invoke("form", "t-1", Command(resume="A"))
    desk.sync()
    assert desk.carry_out(desk.waiting()[0], answer="7").status == "succeeded"
    assert desk.app.state("form").values["log"] == ["A", "7"]


def test_an_answer_does_not_restart_a_sibling_that_the_application_is_still_running(desk):
    (desk.app.folder / "hang").touch()
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(desk.app.start, "busy")
            (review,) = wait_for(lambda: (desk.sync(), desk.waiting())[1])
            with pytest.raises(Conflict, match="payout was already started"):
                desk.decide(review, answer="yes")
        finally:
            (desk.app.folder / "hang").unlink()
    desk.sync()
    assert desk.carry_out(review, answer="yes").status == "succeeded"
    assert len(desk.app.payments()) == 1
