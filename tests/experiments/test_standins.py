"""What stands in for a guarded node or task takes the run where the real one would have."""

from contextlib import closing

import pytest

from tests.experiments import standins, support
from tests.experiments.support import ENGINEER, before, spec, values
from tests.support.reviews import signed_in
from timetravel.conf import ExperimentsConfig
from timetravel.experiments.queries import blocked_calls_of
from timetravel.experiments.suites.actions import save_case
from timetravel.experiments.suites.files import read_suite, write_suite
from timetravel.experiments.suites.runs import CaseRunner
from timetravel.experiments.suites.storage import pack
from timetravel.models import Run, SetupAnswer
from timetravel.models.experiments import Case
from timetravel.runs.graphs.setup import Answer, Kind, set_up_graph

GUARDED = ["escalate", "redact", "tools", "charge", "mail"]


@pytest.fixture(autouse=True)
def nothing_has_an_effect(experiments, configure, monkeypatch):
    monkeypatch.setattr(support, "module_of", lambda name: standins)
    configure(experiments=ExperimentsConfig(guarded_nodes=GUARDED, safe_nodes=["*"]))
    yield
    assert experiments.app.payments() == []


def from_a_file(experiments, runner, point, **definition):
    name = f"case {Case.objects.count()}"
    place = {"thread": experiments.thread(), **point.key._asdict()}
    case = save_case(actor=ENGINEER, suite="all", name=name, definition=definition, **place)
    file = experiments.app.folder / "suite.json"
    file.write_bytes(write_suite("all", [pack(case)], masked=False))
    return runner.run(read_suite(file)["cases"][0], allowed=[])


@pytest.mark.slow
@pytest.mark.parametrize("graph", ["declaring", "silent"])
def test_the_result_of_a_node_that_chooses_its_route_has_to_name_one(experiments, graph):
    experiments.record(graph, {"amount": 5})
    held = experiments.choose(
        experiments.fork("check", edits={"amount": 500}), "result", {"amount": 450}
    )
    assert held.status == "held" and "escalate chooses what runs next" in held.run.error
    assert "&quot;amount&quot;: 450" in signed_in("engineer").get(held.get_absolute_url()).text
    held = experiments.choose(held, "result", {"__goto__": "pai"})
    assert held.status == "held" and "cannot go to 'pai'" in held.run.error
    done = experiments.choose(held, "result", {"amount": 450, "__goto__": "pay"})
    assert (done.status, values(done)["paid"]) == ("done", 450)


def test_a_case_does_not_pass_because_a_given_result_cut_its_path_short(experiments):
    point = before(experiments.record("declaring", {"amount": 5}), "check")
    case = {
        "faults": [{"kind": "wrong", "field": "amount", "value": 500}],
        "expectations": [{"kind": "avoids", "node": "pay"}],
    }
    with closing(CaseRunner([spec("declaring")], ())) as runner:
        statuses = [
            from_a_file(
                experiments,
                runner,
                point,
                results=[{"kind": "node", "node": "escalate", "value": value}],
                **case,
            ).status
            for value in ({}, {"__goto__": "pay"}, {"__goto__": "__end__"})
        ]
    assert statuses == ["error", "failed", "passed"]


def test_new_ids_block_no_replay_and_replace_those_in_the_recorded_results(experiments):
    experiments.record("talking", {"amount": 5})
    replay = experiments.fork("model")
    asking, reply = values(replay)["messages"]
    assert (replay.status, asking["content"]) == ("done", "clean")
    assert reply["tool_call_id"] == asking["tool_calls"][0]["id"]
    changed = experiments.fork("model", edits={"amount": 6})
    assert [call.name for call in blocked_calls_of(changed)] == ["redact"]


@pytest.mark.slow
def test_each_call_of_a_task_is_offered_its_own_recorded_result(experiments):
    experiments.record("checkout", 5)
    held = experiments.fork("checkout")
    assert [call.result for call in blocked_calls_of(held)] == [{"receipt": 5}]
    assert [call.arguments for call in blocked_calls_of(held)] == [{"amount": 5}]
    assert "cannot be compared" in signed_in("engineer").get(held.get_absolute_url()).text
    while held.status == "held":
        held = experiments.choose(held, "recorded")
    assert values(held)["__end__"] == [{"receipt": 5}, ["sent a", "sent b", "sent c"]]


def test_tasks_of_sent_nodes_keep_their_results_apart(experiments):
    experiments.record("fanning", {"amount": 5})
    calls = blocked_calls_of(experiments.fork("check"))
    assert {call.arguments["to"]: call.result for call in calls} == {n: f"sent {n}" for n in "abc"}


def test_a_case_reuses_the_results_of_tasks_only_if_told_to(experiments):
    point = before(experiments.record("checkout", 5), "checkout")
    with closing(CaseRunner([spec("checkout")], ())) as runner:
        assert "arguments of an @task" in from_a_file(experiments, runner, point).problem
        assert from_a_file(experiments, runner, point, reuse_recorded=True).status == "passed"


def test_a_fork_that_was_refused_starts_once_after_the_graph_is_set_up(experiments):
    experiments.record("localised", {"amount": 5})
    refused, client = experiments.fork("check", edits={"amount": 7}), signed_in("engineer")
    assert refused.status == "refused"
    assert "Try again" in client.get(refused.get_absolute_url()).text
    answer = Answer(Kind.CONTEXT, "locale", "default")
    set_up_graph(actor=ENGINEER, graph="forked_localised", answers=[answer])
    for _ in range(2):
        client.post(f"{refused.get_absolute_url()}continue/", {"run": refused.run_id})
    done = experiments.finish(refused)
    assert (done.status, values(done)["paid"]) == ("done", 7)
    assert Run.objects.filter(thread=done.thread).count() == 2


def test_a_case_that_lacks_context_names_the_nodes_to_answer_for_as_well(experiments, configure):
    configure(experiments=ExperimentsConfig())
    point = before(experiments.record("localised", {"amount": 5}), "check")
    SetupAnswer.objects.all().delete()
    with closing(CaseRunner([spec("localised")], ())) as runner:
        assert "locale" in from_a_file(experiments, runner, point).problem
        assert list(runner.unclassified["forked_localised"]) == ["check"]
