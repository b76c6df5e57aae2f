"""After an approved step goes wrong, its reviewers can always bring the thread to an end."""

import datetime as dt
import json

import pytest
from django.utils import timezone
from langgraph.types import Command

from tests.runs.live_actions.conftest import OPERATOR
from tests.runs.recovery.conftest import AGENTS, DELEGATE, GRAPHS, MAIL, WIRE
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from tests.support.reviews import REVIEWER
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import Actor
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.diffs import diff_fields
from timetravel.models import Review, Source, Thread
from timetravel.monitoring.notifications import feed
from timetravel.reviews.bulk import dismiss
from timetravel.reviews.queries import waiting_count
from timetravel.runs.finish import cancel_run, settle_run
from timetravel.runs.handover import pending_on
from timetravel.runs.live_actions.actions import operate
from timetravel.runs.live_actions.definitions import ActionRequest

EVERY = (*AGENTS, *GRAPHS, "deep", "subgraph", "beside")


def outcomes(reviews):
    entries = feed.read([reviews.source], after=0, limit=100).entries
    return [feed.event_of(entry)["data"] for entry in entries]


def assert_finished(mishap):
    """Nothing is left, and no step, not even a finished sibling, had its effect twice."""
    assert (mishap.owner.state.next, mishap.reviews.thread().status) == ((), "done")
    assert (waiting_count(REVIEWER), mishap.review.status) == (0, "decided")
    assert len(set(mishap.ledger)) == len(mishap.ledger)


def last_word(mishap):
    values = mishap.owner.state.values
    return values["messages"][-1].text if "messages" in values else values.get("reference")


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_a_step_that_raised_returns_to_the_queue_and_can_be_tried_again(mishap, name):
    mishap.start(name).raises()
    (work,) = mishap.work
    assert (mishap.review.needs_attention, waiting_count(REVIEWER)) == (True, 1)
    assert (work.name, work.progress) == ("wire" if work.tool else "pay", "raised")
    assert work.args == (WIRE[1] if work.tool else None)
    mishap.raises(lambda: mishap.ask("retry"))
    assert (mishap.review.needs_attention, mishap.owner.wired) == (True, [])
    mishap.recover("retry")
    assert mishap.owner.wired == ["wired 150"] and "Sent 150" in last_word(mishap)
    assert_finished(mishap)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_a_step_that_took_effect_is_given_its_result_and_not_repeated(mishap, name):
    run = mishap.start(name).is_killed()
    assert (mishap.review.status, waiting_count(REVIEWER)) == ("stuck", 1)
    with pytest.raises(Conflict, match="until a person settles it"):
        mishap.ask("end")
    settle_run(actor=REVIEWER, run=run, took_effect=True, reason="it is on the statement")
    mishap.reviews.sync()
    told = [(o["status"], o["took_effect"], o["needs_attention"]) for o in outcomes(mishap.reviews)]
    assert told == [("unknown", None, True), ("failed", True, True)]
    with pytest.raises(Conflict, match="already been decided"):
        mishap.approve(confirm_repeat=True)
    with pytest.raises(Conflict, match="found to have taken effect"):
        mishap.ask("retry")
    mishap.recover("result", mishap.receipt())
    assert mishap.owner.wired == ["wired 150"] and "Ref 77" in last_word(mishap)
    last = outcomes(mishap.reviews)[-1]
    assert (last["status"], last["needs_attention"], last["review"]) == ("succeeded", False, 1)
    assert_finished(mishap)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batched", "per_call_async", *GRAPHS, "deep", "beside"])
def test_a_step_that_had_no_effect_can_be_tried_again_with_the_same_answer(mishap, name):
    mishap.start(name).is_killed(took_effect=False)
    ledger = mishap.folder / "ledger"
    ledger.write_text(ledger.read_text().replace("wired 150\n", ""))  # the bank reversed it
    assert (mishap.review.needs_attention, waiting_count(REVIEWER)) == (True, 1)
    mishap.recover("retry")
    assert mishap.owner.wired == ["wired 150"] and "Sent 150" in last_word(mishap)
    assert_finished(mishap)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_a_run_cancelled_between_steps_goes_on_from_there_however_much_later(mishap, name):
    mishap.start(name).is_cancelled()
    assert (mishap.review.status, mishap.reviews.thread().status) == ("stuck", "paused")
    (work,) = mishap.work
    with pytest.raises(Invalid, match="has not started"):
        mishap.ask("result", {work.id: {"result": {}}})
    Thread.objects.update(updated_at=timezone.now() - dt.timedelta(days=1))
    mishap.recover("retry")
    assert mishap.owner.wired == ["wired 150"]
    assert_finished(mishap)


@pytest.mark.parametrize("name", [*AGENTS, "deep"])
@pytest.mark.parametrize(
    ("how", "told"),
    [
        (lambda mishap: mishap.raises(), "raised an error"),
        (lambda mishap: mishap.is_killed(took_effect=True), "took effect"),
    ],
    ids=["raised", "killed"],
)
def test_ending_leaves_a_conversation_that_the_application_continues(mishap, name, how, told):
    how(mishap.start(name))
    before = mishap.ledger
    mishap.recover("end")
    assert_finished(mishap)
    replies = [said.text for said in mishap.owner.state.values["messages"] if said.type == "tool"]
    assert len(replies) == 2 and replies[0] == "Mailed" and told in replies[1]
    assert [said["content"] for said in outcomes(mishap.reviews)[-1]["messages"]][-1] == replies[1]
    answer = mishap.owner.invoke({"messages": [("user", "And now?")]})["messages"][-1].text
    assert (answer, mishap.ledger) == ("Heard: " + " / ".join(replies), before)


@pytest.mark.parametrize("name", [*GRAPHS, "subgraph", "beside"])
@pytest.mark.slow
def test_ending_a_plain_graph_runs_nothing_and_keeps_finished_work(mishap, name):
    mishap.start(name).raises()
    before = mishap.ledger
    mishap.recover("end")
    assert_finished(mishap)
    assert mishap.ledger == before
    assert ("booked" in mishap.owner.state.values["log"]) == (name == "beside")


@pytest.mark.slow
@on_both_stores
@on_both_archives
def test_results_and_endings_read_back_from_every_store(mishap):
    mishap.start("deep").raises()
    mishap.recover("end", {"wire-0": {"result": "Ref 77"}})
    assert f"wire with {json.dumps(WIRE[1])}: Ref 77" in last_word(mishap)
    mishap.start("deep").raises()
    mishap.recover("result", {"wire-0": {"error": "No such account"}})
    assert last_word(mishap).count("No such account") == 1
    assert len(mishap.owner.state.values["messages"]) == 9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batched", "per_call"])
def test_an_edited_call_is_shown_retried_and_answered_as_it_was_edited(mishap, name):
    args = {"to": "ACME", "amount": 15}
    edit = {"type": "edit", "edited_action": {"name": "wire", "args": args}}
    answer = {"decisions": [edit]} if name == "batched" else edit
    mishap.start(name).raises(lambda: mishap.approve(answer=answer))
    assert mishap.work[0].args == args
    mishap.is_killed(lambda: mishap.ask("retry"), took_effect=True)
    assert (mishap.work[0].args, mishap.owner.wired) == (args, ["wired 15"])
    mishap.recover("result", mishap.receipt())
    assert json.dumps(args) in last_word(mishap)
    assert_finished(mishap)


@pytest.mark.slow
def test_of_two_calls_that_were_cut_off_one_is_given_and_the_other_is_run(mishap):
    other = ("wire", {"to": "ACME", "amount": 20})
    mishap.start("batched", {"messages": [("user", json.dumps([WIRE, other, MAIL]))]})
    mishap.is_killed(took_effect=True)
    (mishap.folder / "ledger").write_text("")
    given = {"wire-0": {"result": "Ref 77"}}
    with pytest.raises(Conflict, match="found to have taken effect"):
        mishap.ask("result", given)
    mishap.recover("result", given, confirm_repeat=True)
    assert (mishap.ledger, last_word(mishap)) == (["wired 20"], "Heard: Ref 77 / Sent 20 / Mailed")


@pytest.mark.slow
def test_a_call_is_dealt_with_while_its_sibling_still_waits_for_its_own_review(mishap):
    other = ("wire", {"to": "ACME", "amount": 20})
    mishap.start("per_call", {"messages": [("user", json.dumps([WIRE, other]))]})
    mishap.is_killed(took_effect=True)
    (sibling,) = mishap.reviews.waiting()
    with pytest.raises(Invalid, match="Deal with that first"):
        mishap.reviews.decide(sibling, answer={"type": "approve"})
    mishap.recover("result", mishap.receipt())
    assert (len(mishap.owner.wired), mishap.reviews.waiting()) == (1, [sibling])
    assert mishap.reviews.carry_out(sibling, answer={"type": "approve"}).status == "succeeded"
    assert mishap.ledger == ["wired 150", "wired 20"]
    assert_finished(mishap)


@pytest.mark.slow
def test_calls_that_share_one_task_are_given_results_together(mishap):
    mishap.start("tool_node").raises()
    assert [work.name for work in mishap.work] == ["wire", "mail"]
    given = {"wire-0": {"error": "The bank is down"}}
    with pytest.raises(Invalid, match="for mail too"):
        mishap.ask("result", given)
    mishap.recover("result", given | {"mail-1": {"result": {"sent": True}}})
    *_, wire, _, answer = mishap.owner.state.values["messages"]
    assert (wire.status, answer.text) == ("error", 'Heard: The bank is down / {"sent": true}')
    assert_finished(mishap)


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("gated", {"result": {"refrence": "x"}}, "no field 'refrence'"),
        ("gated", {"result": {"amount": "lots"}}, "amount is not valid"),
        ("gated", {"result": {"log": "paid"}}, "log is not valid"),
        ("gated", {"error": "Declined"}, "no error handler"),
        ("gated", {"result": {}, "goto": "tell"}, "its own edges"),
        ("routed", {"result": {}}, "choose one of tell, __end__"),
        ("checked", {"result": {"amount": -1}}, "greater than 0"),
    ],
)
def test_a_result_that_the_graph_cannot_take_is_refused_and_uses_nothing_up(
    mishap, name, given, cause
):
    mishap.start(name).raises()
    rows = mishap.reviews.app.rows()
    assert cause in mishap.recover("result", {"pay": given}, expect="refused").error
    assert (mishap.review.needs_attention, mishap.reviews.app.rows()) == (True, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "given", "effects"),
    [
        ("routed", {"result": {"reference": "Ref 77"}, "goto": "tell"}, ["told Ref 77"]),
        ("handled", {"error": "Declined"}, ["apologised"]),
    ],
)
def test_a_node_given_by_hand_goes_where_it_would_have_gone(mishap, name, given, effects):
    mishap.start(name).is_killed(took_effect=True)
    mishap.recover("result", {"pay": given})
    assert mishap.ledger == [*effects, "wired 150"]
    assert_finished(mishap)


@pytest.mark.parametrize("name", ["batched", "deep", "later"])
def test_it_leaves_the_queue_once_the_application_moves_on(mishap, name):
    mishap.start(name).raises()
    (mishap.folder / "fail").touch()
    with pytest.raises(ConnectionError):
        mishap.owner.invoke(None)
    mishap.reviews.sync()
    assert mishap.review.status == "stuck"
    (mishap.folder / "fail").unlink()
    mishap.owner.invoke(None)
    mishap.reviews.sync()
    assert_finished(mishap)
    with pytest.raises(Conflict, match="No review needs attention"):
        mishap.ask("retry")


def test_a_later_failure_of_the_application_is_not_the_reviewers_to_deal_with(mishap):
    mishap.start("later").raises()
    (mishap.folder / "fail").touch()
    mishap.owner.invoke({"amount": 9000})
    with pytest.raises(ConnectionError):
        mishap.owner.invoke(Command(resume=True))
    mishap.reviews.sync()
    assert (mishap.reviews.thread().status, waiting_count(REVIEWER)) == ("failed", 0)
    mishap.recover("end", actor=OPERATOR)
    assert mishap.owner.state.next == ()


@pytest.mark.slow
def test_an_operator_retries_as_before_but_gives_no_result_for_a_review(mishap):
    mishap.start("batched").raises()
    with pytest.raises(Forbidden, match="role reviewer"):
        mishap.ask("end", actor=OPERATOR)

    def retry():
        thread = mishap.reviews.thread()
        return operate(
            actor=OPERATOR, thread=thread, intent=ActionRequest("retry"), reason="it is up"
        )

    mishap.raises(retry)
    assert mishap.review.status == "stuck"
    assert mishap.finish(retry()).status == "succeeded"
    assert_finished(mishap)


def test_of_two_people_one_acts_and_cancelling_that_brings_the_review_back(mishap):
    mishap.start("batched").raises()
    run = mishap.ask("retry", idempotency_key="once")
    assert (mishap.ask("retry", idempotency_key="once"), waiting_count(REVIEWER)) == (run, 0)
    with pytest.raises(Conflict, match="under way"):
        mishap.ask("end")
    cancel_run(actor=REVIEWER, run=run)
    assert (mishap.review.status, mishap.owner.wired) == ("stuck", [])


def test_a_run_that_lost_its_store_is_found_stuck_once_the_archive_catches_up(mishap, monkeypatch):
    mishap.start("batched")
    monkeypatch.setattr("timetravel.runs.jobs.catch_up", lambda run, full: None)
    mishap.raises()
    mishap.reviews.sync()
    assert (mishap.review.status, [work.name for work in mishap.work]) == ("stuck", ["wire"])


@pytest.mark.parametrize("change", [{"hand_over": True}, {"read_only": True}])
def test_where_nothing_may_be_written_it_says_who_can_act(mishap, change):
    mishap.start("batched").raises()
    with pytest.raises(Invalid, match="Only the backlog"):
        dismiss(actor=REVIEWER, review=mishap.review)
    Source.objects.update(**change)
    with pytest.raises(Invalid, match="Whoever runs the application"):
        mishap.ask("retry")
    dismiss(actor=REVIEWER, review=mishap.review)
    assert (waiting_count(REVIEWER), mishap.review.status) == (0, Review.Status.STUCK)


@pytest.mark.slow
def test_new_input_waits_while_reviewers_can_still_deal_with_a_stuck_thread(mishap, reviews):
    application = Actor("token:1", "chat", frozenset({"application"}))

    def waiting():
        found = pending_on(actor=application, source=Source.objects.get(), thread_id="t-1")
        return [review.status for review in found.reviews]

    mishap.start("batched").raises()
    assert waiting() == ["stuck"]
    Source.objects.update(hand_over=True)
    assert waiting() == []
    Source.objects.update(hand_over=False)
    mishap.recover("end")
    assert waiting() == []


@pytest.mark.slow
def test_ending_tells_a_subagents_caller_which_of_its_calls_had_finished(mishap):
    paying = {"subagent_type": "payer", "description": json.dumps([WIRE, ("ls", {"path": "/"})])}
    mishap.start("deep", {"messages": [("user", json.dumps([("task", paying)]))]}).raises()
    mishap.recover("end")
    finished, raised = last_word(mishap).splitlines()[1:]
    assert finished == 'ls with {"path": "/"}: This call had already been dealt with.'
    assert raised.startswith(f"wire with {json.dumps(WIRE[1])}: This call raised an error")


@pytest.mark.slow
@pytest.mark.parametrize("approved", ["ACME", "Globex"])
def test_ending_tells_each_of_two_callers_of_its_own_subagent_alone(mishap, approved):
    wires = [("wire", {"to": name, "amount": 5}) for name in ("ACME", "Globex")]
    tasks = [("task", {"subagent_type": "payer", "description": json.dumps([w])}) for w in wires]
    mishap.start("deep", {"messages": [("user", json.dumps(tasks))]})
    (mishap.key,) = [r.pk for r in mishap.reviews.waiting() if approved in str(r.interrupt.value)]
    mishap.raises()
    mishap.recover("end")
    replies = [said.text for said in mishap.owner.state.values["messages"] if said.type == "tool"]
    for reply, (_, args) in zip(replies, wires, strict=True):
        raised = f"wire with {json.dumps(args)}: This call raised an error"
        told = [line.partition(", and may")[0] for line in reply.splitlines()[1:]]
        assert told == ([raised] if args["to"] == approved else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "given", [lambda text: ("user", text), lambda text: {"role": "user", "content": text}, str]
)
def test_ending_a_deep_agent_changes_only_the_replies_however_its_input_was_given(mishap, given):
    mishap.start("deep", {"messages": [given(json.dumps([DELEGATE]))]}).raises()
    before = mishap.reviews.thread().head
    mishap.recover("end")
    history = ArchivedHistory(mishap.reviews.thread())
    states = [history.state(key).values for key in (before, history.thread.head)]
    (talk,) = [change for change in diff_fields(*states) if change.name == "messages"]
    assert [(part.name, part.kind) for part in talk.parts] == [("2", "added")]
