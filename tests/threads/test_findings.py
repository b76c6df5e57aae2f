import datetime as dt
import uuid
from contextlib import suppress

import pytest
from django.db.models import F
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.errors import GraphRecursionError, InvalidUpdateError
from langgraph.graph import START, MessagesState, StateGraph

from tests.support import bank
from tests.support.apps import REPOSITORY
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.audit.events import SHELL
from timetravel.models import Thread
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source
from timetravel.threads import search
from timetravel.threads.filters import ThreadFilter
from timetravel.threads.findings import findings_of


def findings(thread):
    return findings_of(ArchivedHistory(thread), Steps(thread), Catalog())


def titles(reviews, thread_id="t-1"):
    reviews.sync()
    return [found.title for found in findings(reviews.thread(thread_id))]


def fails_with(message):
    def charge(state):
        raise TimeoutError(message)

    return bank.line(outer=bank.line(charge=charge).compile()).compile()


def test_an_error_points_at_its_own_node_and_at_the_other_threads_that_have_it(reviews):
    errors = {"a": "order ORD-1042: 503", "b": "order ORD-99871: 503", "c": "order ORD-1042: 404"}
    for thread_id, message in errors.items():
        with pytest.raises(TimeoutError):
            reviews.app.start(fails_with(message), thread_id)
    reviews.sync()
    (found,) = findings(reviews.thread("a"))
    assert (found.title, found.serious, found.others) == ("charge failed", True, 1)
    assert found.key == search.first_error(Steps(reviews.thread("a")))
    alike = ThreadFilter({"error": found.error}, SHELL).qs
    assert sorted(thread.thread_id for thread in alike) == ["a", "b"]


def agent(arguments):
    def think(state):
        call = {"name": "track", "args": arguments(len(state["messages"])), "id": uuid.uuid4().hex}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    def tools(state):
        call = state["messages"][-1].tool_calls[0]
        return {"messages": [ToolMessage("not found", tool_call_id=call["id"])]}

    builder = StateGraph(MessagesState).add_sequence([think, tools])
    return builder.add_edge(START, "think").add_edge("tools", "think").compile()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(lambda n: {"id": 1}, ["think → tools went round 5 times"]), (lambda n: {"page": n}, [])],
)
def test_a_loop_is_reported_only_if_it_repeats_itself(reviews, arguments, expected):
    config = reviews.app.config("t-1") | {"recursion_limit": 10}
    with pytest.raises(GraphRecursionError):
        reviews.app.graph(agent(arguments)).invoke({"messages": [HumanMessage("Hi")]}, config)
    assert titles(reviews) == expected


def test_a_tool_call_is_overdue_once_the_conversation_has_moved_on(reviews):
    graph = agent(lambda n: {})
    reviews.app.invoke(graph, "t-1", {"messages": [HumanMessage("Hi")]}, interrupt_before=["tools"])
    assert titles(reviews) == []
    reviews.app.invoke(
        graph, "t-1", {"messages": [HumanMessage("Well?")]}, interrupt_before=["tools"]
    )
    assert titles(reviews) == ["1 tool call got no result"]
    (first, *_) = (
        message for message in reviews.app.state(graph).values["messages"] if message.type == "ai"
    )
    reused = [
        first.model_copy(update={"id": "again"}),
        ToolMessage("ok", tool_call_id=first.tool_calls[0]["id"]),
    ]
    reviews.app.graph(graph).update_state(reviews.app.config("t-1"), {"messages": reused})
    assert titles(reviews) == ["2 tool calls got no result"]


@pytest.mark.parametrize(
    ("field", "value", "clashes"), [("note", "x", True), ("log", ["x"], False)]
)
def test_parallel_writes_to_a_plain_field_are_reported(reviews, field, value, clashes):
    builder = StateGraph(bank.Transfer)
    for name in ("left", "right"):
        builder.add_node(name, lambda state: {field: value}).add_edge(START, name)
    with suppress(InvalidUpdateError):
        reviews.app.start(builder.compile())
    assert titles(reviews) == ["left, right wrote note at once"] * clashes


def test_dropped_input_shared_ids_and_growth_are_reported(reviews):
    graph = bank.line(load=lambda state: {"note": "x" * 80_000}).compile()
    for user in ("u-1", "u-2"):
        reviews.app.graph(graph).invoke(
            {"urgent": True, "ammount": 5}, reviews.app.config("t-1", user_id=user)
        )
    shared, dropped, grown = titles(reviews)
    assert (shared, dropped) == (
        "2 users share this thread ID",
        "The graph dropped ammount from its input",
    )
    assert grown.startswith("load grew the state from") and grown.endswith("to 81 kB")


def test_a_slow_step_is_reported_but_a_wait_for_a_person_is_not(reviews):
    reviews.app.start("plain", "slow")
    reviews.carry_out(reviews.pause("approval", "waited"), answer=True)
    for thread in Thread.objects.all():
        thread.checkpoint_set.filter(step__gte=2).update(time=F("time") + dt.timedelta(seconds=40))
    assert (titles(reviews, "slow"), titles(reviews, "waited")) == (["second took 40 s"], [])


@pytest.mark.slow
def test_the_corpus_has_no_false_alarms(archive, tmp_path):
    copy = tmp_path / "corpus.sqlite"
    copy.write_bytes((REPOSITORY / "tests/corpus/stores/1.3.6/store.sqlite").read_bytes())
    sync_source(attach(actor=SHELL, address=str(copy)))
    Thread.objects.update(updated_at=dt.datetime(2020, 1, 1, tzinfo=dt.UTC))
    found = {t.thread_id: [f.title for f in findings(t)] for t in Thread.objects.all()}
    assert {thread_id: listed for thread_id, listed in found.items() if listed} == {
        "failed": ["charge failed"],
        "failed-retried": ["charge raised an error earlier"],
        "breakpoint-paused": ["The run stalled before publish"],
        "breakpoint-edited": ["The run stalled before publish"],
    }
    steps = Steps(Thread.objects.get(thread_id="loop"))
    visits = search.before_each(steps, "check")
    assert [steps[key].step for key in visits] == [1, 3, 5, 7]
    assert [search.before_node(steps, "check", key) for key in visits] == visits[1:] + visits[:1]
