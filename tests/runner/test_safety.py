"""What keeps a decision from running twice, on the wrong question, or without saying so."""

import asyncio
import dataclasses
import sys
import time
from dataclasses import replace

import pytest
from langgraph.checkpoint.base import id as ids
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from tests.runner.harness import Gate, Thread, runs, wire
from tests.runner.payments import (
    TEN,
    Payment,
    approval,
    around,
    ask,
    ask_twice,
    gated,
    mark,
    pay,
    side_by_side,
)
from timetravel.runner import patches
from timetravel.runner.protocol.jobs import OperateJob

FIVE = {"amount": 5}


@pytest.mark.parametrize("graph", [approval, gated])
def test_the_same_decision_twice_pays_once(store, graph):
    thread = Thread(store, graph()).invoke(TEN)
    job = thread.job()
    assert thread.run(job).status == "succeeded"
    assert "moved on" in thread.refusal(job).error
    assert runs["pay"] == 1


def test_an_answer_to_the_first_question_never_answers_the_second(store):
    thread = Thread(store, approval(ask_twice)).invoke(TEN)
    stale = thread.job(answer="a")
    thread.decide(answer="a")
    assert "moved on" in thread.refusal(stale).error
    assert "no longer the one" in thread.refusal(thread.job(), at=stale.at).error


def test_a_question_whose_text_differs_from_the_reviewed_one_is_refused(store):
    thread = Thread(store, approval()).invoke(TEN)
    job = thread.job(answer="yes")
    assert "no longer the one" in thread.refusal(job, at=replace(job.at, digest="0")).error


def test_an_edit_from_rows_that_miss_a_siblings_answer_is_refused(store):
    thread = Thread(store, side_by_side(legal=ask, money=ask)).invoke(TEN)
    stale = thread.job("legal", answer="ok", edits=FIVE)
    thread.decide("money", answer="ok")
    assert "moved on" in thread.refusal(stale).error


def test_a_breakpoint_whose_subgraph_has_started_since_is_refused(store):
    graph = wire(Payment, {"inner": gated()}).compile(interrupt_before=["inner"])
    thread = Thread(store, graph).invoke(TEN)
    stale = thread.job()
    thread.decide()
    assert "moved on" in thread.refusal(stale).error
    assert runs == {"draft": 1}


def test_a_preview_writes_nothing_and_runs_nothing(store):
    thread = Thread(store, approval()).invoke(TEN)
    before = thread.rows(), runs.copy()
    rehearsal = thread.preview(answer="yes", edits=FIVE).rehearsal
    assert (rehearsal.edited, rehearsal.next) == (FIVE, ["ask"])
    assert (thread.rows(), runs) == before


class Dying(Gate):
    def __init__(self, after):
        super().__init__()
        self.after = after

    async def permit_write(self):
        if self.writes == self.after:
            raise ConnectionError("the worker is gone")
        await super().permit_write()


@pytest.mark.parametrize("written", [2, 3, 4])
def test_a_crash_before_an_edits_checkpoint_leaves_the_old_head_answerable(store, written):
    thread = Thread(store, around(side_by_side(ask=ask, reserve=mark("reserve")))).invoke(TEN)
    job, checkpoints = thread.job(answer="yes", edits=FIVE), thread.rows()[0]
    assert thread.run(job, Dying(written)).status == "failed"
    assert (thread.rows()[0], thread.job().at) == (checkpoints, job.at)
    thread.decide(answer="yes")
    assert thread.values["paid"] == 10
    assert runs == {"open": 1, "ask": 2, "reserve": 1, "pay": 1, "close": 1}


def test_no_row_is_written_without_a_permit(store):
    thread = Thread(store, approval()).invoke(TEN)
    before = thread.rows()
    assert thread.run(thread.job(answer="yes"), Dying(0)).status == "refused"
    assert (thread.rows(), runs["pay"]) == (before, 0)


class Racing(Gate):
    """Lets the application act just before one of the run's writes, or at its start.

    The first write is the claim.
    """

    def __init__(self, act, at=None):
        super().__init__()
        self.act, self.at = act, at

    async def start(self):
        await super().start()
        if self.at is None:
            await self.act()

    async def permit_write(self):
        await super().permit_write()
        if self.writes == self.at:
            await self.act()


def two_gates():
    nodes = {"draft": mark("draft"), "pay": pay, "ship": mark("ship")}
    return wire(Payment, nodes).compile(interrupt_before=["pay", "ship"])


def test_a_thread_that_moves_at_the_start_is_not_taken_past_its_next_breakpoint(store):
    thread = Thread(store, two_gates()).invoke(TEN)
    outcome = thread.run(thread.job(), Racing(lambda: thread.ainvoke(None)))
    assert (outcome.status, runs) == ("refused", {"draft": 1, "pay": 1})


def test_a_thread_that_moves_during_an_edit_is_not_taken_past_its_next_breakpoint(store):
    thread = Thread(store, two_gates()).invoke(TEN)
    outcome = thread.run(thread.job(edits=FIVE), Racing(lambda: thread.ainvoke(None), at=2))
    assert (outcome.status, runs) == ("failed", {"draft": 1, "pay": 1})
    assert "Something else wrote" in outcome.warnings[0]


def test_a_rejection_that_the_application_overtakes_is_not_a_success(store):
    thread = Thread(store, gated()).invoke(TEN)
    outcome = thread.run(thread.job(action="reject"), Racing(lambda: thread.ainvoke(None), at=2))
    assert (outcome.status, "had no effect" in outcome.error) == ("failed", True)


def test_an_id_that_was_consumed_at_the_last_moment_is_refused(store):
    graph = approval(lambda state: {"log": [interrupt(n) for n in range(4)]})
    thread = Thread(store, graph).invoke(TEN).invoke(Command(resume="a"))
    job = thread.job(answer="mine")
    theirs = Command(resume={job.at.interrupt_id: "theirs"})
    outcome = thread.run(job, Racing(lambda: thread.ainvoke(theirs), at=2))
    assert (outcome.status, "just as the run began" in outcome.error) == ("failed", True)
    assert (thread.state.interrupts[0].value, runs["ask"]) == (3, 3)


def test_a_run_that_the_application_overtakes_stops_after_that_step_and_says_so(store):
    nodes = {"draft": mark("draft"), "pay": pay, "ship": mark("ship")}
    thread = Thread(store, wire(Payment, nodes).compile(interrupt_before=["pay"])).invoke(TEN)
    outcome = thread.run(thread.job(), Racing(lambda: thread.ainvoke(None), at=2))
    assert (outcome.status, outcome.details) == ("failed", {"ran_twice": True})
    assert (runs["pay"], runs["ship"], thread.state.next) == (2, 1, ())
    assert "The application ran this step too" in outcome.error


@pytest.mark.parametrize("nested", [False, True])
def test_an_earlier_bare_answer_does_not_answer_the_next_question(store, nested):
    graph = approval(lambda state: {"log": [interrupt(n) for n in range(3)]})
    thread = Thread(store, around(graph) if nested else graph).invoke(TEN)
    thread.invoke(Command(resume="a")).decide(answer="b")
    assert [asked.value for asked in thread.state.interrupts] == [2]
    assert runs["pay"] == 0


@pytest.mark.parametrize("edits", [{}, FIVE])
@pytest.mark.parametrize("nested", [False, True])
def test_an_answer_that_crashed_its_node_can_be_replaced(store, edits, nested):
    graph = approval(ask_twice)
    thread = Thread(store, around(graph) if nested else graph).invoke(TEN)
    thread.decide(answer="a")
    failed = thread.run(thread.job(answer="crash"))
    assert (failed.status, failed.error) == ("failed", "RuntimeError: the bank is down")
    assert "ask_twice" in failed.traceback
    outcome = thread.decide(answer="b", edits=edits)
    assert "may repeat its effects" in outcome.rehearsal.notes[-1]
    assert (thread.values["amount"], thread.state.next) == ((TEN | edits)["amount"], ())
    assert (runs["draft"], runs["ask"], runs["pay"]) == (1, 4, 1)


def test_a_siblings_crash_is_still_a_crash_after_an_edit(store):
    thread = Thread(store, side_by_side(legal=ask, money=ask)).invoke(TEN)
    assert thread.run(thread.job("money", answer="crash")).status == "failed"
    thread.decide("legal", action="save", edits=FIVE)
    assert thread.job("money").at.crashed
    assert any("money failed earlier" in n for n in thread.preview("legal").rehearsal.notes)


class Verdict(BaseModel):
    ok: bool


def test_an_answer_that_fails_its_schema_is_blamed_and_can_be_corrected(store):
    graph = approval(lambda state: {"note": str(interrupt("ok?", response_schema=Verdict).ok)})
    thread = Thread(store, graph).invoke(TEN)
    outcome = thread.run(thread.job(answer={"ok": "perhaps"}))
    assert (outcome.status, outcome.field) == ("failed", "answer")
    thread.decide(answer={"ok": True}, edits=FIVE)
    assert thread.values == {"amount": 5, "note": "True", "log": ["draft", "paid 5"]}


def test_an_edit_that_skips_the_question_is_reported(store):
    thread = Thread(store, approval(lambda s: ask(s) if s["amount"] > 5 else None)).invoke(TEN)
    outcome = thread.run(thread.job(answer="no", edits=FIVE))
    assert (outcome.status, thread.values["log"]) == ("succeeded", ["draft", "paid 5"])
    assert "without asking" in outcome.warnings[0]


def test_a_breakpoint_whose_node_raised_can_be_continued_again(store):
    thread = Thread(store, gated(lambda state: {"note": str(10 // state["amount"])}))
    thread.invoke({"amount": 0})
    assert thread.run(thread.job()).status == "failed"
    assert thread.run(thread.job()).status == "failed"
    thread.decide(edits=FIVE)
    assert (thread.values["note"], runs) == ("2", {"draft": 1, "pay": 3})


def deferred():
    builder = wire(Payment, {"draft": mark("draft"), "pay": pay})
    builder.add_node("later", mark("later"), defer=True).add_edge("draft", "later")
    return builder.compile(interrupt_before=["pay"])


@pytest.mark.parametrize("graph", [gated, deferred, lambda: around(gated())])
def test_rejecting_ends_the_run_without_the_gated_node(store, graph):
    thread = Thread(store, graph()).invoke(TEN, metadata={"order": "A1"})
    values, before = thread.values, runs.copy()
    assert thread.decide(action="reject").rehearsal.next == []
    state = thread.state
    assert (state.next, state.values, state.metadata["order"]) == ((), values, "A1")
    assert (thread.invoke(None).values, runs) == (values, before)


def test_a_rejection_keeps_its_edits(store):
    thread = Thread(store, gated()).invoke(TEN)
    thread.decide(action="reject", edits={"note": "fraud"})
    assert (thread.values["note"], thread.state.next, runs["pay"]) == ("fraud", (), 0)


def test_decisions_that_make_no_sense_are_refused(sqlite_store):
    asking = Thread(sqlite_store, approval()).invoke(TEN)
    assert "Only a breakpoint" in asking.refusal(action="reject").error
    assert "nothing to save" in asking.refusal(action="save").error
    assert "no argument" in asking.refusal(argument_edits=FIVE).error
    assert Thread(sqlite_store, gated()).invoke(TEN).refusal(answer="yes").field == "answer"


def test_the_reviewer_is_told_of_another_subgraphs_breakpoint(sqlite_store):
    thread = Thread(sqlite_store, side_by_side(left=gated(), right=gated())).invoke(TEN)
    assert thread.preview().rehearsal.notes == [
        "Resuming also passes another subgraph's breakpoint, at pay."
    ]


def test_a_stop_ends_the_run_between_two_steps(store):
    gate = Gate()

    async def raw(state):
        gate.stop.set_result(None)
        await asyncio.sleep(0.01)
        return {"log": ["slow"]}

    graph = wire(Payment, {"ask": ask, "slow": raw, "pay": pay}).compile()
    thread = Thread(store, graph).invoke(TEN)
    assert thread.run(thread.job(answer="yes"), gate).status == "stopped"
    assert (thread.values["log"], thread.state.next) == (["yes 10", "slow"], ("pay",))


@pytest.mark.parametrize("graph", [approval, gated])
def test_a_renamed_node_is_refused(store, graph):
    thread = Thread(store, graph()).invoke(TEN)
    thread.load(wire(Payment, {"draft": mark("draft"), "other": pay}, (START, "draft")))
    assert "renamed" in thread.refusal().error


@dataclasses.dataclass
class Account:
    iban: str


def test_a_class_that_no_longer_loads_is_refused(store, monkeypatch):
    thread = Thread(store, gated()).invoke({**TEN, "note": Account("NO93")})
    monkeypatch.delattr(sys.modules[__name__], "Account")
    assert "Account, which does not load" in thread.refusal().error


def test_a_head_from_a_clock_that_runs_ahead_is_refused(sqlite_store, monkeypatch):
    now = time.time_ns
    with monkeypatch.context() as patch:
        patch.setattr(ids, "_last_v6_timestamp", None)
        patch.setattr(time, "time_ns", lambda: now() + 60 * 10**9)
        thread = Thread(sqlite_store, gated()).invoke(TEN)
    assert "clock" in thread.refusal().error


def test_an_encrypted_thread_stays_encrypted(store, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    thread = Thread(store, approval(), serde=EncryptedSerializer.from_pycryptodome_aes())
    job = thread.invoke(TEN).job(answer="yes", edits={"log": ["secret"]})
    with monkeypatch.context() as patch:
        patch.delenv("LANGGRAPH_AES_KEY")
        assert "LANGGRAPH_AES_KEY" in thread.refusal(job).error
    assert thread.run(job).status == "succeeded"
    assert thread.values["log"] == ["secret", "yes 10", "paid 10"]
    assert "secret" not in repr(thread.rows())


def test_a_resume_that_lacks_a_patch_is_refused_before_anything_is_written(
    sqlite_store, monkeypatch
):
    missing = patches.Patch("langgraph.prebuilt:ToolNode", "gone", lambda original: original)
    monkeypatch.setattr(patches, "PARALLEL_CALLS", (missing,))
    thread = Thread(sqlite_store, approval()).invoke(TEN)
    assert "the installed version lacks" in thread.refusal(answer="yes").error


def test_a_live_action_is_given_advice_of_its_own(sqlite_store):
    thread = Thread(sqlite_store, side_by_side(ask=ask, reserve=mark("reserve"))).invoke(TEN)
    decision = thread.job(action="save", edits={"log": []})
    action = OperateJob(replace(decision, at=decision.key))
    assert thread.refusal(decision).error.endswith("over it. Edit it at a later pause.")
    refused = thread.run(action)
    assert refused.error.endswith("over it. Roll back to this step with the edit instead.")
    assert (refused.status, refused.field) == ("refused", "edits.log")
    thread.decide(answer="yes")
    stale = thread.run(OperateJob(replace(action.live, edits=FIVE)))
    assert stale.error == "The thread has moved on since it was previewed: look at it again."
