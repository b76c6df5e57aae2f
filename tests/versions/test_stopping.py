"""Runs that are cancelled, suspended or killed, and their recovery, on each version."""

import os
import signal

import pytest

from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER
from tests.versions.agents import asking_for
from tests.versions.harness import AGENTS, GRAPHS, on
from timetravel.runner.protocol.messages import StopRequest, SuspendRequest
from timetravel.runs import queue
from timetravel.runs.finish import cancel_run, settle_run
from timetravel.runs.kinds import perform
from timetravel.runs.live_actions.recovery import Recovery, recover

ORDER = {"amount": 250}


@pytest.fixture
def sent(old, monkeypatch):
    """The messages that have been sent to the runner."""
    messages, child = [], old.host.child(old.app.python)
    send = child.send
    monkeypatch.setattr(child, "send", lambda message: (send(message), messages.append(message)))
    return messages


def hanging_run(old, graph, module=GRAPHS, value=ORDER, **proposal):
    """A run that has paid and is still inside the node, and a function that lets it end."""
    mode, folder = "async" if "async" in graph else "sync", old.app.folder
    review = old.pause(f"{module}:{graph}", value, mode=mode)
    (folder / "hang").touch()
    run, finished = old.decide(review, **proposal), old.drain_in_background()
    wait_for(lambda: (folder / "pid").exists() and (folder / "pid").read_text())

    def release():
        (folder / "hang").unlink()
        finished()
        run.refresh_from_db()
        return run.status

    return run, release


def recovered(old, action, results=None):
    run = recover(
        actor=REVIEWER, thread=old.thread(), action=action, results=results, reason="the statement"
    )
    old.drain()
    run.refresh_from_db()
    assert run.status == "succeeded", run.error + run.traceback


@pytest.mark.parametrize(
    ("graph", "before", "after"),
    [
        ("async_gated", ["pay 250"], ["ship 250"]),
        ("nested_steps", ["pay 250"], ["ship 250"]),
        ("nested_stateless", ["pay 250", "ship 250"], ["close 250"]),
    ],
)
def test_a_cancelled_run_stops_between_steps_and_no_node_repeats(old, sent, graph, before, after):
    run, release = hanging_run(old, graph)
    cancel_run(actor=REVIEWER, run=run)
    wait_for(lambda: StopRequest() in sent)
    assert (release(), old.app.payments()) == ("cancelled", before)
    old.app.call("run", None, mode="async" if "async" in graph else "sync", durability="async")
    assert old.app.result()[1] == before + after


@on("1.0", "1.2", "newest")
def test_a_stop_inside_a_tool_is_not_told_to_the_model_as_a_failure(old, sent):
    run, release = hanging_run(old, "delegating", AGENTS, asking_for([["fulfil", {}]]))
    cancel_run(actor=REVIEWER, run=run)
    wait_for(lambda: StopRequest() in sent)
    assert (release(), old.app.read()["next"]) == ("cancelled", ["tools"])
    old.app.call("run", None)
    values, paid = old.app.result()
    assert (values["messages"][2], paid) == (["tool", "pay 250, ship 250"], ["pay 250", "ship 250"])


def suspend(old, sent, graph, monkeypatch):
    def take_one():
        run = queue.take_next_run(old.specs)
        perform(run, old.specs[run.graph], old.host, old.stopping)

    with monkeypatch.context() as patch:
        patch.setattr(old, "drain", take_one)
        run, release = hanging_run(old, graph)
        old.stopping.set()
        wait_for(lambda: SuspendRequest() in sent)
        release()
    old.stopping.clear()
    return run


def test_a_suspended_run_goes_on_where_it_stopped(old, sent, monkeypatch):
    run = suspend(old, sent, "async_gated", monkeypatch)
    assert (run.status, old.app.read()["next"]) == ("queued", ["ship"])
    old.drain()
    run.refresh_from_db()
    assert (run.status, old.app.result()[1]) == ("succeeded", ["pay 250", "ship 250"])


def test_suspending_does_not_take_a_run_past_a_breakpoint(old, sent, monkeypatch):
    run = suspend(old, sent, "two_gates", monkeypatch)
    old.drain()
    assert (run.status, old.app.payments()) == ("succeeded", ["pay 250"])
    assert [review.node for review in old.waiting()] == ["ship"]


def test_a_node_that_was_killed_after_paying_is_given_its_result(old):
    run, release = hanging_run(old, "approval", answer="yes")
    os.kill(int((old.app.folder / "pid").read_text()), signal.SIGKILL)
    assert release() == "unknown"
    settle_run(actor=REVIEWER, run=run, took_effect=True, reason="it is on the statement")
    (work,) = Recovery(old.thread()).position.work
    recovered(old, "result", {work.id: {"result": {"log": ["by hand"]}}})
    values, paid = old.app.result()
    assert (values["log"], paid) == (["by hand", "receipt 250"], ["pay yes 250", "receipt 250"])


@pytest.mark.parametrize("trouble", ["fail", "flaky"])
def test_a_node_that_raised_is_tried_again_with_both_its_answers(old, trouble):
    old.succeed(old.pause(f"{GRAPHS}:form", ORDER), answer="ACME")
    (old.app.folder / trouble).touch()
    assert old.carry_out(old.waiting()[0], answer="today").status == "failed"
    (old.app.folder / trouble).unlink(missing_ok=True)
    if old.waiting():  # where IDs count the questions, it shows that the answer was not reached
        old.succeed(answer="today", confirm_repeat=True)
    else:
        recovered(old, "retry")
    assert old.app.result()[1] == ["pay ACME today 250"]


def test_a_run_that_failed_can_be_ended(old):
    review = old.pause(f"{GRAPHS}:routed", ORDER)
    (old.app.folder / "fail").touch()
    assert old.carry_out(review, answer="yes").status == "failed"
    recovered(old, "end")
    assert old.app.result() == ({"amount": 250, "log": ["routed", "reserve 250"]}, ["reserve 250"])
