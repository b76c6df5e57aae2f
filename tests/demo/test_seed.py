import copy
import datetime as dt
import shutil
import uuid
from collections import Counter
from decimal import Decimal
from itertools import pairwise

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from timetravel.demo import (
    agents,
    concierge,
    crawl,
    onboarding,
    outreach,
    scoring,
    support,
    transfer,
)
from timetravel.demo.seed import seed

MODULES = {"ticket": support, "transfer": transfer, "score": scoring, "crawl": crawl}
MODULES |= {"outreach": outreach, "merchant": onboarding}
GRAPHS = {prefix: module.graph for prefix, module in MODULES.items()}
AGENTS = {"chat": agents.goodwill, "payables": agents.payables}


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "store.sqlite"
    seed(path)
    return path


@pytest.fixture
def saver(seeded, tmp_path):
    with SqliteSaver.from_conn_string(shutil.copy(seeded, tmp_path)) as saver:
        yield saver


@pytest.fixture
def thread(saver):
    def open_thread(thread_id):
        graph = copy.copy((GRAPHS | AGENTS).get(thread_id.partition("-")[0], concierge.graph))
        graph.checkpointer = saver
        return graph, {"configurable": {"thread_id": thread_id}}

    return open_thread


def ids_in(saver, **metadata):
    return {row.config["configurable"]["thread_id"] for row in saver.list(None, filter=metadata)}


def test_the_fleet_has_uuids_pauses_and_tools_that_fail_in_both_ways(saver, thread):
    states = []
    for thread_id in ids_in(saver, lc_agent_name="concierge"):
        assert uuid.UUID(thread_id).version == 4
        graph, config = thread(thread_id)
        states.append(graph.get_state(config))
    assert Counter(state.next for state in states) == {
        (): 9,
        ("tools",): 2,
        ("HumanInTheLoopMiddleware.after_model",): 2,
    }
    messages = [message for state in states for message in state.values["messages"]]
    failed = Counter(m.name for m in messages if m.type == "tool" and m.status == "error")
    assert failed == {"find_hotel": 4, "refund_booking": 1}
    assert all(message.usage_metadata for message in messages if message.type == "ai")


def test_eleven_of_the_twenty_three_other_threads_are_unfinished(saver, thread):
    thread_ids = ids_in(saver) - ids_in(saver, lc_agent_name="concierge")
    upcoming = {}
    for thread_id in thread_ids:
        graph, config = thread(thread_id)
        if nodes := graph.get_state(config).next:
            upcoming[thread_id] = nodes
    assert len(thread_ids) == 23
    assert upcoming == {
        "ticket-4830": ("approve_refund",),
        "ticket-4833": ("trace_delivery",),
        "ticket-4835": ("approve_refund",),
        "transfer-7310": ("transfer_funds",),
        "transfer-7314": ("transfer_funds",),
        "crawl-0093": ("fetch_page",),
        "outreach-0412": ("book_call",),
        "merchant-5120": ("underwrite",),
        "merchant-5127": ("confirm_address",),
        "chat-6604": ("HumanInTheLoopMiddleware.after_model",),
        "payables-118": ("tools", "tools"),
    }


def test_the_graphs_have_no_checkpointer_and_share_no_node_name():
    graphs = list(GRAPHS.values())
    names = Counter(name for graph in graphs for name in graph.builder.nodes)
    assert max(names.values()) == 1
    assert [graph.checkpointer for graph in graphs] == [None] * 6


def test_every_checkpoint_is_dated_within_the_last_two_days(saver):
    now = dt.datetime.now(dt.UTC)
    ages = [now - dt.datetime.fromisoformat(row.checkpoint["ts"]) for row in saver.list(None)]
    assert dt.timedelta(0) < min(ages) < dt.timedelta(hours=1)
    assert dt.timedelta(hours=40) < max(ages) < dt.timedelta(days=2)


def test_the_complaint_comes_hours_after_steps_that_took_seconds(thread):
    graph, config = thread("ticket-4821")
    times = [dt.datetime.fromisoformat(s.created_at) for s in graph.get_state_history(config)]
    *steps, wait = sorted((later - earlier).total_seconds() for later, earlier in pairwise(times))
    assert 0.1 <= steps[0] <= steps[-1] <= 2
    assert wait > 5 * 3600


def test_the_wrong_refund_comes_from_one_stale_rate(thread, caplog):
    graph, config = thread("ticket-4821")
    state = graph.get_state(config)
    assert (state.metadata["order_id"], state.metadata["user_id"]) == ("ORD-1042", "u-77")
    assert state.values["received_at"] - state.values["rate_fetched_at"] == dt.timedelta(days=3)
    assert state.values["refund_amount"] == Decimal("228.78")
    assert "$241.56" in state.values["messages"][-2].text

    before = {state.next: state.config for state in graph.get_state_history(config)}
    assert graph.invoke(None, before["look_up_rate",])["refund_amount"] == Decimal("228.78")
    assert caplog.messages == ["Using a GBP/USD rate that was cached 3 days ago"]

    edited = graph.update_state(before["calculate_refund",], {"exchange_rate": Decimal("1.3420")})
    assert "We have sent $241.56" in graph.invoke(None, edited)["messages"][-1].text


@pytest.mark.parametrize(("answer", "outcome"), [(True, "refunded"), (False, "declined")])
def test_a_large_refund_waits_for_yes_or_no(thread, answer, outcome):
    graph, config = thread("ticket-4830")
    [asked] = graph.get_state(config).interrupts
    assert (asked.value["order_id"], asked.value["amount"]) == ("ORD-1055", Decimal("498.93"))
    assert graph.invoke(Command(resume=answer), config)["outcome"] == outcome


def test_a_lost_parcel_waits_inside_the_subgraph_for_one_of_its_options(thread):
    graph, config = thread("ticket-4833")
    [task] = graph.get_state(config, subgraphs=True).tasks
    assert task.state.next == ("choose_remedy",)
    option = task.interrupts[0].value["options"][0]
    assert "we will send a replacement" in graph.invoke(Command(resume=option), config)["reply"]


@pytest.mark.parametrize(("edit", "status"), [(None, "held"), ({"risk_score": 0.12}, "sent")])
def test_correcting_the_risk_score_releases_the_transfer(thread, edit, status):
    graph, config = thread("transfer-7310")
    values = graph.get_state(config).values
    assert values["risk_score"] == 0.91
    assert sum(found["risk"] for found in values["evidence"]) == pytest.approx(0.12)
    assert "reviewer_note" not in values
    if edit:
        graph.update_state(config, edit)
    assert graph.invoke(None, config)["status"] == status


def test_the_score_has_a_fork_and_a_fork_of_that_fork(thread):
    graph, config = thread("score-2207")
    history = list(graph.get_state_history(config))[::-1]
    ends = [state.values for state in history if not state.next]
    assert [(end["score"], end["threshold"], end["tier"]) for end in ends] == [
        (0.51, 0.7, "nurture"),
        (0.67, 0.7, "nurture"),
        (0.67, 0.6, "priority"),
    ]
    first, second = (state for state in history if state.metadata["source"] == "update")
    assert graph.get_state(second.parent_config).parent_config == first.config


def test_the_crawl_failed_on_one_page_and_a_retry_finishes_it(thread):
    graph, config = thread("crawl-0093")
    tasks = graph.get_state(config).tasks
    assert [bool(task.result) for task in tasks] == [True, True, True, True, False]
    assert "503 Service Unavailable" in str(tasks[-1].error)
    assert graph.invoke(None, config)["report"].endswith("from 5 pages.")
