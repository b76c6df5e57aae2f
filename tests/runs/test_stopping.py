"""Runs that are cancelled, time out, or lose their process or their lease."""

import datetime as dt
import os
import signal

import pytest
from django.db import IntegrityError
from django.utils import timezone

from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER, signed_in
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.audit.events import SHELL
from timetravel.errors import Conflict, Invalid
from timetravel.models import AuditEntry, Run
from timetravel.models.monitoring import FeedEntry
from timetravel.reviews.receipts import receipts_of
from timetravel.runner.protocol.messages import StopRequest, SuspendRequest
from timetravel.runs import queue
from timetravel.runs.finish import cancel_run, settle_run, sweep
from timetravel.runs.kinds import perform
from timetravel.sources.actions import attach, remove_source
from timetravel.threads.findings import findings_of


def hanging_run(reviews, graph="transfer", **proposal):
    """A run that has paid, and is still inside the node."""
    review = reviews.pause(graph)
    (reviews.app.folder / "hang").touch()
    run = reviews.decide(review, **proposal)
    finished = reviews.drain_in_background()
    pid = reviews.app.folder / "pid"
    wait_for(lambda: pid.exists() and pid.read_text())
    return review, run, finished


def status(run):
    run.refresh_from_db()
    return run.status


def expire(run):
    Run.objects.filter(pk=run.pk).update(lease_until=timezone.now() - dt.timedelta(seconds=1))


def kill_child(reviews):
    os.kill(int((reviews.app.folder / "pid").read_text()), signal.SIGKILL)
    (reviews.app.folder / "hang").unlink()


def test_cancelling_a_queued_run_reopens_its_review(reviews):
    review = reviews.pause("transfer")
    run = reviews.decide(review)
    cancel_run(actor=REVIEWER, run=run)
    reviews.drain()
    assert (status(run), reviews.waiting(), reviews.app.payments()) == ("cancelled", [review], [])
    with pytest.raises(Conflict, match="already ended"):
        cancel_run(actor=REVIEWER, run=run)


def test_a_cancelled_run_finishes_its_node_and_stops_before_the_next(reviews, monkeypatch):
    sent, child = [], reviews.host.child()
    send = child.send
    monkeypatch.setattr(child, "send", lambda message: (send(message), sent.append(message)))
    _, run, finished = hanging_run(reviews)
    cancel_run(actor=REVIEWER, run=run)
    wait_for(lambda: StopRequest() in sent)
    (reviews.app.folder / "hang").unlink()
    finished()
    assert status(run) == "cancelled"
    assert (reviews.app.state("transfer").next, reviews.waiting()) == (("notify",), [])


def test_a_node_that_outlasts_the_timeout_is_killed_and_its_run_is_unknown(reviews, configure):
    configure(run_timeout=3, stop_grace=0.1)
    _, run, finished = hanging_run(reviews)
    finished()
    assert status(run) == "unknown"
    assert "more than 3 seconds" in run.error
    with pytest.raises(ProcessLookupError):
        os.kill(int((reviews.app.folder / "pid").read_text()), 0)


@pytest.mark.slow
def test_a_long_node_is_shown_as_overdue_and_left_to_finish(reviews, configure):
    configure(stop_grace=0.01)
    _, run, finished = hanging_run(reviews)
    configure(overdue_after=1e-9)
    reviewer = signed_in("reviewer")
    assert "This run is overdue" in reviewer.get(run.get_absolute_url()).text
    assert "is overdue" in reviewer.get("/reviews/").text
    (reviews.app.folder / "hang").unlink()
    finished()
    assert status(run) == "succeeded"


def suspended_run(reviews, monkeypatch):
    """A run that has paid, and whose worker was then stopped."""
    sent, child = [], reviews.host.child()
    send = child.send
    monkeypatch.setattr(child, "send", lambda message: (send(message), sent.append(message)))
    review = reviews.pause("transfer")
    (reviews.app.folder / "hang").touch()
    run = reviews.decide(review)
    arguments = reviews.specs["transfer"], reviews.host, reviews.stopping
    monkeypatch.setattr(
        reviews, "drain", lambda: perform(queue.take_next_run(reviews.specs), *arguments)
    )
    finished = reviews.drain_in_background()
    wait_for(reviews.app.payments)
    reviews.stopping.set()
    wait_for(lambda: SuspendRequest() in sent)
    (reviews.app.folder / "hang").unlink()
    finished()
    monkeypatch.undo()
    reviews.stopping.clear()
    assert (status(run), reviews.app.state("transfer").next) == ("queued", ("notify",))
    return run


@on_both_archives
def test_a_suspended_run_is_one_run_with_one_outcome(reviews, monkeypatch):
    run = suspended_run(reviews, monkeypatch)
    queue.take_next_run(reviews.specs)  # by a worker that dies before it goes on
    expire(run)
    sweep()
    reviews.drain()
    assert (status(run), len(reviews.app.payments())) == ("succeeded", 1)
    assert receipts_of(reviews.thread())[0].ran == ["transfer_funds", "notify"]
    events = AuditEntry.objects.filter(run_key=run.pk).order_by("seq")
    assert [entry.event.removeprefix("run.") for entry in events] == [
        *("review.decided", "started", "suspended", "continued", "ended")
    ]
    assert FeedEntry.objects.count() == 1


def test_a_suspended_run_leaves_a_thread_that_its_application_has_moved(reviews, monkeypatch):
    run = suspended_run(reviews, monkeypatch)
    reviews.app.invoke("transfer", "t-1", None)
    reviews.drain()
    assert (status(run), "did not go on" in run.error) == ("cancelled", True)
    assert reviews.app.state("transfer").values["log"] == ["assessed", "paid", "notified"]


def test_cancelling_a_suspended_run_returns_its_thread_to_the_queue(reviews, monkeypatch):
    run = suspended_run(reviews, monkeypatch)
    cancel_run(actor=REVIEWER, run=run)
    assert (status(run), run.review.needs_attention) == ("cancelled", True)


def test_a_run_that_times_out_before_it_starts_reopens_its_review(reviews, configure):
    review = reviews.pause("transfer")
    configure(run_timeout=1e-9)
    assert reviews.carry_out(review).status == "timed_out"
    assert (review.status, reviews.app.payments()) == ("open", [])


@on_both_archives
@pytest.mark.slow
def test_an_unknown_run_locks_its_thread_until_a_person_says_it_had_no_effect(reviews):
    review, run, finished = hanging_run(reviews, "approval", answer=True, edits={"note": "x"})
    kill_child(reviews)
    finished()
    reviews.sync()
    sweep()
    reviews.drain()
    assert (status(run), reviews.waiting(), len(reviews.app.payments())) == ("unknown", [], 1)
    with pytest.raises(Conflict):
        reviews.decide(review, answer=True, confirm_repeat=True)
    with pytest.raises(Invalid, match="how you checked"):
        settle_run(actor=REVIEWER, run=run, took_effect=False, reason=" ")

    settle_run(actor=REVIEWER, run=run, took_effect=False, reason="the bank reversed it")
    assert (status(run), reviews.waiting()) == ("failed", [review])
    with pytest.raises(Conflict, match="outcome is unknown"):
        settle_run(actor=REVIEWER, run=run, took_effect=True, reason="again")
    with pytest.raises(Conflict, match="may repeat"):
        reviews.decide(review, answer=True)
    assert reviews.carry_out(review, answer=True, confirm_repeat=True).status == "succeeded"


@pytest.mark.slow
def test_a_run_settled_as_having_paid_is_never_offered_to_be_answered_again(reviews, configure):
    _, run, finished = hanging_run(reviews, edits={"note": "x"})
    kill_child(reviews)
    finished()
    settle_run(actor=REVIEWER, run=run, took_effect=True, reason="it is on the statement")
    reviews.sync()
    reviews.load(*reviews.specs.values())
    assert (status(run), reviews.waiting(), len(reviews.app.payments())) == ("failed", [], 1)
    thread = reviews.thread()
    (found, *_) = findings_of(ArchivedHistory(thread), Steps(thread), Catalog())
    assert found.title == "transfer_funds took effect, but the store does not know"

    remove_source(actor=SHELL, source=reviews.source)
    reviews.source = attach(actor=SHELL, address=reviews.app.address)
    reviews.sync()
    configure(quiet_period=1e-9)
    with pytest.raises(Conflict, match="confirm that it may be repeated"):
        reviews.decide(reviews.waiting()[0])


def test_a_worker_that_lost_its_lease_writes_nothing_more(reviews, configure):
    configure(lease=600)
    _, run, finished = hanging_run(reviews)
    before = reviews.app.rows()
    expire(run)
    sweep()
    (reviews.app.folder / "hang").unlink()
    finished()
    assert (status(run), reviews.app.rows()) == ("unknown", before)


def test_only_a_run_that_never_started_is_queued_again(reviews):
    run = reviews.decide(reviews.pause("transfer"))
    abandoned = queue.take_next_run(reviews.specs)
    expire(run)
    sweep()
    assert status(run) == "queued"
    assert not queue.start(abandoned)
    reviews.drain()
    assert (status(run), len(reviews.app.payments())) == ("succeeded", 1)


def test_the_store_can_prove_that_a_lost_run_finished(reviews):
    run = reviews.carry_out(reviews.pause("transfer"))
    Run.objects.filter(pk=run.pk).update(status="running", finished_at=None)
    expire(run)
    sweep()
    assert status(run) == "succeeded"
    assert "read from the store" in run.result["warnings"][0]


@on_both_archives
def test_the_database_allows_one_live_run_per_thread(reviews):
    reviews.pause("signoff")
    first, second = (reviews.decide(review, answer="ok") for review in reviews.waiting())
    assert (queue.take_next_run(reviews.specs), queue.take_next_run(reviews.specs)) == (first, None)
    with pytest.raises(IntegrityError):
        Run.objects.filter(pk=second.pk).update(status="running")
