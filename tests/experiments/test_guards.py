"""An experiment repeats no guarded effect until a person lets it."""

import pytest
from langchain_core.messages import HumanMessage

from tests.experiments.bench import spec, values
from tests.experiments.graphs import Settings, limited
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


def test_a_replay_takes_a_guarded_nodes_recorded_result(lab):
    lab.record("paying")
    replay = lab.fork("price")
    assert (replay.status, values(replay)["log"]) == ("done", ["price", "pay", "close"])
    assert replay.run.result["effects"] == [{"kind": "node", "name": "pay", "action": "recorded"}]
    assert values(lab.fork("price", thread=replay.thread))["seen"] == "paid 50"
    assert lab.app.payments() == []


@pytest.mark.parametrize(
    ("action", "value", "seen", "payments"),
    [
        ("run", None, "paid 60", ["paid 60"]),
        ("recorded", None, "paid 50", []),
        ("result", {"seen": "pretend"}, "pretend", []),
    ],
)
def test_with_other_arguments_it_waits_for_a_person(lab, action, value, seen, payments):
    lab.record("paying")
    held = lab.fork("price", edits={"amount": "60"})
    (hold,) = blocked_calls_of(held)
    assert (held.status, hold.name, held.thread.next) == ("held", "pay", ["pay"])
    assert (hold.recorded["amount"], hold.arguments["amount"]) == ("50", "60")
    with pytest.raises(Invalid, match="Say what to do"):
        lab.go_on(held)
    assert lab.app.payments() == []
    done = lab.settle(held, action, value)
    assert (done.status, values(done)["seen"], lab.app.payments()) == ("done", seen, payments)
    confirmations = AuditEntry.objects.filter(event="experiment.effect_confirmed")
    assert confirmations.count() == len(payments)


def test_another_context_holds_only_the_nodes_that_are_handed_it(lab, configure):
    guards = ExperimentsConfig(guarded_nodes=["work", "pay"])
    defaults = GraphConfig(context_defaults=["prompt", "limit"])
    configure(experiments=guards, graphs={"lab_limited": defaults})
    lab.load(spec("limited"))
    graph = limited.copy({"checkpointer": lab.app.saver})
    graph.invoke({}, {"configurable": {"thread_id": "t-1"}}, context=Settings())
    lab.sync()
    assert values(lab.fork("work"))["seen"] == "paid 1"
    held = lab.fork("work", context={"limit": 3})
    (hold,) = blocked_calls_of(held)
    assert (hold.name, hold.arguments["(context)"]) == ("pay", {"limit": 3})
    assert values(lab.settle(held, "run"))["seen"] == "paid 3"
    assert lab.fork("work", context={"limit": 3}, reuse_recorded=True).status == "done"


def test_another_config_holds_only_the_tools_that_are_handed_it(lab, configure):
    configure(experiments=ExperimentsConfig(safe_nodes=["call"]))
    lab.record("ringing", chat())
    assert lab.fork("call").status == "done"
    held = lab.fork("call", configurable={"model": "large"})
    assert [hold.name for hold in blocked_calls_of(held)] == ["ask_model"]
    assert values(lab.settle(held, "run"))["messages"][-1]["content"] == "large"


def test_a_result_that_does_not_fit_leaves_the_call_held(lab):
    lab.record("paying")
    still = lab.settle(lab.fork("price", edits={"amount": "60"}), "result", {"sen": 1})
    assert (still.status, still.run.status) == ("held", "refused")
    assert "did you mean seen" in still.run.error
    assert lab.settle(still, "recorded").status == "done"


def test_a_recorded_result_keeps_the_route_that_its_node_chose(lab):
    lab.record("commanded")
    assert values(lab.fork("choose"))["log"] == ["choose", "always", "right"]
    assert lab.app.payments() == []


def test_each_worker_is_matched_by_its_own_argument(lab):
    lab.record("mapped", items=[1, 2])
    held = lab.fork("plan", edits={"items": [2, 5]})
    assert [hold.arguments for hold in blocked_calls_of(held)] == [5]
    assert (values(lab.settle(held, "run"))["total"], lab.app.payments()) == (7, ["work 5"])


def test_a_guarded_task_of_a_workflow_waits(lab):
    lab.record("workflow", 5)
    held = lab.fork(None, input=7)
    assert (held.status, lab.app.payments()) == ("held", [])
    assert (lab.settle(held, "result", 100).status, lab.app.payments()) == ("done", [])


def test_tools_in_one_node_are_guarded_one_by_one(lab):
    lab.record("agent", chat(10))
    replay = lab.fork("model", nth=0)
    assert values(replay)["messages"][-1]["content"] == "found, sent 10"
    assert lab.app.payments() == ["looked up A"]


def test_a_confirmed_tool_runs_once_though_its_node_starts_again(lab):
    lab.record("agent", chat(10))
    held = lab.fork("model", nth=0, edits={"amounts": [10, 20, 30]})
    assert sorted(hold.arguments["amount"] for hold in blocked_calls_of(held)) == [20, 30]
    held = lab.settle(held, "run", only=slice(1))
    assert len(blocked_calls_of(held)) == 1
    done = lab.settle(held, "run")
    assert values(done)["messages"][-1]["content"] == "found, sent 10, sent 20, sent 30"
    refunds = [line for line in lab.app.payments() if line.startswith("refunded")]
    assert sorted(refunds) == ["refunded 20", "refunded 30"]


def test_calls_that_wait_for_a_thread_are_held_together_with_the_first(lab):
    lab.record("serial_agent", chat(10))
    held = lab.fork("model", nth=0, edits={"amounts": list(range(20, 220))})
    assert sorted(hold.arguments["amount"] for hold in blocked_calls_of(held)) == list(
        range(20, 220)
    )
    assert lab.app.payments() == ["looked up A"]


def test_a_tool_is_held_in_a_nodes_own_thread_and_the_answer_before_it_is_kept(lab):
    lab.record("careless", {"seen": ""})
    held = lab.answer(lab.fork("refund"), "yes")
    assert (held.status, values(held)["seen"]) == ("held", "")
    assert values(lab.settle(held, "result", "pretend"))["seen"] == "yes pretend"
    assert lab.app.payments() == []


def test_the_long_term_store_is_read_but_never_written(lab):
    lab.record("remembering")
    for _ in range(2):
        stepped = lab.fork("remember", stepwise=True)
        assert values(lab.go_on(stepped))["log"] == ["old", "new"]


def test_a_fork_of_an_experiment_sees_what_that_had_stored_by_then(lab):
    lab.record("remembering")
    parent = lab.fork("remember")
    child = lab.fork("recall", thread=parent.thread)
    assert values(child)["log"] == ["old", "new"]
    assert values(lab.fork("recall", thread=child.thread))["log"] == ["old", "new"]
    assert values(lab.fork("remember", thread=child.thread))["log"] == ["old", "new"]


def test_a_graph_called_as_its_own_thread_reads_its_stores_and_writes_to_none(lab, configure):
    configure(experiments=ExperimentsConfig(safe_nodes=["delegate|remember"]))
    lab.record("delegating")
    stored = (file := lab.app.folder / "helper.sqlite").read_bytes()
    for _ in range(2):  # the child's long-term store is a new one, with the old note still in it
        assert values(lab.fork("delegate"))["log"] == ["old", "new", "old", "new"]
    assert file.read_bytes() == stored


def test_a_tool_in_such_a_graph_holds_its_caller_and_runs_once(lab):
    lab.record("supervisor", chat(10))
    held = lab.fork("ask", edits={"amounts": [20]})
    assert (held.status, held.thread.next) == ("held", ["ask"])
    done = lab.settle(held, "run")
    assert values(done)["messages"][-1]["content"] == "found, sent 20"
    assert [line for line in lab.app.payments() if "refund" in line] == ["refunded 20"]


def test_a_nodes_cache_is_neither_read_nor_filled(lab, configure):
    configure(experiments=ExperimentsConfig())
    lab.record("cached")
    lab.fork("pay"), lab.fork("pay")
    assert lab.app.payments() == ["paid 50", "paid 50"]


def test_a_confirmed_node_that_was_paused_inside_asks_before_it_starts_again(lab):
    lab.record("wrapping")
    held = lab.fork("pay", nth=0, edits={"amount": "60"}, stop_before=["second"])
    again = lab.go_on(lab.settle(held, "run"))
    assert (again.status, lab.app.payments()) == ("held", ["paid 60", "first"])
