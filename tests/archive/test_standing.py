"""Status and questions after each call, on Postgres and on a SQLite store without `task_path`."""

import asyncio
from contextlib import suppress

import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from tests.archive.reading import fresh_picture, head, ingest, picture, report, thread
from tests.support.apps import on_both_stores
from tests.support.bank import Transfer, ask, ask_twice, line, note
from timetravel.models import Review

pytestmark = on_both_stores


@pytest.fixture
def step(archive, app):
    """Calls a graph, syncs, and returns the status and the open questions."""
    if not app.is_postgres:
        app.execute(
            "CREATE TRIGGER forget AFTER INSERT ON writes"
            " BEGIN UPDATE writes SET task_path = '' WHERE rowid = new.rowid; END"
        )

    def call(graph, value):
        with suppress(ValueError):
            app.invoke(graph, "t-1", value)
        assert picture(ingest(app.address)) == fresh_picture(app.address)
        waiting = Review.objects.filter(status="open")
        return thread().status, *(review.interrupt.value for review in waiting)

    return call


def fail(state):
    raise ValueError("declined")


def handled_by(handler):
    builder = StateGraph(Transfer).add_node("pay", fail, error_handler=handler)
    return builder.add_edge(START, "pay").compile()


def test_a_handled_error_ends_done_and_is_still_shown(step):
    assert step(handled_by(note("refunded")), {}) == ("done",)
    errors = [error for found in report()["checkpoints"] for error in found["errors"]]
    assert errors == [{"node": "pay", "error": "ValueError('declined')"}]


def test_a_thread_is_running_while_its_error_handler_is(step, app):
    class Killed(BaseException):
        pass

    def stop(state):
        raise Killed

    with suppress(Killed):
        app.invoke(handled_by(stop), "t-1", {})
    table = "checkpoint_writes" if app.is_postgres else "writes"
    source = f"SELECT task_id FROM {table} WHERE channel = '__error_source_node__'"
    app.execute(f"DELETE FROM {table} WHERE channel = '__error__' AND task_id NOT IN ({source})")
    ingest(app.address)
    assert thread().status == "running"


def test_an_error_handler_that_fails_fails_the_thread(step):
    assert step(handled_by(fail), {}) == ("failed",)


def test_an_error_handler_can_ask(step):
    graph = handled_by(ask("Refund?"))
    assert step(graph, {}) == ("interrupted", "Refund?")
    assert Review.objects.get().node == "__error_handler__pay"
    assert step(graph, Command(resume="yes")) == ("done",)


def test_a_subgraph_with_its_own_memory_asks_anew_on_each_call(step):
    graph = line(outer=line(fill=ask_twice).compile(checkpointer=True)).compile()
    for _ in range(2):
        assert step(graph, {}) == ("interrupted", "Name?")
        assert step(graph, Command(resume="Ada")) == ("interrupted", "Age?")
        assert step(graph, Command(resume=36)) == ("done",)
    assert [review.ns for review in Review.objects.all()] == ["outer"] * 4


def test_a_subgraph_called_twice_in_one_task_asks_twice(step):
    inner = line(confirm=lambda state: {"log": [interrupt(state["note"])]}).compile()

    def both(state):
        return {"log": [inner.invoke({"note": name})["log"][0] for name in ("One?", "Two?")]}

    graph = line(both=both).compile()
    assert step(graph, {}) == ("interrupted", "One?")
    assert step(graph, Command(resume="a")) == ("interrupted", "Two?")
    assert step(graph, Command(resume="b")) == ("done",)


def test_a_node_that_catches_its_subgraphs_error_can_ask(step):
    inner = line(charge=fail).compile()

    def careful(state):
        try:
            return inner.invoke(state)
        except ValueError:
            return {"log": [interrupt("Try another card?")]}

    graph = line(careful=careful).compile()
    assert step(graph, {}) == ("interrupted", "Try another card?")
    assert step(graph, Command(resume="no")) == ("done",)


def test_a_subgraph_that_fails_after_its_question_is_not_asked_again(step):
    graph = line(outer=line(confirm=ask("Pay?"), charge=fail).compile()).compile()
    assert step(graph, {}) == ("interrupted", "Pay?")
    assert step(graph, Command(resume="yes")) == ("failed",)


@pytest.mark.parametrize("callee", ["subgraph", "remembering subgraph", "task"])
def test_a_caller_that_fails_after_its_callee_was_answered_is_not_asked_again(step, callee):
    inner = line(confirm=ask("Pay?"), pay=note("paid"))
    inner = inner.compile(checkpointer="remembering" in callee or None)

    @task
    def confirm():
        return interrupt("Pay?")

    def caller(state):
        fail(confirm().result() if callee == "task" else inner.invoke(state))

    graph = line(caller=caller).compile()
    assert step(graph, {}) == ("interrupted", "Pay?")
    assert step(graph, Command(resume="yes")) == ("failed",)
    assert step(graph, None) == ("failed",)


def test_each_task_of_an_entrypoint_asks_once(step):
    @task
    def confirm(name):
        return interrupt(name)

    @entrypoint()
    def flow(value):
        return [confirm("One?").result(), confirm("Two?").result(), interrupt("Three?")]

    assert step(flow, "go") == ("interrupted", "One?")
    assert step(flow, Command(resume="a")) == ("interrupted", "Two?")
    assert step(flow, Command(resume="b")) == ("interrupted", "Three?")
    assert step(flow, Command(resume="c")) == ("done",)


@pytest.mark.parametrize("attempt", range(4))  # task IDs, which are random, must not matter
def test_a_task_that_crashes_on_its_answer_is_failed(step, attempt):
    @task
    def confirm():
        fail(interrupt("Pay?"))

    @task
    def checkout():
        return confirm().result()

    @entrypoint()
    def flow(value):
        return checkout().result()

    assert step(flow, "go") == ("interrupted", "Pay?")
    assert step(flow, Command(resume="yes")) == ("failed",)


@pytest.mark.parametrize("nested", [False, True])
def test_a_node_that_crashes_on_its_answer_is_failed(step, nested):
    graph = line(confirm=lambda state: fail(interrupt("Pay?"))).compile()
    graph = line(outer=graph).compile() if nested else graph
    assert step(graph, {}) == ("interrupted", "Pay?")
    assert step(graph, Command(resume="yes")) == ("failed",)
    assert Review.objects.get().closure == "answered_elsewhere"


@pytest.mark.parametrize("inside", ["root", "subgraph", "remembering subgraph"])
def test_an_answer_of_the_wrong_type_leaves_its_question_open(step, inside):
    def count(state):
        return {"log": [interrupt(name, response_schema=int) for name in ("One?", "Two?")]}

    graph = line(count=count).compile(checkpointer="remembering" in inside or None)
    graph = graph if inside == "root" else line(outer=graph).compile()
    assert step(graph, {}) == ("interrupted", "One?")
    assert step(graph, Command(resume="many")) == ("interrupted", "One?")
    assert step(graph, Command(resume=1)) == ("interrupted", "Two?")
    assert step(graph, Command(resume="many")) == ("interrupted", "Two?")
    assert step(graph, Command(resume=2)) == ("done",)
    assert Review.objects.count() == 2


def test_a_sibling_cancelled_by_a_failure_is_not_taken_for_running(db, app):
    async def slow(state):
        await asyncio.Event().wait()

    builder = StateGraph(Transfer).add_node(slow).add_node(fail)
    builder.add_edge(START, "slow").add_edge(START, "fail")

    async def run():
        kind = AsyncPostgresSaver if app.is_postgres else AsyncSqliteSaver
        async with kind.from_conn_string(app.address) as saver:
            await builder.compile(saver).ainvoke({}, app.config("t-1"))

    with pytest.raises(ValueError, match="declined"):
        asyncio.run(run())
    ingest(app.address)
    assert (thread().status, head()["next"]) == ("failed", ["fail", "slow"])
    assert {"node": "fail", "error": "ValueError('declined')"} in head()["errors"]
