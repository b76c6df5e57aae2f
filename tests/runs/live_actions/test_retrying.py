"""Retrying and continuing: nodes run, so each runs once, and never past a review."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
from django.db import connection
from langgraph.types import Command

from tests.runs.live_actions.conftest import OPERATOR
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models import AuditEntry, Run, Source
from timetravel.runner.protocol.messages import StopRequest
from timetravel.runs import supervisor
from timetravel.runs.finish import cancel_run, settle_run
from timetravel.runs.live_actions.jobs import written_by
from timetravel.runs.live_actions.preconditions import Position

PAID = ["Decimal('250.00')"]


def hang_inside_the_payment(live, ask):
    (live.app.folder / "hang").touch()
    run, pid = ask(), live.app.folder / "pid"
    finished = live.reviews.drain_in_background()
    wait_for(lambda: pid.exists() and pid.read_text())
    return run, finished


def cut_off(live, ask):
    run, finished = hang_inside_the_payment(live, ask)
    os.kill(int((live.app.folder / "pid").read_text()), signal.SIGKILL)
    (live.app.folder / "hang").unlink()
    finished()
    run.refresh_from_db()
    return run


@on_both_stores
def test_a_retry_repeats_no_finished_sibling_and_changes_no_checkpoint(live):
    assert live.start("siblings", fail=True).status == "failed"
    before = live.stored()
    run = live.do("retry")
    assert (live.ran, live.app.payments()) == (["email", "close"], PAID)
    said_to_have_run = [summary["nodes"] for _, summary in written_by(run, live.thread)]
    assert said_to_have_run == [["charge"], ["close"]]
    assert (live.thread.status, live.state.metadata["order_id"]) == ("done", "ORD-7")
    assert before.items() <= live.stored().items()
    events = AuditEntry.objects.filter(run_key=run.pk).order_by("pk")
    assert [entry.event for entry in events] == ["thread.retried", "run.started", "run.ended"]


@pytest.mark.parametrize(
    ("graph", "ran"), [("wrapped", ["enter", "check", "tell", "leave"]), ("workflow", ["reserve"])]
)
def test_a_retry_goes_on_inside_a_subgraph_or_a_workflow(live, graph, ran):
    live.start(graph, fail=True)
    live.do("retry")
    assert (live.ran, live.app.payments(), live.thread.status) == (ran, PAID, "done")


def test_a_retry_that_fails_again_can_be_retried_and_a_repeated_key_runs_nothing(live):
    live.start("payout", fail=True)
    (live.app.folder / "fail").touch()
    first = live.do("retry", expect="failed", idempotency_key="form-1")
    assert first.error == "ConnectionError: the bank is down"
    (live.app.folder / "fail").unlink()
    assert live.finish(live.ask("retry", idempotency_key="form-1")) == first
    assert live.app.payments() == []
    live.do("retry")
    with pytest.raises(Conflict, match="nothing to retry"):
        live.ask("retry")
    assert live.app.payments() == PAID


@on_both_archives
def test_of_many_operators_at_once_one_retries(live):
    live.start("payout", fail=True)
    barrier, outcomes = threading.Barrier(4), []

    def attempt():
        barrier.wait()
        try:
            outcomes.append(live.ask("retry").status)
        except Conflict:
            outcomes.append("conflict")
        finally:
            connection.close()

    racers = [threading.Thread(target=attempt) for _ in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    live.reviews.drain()
    assert (sorted(outcomes), live.app.payments()) == (["conflict"] * 3 + ["queued"], PAID)


def test_it_is_refused_if_the_thread_is_not_as_previewed(live):
    seen = Position(live.start("payout", fail=True)).seen
    run = live.ask("retry", seen=seen)
    live.graph.invoke(None, live.app.config("t-1"))  # the application retries by itself
    rows = live.app.rows()
    run = live.finish(run)
    assert (run.status, run.started_at, live.app.rows()) == ("refused", None, rows)
    assert "changed since it was previewed" in run.error
    with pytest.raises(Conflict, match="changed since it was previewed"):
        live.ask("rollback", live.before("send"), seen=seen)
    assert live.app.payments() == PAID


def test_a_stalled_run_is_continued_only_after_the_quiet_period_and_a_confirmation(live, configure):
    live.start("payout", interrupt_before=["send"])
    with pytest.raises(Conflict, match="probably still running"):
        live.ask("continue", confirm_stalled=True)
    configure(quiet_period=0)
    for action, edits in (("continue", None), ("edit", {"note": "late"})):
        with pytest.raises(Conflict, match="may still be running"):
            live.ask(action, edits=edits)
    live.do("continue", confirm_stalled=True)
    assert (live.ran, live.app.payments()) == (["check", "tell"], PAID)


def test_continuing_stops_at_the_next_declared_breakpoint(live, configure):
    configure(quiet_period=0)
    live.start("transfer", interrupt_before=["assess"])
    live.do("continue", confirm_stalled=True)
    assert [review.node for review in live.reviews.waiting()] == ["transfer_funds"]
    assert live.app.payments() == []


@pytest.mark.parametrize("graph", ["transfer", "checked", "approval", "nested"])
def test_nothing_passes_a_pause_whatever_became_of_its_review(live, configure, graph):
    configure(quiet_period=0)
    live.start(graph)
    for message in ("A review is waiting", "for a person's decision"):
        for action in ("retry", "continue"):
            with pytest.raises(Conflict, match=message):
                live.ask(action, confirm_stalled=True, confirm_repeat=True)
        live.thread.reviews.update(status="decided")
    assert not Run.objects.exists()


def test_a_breakpoint_that_is_declared_while_the_run_is_queued_holds(live, configure):
    configure(quiet_period=0)
    live.start("payout", interrupt_before=["send"])
    run = live.ask("continue", confirm_stalled=True)
    Source.objects.update(interrupt_before=["send"])
    assert (live.finish(run).status, live.app.payments()) == ("refused", [])


def test_a_step_that_failed_under_a_decision_goes_back_to_its_review(live):
    live.start("transfer")
    (live.app.folder / "fail").touch()
    assert live.reviews.carry_out(live.reviews.waiting()[0]).status == "failed"
    with pytest.raises(Conflict, match="A review is waiting"):
        live.ask("retry")


@pytest.mark.parametrize(("graph", "go"), [("transfer", None), ("approval", Command(resume=True))])
def test_what_the_application_approved_is_retried_but_not_with_another_amount(live, graph, go):
    live.start(graph)
    live.invoke(go, fail=True)
    with pytest.raises(Conflict, match="so that it is reviewed again"):
        live.ask("edit", edits={"amount": "9000"})
    live.do("retry")
    assert live.app.payments() == PAID


@pytest.mark.parametrize("ending", ["cancelled", "timed_out"])
def test_a_run_that_was_stopped_between_steps_is_continued_at_once(
    live, configure, monkeypatch, ending
):
    live.start("payout", fail=True)
    run, finished = hang_inside_the_payment(live, lambda: live.ask("retry"))
    sent, send = [], live.reviews.host.child().send
    live.reviews.host.child().send = lambda message: (send(message), sent.append(message))
    if ending == "cancelled":
        cancel_run(actor=OPERATOR, run=run)
    else:
        configure(run_timeout=300)
        later = time.monotonic() + 301
        monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: later))
    wait_for(lambda: StopRequest() in sent)
    del live.reviews.host.child().send
    (live.app.folder / "hang").unlink()
    finished()
    run.refresh_from_db()
    assert (run.status, live.ran, live.thread.next) == (ending, ["check"], ["tell"])
    live.do("continue")
    assert (live.ran, live.app.payments()) == (["check", "tell"], PAID)


@pytest.mark.slow
def test_a_retry_that_is_cut_off_is_unknown_and_its_effect_is_not_repeated_lightly(live):
    live.start("payout", fail=True)
    run = cut_off(live, lambda: live.ask("retry"))
    assert run.status == "unknown"
    with pytest.raises(Conflict, match="locked until a person settles it"):
        live.ask("retry")
    with pytest.raises(Forbidden):
        settle_run(actor=REVIEWER, run=run, took_effect=False, reason="a guess")
    settle_run(actor=OPERATOR, run=run, took_effect=True, reason="it is in the ledger")
    live.do("edit", edits={"note": "an edit does not make it forgotten"})
    for arguments in (["retry"], ["rollback", live.before("check")]):
        with pytest.raises(Conflict, match="found to have taken effect"):
            live.ask(*arguments)
    assert live.app.payments() == PAID
    live.do("retry", confirm_repeat=True)
    assert live.app.payments() == PAID * 2
    live.do("rollback", live.before("tell"))


def test_an_approved_step_that_took_effect_is_continued_only_with_a_confirmation(live):
    live.start("transfer")
    run = cut_off(live, lambda: live.reviews.decide(live.reviews.waiting()[0]))
    settle_run(actor=REVIEWER, run=run, took_effect=True, reason="it is in the ledger")
    with pytest.raises(Conflict, match="found to have taken effect"):
        live.ask("continue", confirm_stalled=True)
    with pytest.raises(Conflict, match="reviewed again"):
        live.ask("edit", edits={"amount": "9000"})
    live.do("continue", confirm_repeat=True)
    assert live.app.payments() == PAID * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "upload"}, "uploaded copy"),
        ({"kind": "push"}, "was pushed here"),
        ({"hand_over": True}, "hands its runs over"),
        ({"read_only": True}, "read-only"),
    ],
)
def test_only_a_store_that_is_ours_to_write_is_acted_on(live, change, message):
    live.start("payout", fail=True)
    rows, queued = live.app.rows(), live.ask("retry")
    Source.objects.update(**change)
    assert message in live.finish(queued).error
    for arguments in (["retry"], ["continue"], ["edit"], ["rollback", live.before("check")]):
        with pytest.raises(Invalid, match=message):
            live.ask(*arguments)
    assert live.app.rows() == rows


def test_it_takes_the_permission_and_a_reason(live):
    live.start("payout", fail=True)
    with pytest.raises(Forbidden, match="operator or admin"):
        live.ask("retry", actor=REVIEWER)
    with pytest.raises(Invalid, match="Give a reason"):
        live.ask("retry", reason=" ")
    assert not Run.objects.exists()
