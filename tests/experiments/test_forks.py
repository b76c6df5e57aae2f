"""Each kind of experiment. The fixture checks after each that the store is byte-identical."""

from decimal import Decimal

import pytest
from langgraph.types import Command

from tests.experiments.support import values
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from timetravel.conf import GraphConfig
from timetravel.errors import Conflict, Invalid
from timetravel.models import Checkpoint, Write
from timetravel.runner import patches


@on_both_stores
@pytest.mark.slow
def test_every_kind_of_experiment_leaves_the_source_and_its_archive_as_they_were(experiments):
    thread = experiments.record("routed", also=["routed_v2"], amount=Decimal("500"))

    def archived():
        rows = (
            m.objects.filter(thread=thread).values_list("pk", "stored") for m in (Checkpoint, Write)
        )
        return [
            {key: bytes(data) for key, data in found} for found in rows
        ], experiments.thread().head_id

    was, small = archived(), {"amount": "5"}
    kinds = [
        ("large", {}, ["price", "large", "close"]),
        ("price", {"edits": small}, ["price", "small", "close"]),
        ("large", {"edits": small}, ["price", "large", "close"]),
        ("large", {"edits": small, "as_node": "price"}, ["price", "small", "close"]),
        ("large", {"as_node": "large"}, ["price", "close"]),
        ("large", {"goto": ["small"]}, ["price", "small", "close"]),
        ("large", {"goto": ["__end__"]}, ["price"]),
        ("close", {"input": small}, ["price", "large", "price", "small", "close"]),
        ("__start__", {"edits": small}, ["price", "small", "close"]),
        ("large", {"graph": "forked_routed_v2"}, ["price", "new large", "close"]),
        (None, {"updates": {"log": ["more"]}}, ["price", "large", "close", "more"]),
    ]
    for node, options, log in kinds:
        experiment = experiments.fork(node, **options)
        assert (experiment.status, values(experiment)["log"]) == ("done", log), options
        assert experiments.store_bytes() == experiments.stored
    assert archived() == was


@on_both_archives
@pytest.mark.slow
def test_a_reducer_field_is_set_or_passed_through_its_reducer(experiments):
    experiments.record("routed")
    assert values(experiments.fork("small", edits={"total": 20}))["total"] == 20
    assert values(experiments.fork("small", updates={"total": 20}))["total"] == 62
    assert values(experiments.fork("small", edits={"word": "a"}))["word"] == "a"
    assert values(experiments.fork("small", updates={"word": "a"}))["word"] == "four"
    refused = experiments.fork("small", updates={"total": "many"})
    assert (refused.status, refused.run.result["field"]) == ("refused", "updates.total")
    assert "the reducer of total raised TypeError" in refused.run.error
    assert not refused.thread.checkpoint_set.exists()


def test_a_fork_that_makes_no_sense_is_refused_at_once(experiments):
    experiments.record("routed")
    for options, message in [
        ({"edits": {"amont": 1}}, "Did you mean amount"),
        ({"edits": {"items": "many"}}, "items must be list"),
        ({"updates": {"seen": "x"}}, "no reducer"),
        ({"goto": ["smal"]}, "Did you mean small"),
        ({"stop_before": ["nowhere"]}, "no node named 'nowhere'"),
        ({"input": {}, "as_node": "price"}, "restarts from START"),
        ({"graph": "other"}, "No graph is named 'other'"),
        ({"name": " "}, "a name"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"step_limit": 0}, "step limit must be"),
    ]:
        with pytest.raises(Invalid, match=message):
            experiments.start("small", **options)


def test_a_graph_without_the_pending_node_is_refused_unless_another_route_is_chosen(experiments):
    experiments.record("routed", also=["routed_v2"])
    refused = experiments.fork("small", graph="forked_routed_v2")
    assert refused.status == "refused"
    assert "would not run the pending node 'small'" in refused.run.error
    rerouted = experiments.fork("small", graph="forked_routed_v2", goto=["large"])
    assert values(rerouted)["log"] == ["price", "new large", "close"]


def test_routing_that_a_node_chose_is_kept_and_a_deferred_node_can_be_chosen(experiments):
    experiments.record("commanded")
    assert values(experiments.fork("right", edits={"seen": "x"}))["log"] == [
        "choose",
        "always",
        "right",
    ]
    assert values(experiments.fork("right", goto=["late"]))["log"] == ["choose", "late"]


def test_workers_keep_their_arguments_unless_they_are_sent_afresh(experiments):
    experiments.record("mapped", items=[1, 2])
    same = experiments.fork("work", edits={"items": [10]})
    assert values(same)["total"] == 3
    assert "do not see edits" in same.run.result["notes"][0]
    assert values(experiments.fork("work", edits={"items": [10]}, as_node="plan"))["total"] == 10


@on_both_stores
def test_a_fork_inside_a_subgraph_repeats_neither_its_earlier_steps_nor_a_sibling(experiments):
    experiments.record("beside")
    found = values(experiments.fork("second", edits={"amount": "9"}))
    assert (found["seen"], found["log"]) == ("9 after 50", ["sibling", "close"])
    assert experiments.app.payments() == []
    assert values(experiments.fork("inner", edits={"amount": "9"}))["seen"] == "9 after 9"
    assert sorted(experiments.app.payments()) == ["first", "sibling"]


@pytest.mark.slow
def test_a_fork_two_subgraphs_down_can_be_rerouted_and_forked_again(experiments):
    experiments.record("deep")
    once = experiments.fork("second", edits={"amount": "9"}, goto=["first"])
    assert values(once)["seen"] == "9 after 50,9"
    twice = experiments.fork("second", thread=once.thread, edits={"amount": "3"})
    assert (values(twice)["seen"], twice.root) == ("3 after 50,9", experiments.thread())


@pytest.mark.slow
def test_a_subgraph_that_keeps_its_state_has_only_the_turns_before_the_fork(experiments):
    experiments.record("persistent", *({"amount": Decimal(n)} for n in (1, 2, 3)))
    assert values(experiments.fork("inner", nth=1, edits={"amount": "9"}))["seen"] == "9 after 1,9"
    assert values(experiments.fork("second", nth=1, edits={"amount": "9"}))["seen"] == "9 after 1,2"
    assert values(experiments.fork("close", nth=0, input={"amount": "7"}))["seen"] == "7 after 1,7"


def test_a_subgraph_without_checkpoints_runs_as_one_step(experiments):
    patches.install(*patches.SYNC_DURABILITY)  # for the application
    experiments.record("stateless")
    stepped = experiments.fork("inner", stepwise=True)
    assert (stepped.thread.next, values(stepped)["seen"]) == (["close"], "50 after 50")


@pytest.mark.slow
@on_both_stores
def test_a_delta_channel_is_rebuilt_set_and_added_to(experiments):
    experiments.record("journal", {"log": ["in"]})
    for node in "abcde":
        assert values(experiments.fork(node))["log"] == ["in", *"abcde"]
    assert values(experiments.fork("d", unset=["log"]))["log"] == ["d", "e"]
    assert values(experiments.fork("e", edits={"log": ["x"]}))["log"] == ["x", "e"]
    assert values(experiments.fork("b", updates={"log": ["x"]}, as_node="d"))["log"] == [
        "in",
        *"axe",
    ]


def test_a_field_can_be_removed(experiments):
    experiments.record("routed", seen="x")
    found = values(experiments.fork("small", unset=["seen", "log"]))
    assert ("seen" in found, found["log"]) == (False, ["small", "close"])
    assert experiments.fork("__start__", unset=["amount"]).run.error == "KeyError: 'amount'"


def test_pydantic_state_is_validated(experiments):
    experiments.record("typed", {"quantity": 2})
    assert values(experiments.fork("double", edits={"quantity": 4}))["doubled"] == 8
    refused = experiments.fork("double", edits={"quantity": 0})
    assert (refused.status, refused.run.result["field"]) == ("refused", "edits.quantity")


def test_a_workflow_is_replayed_or_given_new_input_but_not_edited(experiments):
    experiments.record("workflow", 5)
    assert experiments.fork("workflow", nth=0).status == "done"
    assert experiments.fork(None, input=7).status == "done"
    assert experiments.app.payments() == ["charged 5", "charged 7"]
    assert "no state fields" in experiments.fork(None, edits={"a": 1}).run.error


def test_context_and_config_can_be_changed_and_a_node_knows_where_it_is(experiments, configure):
    configure(graphs={"forked_configured": GraphConfig(context_defaults=["prompt", "limit"])})
    experiments.record("configured")
    changed = experiments.fork("read", context={"limit": 3}, configurable={"model": "large"})
    assert values(changed)["seen"] == "Settings(prompt='plain', limit=3) large what if of t-1"
    assert "It has prompt, limit" in experiments.fork("read", context={"promt": "x"}).run.error
    assert experiments.fork("read", context={"limit": "x"}).status == "refused"
    assert (
        "cannot set thread_id"
        in experiments.fork("read", configurable={"thread_id": "t-1"}).run.error
    )


@pytest.mark.slow
def test_it_stops_before_a_node_and_advances_a_step_at_a_time_through_a_subgraph(experiments):
    experiments.record("deep")
    stopped = experiments.fork("middle", stop_before=["second"])
    assert (stopped.status, stopped.run.result["path"][-1]) == ("paused", "middle|inner|first")
    assert experiments.go_on(stopped).status == "done"

    experiment, ran = experiments.fork("middle", stepwise=True), []
    while experiment.status == "paused":
        ran.append(experiment.run.result["path"][-1])
        experiment = experiments.go_on(experiment, step=True)
    assert ran == ["middle|inner|first", "middle|inner|second"]
    assert (experiment.status, experiments.app.payments()) == ("done", ["first", "first"])
    with pytest.raises(Conflict, match="has finished"):
        experiments.go_on(experiment)


@pytest.mark.slow
def test_questions_are_asked_afresh_and_answered_in_place(experiments):
    experiments.record("asking", {"seen": ""}, Command(resume="Ann"), Command(resume=30), None)
    experiment = experiments.fork("ask")
    assert experiment.status == "interrupted"
    with pytest.raises(Invalid, match="waits for an answer"):
        experiments.go_on(experiment)
    experiment = experiments.answer(experiments.answer(experiment, "Bo"), None)
    assert (experiment.status, values(experiment)["seen"]) == ("paused", "Bo None")
    assert experiments.go_on(experiment).status == "done"
    assert experiments.fork("close").status == "done"


def test_an_endless_loop_ends_at_the_step_limit(experiments):
    experiments.record("endless", amount=Decimal(0))
    experiment = experiments.fork("spin", edits={"amount": "1"}, step_limit=3)
    assert (experiment.status, values(experiment)["total"]) == ("failed", 3)
    assert experiment.run.error == "It reached its limit of 3 steps."


def test_an_injected_fault_meets_the_nodes_retries_and_its_handler(experiments):
    experiments.record("flaky")
    assert values(experiments.fork("fetch", faults={"fetch": "TimeoutError: late"}))["log"] == [
        "fallback"
    ]
    experiments.record("routed")
    failed = experiments.fork("small", faults={"close": "KeyError: rate"})
    assert (failed.status, failed.run.error) == ("failed", "KeyError: 'rate'")
