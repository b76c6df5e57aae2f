import asyncio
import datetime as dt
import json
import subprocess
import sys
from decimal import Decimal

import pytest
from django.test import Client
from django.utils import timezone
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl
from langgraph.types import Command

from tests.monitoring.notifications.receivers import at_once
from tests.runs.graphs.graphs import Mode
from tests.support.apps import REPOSITORY, on_both_stores
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.client import Application, NotApplied, PushError, handover, push
from timetravel.client.http import Dashboard
from timetravel.errors import Conflict, Invalid
from timetravel.formats.rows import Key
from timetravel.models import Review, Run, Source
from timetravel.models.monitoring import Handover
from timetravel.runner.savers.live import GatedSaver
from timetravel.runs import queue
from timetravel.runs.finish import cancel_run, settle_run, sweep
from timetravel.runs.handover import confirm_taken

either_way = pytest.mark.parametrize("owner", ["mirrored", "attached"], indirect=True)
attached = pytest.mark.parametrize("owner", ["attached"], indirect=True)
PAID = ["Decimal('250.00')"]


def status(run):
    return Run.objects.get(pk=run.pk).status


def fall_silent():
    Handover.objects.update(heard_at=timezone.now() - dt.timedelta(hours=1))
    confirm_taken()


def not_applied(call, *arguments):
    with pytest.raises(NotApplied) as raised:
        call(*arguments)
    return raised.value.state


@either_way
@pytest.mark.parametrize("graph", ["approval", "nested"])
def test_a_decision_is_applied_once_however_often_the_feed_is_read(owner, graph):
    assert not owner.client.pending("t-1")
    [review] = owner.pause(graph)
    run, decision = owner.decide(review, answer=True)
    assert (run.kind, decision.keys["order_id"]) == ("handover", "ORD-7")
    assert queue.take_next_run([graph]) is None
    assert owner.client.pending("t-1").runs == [{"id": run.pk, "status": "queued"}]

    assert owner.resume(decision, graph)["outcome"] == "sent"
    assert (status(run), owner.client.decisions()) == ("succeeded", [])
    assert not owner.client.pending("t-1")
    again, outcome = owner.client.feed().events
    assert (outcome.type, outcome.data["thread_status"]) == ("run.ended", "done")
    assert not_applied(owner.resume, again, graph) == "gone"
    assert owner.app.payments() == PAID


@on_both_archives
@pytest.mark.slow
def test_of_four_replicas_one_pays(owner):
    run, decision = owner.decide(owner.pause("approval")[0], answer=True)
    graph, config = owner.graph("approval"), owner.app.config("t-1")
    results = at_once(*[lambda: Application(**owner.to).resume(decision, graph, config)] * 4)
    assert sorted(getattr(result, "state", "applied") for result in results) == [
        "applied",
        *["gone"] * 3,
    ]
    assert (owner.app.payments(), status(run)) == (PAID, "succeeded")


@either_way
@on_both_stores
@pytest.mark.slow
def test_edits_keep_their_types_and_replace_a_reducers_value(owner):
    [review] = owner.pause("transfer")
    saved, decision = owner.decide(review, action="save", edits={"log": ["edited"]})
    assert owner.resume(decision, "transfer") is None
    assert (status(saved), owner.app.payments()) == ("succeeded", [])

    run, decision = owner.decide(owner.waiting()[0], edits={"amount": "99.50"})
    config = owner.app.config("t-1")
    chunks = owner.client.stream(decision, owner.graph("transfer"), config, stream_mode="updates")
    assert [node for chunk in chunks for node in chunk] == ["transfer_funds", "notify"]
    assert owner.app.payments() == ["Decimal('99.50')"]
    assert owner.app.state("transfer").values["log"] == ["edited", "paid", "notified"]
    assert status(run) == "succeeded"


def test_a_rejection_ends_the_run_without_its_node(owner):
    run, decision = owner.decide(owner.pause("transfer")[0], action="reject")
    owner.resume(decision, "transfer")
    assert (status(run), owner.app.payments(), owner.app.state("transfer").next) == (
        "succeeded",
        [],
        (),
    )


def test_an_edit_that_does_not_fit_the_graph_goes_back_to_the_reviewer(owner):
    [review] = owner.pause("approval")
    before = owner.app.rows()
    run, decision = owner.decide(review, answer=True, edits={"amount": "a lot"})
    assert not_applied(owner.resume, decision, "approval") == "refused"
    run.refresh_from_db()
    assert (run.status, run.result["field"]) == ("refused", "edits.amount")
    assert (owner.app.rows(), owner.waiting()) == (before, [review])


@either_way
def test_an_answer_never_reaches_another_question(owner):
    run, decision = owner.decide(owner.pause("form")[0], answer="Ada")
    owner.app.invoke("form", "t-1", Command(resume="Grace"))  # past the mirror, if there is one
    before = owner.app.rows()
    assert not_applied(owner.resume, decision, "form") == "refused"
    assert (status(run), owner.app.rows()) == ("refused", before)


@pytest.mark.slow
def test_a_node_that_asks_again_or_crashes_can_be_answered_again(owner):
    run, decision = owner.decide(owner.pause("form")[0], answer="Ada")
    owner.resume(decision, "form")
    assert (status(run), owner.waiting()[0].title) == ("succeeded", "Age?")

    run, decision = owner.decide(owner.pause("approval", "t-2")[0], answer="crash")
    with pytest.raises(ValueError, match="makes no sense"):
        owner.resume(decision, "approval")
    [review] = owner.waiting("t-2")
    assert (status(run), review.status) == ("failed", Review.Status.FAILED)
    owner.resume(owner.decide(review, answer=True, confirm_repeat=True)[1], "approval")
    assert owner.app.payments() == PAID


@pytest.mark.slow
def test_parallel_decisions_are_applied_in_order(owner):
    first, second = (owner.decide(review, answer="yes")[1] for review in owner.pause("signoff"))
    assert not_applied(owner.resume, second, "signoff") == "later"
    owner.resume(first, "signoff")
    assert owner.resume(second, "signoff")["log"][-1] == "signed"


@pytest.mark.slow
@attached
def test_a_replica_that_is_killed_leaves_it_to_a_person(owner):
    run, decision = owner.decide(owner.pause("approval")[0], answer=True)
    (owner.app.folder / "hang").touch()
    command = [sys.executable, "-m", "tests.runs.handover.replica"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=REPOSITORY, text=True) as replica:
        try:
            replica.stdin.write(json.dumps([owner.to, owner.app.address, str(owner.app.folder)]))
            replica.stdin.close()
            wait_for(owner.app.payments, 120)
        finally:
            replica.kill()
    (owner.app.folder / "hang").unlink()
    sweep()
    confirm_taken()
    assert status(run) == "running"
    wait_for(lambda: fall_silent() or status(run) == "unknown")
    assert not_applied(owner.resume, decision, "approval") == "gone"
    assert owner.client.pending("t-1")
    settle_run(actor=REVIEWER, run=run, took_effect=True, reason="The bank has it.")
    ended = [event.data["status"] for event in owner.client.feed().events[1:]]
    assert (ended, owner.app.payments()) == (["unknown", "failed"], PAID)


def test_a_reported_success_counts_only_once_the_archive_shows_it(owner):
    run, decision = owner.decide(owner.pause("approval")[0], answer=True)
    owner.saver = owner.app.saver  # not mirrored
    owner.resume(decision, "approval")
    assert status(run) == "running"
    fall_silent()
    assert status(run) == "unknown"
    push(owner.app.saver, **{name: owner.to[name] for name in ("url", "token", "source")})
    confirm_taken()
    assert status(run) == "succeeded"


@attached
def test_lost_replies_and_a_lost_report_cost_nothing(owner, monkeypatch):
    run, decision = owner.decide(owner.pause("approval")[0], answer=True)
    post, lost = Dashboard.post, []

    def unreliable(self, route, body, expect):
        if route.endswith("report"):
            raise PushError("cannot be reached")
        reply = post(self, route, body, expect=expect)
        if route.endswith("take") and not lost:
            lost.append(reply)
            raise PushError("cannot be reached")
        return reply

    monkeypatch.setattr(Dashboard, "post", unreliable)
    owner.resume(decision, "approval")
    fall_silent()
    assert (status(run), owner.app.payments(), len(lost)) == ("succeeded", PAID, 1)


def test_a_cancelled_decision_is_never_applied(owner):
    [review] = owner.pause("approval")
    run, decision = owner.decide(review, answer=True)
    cancel_run(actor=REVIEWER, run=run)
    assert not_applied(owner.resume, decision, "approval") == "gone"
    assert (owner.app.payments(), owner.waiting()) == ([], [review])


def test_a_mistake_in_the_call_leaves_the_decision_waiting(owner):
    run, decision = owner.decide(owner.pause("approval")[0], answer=True)
    for values in ({"thread_id": "t-2"}, {"checkpoint_id": "1"}):
        with pytest.raises(Invalid):
            owner.client.resume(decision, owner.graph("approval"), {"configurable": values})
    owner.saver = InMemorySaver()
    assert not_applied(owner.resume, decision, "approval") == "later"
    assert status(run) == "queued"
    with pytest.raises(PushError, match="no source named 'bnak'"):
        Application(**owner.to | {"source": "bnak"}).pending("t-1")


@pytest.mark.parametrize("leaves", [False, True])
def test_an_async_stream_that_is_left_half_read_is_not_called_a_success(owner, leaves):
    with owner.client.mirror(InMemorySaver()) as owner.saver:
        run, decision = owner.decide(owner.pause("nested")[0], answer=True, edits={"amount": "7"})

        async def read():
            config = owner.app.config("t-1")
            chunks = owner.client.astream(decision, owner.graph("nested"), config, subgraphs=True)
            async for _ in chunks:
                if leaves and owner.app.payments():
                    await chunks.aclose()

        asyncio.run(read())
    assert owner.app.payments() == [repr(Decimal(7))]
    assert status(run) == ("unknown" if leaves else "succeeded")


@attached
def test_a_run_that_is_cancelled_stops_at_its_next_step(owner, monkeypatch):
    run, decision = owner.decide(owner.pause("approval")[0], answer=True)
    hang, drain = owner.app.folder / "hang", RunControl.request_drain
    hang.touch()
    monkeypatch.setattr(handover, "_LONGEST_SILENCE", 0.05)
    monkeypatch.setattr(RunControl, "request_drain", lambda self: (drain(self), hang.unlink(True)))

    def cancel():
        wait_for(owner.app.payments)
        cancel_run(actor=REVIEWER, run=run)

    raised, _ = at_once(lambda: owner.resume(decision, "approval"), cancel)
    assert isinstance(raised, GraphDrained)
    assert (status(run), owner.app.state("approval").next) == ("cancelled", ("receipt",))


def test_only_the_taker_can_report_and_only_its_sources_token_can_take(owner):
    run, _ = owner.decide(owner.pause("approval")[0], answer=True)
    Source.objects.create(name="other", kind="push")
    other = create_token(actor=SHELL, name="other", role="application", sources=["other"])

    def post(verb, token=owner.to["token"], **body):
        headers = {"Authorization": f"Bearer {token}"}
        path = f"/api/v1/feed/runs/{run.pk}/{verb}/"
        return Client().post(path, body, content_type="application/json", headers=headers)

    assert post("take", other, claim="a" * 32).status_code == 404
    assert post("take", claim="").status_code == 400
    assert [post("take", claim=c * 32).json()["state"] for c in "aba"] == ["yours", "gone", "yours"]
    assert post("refuse", error="Too late").json()["state"] == "gone"
    assert post("report", claim="b" * 32, status="refused").status_code == 409
    assert post("report", claim="a" * 32, status="succeeded").json()["status"] == "running"


def test_a_question_for_the_end_user_or_a_dismissed_one_holds_up_no_input(owner):
    owner.pause("approval")
    for for_end_user in (True, False):
        Review.objects.update(for_end_user=for_end_user, dismissed=not for_end_user)
        assert not owner.client.pending("t-1")


def test_pending_raises_with_the_cause_while_the_mirror_cannot_send(owner):
    client = Application(**owner.to | {"source": "another"})
    with client.mirror(InMemorySaver()) as saver:
        owner.saver = saver
        owner.graph("form").invoke({}, owner.app.config("t-1"))
        with pytest.raises(PushError, match=r"lacks some of this thread.*403"):
            client.pending("t-1")


@attached
def test_a_context_with_defaults_is_the_applications_to_pass(owner):
    def resume(**options):
        graph = owner.graph("approval")
        graph.context_schema = Mode
        return owner.client.resume(decision, graph, owner.app.config("t-1"), **options)

    (review,) = owner.pause("approval")
    run, decision = owner.decide(review, answer=True)
    with pytest.raises(Invalid, match="dry_run, whose default may be wrong"):
        resume()
    assert (status(run), owner.app.payments()) == ("queued", [])
    resume(context={})
    assert owner.app.payments() == PAID


@attached
def test_a_run_that_stops_on_a_checkpoint_out_of_order_is_not_merely_cancelled(owner, monkeypatch):
    run, decision = owner.decide(owner.pause("approval")[0], answer=True)
    begin_run = GatedSaver.begin_run

    def with_a_slow_clock(saver, heads, answered):
        begin_run(saver, heads, answered)
        saver.parents[Key("elsewhere", "0")] = heads[""]
        raise GraphDrained

    monkeypatch.setattr(GatedSaver, "begin_run", with_a_slow_clock)
    monkeypatch.setattr(handover, "_last_written", lambda saver: [])
    with pytest.raises(Conflict, match="sorts before its parent"):
        owner.resume(decision, "approval")
    assert (status(run), owner.app.payments()) == ("failed", [])
