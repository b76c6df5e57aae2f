"""An unchanged run goes through tools that update the state, with their recorded results."""

from contextlib import closing

import pytest
from django.test import Client

from tests.experiments import stateful
from tests.experiments.support import before, values
from tests.support.apps import REPOSITORY
from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.experiments.comparison import Comparison, choose_branches
from timetravel.experiments.queries import blocked_calls_of
from timetravel.experiments.suites.files import read_suite, write_suite
from timetravel.experiments.suites.runs import CaseRunner
from timetravel.experiments.suites.storage import pack
from timetravel.models import Thread
from timetravel.runner.protocol.specs import spec_from_target

pytestmark = pytest.mark.slow

AGENTS = ["planner", "counted", "pictured", "batch", "routed", "by_hand", "jumping", "deep"]
TEAMS = ["swarm", "pair", "silent", "supervisor"]


def spec(name):
    return spec_from_target(f"stateful_{name}=tests.experiments.stateful:{name}", REPOSITORY)


@pytest.fixture(scope="module")
def runner():
    with closing(CaseRunner(list(map(spec, AGENTS + TEAMS)), ())) as shared:
        yield shared


def record(suites, name, *also):
    suites.load(*map(spec, (name, *also)))
    suites.app.invoke(getattr(stateful, name), "t-1", {"messages": [("user", "Help")]})
    suites.sync()
    Thread.objects.update(graph=spec(name).name)
    (suites.app.folder / "ledger").unlink(missing_ok=True)
    return suites.thread()


@pytest.mark.parametrize("name", AGENTS + TEAMS)
def test_a_replay_and_an_exported_case_end_as_the_original_did(suites, name, tmp_path):
    thread, node = record(suites, name), "front" if name in TEAMS else "model"
    replay = suites.fork(node, nth=0)
    assert (replay.status, replay.run.error, blocked_calls_of(replay)) == ("done", "", [])
    comparison = Comparison(choose_branches(thread, [], [replay], True))
    assert (comparison.differing, comparison.same_path, comparison.outcomes) == ([], True, 1)

    file = tmp_path / "suite.json"
    file.write_bytes(write_suite("all", [pack(suites.save(before(thread, node, 0)))], masked=False))
    report = suites.runner.run(read_suite(file)["cases"][0], allowed=[])
    assert (report.status, report.problem, report.drift.parts) == ("passed", "", [])
    assert suites.app.payments() == []


def test_what_middleware_writes_beside_a_tool_is_not_written_twice(suites):
    record(suites, "counted")
    state = values(suites.fork("model", nth=0))
    assert (state["paid"], state["calls"]) == ([1, 2], 2)


def test_a_deep_agents_files_come_back_also_those_of_its_subagent(suites):
    record(suites, "deep")
    files = values(suites.fork("model", nth=0))["files"]
    assert {path: file["content"] for path, file in files.items()} == {
        "/plan.md": "two",
        "/notes.md": "delivered",
    }


def test_a_replay_that_took_a_subagents_recorded_result_reads_as_alike(suites):
    thread = record(suites, "deep")
    replay = suites.fork("model", nth=0)
    again = suites.fork("model", thread=replay.thread)  # it inherits the steps with no subagent
    for experiment in (replay, again):
        page = signed_in("engineer").get(experiment.get_absolute_url()).text
        assert "ended alike" in page and "did not run tools" not in page
    assert "those steps are not compared" in signed_in("viewer").get(replay.get_absolute_url()).text

    token = create_token(actor=SHELL, name="script", role="engineer")
    api = Client(headers={"Authorization": f"Bearer {token}"})
    chosen = {"experiment": [replay.pk, again.pk]}
    found = api.get(f"/api/v1/threads/{thread.pk}/comparison/", chosen)
    assert [branch["outcome"] for branch in found.json()["branches"]] == [1, 1, 1]

    stopped = suites.fork("model", nth=0, stop_before=["tools"])
    assert not Comparison(choose_branches(thread, [], [stopped], True)).same_path


def test_a_hand_off_passes_on_the_forks_conversation_not_the_originals(suites):
    record(suites, "swarm")
    (asked,) = values(suites.fork("front", nth=0, stop_before=["front"]))["messages"]
    fork = suites.fork("front", nth=0, edits={"messages": [asked | {"content": "Refund me"}]})
    assert blocked_calls_of(fork) == []
    said = [message["content"] for message in values(fork)["messages"]]
    assert said == ["Refund me", "", "transferred", "Billing here."]


def test_a_hand_off_is_replayed_from_inside_its_agent(suites):
    record(suites, "swarm")
    replay = suites.fork("tools", nth=0)
    assert (replay.status, values(replay)["active"], suites.app.payments()) == ("done", "b", [])


def test_the_updates_of_calls_that_shared_a_step_are_not_given_to_other_calls(suites):
    record(suites, "batch", "other_batch")
    fork = suites.fork("model", nth=0, graph="stateful_other_batch")
    assert {"amount": 1} in [call.arguments for call in blocked_calls_of(fork)]
    fork = suites.choose(fork, "recorded")
    fork = suites.choose(fork, "result", "skipped") if blocked_calls_of(fork) else fork
    assert 2 not in values(fork).get("paid", [])


def test_a_router_after_a_recorded_tool_chooses_afresh(suites):
    record(suites, "routed", "rerouted")
    assert values(suites.fork("model", nth=0))["calls"] == 100
    fork = suites.fork("model", nth=0, graph="stateful_rerouted")
    assert (values(fork)["paid"], values(fork).get("calls", 0)) == ([1], 0)
