"""Of all the parties that share a store, one at a time moves a thread on."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from tests.runner.harness import Gate, Postgres, Thread, runs, wire
from tests.runner.payments import TEN, Payment, approval, around, ask, gated, mark, side_by_side
from timetravel.client import AlreadyClaimed, claim
from timetravel.formats.channels import CLAIM


def application(thread, act):
    """Calls `act` with the graph on the application's own sync saver."""
    kind = PostgresSaver if isinstance(thread.store, Postgres) else SqliteSaver
    with kind.from_conn_string(thread.store.address) as saver:
        return act(thread.graph.copy({"checkpointer": saver}))


def is_free(thread, **options):
    def act(graph):
        with claim(graph, thread.config, **options):
            return True

    try:
        return application(thread, act)
    except AlreadyClaimed:
        return False


class Together(Gate):
    """Holds a run at its start until its rivals have passed every check too."""

    def __init__(self, barrier):
        super().__init__()
        self.barrier = barrier

    async def start(self):
        await super().start()
        self.barrier.wait(60)


@pytest.mark.parametrize("graph", [approval, gated, lambda: around(approval())])
def test_of_three_runs_that_start_together_one_pays(store, graph):
    thread, barrier = Thread(store, graph()).invoke(TEN), threading.Barrier(3)
    jobs = [thread.job(), thread.job(), thread.job(edits={"amount": 5})]
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda job: thread.run(job, Together(barrier)), jobs))
    assert sorted(outcome.status for outcome in outcomes) == ["refused", "refused", "succeeded"]
    assert (runs["pay"], thread.state.next) == (1, ())


def test_a_claim_changes_nothing_that_the_application_reads(store):
    thread = Thread(store, side_by_side(ask=ask, reserve=mark("reserve"))).invoke(TEN)
    before = thread.state
    assert is_free(thread)
    assert [write.channel for write in thread.rows()[1]].count(CLAIM) == 2
    assert thread.state == before


def test_a_run_is_refused_while_the_application_has_the_claim(store):
    thread = Thread(store, approval()).invoke(TEN)
    job = thread.job(answer="mine")

    def act(graph):
        with claim(graph, thread.config, job.at.interrupt_id):
            assert "taken first by the application" in thread.refusal(job).error
            assert not is_free(thread)
            graph.invoke(Command(resume={job.at.interrupt_id: "yes"}), thread.config)

    application(thread, act)
    assert runs["pay"] == 1
    assert not is_free(thread, interrupt_id=job.at.interrupt_id)
    assert is_free(thread)


def test_the_application_cannot_claim_any_step_of_a_run_until_it_has_ended(store):
    free = []

    def look(state):
        free.append(is_free(thread))
        return {}

    nodes = {"first": look, "second": look, "ask": ask}
    thread = Thread(store, wire(Payment, nodes).compile(interrupt_before=["first"])).invoke(TEN)
    thread.decide(edits={"amount": 5})
    assert (free, is_free(thread)) == ([False, False], True)


def test_a_node_that_raises_releases_the_claim_and_a_cancelled_application_does_not(store):
    thread = Thread(store, approval(lambda state: 1 / interrupt("By?"))).invoke(TEN)
    assert thread.run(thread.job(answer=0)).status == "failed"

    async def cancelled(graph):
        async with claim(graph, thread.config):
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(thread.owner(cancelled))
    assert (is_free(thread), is_free(thread, take_over=True), is_free(thread)) == (
        False,
        True,
        True,
    )


def test_an_unclaimed_answer_to_one_of_two_questions_is_noticed(store):
    def slow(state):
        answer = interrupt("Pay?")
        if answer == "mine":
            theirs = Command(resume={job.at.interrupt_id: "theirs"})
            rival = threading.Thread(target=thread.invoke, args=[theirs])
            rival.start()
            rival.join()
        return {"log": [answer]}

    thread = Thread(store, side_by_side(money=slow, legal=ask)).invoke(TEN)
    job = thread.job("money", answer="mine")
    outcome = thread.run(job)
    assert (outcome.status, outcome.details) == ("failed", {"ran_twice": True})
    assert thread.values["log"] == ["theirs"]


def test_a_suspended_run_finishes_the_whole_node_of_a_subgraph(store):
    gate = Gate()
    gate.suspending = True
    thread = Thread(store, around(approval())).invoke(TEN)
    outcome = thread.run(thread.job(answer="yes"), gate)
    assert (outcome.status, runs["pay"], thread.state.next) == ("stopped", 1, ("close",))
    assert outcome.stopped_at == thread.state.config["configurable"]["checkpoint_id"]


def test_a_run_that_reaches_a_breakpoint_is_not_suspended_in_front_of_it(store):
    gate = Gate()
    gate.suspending = True
    graph = wire(Payment, {"ask": ask, "ship": mark("ship")}).compile(interrupt_before=["ship"])
    thread = Thread(store, graph).invoke(TEN)
    assert thread.run(thread.job(answer="yes"), gate).status == "succeeded"
    assert thread.state.next == ("ship",)
