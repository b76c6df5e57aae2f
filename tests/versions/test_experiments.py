"""Experiments and suites in the application's interpreter, on each version of LangGraph."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.experiments.support import ENGINEER, Experiments, before, values
from tests.support.apps import REPOSITORY
from tests.support.dashboards import Dashboard, wait_for
from tests.versions.environments import VERSIONS
from tests.versions.harness import OldReviews, on
from timetravel.conf import ExperimentsConfig
from timetravel.experiments.queries import blocked_calls_of
from timetravel.experiments.suites.actions import save_case
from timetravel.experiments.suites.files import export_suite
from timetravel.experiments.suites.runs import CaseRunner
from timetravel.models import Graph, Run, Thread
from timetravel.runs.finish import cancel_run
from timetravel.runs.process import RunnerProcess

GRAPHS = "tests.versions.experiment_graphs"
pytestmark = on(*VERSIONS)


class OldExperiments(Experiments):
    preloaded, classifies, spec = (), False, OldReviews.spec

    def load(self, *specs):
        OldReviews.load(self, *specs)

    def record(self, name, value, *answers, mode="sync"):
        """Runs the application, and gives the effects that it had, which are then forgotten."""
        self.load(self.spec(f"{GRAPHS}:{name}"))
        self.app.start(f"{GRAPHS}:{name}", value, mode=mode)
        for answer in answers:
            self.app.answer(answer)
        self.sync()
        Thread.objects.filter(thread_id="t-1").update(graph=name)
        self.stored = self.app.rows()
        return self.effects()

    def effects(self):
        """Those since the last call."""
        found = self.app.payments()
        (self.app.folder / "ledger").unlink(missing_ok=True)
        return found


@pytest.fixture
def experiments(archive, old_app, host, configure):
    """Nodes are safe unless they are marked. The application's store must end as it left it."""
    configure(experiments=ExperimentsConfig(safe_nodes=["*"]))
    with OldExperiments(old_app, host) as found:
        yield found
        assert (found.effects(), old_app.rows()) == ([], found.stored)


def held(experiment):
    assert experiment.status == "held", experiment.run.error
    return [(call.name, call.reason) for call in blocked_calls_of(experiment)]


def ended(experiment, status="done"):
    assert experiment.status == status, experiment.run.error
    return values(experiment)


def said(experiment):
    return [message["content"] for message in ended(experiment)["messages"] if message["content"]]


def unclassified(name):
    nodes = Graph.objects.get(name=name).info["nodes"]
    return [path for path, node in nodes.items() if node["marked"] == "unclassified"]


def test_a_node_runs_only_if_it_is_safe_or_confirmed(experiments, configure):
    assert experiments.record("shop", {"amount": 50}) == ["pay 50"]
    assert ended(experiments.fork("price"), "interrupted")["log"] == ["price", "pay 50"]
    changed = experiments.fork("price", edits={"amount": 60})
    assert (held(changed), experiments.effects()) == ([("pay", "guarded")], [])
    assert ended(experiments.choose(changed, "run"), "interrupted")["log"] == ["price", "pay 60"]
    assert experiments.effects() == ["pay 60"]
    given = experiments.choose(experiments.fork("pay", unset=["log"]), "result", {"log": ["given"]})
    assert ended(given, "interrupted")["log"] == ["given"]

    configure(experiments=ExperimentsConfig())
    assert unclassified("shop") == ["price", "escalate", "ask", "close"]
    assert held(experiments.fork("price")) == [("price", "unclassified")]


def test_a_fork_reroutes_steps_fails_and_stops_at_questions_and_breakpoints(experiments):
    experiments.record("shop", {"amount": 50})
    for changes in ({"edits": {"amount": 500}}, {"context": {"small": 5}}):
        routed = experiments.fork("pay", as_node="price", **changes)
        assert ended(routed, "interrupted")["log"] == ["price", "escalate"]
    stopped = experiments.answer(experiments.answer(routed, "Ann"), 7)
    assert (stopped.ending, stopped.thread.next) == ("breakpoint", ["close"])
    assert ended(experiments.go_on(stopped))["log"] == ["price", "escalate", "Ann 7", "close"]

    sent = experiments.fork("price", goto=["escalate"], updates={"log": ["x"]}, stop_before=["ask"])
    assert (sent.ending, values(sent)["log"]) == ("stop", ["x", "escalate"])
    stepped = experiments.fork("ask", input={"amount": 700}, stepwise=True)
    assert (stepped.ending, stepped.thread.next) == ("step", ["escalate"])
    assert experiments.go_on(stepped).thread.next == ["ask"]
    failed = experiments.fork("price", faults={"price": "TimeoutError: late"})
    assert (failed.status, failed.run.error) == ("failed", "TimeoutError: late")


def test_beside_a_blocked_node_no_answer_is_given_twice_and_no_node_repeats(experiments):
    experiments.record("crowded", {"amount": 1})
    experiment = experiments.answer(experiments.choose(experiments.fork("ask"), "run"), "yes")
    assert (held(experiment), experiments.effects()) == ([("refund", "guarded")], ["wire yes"])
    experiment = experiments.choose(experiment, "run")
    assert (experiment.ending, experiments.effects()) == ("question", ["yes 1"])
    assert sorted(ended(experiments.answer(experiment, 7))["log"]) == ["yes 1", "yes 7"]


def test_a_cancelled_experiment_stops_between_steps_and_can_go_on(
    experiments, configure, monkeypatch
):
    configure(stop_grace=300, experiments=ExperimentsConfig(safe_nodes=["*"]))
    monkeypatch.setattr("timetravel.experiments.jobs._GRACE", 300)  # or a slow machine kills it
    experiments.record("endless", {"amount": 0})
    experiment = experiments.start("spin", edits={"amount": 1}, step_limit=1000)
    finished = experiments.drain_in_background()
    wait_for(lambda: Thread.objects.get(pk=experiment.thread_id).checkpoint_set.count() > 4)
    cancel_run(actor=ENGINEER, run=experiment.run)
    finished()
    cancelled = Run.objects.get(pk=experiment.run_id)
    assert (cancelled.status, "killed" in cancelled.error) == ("cancelled", False)
    assert (steps := len(values(experiment)["log"])) < 1000
    stepped = experiments.go_on(experiments.finish(experiment), step=True)
    assert len(values(stepped)["log"]) == steps + 1
    limited = experiments.fork("spin", edits={"amount": 1}, step_limit=3)
    assert (limited.ending, values(limited)["log"]) == ("step_limit", ["spin"] * 3)


def test_subgraphs_are_guarded_and_repeat_nothing(experiments):
    experiments.record("nested", {"amount": 5})
    assert ended(experiments.fork("billing"))["log"] == ["5", "one", "two"]

    changed = experiments.fork("billing", edits={"amount": 6}, stop_before=["two"])
    assert sorted(held(changed)) == [("billing|card", "guarded"), ("billing|cash", "guarded")]
    changed = experiments.choose(changed, "run", only=slice(1))
    assert len(held(changed)) == 1
    changed = experiments.choose(changed, "run")
    assert sorted(experiments.effects()) == ["card 6", "cash 6"]
    # The node around it catches the signal to stop.
    assert (changed.ending, values(changed)["log"]) == ("stop", ["6"])
    changed = experiments.go_on(changed)
    assert ended(changed)["log"] == ["6", "one", "two"]
    again = experiments.fork(None, thread=changed.thread, goto=["count"], edits={"amount": 7})
    assert ended(again)["log"][3] == "6,7"


@pytest.mark.parametrize(
    ("mode", "ways"),
    [("sync", ["node", "direct", "thread"]), ("async", ["node", "awaited", "task", "executor"])],
    ids=["sync", "async"],
)
def test_a_tool_is_guarded_however_it_is_called(experiments, mode, ways):
    paid = experiments.record(f"{mode}_tools", {"amount": 1, "messages": []}, mode=mode)
    assert paid == [f"{way} 1" for way in ways]
    assert said(experiments.fork("ask_node")) == [*paid, "experiment"]
    changed = experiments.fork("ask_node", edits={"amount": 2})
    for way in ways:
        assert [call.arguments for call in blocked_calls_of(changed)] == [{"amount": 2, "way": way}]
        assert experiments.effects() == []
        changed = experiments.choose(changed, "run")
        assert experiments.effects() == [f"{way} 2"]
    assert said(changed) == [*(f"{way} 2" for way in ways), "experiment"]


def test_async_nodes_are_guarded_also_in_a_graph_that_inherits_no_config(experiments, configure):
    paid = experiments.record("async_shop", {"amount": 1}, mode="async")
    assert sorted(paid) == ["card 1", "cash 1", "pay 1"]
    replay = experiments.fork("pay", stop_before=["bill"])
    assert (replay.ending, values(replay)["log"]) == ("stop", ["pay 1"])
    changed = experiments.fork("pay", edits={"amount": 2})
    assert held(changed) == [("pay", "guarded")]
    changed = experiments.choose(changed, "run")
    assert sorted(held(changed)) == [("bill|card", "guarded"), ("bill|cash", "guarded")]
    assert (values(changed)["log"], experiments.effects()) == (["pay 2"], ["pay 2"])
    configure(experiments=ExperimentsConfig())
    assert held(experiments.fork("bill")) == [("bill", "unclassified")]


def test_an_experiment_is_refused_where_a_guard_has_nothing_to_patch(experiments):
    experiments.record("shop", {"amount": 1})
    with closing(RunnerProcess()) as experiments.host:
        experiments.load(experiments.spec(f"shop={GRAPHS}:unguardable"))
        refused = experiments.fork("price", edits={"amount": 2})
    assert (refused.status, "arun_with_retry" in refused.run.error) == ("refused", True)


def test_a_task_is_guarded_and_offered_its_recorded_result(experiments, configure):
    assert experiments.record("workflow", 4) == ["charge 4"]
    configure(experiments=ExperimentsConfig(safe_nodes=["workflow"]))
    assert held(experiments.fork("workflow")) == [("workflow|charge", "unclassified")]
    configure(experiments=ExperimentsConfig(safe_nodes=["workflow"], guarded_nodes=["charge"]))
    (call,) = blocked_calls_of(experiments.fork("workflow"))
    assert (call.reason, call.arguments["amount"], call.result) == ("guarded", 4, "charge 4")
    assert ended(experiments.fork("workflow", reuse_recorded=True)) == {"__end__": "charge 4"}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_graph_inside_a_node_reads_its_real_saver_and_writes_nothing_real(experiments, mode):
    def helper_rows():
        with closing(sqlite3.connect(experiments.app.folder / "helper.sqlite")) as connection:
            return list(connection.iterdump())

    name = "delegating" if mode == "sync" else "async_delegating"
    assert set(experiments.record(name, {"amount": 1}, mode=mode)) == {"stored", "cached"}
    stored, real = helper_rows(), ["noted 1", "updated", "noted 0"]
    changed = experiments.fork("delegate", edits={"amount": 2})
    assert ended(changed)["log"] == [*real, "noted 2", "updated", "noted 0"]
    assert helper_rows() == stored


def test_a_safe_tool_does_not_write_to_the_store_of_an_agent_inside_a_node(experiments):
    assert experiments.record("consulting", {"amount": 1}) == ["stored"]
    assert ended(experiments.fork("consult"))["log"] == ["jotted"]


def test_the_versions_own_agent_needs_answers_only_for_the_applications_code(experiments):
    paid = experiments.record("agent", {"messages": [["user", "credit 10"]]})
    is_react = "agent" in Graph.objects.get(name="agent").info["nodes"]
    assert unclassified("agent") == ["post_model_hook" if is_react else "own_hook.after_model"]
    assert said(experiments.fork("agent" if is_react else "model", nth=0))[1:] == paid * 2
    assert said(experiments.fork("tools"))[1:] == paid * 2
    changed = experiments.fork(None, input={"messages": [{"role": "user", "content": "credit 11"}]})
    assert held(changed) == [("credit", "guarded")]
    assert said(experiments.choose(changed, "run"))[-1] == "credit 11 after 6"
    assert experiments.effects() == ["credit 11 after 6"]


def test_a_suite_passes_catches_a_change_and_loads_no_foreign_class(experiments, tmp_path):
    experiments.record("invoice", {"amount": 5}, "Ann", 7)
    thread, python = experiments.thread(), experiments.app.python
    start = before(thread, "price").key._asdict()
    suite = save_case(actor=ENGINEER, suite="s", thread=thread, **start, name="c").suite
    exported = json.loads(export_suite(actor=ENGINEER, suite=suite))
    (case,) = exported["cases"]
    assert f"{GRAPHS}:Tier" in json.dumps(case) or f"{GRAPHS}:Customer" in json.dumps(case)

    victim = tmp_path / "victim"
    victim.touch()
    path = {"$class": "pathlib:Path", "as": "value", "value": str(victim)}
    foreign = {
        "os:remove": {"$class": "os:remove", "as": "value", "value": str(victim)},
        "pathlib:Path.unlink": {**path, "as": "method", "method": "unlink", "value": path},
    }
    with closing(CaseRunner([experiments.specs["invoice"]], ["invoice"])) as runner:
        runner._host.child = experiments.host.child  # which saves starting a process
        assert runner.run(case, []).status == "passed"
        for name, value in foreign.items():
            tampered = json.loads(json.dumps(case))
            tampered["stored"]["checkpoints"][-1]["checkpoint"]["channel_values"]["total"] = value
            assert f"names the class {name}, which" in runner.run(tampered, []).problem
        # The oldest serializer would call this, if text beside it made it fall back on JSON.
        call = {"lc": 2, "type": "constructor", "id": ["os", "remove"], "args": [str(victim)]}
        tampered = json.loads(json.dumps(case))
        tampered["stored"]["checkpoints"][-1]["metadata"]["call"] = call
        problem = runner.run(tampered, []).problem
        assert ("names the class os:remove" in problem) == (experiments.app.version == "0.6")
    assert victim.exists()

    # One process runs both: the second case names the changed graph.
    exported["cases"].append(case | {"name": "changed", "graph": "dearer"})
    (tmp_path / "suite.json").write_text(json.dumps(exported))
    ci = Dashboard(None, tmp_path)
    ci.env["PYTHONPATH"] = str(REPOSITORY)
    graphs = [f"--graph={GRAPHS}:{name}" for name in ("invoice", "dearer")]
    ran = ci.run("suite", "run", "suite.json", *graphs, "--python", python)
    assert "s: 1 passed, 1 drifted" in ran.stdout, ran.stdout + ran.stderr
    assert (ran.returncode, "total: 10 -> 15" in ran.stdout) == (1, True)
