"""Decisions and live actions that `langgraph dev` and Aegra carry out."""

import pytest

from tests.support.reviews import REVIEWER, signed_in
from tests.support.served_reviews import Proxy, ServedReviews, on_both_apis, on_every_way
from timetravel import conf
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid, Unconfirmed
from timetravel.models import Review, Source, Thread
from timetravel.reviews.actions import request_preview
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.policies import proposal_for
from timetravel.reviews.receipts import receipt_of
from timetravel.reviews.validation import Proposal
from timetravel.runs.live_actions.actions import operate
from timetravel.runs.live_actions.definitions import ActionRequest
from timetravel.runs.live_actions.recovery import recover
from timetravel.runs.served.limits import KEEPS_ITS_ANSWER, why_no_edit, why_no_resume
from timetravel.sources.actions import change_source
from timetravel.threads.blame import Blame


def ended(run):
    return run.status, run.error


def recovered(served, thread_id, action, **options):
    thread = served.thread(thread_id)
    return served.finish(
        recover(actor=SHELL, thread=thread, action=action, reason="checked", **options)
    )


@on_every_way
def test_an_answer_runs_with_the_paused_runs_context_and_with_its_edits_as_typed(served):
    server = served.server
    thread_id, review = served.pause("payment", context={"tenant": "acme"})
    edits = {"amount": 90, "log": ["corrected"], "fees": 0}
    preview = request_preview(actor=REVIEWER, review=review, proposal=Proposal(edits=edits))
    assert served.finish(preview).result["rehearsal"]["next"] == ["confirm"]
    assert served.proxy.runs_sent == 0

    run = served.carry_out(review, answer=True, edits=edits)

    assert ended(run) == ("succeeded", "")
    [payment] = server.payments(thread_id)
    assert payment | edits | {"tenant": "acme"} == payment
    assert server.state(thread_id)["values"]["log"] == ["corrected", "paid", "receipt"]
    assert server.status(thread_id) == "idle"
    assert server.runs(thread_id)[0]["run_id"] == run.result["server_run"]
    assert (review.status, served.thread(thread_id).standing) == ("decided", "done")
    thread = served.thread(thread_id)
    versions = Blame(ArchivedHistory(thread), thread.head).of_field("log").versions
    assert versions[1].author.doubt.startswith(f"{REVIEWER.name} also changed it")
    receipt = receipt_of(run.decision, ArchivedHistory(served.thread(thread_id)))
    assert receipt.ran == ["confirm", "receipt"]
    assert receipt.edits["amount"] == {"before": 250, "after": 90}
    assert (receipt.confirmed, receipt.executed) == (True, True)
    # No claim or scratch thread is left, at the server or in the archive.
    served.sync()
    assert [t["thread_id"] for t in server.call("POST", "/threads/search", {})] == [thread_id]
    assert [thread.thread_id for thread in Thread.objects.all()] == [thread_id]


@on_every_way
def test_a_breakpoint_is_approved_with_its_config_or_rejected(served):
    server = served.server
    config = {"configurable": {"region": "eu"}}
    approved, review = served.pause(
        "breakpoint", config=config, interrupt_before=["pay", "receipt"]
    )
    assert ended(served.carry_out(review, edits={"fees": 7})) == ("succeeded", "")
    assert [(paid["region"], paid["fees"]) for paid in server.payments(approved)] == [("eu", 7)]
    if server.kind == "langgraph" or served.source.owner:  # Aegra's API does not show them
        assert server.state(approved)["next"] == ["receipt"]

    rejected, review = served.pause("breakpoint")
    with pytest.raises(Invalid, match="together with the decision"):
        served.decide(review, action="save", edits={"amount": 1})
    assert ended(served.carry_out(review, action="reject")) == ("succeeded", "")
    assert (server.state(rejected)["next"], server.status(rejected)) == ([], "idle")
    assert (server.payments(rejected), served.thread(rejected).standing) == ([], "done")


@pytest.mark.parametrize("served", ["langgraph", "aegra-tables"], indirect=True)
def test_calls_that_share_a_task_are_resumed_only_if_none_could_repeat_an_effect(served, configure):
    def pause(tools, **options):
        return served.pause("batched", {"messages": [("user", tools)]}, **options)

    server = served.server
    paid, review = pause("refund wire")
    delegated, inner = pause("refund delegate")
    looked_up, harmless = pause("look_up wire")
    approval = {"decisions": [{"type": "approve"}]}
    for waiting, answer in [(review, True), (review, False), (inner, approval), (harmless, True)]:
        with pytest.raises(Invalid, match=r"One task makes 2 tool calls.*safe_tools"):
            served.decide(waiting, answer=answer)
    assert (served.waiting(paid), served.proxy.runs_sent) == ([review], 0)
    page = signed_in("reviewer").get(review.get_absolute_url()).text
    assert "(refund, wire)" in page
    assert ">Reject and end the run<" in page

    assert proposal_for(ReviewContext(review), "reject").action == "reject"
    for thread_id, waiting in [(paid, review), (delegated, inner)]:
        assert ended(run := served.carry_out(waiting, action="reject")) == ("succeeded", "")
        assert [payment["cents"] for payment in server.payments(thread_id)] == [1]
        assert (server.status(thread_id), served.waiting(thread_id)) == ("idle", [])
        assert "may have had" in server.state(thread_id)["values"]["messages"][-1]["content"]
        assert "are not undone" in signed_in("reviewer").get(run.get_absolute_url()).text

    configure(experiments=conf.current().experiments.model_copy(update={"safe_tools": ["look_*"]}))
    with pytest.raises(Invalid, match="A question takes an answer"):
        served.decide(harmless, action="reject")
    assert ended(served.carry_out(harmless, answer=True)) == ("succeeded", "")
    assert [payment["cents"] for payment in server.payments(looked_up)] == [2]


def test_a_safe_tool_that_asks_does_not_let_the_call_beside_it_run_again():
    tools, is_safe = ["refund", "ask"], {"ask"}.__contains__
    assert why_no_resume(tools, is_safe, {"action": "ask"})
    assert not why_no_resume(tools, is_safe, {"action": "refund"})
    assert not why_no_resume(["ask", "ask"], is_safe, {"action": "ask"})


@on_every_way
def test_each_answer_reaches_its_own_question(served):
    server = served.server
    thread_id, _ = served.pause("signoff")
    finance, legal = served.waiting(thread_id)
    assert ended(served.carry_out(legal, answer="L", edits={"note": "seen"})) == ("succeeded", "")
    assert served.waiting(thread_id) == [finance]
    assert server.status(thread_id) == "interrupted"
    assert ReviewContext(served.waiting(thread_id)[0]).state.values["note"] == "seen"
    refused = served.carry_out(finance, answer="F", edits={"note": "again"})
    assert (refused.status, refused.result["field"]) == ("refused", "edits.note")
    assert ended(served.carry_out(finance, answer=None)) == ("succeeded", "")
    assert server.state(thread_id)["values"]["log"] == ["finance? None", "legal? L", "signed"]

    thread_id, name = served.pause("form")
    assert ended(served.carry_out(name, answer="Ada")) == ("succeeded", "")
    assert ended(served.carry_out(served.waiting(thread_id)[0], answer=36)) == ("succeeded", "")
    assert server.state(thread_id)["values"]["log"] == ["Ada", 36]

    thread_id, inner = served.pause("nested")
    with pytest.raises(Invalid, match="inside a subgraph"):
        served.decide(inner, answer=True, edits={"amount": 1})
    assert ended(served.carry_out(inner, answer=True)) == ("succeeded", "")
    assert len(server.payments(thread_id)) == 1

    thread_id, inner = served.pause("delegating")
    run = served.carry_out(inner, answer={"decisions": [{"type": "approve"}]})
    assert (*ended(run), len(server.payments(thread_id))) == ("succeeded", "", 1)


@on_every_way
def test_a_failed_step_returns_to_the_queue_and_is_tried_again_as_it_was_answered(served):
    server = served.server
    thread_id, review = served.pause("payment", context={"tenant": "acme"})
    with server.fault("fail", thread_id):
        run = served.carry_out(review, answer=True, edits={"amount": 90})
    assert ended(run) == ("failed", "ConnectionError('the bank is down')")
    assert (review.status, server.status(thread_id)) == ("failed", "error")
    receipt = receipt_of(run.decision, ArchivedHistory(served.thread(thread_id)))
    assert receipt.edits == {"amount": {"before": 250, "after": 90}}

    # The server would pay on the strength of the first answer.
    with pytest.raises(Unconfirmed):
        served.decide(review, answer=False)
    declined = served.carry_out(review, answer=False, confirm_repeat=True)
    assert (*ended(declined), review.status) == ("refused", KEEPS_ITS_ANSWER, "failed")
    assert server.payments(thread_id) == []

    assert ended(recovered(served, thread_id, "retry")) == ("succeeded", "")
    assert [(paid["amount"], paid["tenant"]) for paid in server.payments(thread_id)] == [
        (90, "acme")
    ]
    assert (server.status(thread_id), Review.objects.pending().count()) == ("idle", 0)


@on_both_apis
def test_an_operator_retries_the_applications_failed_run_and_is_told_what_is_missing(served):
    server, thread_id = served.server, "0d0d0d0d-0000-4000-8000-000000000001"
    with server.fault("fail", thread_id):
        server.start("unasked", thread_id=thread_id, context={"tenant": "acme"})
    served.sync()
    thread = served.thread(thread_id)
    first = thread.checkpoint_set.order_by("checkpoint_id")[1].checkpoint_id
    for intent in (ActionRequest("edit", edits={"amount": 1}), ActionRequest("rollback", first)):
        with pytest.raises(Invalid, match="This thread's server") as refusal:
            operate(actor=SHELL, thread=thread, intent=intent, reason="why")
        page = signed_in("admin").get(thread.get_absolute_url()).text
        assert str(refusal.value).replace("'", "&#x27;") in page
    with pytest.raises(Invalid, match="cannot take a result"):
        recovered(served, thread_id, "result", results={"pay": {"result": {}}})

    retry = operate(actor=SHELL, thread=thread, intent=ActionRequest("retry"), reason="it is up")

    assert ended(served.finish(retry)) == ("succeeded", "")
    assert [paid["tenant"] for paid in server.payments(thread_id)] == ["acme"]
    assert server.status(thread_id) == "idle"


@on_every_way
def test_an_agents_call_is_edited_and_a_failed_one_is_ended_with_a_reply(served):
    server = served.server
    thread_id, review = served.pause("agent")
    shown = server.state(thread_id)["values"]["messages"]
    edited = {"name": "refund", "args": {"order": "ORD-7", "cents": 450}}
    run = served.carry_out(
        review,
        answer={"decisions": [{"type": "edit", "edited_action": edited}]},
        edits={"messages": [shown[0] | {"content": "Refund half"}, shown[1]]},
    )
    assert ended(run) == ("succeeded", "")
    assert [paid["cents"] for paid in server.payments(thread_id)] == [450]
    [call] = receipt_of(run.decision, ArchivedHistory(served.thread(thread_id))).calls
    assert (call.verdict, call.executed) == ("edited", edited["args"])
    asked, called, *_ = server.state(thread_id)["values"]["messages"]
    assert (asked["content"], called["usage_metadata"]["total_tokens"]) == ("Refund half", 17)

    thread_id, review = served.pause("agent")
    with server.fault("fail", thread_id):
        run = served.carry_out(review, answer={"decisions": [{"type": "approve"}]})
    assert (run.status, review.status) == ("failed", "stuck")
    assert ended(recovered(served, thread_id, "end")) == ("succeeded", "")
    state = server.state(thread_id)
    assert (state["next"], server.status(thread_id)) == ([], "idle")
    assert state["values"]["messages"][-1]["content"].startswith("A person ended the run.")
    assert (server.payments(thread_id), Review.objects.pending().count()) == ([], 0)


@on_both_apis
def test_a_run_whose_settings_are_gone_is_not_resumed_with_the_defaults(served):
    server = served.server
    thread_id, review = served.pause("payment", context={"tenant": "acme"})
    server.call("DELETE", f"/threads/{thread_id}/runs/{server.runs(thread_id)[0]['run_id']}")

    run = served.carry_out(review, answer=True)

    # An Agent Server deletes a run's checkpoints with it, so nothing waits there any more.
    left = "open" if server.kind == "aegra" else "closed"
    assert (run.status, review.status, served.proxy.runs_sent) == ("refused", left, 0)
    assert "context and config are not known" in run.error


def test_another_users_run_goes_on_as_the_sources_user_only_if_that_is_allowed(
    archive, guarded_server
):
    server = guarded_server.emptied()
    with Proxy(server.url) as proxy:
        served = ServedReviews(server, proxy, headers={"x-api-key": "key-desk"})
        thread_id, review = served.pause("payment")
        run = served.carry_out(review, answer=True)
        assert (run.status, review.status, proxy.runs_sent) == ("refused", "open", 0)
        assert "as the user 'alice', and would go on as 'desk'" in run.error

        change_source(actor=SHELL, source=served.source, resume_as_own_user=True)
        assert ended(served.carry_out(review, answer=True)) == ("succeeded", "")
        assert [paid["user"] for paid in server.payments(thread_id)] == ["desk"]
        assert "alice" not in str(server.runs(thread_id)[0])

        change_source(actor=SHELL, source=served.source, resume_as_own_user=False)
        served = ServedReviews(server, proxy, headers={"x-api-key": "key-alice"})
        thread_id, review = served.pause("payment")
        assert ended(served.carry_out(review, answer=True)) == ("succeeded", "")
        assert [paid["user"] for paid in server.payments(thread_id)] == ["alice"]


@pytest.mark.parametrize(
    ("value", "schema", "editable"),
    [
        (250, {"type": "integer"}, True),
        ("2.50", {"type": "string"}, True),
        (["a"], {"type": "array", "items": {"type": "string"}}, True),
        ({"zip": "0150"}, {"type": "object"}, True),
        ("a note", None, True),
        ("2.50", {"anyOf": [{"type": "number"}, {"type": "string"}]}, False),
        (None, {"type": "string", "format": "date"}, False),
        ([], {"type": "array", "items": {"$ref": "#/$defs/Line"}}, False),
        ({"price": "2.50"}, {"type": "object"}, False),
        ("2030-01-31", None, False),
        ({"sku": "kettle"}, None, False),
    ],
)
def test_a_field_is_editable_unless_json_could_change_its_type(value, schema, editable):
    source = Source(kind="agent_server", server_url="http://127.0.0.1:1")
    assert (not why_no_edit(source, "field", value, schema)) == editable
