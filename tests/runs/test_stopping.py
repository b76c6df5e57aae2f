"""Runs that are cancelled, time out, or lose their process or their lease."""

import datetime as dt
import os
import signal

import pytest
from django.db import IntegrityError
from django.utils import timezone

from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.desks import REVIEWER, signed_in
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.audit.events import SHELL
from timetravel.errors import Conflict, Invalid
from timetravel.models import AuditEntry, Run
from timetravel.models.notifications import FeedEntry
from timetravel.reviews.receipts import receipts_of
from timetravel.runs import queue
from timetravel.runs.finish import cancel_run, settle_run, sweep
from timetravel.runs.supervisor import perform
from timetravel.sources.actions import attach, remove_source
from timetravel.threads.findings import findings_of


def hanging_run(desk, graph="transfer", **proposal):
    """A run that has paid, and is still inside the node."""
    review = desk.pause(graph)
    (desk.app.folder / "hang").touch()
    run = desk.decide(review, **proposal)
    finished = desk.drain_in_background()
    pid = desk.app.folder / "pid"
    wait_for(lambda: pid.exists() and pid.read_text())
    return review, run, finished


def status(run):
    run.refresh_from_db()
    return run.status


def expire(run):
    Run.objects.filter(pk=run.pk).update(lease_until=timezone.now() - dt.timedelta(seconds=1))


def kill_child(desk):
    os.kill(int((desk.app.folder / "pid").read_text()), signal.SIGKILL)
    (desk.app.folder / "hang").unlink()


def test_cancelling_a_queued_run_reopens_its_review(desk):
    review = desk.pause("transfer")
    run = desk.decide(review)
    cancel_run(actor=REVIEWER, run=run)
    desk.drain()
    assert (status(run), desk.waiting(), desk.app.payments()) == ("cancelled", [review], [])
    with pytest.raises(Conflict, match="already ended"):
        cancel_run(actor=REVIEWER, run=run)


def test_a_cancelled_run_finishes_its_node_and_stops_before_the_next(desk, monkeypatch):
    sent, child = [], desk.host.child
    send = child.send
    monkeypatch.setattr(child, "send", lambda *message: (send(*message), sent.append(message)))
    _, run, finished = hanging_run(desk)
    cancel_run(actor=REVIEWER, run=run)
    wait_for(lambda: ("stop",) in sent)
    (desk.app.folder / "hang").unlink()
    finished()
    assert status(run) == "cancelled"
    assert (desk.app.state("transfer").next, desk.waiting()) == (("notify",), [])


def test_a_node_that_outlasts_the_timeout_is_killed_and_its_run_is_unknown(desk, configure):
    configure(run_timeout=3, stop_grace=0.1)
    _, run, finished = hanging_run(desk)
    finished()
    assert status(run) == "unknown"
    assert "more than 3 seconds" in run.error
    with pytest.raises(ProcessLookupError):
        os.kill(int((desk.app.folder / "pid").read_text()), 0)


def test_a_long_node_is_shown_as_overdue_and_left_to_finish(desk, configure):
    configure(stop_grace=0.01)
    _, run, finished = hanging_run(desk)
    configure(overdue_after=1e-9)
    reviewer = signed_in("reviewer")
    assert "This run is overdue" in reviewer.get(run.get_absolute_url()).text
    assert "is overdue" in reviewer.get("/reviews/").text
    (desk.app.folder / "hang").unlink()
    finished()
    assert status(run) == "succeeded"


def suspended_run(desk, monkeypatch):
    """A run that has paid, and whose worker was then stopped."""
    sent, child = [], desk.host.child
    send = child.send
    monkeypatch.setattr(child, "send", lambda *message: (send(*message), sent.append(message)))
    review = desk.pause("transfer")
    (desk.app.folder / "hang").touch()
    run = desk.decide(review)
    arguments = desk.specs["transfer"], desk.host, desk.stopping
    monkeypatch.setattr(desk, "drain", lambda: perform(queue.take_next_run(desk.specs), *arguments))
    finished = desk.drain_in_background()
    wait_for(desk.app.payments)
    desk.stopping.set()
    wait_for(lambda: ("suspend",) in sent)
    (desk.app.folder / "hang").unlink()
    finished()
    monkeypatch.undo()
    desk.stopping.clear()
    assert (status(run), desk.app.state("transfer").next) == ("queued", ("notify",))
    return run


@on_both_archives
def test_a_suspended_run_is_one_run_with_one_outcome(desk, monkeypatch):
    run = suspended_run(desk, monkeypatch)
    queue.take_next_run(desk.specs)  # by a worker that dies before it goes on
    expire(run)
    sweep()
    desk.drain()
    assert (status(run), len(desk.app.payments())) == ("succeeded", 1)
    assert receipts_of(desk.thread())[0].ran == ["transfer_funds", "notify"]
    events = AuditEntry.objects.filter(run_key=run.pk).order_by("seq")
    assert [entry.event.removeprefix("run.") for entry in events] == [
        *("review.decided", "started", "suspended", "continued", "ended")
    ]
    assert FeedEntry.objects.count() == 1


def test_a_suspended_run_leaves_a_thread_that_its_application_has_moved(desk, monkeypatch):
    run = suspended_run(desk, monkeypatch)
    desk.app.invoke("transfer", "t-1", None)
    desk.drain()
    assert (status(run), "did not go on" in run.error) == ("cancelled", True)
    assert desk.app.state("transfer").values["log"] == ["assessed", "paid", "notified"]


def test_cancelling_a_suspended_run_returns_its_thread_to_the_queue(desk, monkeypatch):
    run = suspended_run(desk, monkeypatch)
    cancel_run(actor=REVIEWER, run=run)
    assert (status(run), run.review.needs_attention) == ("cancelled", True)


def test_a_run_that_times_out_before_it_starts_reopens_its_review(desk, configure):
    review = desk.pause("transfer")
    configure(run_timeout=1e-9)
    assert desk.carry_out(review).status == "timed_out"
    assert (review.status, desk.app.payments()) == ("open", [])


@on_both_archives
def test_an_unknown_run_locks_its_thread_until_a_person_says_it_had_no_effect(desk):
    review, run, finished = hanging_run(desk, "approval", answer=True, edits={"note": "x"})
    kill_child(desk)
    finished()
    desk.sync()
    sweep()
    desk.drain()
    assert (status(run), desk.waiting(), len(desk.app.payments())) == ("unknown", [], 1)
    with pytest.raises(Conflict):
        desk.decide(review, answer=True, confirm_repeat=True)
    with pytest.raises(Invalid, match="how you checked"):
        settle_run(actor=REVIEWER, run=run, took_effect=False, reason=" ")

    settle_run(actor=REVIEWER, run=run, took_effect=False, reason="the bank reversed it")
    assert (status(run), desk.waiting()) == ("failed", [review])
    with pytest.raises(Conflict, match="outcome is unknown"):
        settle_run(actor=REVIEWER, run=run, took_effect=True, reason="again")
    with pytest.raises(Conflict, match="may repeat"):
        desk.decide(review, answer=True)
    assert desk.carry_out(review, answer=True, confirm_repeat=True).status == "succeeded"


def test_a_run_settled_as_having_paid_is_never_offered_to_be_answered_again(desk, configure):
    _, run, finished = hanging_run(desk, edits={"note": "x"})
    kill_child(desk)
    finished()
    settle_run(actor=REVIEWER, run=run, took_effect=True, reason="it is on the statement")
    desk.sync()
    desk.load(*desk.specs.values())
    assert (status(run), desk.waiting(), len(desk.app.payments())) == ("failed", [], 1)
    thread = desk.thread()
    (found, *_) = findings_of(ArchivedHistory(thread), Steps(thread), Catalog())
    assert found.title == "transfer_funds took effect, but the store does not know"

    remove_source(actor=SHELL, source=desk.source)
    desk.source = attach(actor=SHELL, address=desk.app.address)
    desk.sync()
    configure(quiet_period=1e-9)
    with pytest.raises(Conflict, match="confirm that it may be repeated"):
        desk.decide(desk.waiting()[0])


def test_a_worker_that_lost_its_lease_writes_nothing_more(desk, configure):
    configure(lease=600)
    _, run, finished = hanging_run(desk)
    before = desk.app.rows()
    expire(run)
    sweep()
    (desk.app.folder / "hang").unlink()
    finished()
    assert (status(run), desk.app.rows()) == ("unknown", before)


def test_only_a_run_that_never_started_is_queued_again(desk):
    run = desk.decide(desk.pause("transfer"))
    abandoned = queue.take_next_run(desk.specs)
    expire(run)
    sweep()
    assert status(run) == "queued"
    assert not queue.start(abandoned)
    desk.drain()
    assert (status(run), len(desk.app.payments())) == ("succeeded", 1)


def test_the_store_can_prove_that_a_lost_run_finished(desk):
    run = desk.carry_out(desk.pause("transfer"))
    Run.objects.filter(pk=run.pk).update(status="running", finished_at=None)
    expire(run)
    sweep()
    assert status(run) == "succeeded"
    assert "read from the store" in run.result["warnings"][0]


@on_both_archives
def test_the_database_allows_one_live_run_per_thread(desk):
    desk.pause("signoff")
    first, second = (desk.decide(review, answer="ok") for review in desk.waiting())
    assert (queue.take_next_run(desk.specs), queue.take_next_run(desk.specs)) == (first, None)
    with pytest.raises(IntegrityError):
        Run.objects.filter(pk=second.pk).update(status="running")
