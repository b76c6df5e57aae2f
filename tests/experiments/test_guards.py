"""An experiment repeats no guarded effect until a person lets it."""

import pytest
from langchain_core.messages import HumanMessage

from tests.experiments.graphs import Settings, limited
from tests.experiments.support import spec, values
from timetravel.conf import ExperimentsConfig, GraphConfig
from timetravel.errors import Invalid
from timetravel.experiments.queries import blocked_calls_of
from timetravel.models import AuditEntry


@pytest.fixture(autouse=True)
def guards(configure):
    nodes = ["pay", "choose", "work", "charge"]
    configure(experiments=ExperimentsConfig(guarded_nodes=nodes, safe_tools=["look_*"]))


def chat(*amounts):
    return {"messages": [HumanMessage("Refund me")], "amounts": list(amounts)}


def test_a_replay_takes_a_guarded_nodes_recorded_result(experiments):
    experiments.record("paying")
    replay = experiments.fork("price")
    assert (replay.status, values(replay)["log"]) == ("done", ["price", "pay", "close"])
    assert replay.run.result["effects"] == [{"kind": "node", "name": "pay", "action": "recorded"}]
    assert values(experiments.fork("price", thread=replay.thread))["seen"] == "paid 50"
    assert experiments.app.payments() == []


@pytest.mark.parametrize(
    ("action", "value", "seen", "payments"),
    [
        ("run", None, "paid 60", ["paid 60"]),
        ("recorded", None, "paid 50", []),
        ("result", {"seen": "pretend"}, "pretend", []),
    ],
)
def test_with_other_arguments_it_waits_for_a_person(experiments, action, value, seen, payments):
    experiments.record("paying")
    held = experiments.fork("price", edits={"amount": "60"})
    (call,) = blocked_calls_of(held)
    assert (held.status, call.name, held.thread.next) == ("held", "pay", ["pay"])
    assert (call.recorded["amount"], call.arguments["amount"]) == ("50", "60")
    with pytest.raises(Invalid, match="Say what to do"):
        experiments.go_on(held)
    assert experiments.app.payments() == []
    done = experiments.choose(held, action, value)
    assert (done.status, values(done)["seen"], experiments.app.payments()) == (
        "done",
        seen,
        payments,
    )
    confirmations = AuditEntry.objects.filter(event="experiment.effect_confirmed")
    assert confirmations.count() == len(payments)


def test_another_context_blocks_only_the_nodes_that_are_handed_it(experiments, configure):
    guards = ExperimentsConfig(guarded_nodes=["work", "pay"])
    defaults = GraphConfig(context_defaults=["prompt", "limit"])
    configure(experiments=guards, graphs={"forked_limited": defaults})
    experiments.load(spec("limited"))
    graph = limited.copy({"checkpointer": experiments.app.saver})
    graph.invoke({}, {"configurable": {"thread_id": "t-1"}}, context=Settings())
    experiments.sync()
    assert values(experiments.fork("work"))["seen"] == "paid 1"
    held = experiments.fork("work", context={"limit": 3})
    (call,) = blocked_calls_of(held)
    assert (call.name, call.arguments["(context)"]) == ("pay", {"limit": 3})
    assert values(experiments.choose(held, "run"))["seen"] == "paid 3"
    assert experiments.fork("work", context={"limit": 3}, reuse_recorded=True).status == "done"


def test_another_config_blocks_only_the_tools_that_are_handed_it(experiments, configure):
    configure(experiments=ExperimentsConfig(safe_nodes=["call"]))
    experiments.record("ringing", chat())
    assert experiments.fork("call").status == "done"
    held = experiments.fork("call", configurable={"model": "large"})
    assert [call.name for call in blocked_calls_of(held)] == ["ask_model"]
    assert values(experiments.choose(held, "run"))["messages"][-1]["content"] == "large"


def test_a_result_that_does_not_fit_leaves_the_call_held(experiments):
    experiments.record("paying")
    still = experiments.choose(
        experiments.fork("price", edits={"amount": "60"}), "result", {"sen": 1}
    )
    assert (still.status, still.run.status) == ("held", "refused")
    assert "did you mean seen" in still.run.error
    assert experiments.choose(still, "recorded").status == "done"


def test_a_recorded_result_keeps_the_route_that_its_node_chose(experiments):
    experiments.record("commanded")
    assert values(experiments.fork("choose"))["log"] == ["choose", "always", "right"]
    assert experiments.app.payments() == []


def test_each_worker_is_matched_by_its_own_argument(experiments):
    experiments.record("mapped", items=[1, 2])
    held = experiments.fork("plan", edits={"items": [2, 5]})
    assert [call.arguments for call in blocked_calls_of(held)] == [5]
    assert (values(experiments.choose(held, "run"))["total"], experiments.app.payments()) == (
        7,
        ["work 5"],
    )


def test_a_guarded_task_of_a_workflow_waits(experiments):
    experiments.record("workflow", 5)
    held = experiments.fork(None, input=7)
    assert (held.status, experiments.app.payments()) == ("held", [])
    assert (experiments.choose(held, "result", 100).status, experiments.app.payments()) == (
        "done",
        [],
    )


def test_tools_in_one_node_are_guarded_one_by_one(experiments):
    experiments.record("agent", chat(10))
    replay = experiments.fork("model", nth=0)
    assert values(replay)["messages"][-1]["content"] == "found, sent 10"
    assert experiments.app.payments() == ["looked up A"]


def test_a_confirmed_tool_runs_once_though_its_node_starts_again(experiments):
    experiments.record("agent", chat(10))
    held = experiments.fork("model", nth=0, edits={"amounts": [10, 20, 30]})
    assert sorted(call.arguments["amount"] for call in blocked_calls_of(held)) == [20, 30]
    held = experiments.choose(held, "run", only=slice(1))
    assert len(blocked_calls_of(held)) == 1
    done = experiments.choose(held, "run")
    assert values(done)["messages"][-1]["content"] == "found, sent 10, sent 20, sent 30"
    refunds = [line for line in experiments.app.payments() if line.startswith("refunded")]
    assert sorted(refunds) == ["refunded 20", "refunded 30"]


def test_calls_that_wait_for_a_thread_are_held_together_with_the_first(experiments):
    experiments.record("serial_agent", chat(10))
    held = experiments.fork("model", nth=0, edits={"amounts": list(range(20, 220))})
    assert sorted(call.arguments["amount"] for call in blocked_calls_of(held)) == list(
        range(20, 220)
    )
    assert experiments.app.payments() == ["looked up A"]


def test_a_tool_is_held_in_a_nodes_own_thread_and_the_answer_before_it_is_kept(experiments):
    experiments.record("careless", {"seen": ""})
    held = experiments.answer(experiments.fork("refund"), "yes")
    assert (held.status, values(held)["seen"]) == ("held", "")
    assert values(experiments.choose(held, "result", "pretend"))["seen"] == "yes pretend"
    assert experiments.app.payments() == []


@pytest.mark.slow
def test_the_long_term_store_is_read_but_never_written(experiments):
    experiments.record("remembering")
    for _ in range(2):
        stepped = experiments.fork("remember", stepwise=True)
        assert values(experiments.go_on(stepped))["log"] == ["old", "new"]


@pytest.mark.slow
def test_a_fork_of_an_experiment_sees_what_that_had_stored_by_then(experiments):
    experiments.record("remembering")
    parent = experiments.fork("remember")
    child = experiments.fork("recall", thread=parent.thread)
    assert values(child)["log"] == ["old", "new"]
    assert values(experiments.fork("recall", thread=child.thread))["log"] == ["old", "new"]
    assert values(experiments.fork("remember", thread=child.thread))["log"] == ["old", "new"]


def test_a_graph_called_as_its_own_thread_reads_its_stores_and_writes_to_none(
    experiments, configure
):
    configure(experiments=ExperimentsConfig(safe_nodes=["delegate|remember"]))
    experiments.record("delegating")
    stored = (file := experiments.app.folder / "helper.sqlite").read_bytes()
    for _ in range(2):  # the child's long-term store is a new one, with the old note still in it
        assert values(experiments.fork("delegate"))["log"] == ["old", "new", "old", "new"]
    assert file.read_bytes() == stored


def test_a_tool_in_such_a_graph_blocks_its_caller_and_runs_once(experiments):
    experiments.record("supervisor", chat(10))
    held = experiments.fork("ask", edits={"amounts": [20]})
    assert (held.status, held.thread.next) == ("held", ["ask"])
    done = experiments.choose(held, "run")
    assert values(done)["messages"][-1]["content"] == "found, sent 20"
    assert [line for line in experiments.app.payments() if "refund" in line] == ["refunded 20"]


def test_a_nodes_cache_is_neither_read_nor_filled(experiments, configure):
    configure(experiments=ExperimentsConfig())
    experiments.record("cached")
    experiments.fork("pay"), experiments.fork("pay")
    assert experiments.app.payments() == ["paid 50", "paid 50"]


@pytest.mark.slow
def test_a_confirmed_node_that_was_paused_inside_asks_before_it_starts_again(experiments):
    experiments.record("wrapping")
    held = experiments.fork("pay", nth=0, edits={"amount": "60"}, stop_before=["second"])
    again = experiments.go_on(experiments.choose(held, "run"))
    assert (again.status, experiments.app.payments()) == ("held", ["paid 60", "first"])
