"""Rolling back and editing: a new head is written, nothing runs, and nothing old changes."""

import pytest
from langchain_core.messages import HumanMessage
from langgraph.types import Command

from tests.support.apps import on_both_stores
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import Actor
from timetravel.conf import QueueConfig
from timetravel.errors import Conflict, Invalid
from timetravel.formats.channels import NULL_TASK, RESUME
from timetravel.formats.values import MASK
from timetravel.models import Run, Thread
from timetravel.reviews.actions import decide
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.validation import Proposal
from timetravel.runs import queue
from timetravel.runs.live_actions import jobs


@on_both_stores
def test_a_rollback_adds_one_checkpoint_and_the_whole_step_runs_again_on_continuing(live):
    live.start("payout")
    before, target = live.stored(), live.before("send")
    run = live.do("rollback", target, edits={"amount": "99.50"})
    assert before.items() < live.stored().items()
    assert len(live.stored()) == len(before) + 1
    state = live.state
    assert (state.next, state.values["log"], live.ran) == (("send",), ["check"], ["check", "tell"])
    assert "outcome" not in state.values
    assert state.parent_config["configurable"]["checkpoint_id"] == target
    assert (state.metadata["order_id"], run.operation.nodes) == ("ORD-7", ["send", "tell"])
    live.do("continue")
    assert live.app.payments() == ["Decimal('250.00')", "Decimal('99.50')"]
    assert live.state.values["log"] == ["check", "paid", "tell"]


def test_a_rollback_leaves_every_stored_row_and_can_itself_be_undone(live):
    end = live.start("payout").head_id
    rows, values = live.app.rows(), live.state.values
    live.do("rollback", live.before("check"))
    live.do("rollback", end)
    assert set(rows) < set(live.app.rows())
    assert (live.state.values, live.state.next, live.thread.status) == (values, (), "done")


@on_both_stores
@pytest.mark.parametrize("node", ["__start__", "two"])
def test_a_delta_channel_holds_neither_more_nor_less_after_a_rollback(live, node):
    live.start("journal", {"log": ["in"]})
    live.do("rollback", live.before(node))
    expected = ["in", "one"] if node == "two" else []
    assert live.state.values.get("log", []) == live.archived().get("log", []) == expected
    assert live.invoke(None).status == "done"
    assert live.state.values["log"] == ["in", "one", "two", "three"]


@pytest.mark.parametrize(
    ("graph", "node", "again"),
    [
        ("fan", "work", ["work", "work"]),
        ("siblings", "charge", ["email", "close"]),
        ("wrapped", "inside", ["check", "tell", "leave"]),
    ],
)
def test_routing_is_kept_and_siblings_and_subgraphs_run_again(live, graph, node, again):
    live.start(graph)
    first, log = live.ran, live.state.values["log"]
    assert set(again) <= set(live.do("rollback", live.before(node)).operation.nodes)
    live.do("continue")
    assert (live.ran, live.state.values["log"]) == (first + again, log)


def test_a_workflow_is_rolled_back_to_its_input_but_takes_no_edits(live):
    live.start("workflow")
    target = live.thread.checkpoint_set.earliest("checkpoint_id").checkpoint_id
    refused = live.do("rollback", target, edits={"amount": "1"}, expect="refused")
    assert "has no state fields" in refused.error
    live.do("rollback", target)
    live.do("continue")
    assert (live.ran, len(live.app.payments())) == (["reserve", "reserve"], 2)


def test_an_answer_that_the_application_may_be_acting_on_holds_an_edit_back(live):
    head = live.start("approval").head_id
    place = {"configurable": {"thread_id": "t-1", "checkpoint_ns": "", "checkpoint_id": head}}
    live.saver.put_writes(place, [(RESUME, True)], NULL_TASK)
    live.reviews.sync()
    with pytest.raises(Conflict, match="probably still running"):
        live.ask("edit", edits={"amount": "10"})


def test_the_last_answer_is_redone(live):
    live.start("chat", {"messages": [HumanMessage("Hello")]})
    live.do("rollback", live.before("reply"))
    live.do("continue")
    assert [message.content for message in live.state.values["messages"]] == ["Hello", "answer 2"]


@pytest.mark.parametrize(("graph", "node"), [("transfer", "transfer_funds"), ("checked", "remit")])
def test_a_breakpoint_is_reviewed_again_with_a_warning_that_its_node_has_run(live, graph, node):
    live.start(graph)
    live.reviews.carry_out(first := live.reviews.waiting()[0])
    live.do("rollback", live.before(node))
    (review,) = live.reviews.waiting()
    assert review != first
    assert ReviewContext(review).repeats
    with pytest.raises(Conflict, match="A review is waiting"):
        live.ask("continue")
    with pytest.raises(Conflict, match="may repeat its effects"):
        live.reviews.decide(review)
    assert len(live.app.payments()) == 1


def test_a_question_is_asked_again_and_its_old_answer_is_not_used(live):
    live.start("approval")
    live.invoke(Command(resume=True))
    live.do("rollback", live.before("confirm"))
    live.do("continue")
    (review,) = live.reviews.waiting()
    assert (review.node, ReviewContext(review).repeats) == ("confirm", ["confirm"])
    assert len(live.app.payments()) == 1


@pytest.mark.slow
def test_a_waiting_review_is_closed_by_going_back_but_cannot_be_jumped_over(live):
    live.start("transfer")
    live.reviews.carry_out(live.reviews.waiting()[0])
    past = live.before("notify")
    live.do("rollback", live.before("transfer_funds"))
    (review,) = live.reviews.waiting()
    with pytest.raises(Conflict, match="may lie past it"):
        live.ask("rollback", past)
    live.do("rollback", live.before("assess"))
    review.refresh_from_db()
    assert review.status == "closed"


def test_a_rollback_into_a_subgraph_or_with_one_that_remembers_is_refused(live):
    live.start("wrapped")
    with pytest.raises(Invalid, match=r"into a subgraph.*fork"):
        live.ask("rollback", live.before("send"))
    live.saver.delete_thread("t-1")
    live.thread.delete()
    live.start("remembering", interrupt_before=["memory"])
    Thread.objects.update(updated_at="2020-01-01T00:00Z")
    run = live.do("rollback", live.before("begin"), confirm_stalled=True, expect="refused")
    assert "checkpointer=True" in run.error
    live.invoke(None)
    with pytest.raises(Invalid, match=r"checkpointer=True.*fork"):
        live.ask("rollback", live.before("begin"))


def test_an_invalid_edit_or_an_unknown_checkpoint_writes_nothing(live):
    live.start("typed", {"quantity": 3})
    rows = live.app.rows()
    with pytest.raises(Invalid, match="no such checkpoint"):
        live.ask("rollback", "1f000000-0000-6000-8000-000000000000")
    with pytest.raises(Invalid, match="Did you mean quantity"):
        live.ask("edit", edits={"quantiti": 1})
    with pytest.raises(Invalid, match="nothing to save"):
        live.ask("edit", edits={"quantity": 3})
    for arguments in (["edit"], ["rollback", live.before("pack")]):
        run = live.do(*arguments, edits={"quantity": -1}, expect="refused")
        assert "greater than 0" in run.error
    assert live.app.rows() == rows


def test_a_rollback_repairs_a_head_that_its_own_graph_cannot_read(live, configure):
    configure(quiet_period=0)
    live.start("typed", {"quantity": 3}, interrupt_before=["pack"])
    live.graph.update_state(live.app.config("t-1"), {"quantity": -1})
    live.reviews.sync()
    live.do("rollback", live.before("pack"), confirm_stalled=True)
    assert live.state.values["quantity"] == 3


@on_both_stores
def test_an_edit_keeps_the_failure_and_the_finished_sibling_for_the_retry(live):
    live.start("siblings", fail=True)
    refused = live.do("edit", edits={"note": "mine"}, expect="refused")
    assert "email has already written note" in refused.error
    live.do("edit", edits={"amount": "10"})
    assert (live.thread.status, live.app.payments()) == ("failed", [])
    live.do("retry")
    assert (live.ran, live.app.payments()) == (["email", "close"], ["Decimal('10')"])


def test_an_edit_reaches_the_subgraph_that_failed(live):
    live.start("wrapped", fail=True)
    with pytest.raises(Invalid, match="only that subgraph"):
        live.ask("edit", live.thread.head_id, edits={"amount": "10"})
    live.do("edit", edits={"amount": "10"})
    live.do("retry")
    assert live.app.payments() == ["Decimal('10')"]
    assert live.ran == ["enter", "check", "tell", "leave"]


def test_an_edit_of_a_finished_thread_sets_a_reducer_field(live):
    live.start("payout")
    live.do("edit", edits={"log": ["corrected"]})
    assert (live.state.values["log"], live.thread.status) == (["corrected"], "done")


PAUSES = pytest.mark.parametrize(
    ("graph", "answer"), [("transfer", {}), ("nested", {"answer": True})]
)


@PAUSES
def test_an_edit_moves_the_waiting_review_to_the_new_checkpoint(live, graph, answer):
    live.start(graph)
    (review,) = live.reviews.waiting()
    live.do("edit", edits={"amount": "10"})
    (moved,) = live.reviews.waiting()
    assert (moved, live.app.payments()) == (review, [])
    assert moved.checkpoint_id > review.checkpoint_id
    assert live.reviews.carry_out(moved, **answer).status == "succeeded"
    assert live.app.payments() == ["Decimal('10')"]


@PAUSES
def test_an_edit_in_the_queue_never_changes_what_a_reviewer_then_approves(live, graph, answer):
    live.start(graph)
    edit = live.ask("edit", edits={"amount": "9000"})
    decision = live.reviews.decide(live.reviews.waiting()[0], **answer)
    statuses = [live.finish(run).status for run in (edit, decision)]
    assert sorted(statuses) == ["refused", "succeeded"]
    assert "Decimal('9000')" not in live.app.payments()


def test_an_edit_voids_a_first_approval(live, configure):
    configure(queues={"large": QueueConfig(two_approvals_when="state.amount > 100")})
    live.start("transfer")
    assert live.reviews.decide(live.reviews.waiting()[0]) is None
    live.do("edit", edits={"note": "urgent"})
    second = Actor("user:3", "reviewer-2", frozenset({"reviewer"}))
    assert decide(actor=second, review=live.reviews.waiting()[0], proposal=Proposal()) is None
    live.reviews.drain()
    assert live.app.payments() == []


@on_both_stores
def test_an_edit_never_writes_a_mask_back(live):
    live.start("account", {"login": {"user": "ada", "password": "hunter2-planted"}})
    run = live.do("edit", edits={"login": {"user": "grace", "password": MASK}})
    assert live.state.values["login"] == {"user": "grace", "password": "hunter2-planted"}
    assert "hunter2" not in str(run.result)


def test_a_lost_rollback_is_known_from_the_store(live):
    live.start("payout")
    done = live.do("rollback", live.before("send"))
    assert jobs.LiveActionKind.proven(done, ArchivedHistory(live.thread)) == "succeeded"
    live.ask("rollback", live.before("check"))
    lost = queue.take_next_run(live.reviews.specs)
    assert jobs.LiveActionKind.proven(lost, ArchivedHistory(live.thread)) == Run.Status.FAILED
