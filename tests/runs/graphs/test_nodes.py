"""An experiment runs no node that nobody has called safe."""

import asyncio
import json
import tomllib
import warnings
from importlib import import_module

import pytest
from langchain.agents.middleware import ShellToolMiddleware
from langgraph.prebuilt import ToolNode, create_react_agent

from tests.experiments.agents import Obedient
from tests.experiments.graphs import line, pay, refund
from tests.experiments.support import ENGINEER, before, values
from tests.runs.graphs import graphs
from tests.runs.graphs.conftest import api, ci_in, held
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import Event
from timetravel.client.sync_adapter import AsyncAdapter
from timetravel.conf import ExperimentsConfig
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.queries import blocked_calls_of
from timetravel.experiments.suites.actions import save_case
from timetravel.experiments.suites.files import export_suite
from timetravel.formats.source_code import masked_code
from timetravel.formats.values import plain
from timetravel.management.commands.demo import GRAPHS
from timetravel.models import AuditEntry
from timetravel.runner.context import preset_values
from timetravel.runner.fields import all_context_fields
from timetravel.runner.nodes import find_nodes
from timetravel.runs.graphs.setup import GraphSetup, lines_for_nodes


def asks(graph):
    return sorted(path for path, node in find_nodes(graph).items() if node.marked == "unclassified")


def says(text):
    return {"messages": [("user", text)]}


@pytest.mark.parametrize("options", [{}, {"reuse_recorded": True}, {"edits": {"amount": "999"}}])
def test_an_unclassified_node_neither_runs_nor_takes_its_recorded_result(experiments, options):
    experiments.record("shop")
    experiment = experiments.fork("pay", **options)
    assert (experiment.status, held(experiment)) == ("held", [("pay", "unclassified")])
    assert ("seen" in values(experiment), experiments.app.payments()) == (False, [])
    with pytest.raises(Invalid, match="Say what to do"):
        experiments.go_on(experiment)


@pytest.mark.slow
def test_answers_through_the_api_go_on_and_hold_for_later_experiments(experiments):
    experiments.record("shop")
    experiment, client = experiments.fork("price"), api()
    url = f"/api/v1/experiments/{experiment.pk}/"
    for name, answer in (("price", "safe"), ("pay", "guarded")):
        (hold,) = client.get(url).json()["held"]
        assert (hold["name"], hold["reason"]) == (name, "unclassified")
        body = {"calls": {hold["id"]: answer}}
        assert client.post(f"{url}continue/", body, "application/json").status_code == 202
        experiment = experiments.finish(experiment)
    assert (experiment.status, values(experiment)["seen"]) == ("done", "paid 50")
    assert experiments.fork("price").status == "done"
    assert held(experiments.fork("price", edits={"amount": "9"})) == [("pay", "guarded")]
    assert experiments.app.payments() == []
    assert AuditEntry.objects.filter(event=Event.GRAPH_SET_UP).count() == 2


def test_one_call_can_be_settled_without_classifying_its_node(experiments):
    experiments.record("shop")
    assert values(experiments.choose(experiments.fork("pay"), "recorded"))["seen"] == "paid 50"
    assert (held(experiments.fork("pay")), experiments.app.payments()) == (
        [("pay", "unclassified")],
        [],
    )


def test_a_held_experiment_cannot_overrule_an_answer_that_was_given_since(experiments):
    experiments.record("shop")
    experiment = experiments.fork("pay")
    experiments.say({"pay": "guarded"})
    with pytest.raises(Conflict, match="engineer-1 changed the answer about pay"):
        experiments.classify(experiment, "safe")
    assert (experiments.go_on(experiment).status, experiments.app.payments()) == ("done", [])


def test_parallel_calls_of_one_node_take_one_answer(experiments):
    experiments.record("fanned")
    experiment = experiments.fork("work")
    first, second = (hold.key for hold in blocked_calls_of(experiment))
    with pytest.raises(Invalid, match="both safe and guarded"):
        experiments.go_on(experiment, classes={first: "safe", second: "guarded"})
    done = experiments.go_on(experiment, classes={first: "guarded"})
    assert (done.status, values(done)["total"], experiments.app.payments()) == ("done", 3, [])


def test_marks_in_the_code_need_no_answer_and_a_guard_there_cannot_be_lifted(experiments):
    experiments.record("marked")
    assert (experiments.fork("price").status, experiments.app.payments()) == ("done", [])
    with pytest.raises(Invalid, match="guarded in the graph's code"):
        experiments.say({"pay": "safe"})


def test_a_star_makes_every_node_safe_but_those_that_are_guarded(experiments, configure):
    configure(experiments=ExperimentsConfig(safe_nodes=["*"]))
    experiments.record("shop")
    assert (experiments.fork("price").status, experiments.app.payments()) == ("done", ["paid 50"])
    experiments.say({"pay": "guarded"})
    assert (experiments.fork("price").status, experiments.app.payments()) == ("done", ["paid 50"])


@pytest.mark.slow
def test_a_node_that_is_added_after_the_set_up_is_asked_about(experiments):
    experiments.record("shop")
    experiments.say({"price": "safe", "pay": "guarded"})
    experiments.change_to("grown")
    assert GraphSetup.named("new_shop").unclassified == ["mail"]
    assert (held(experiments.fork("price")), experiments.app.payments()) == (
        [("mail", "unclassified")],
        [],
    )


@pytest.mark.parametrize(
    ("graph", "start", "safe", "stops_at"),
    [
        ("impostor", "model", [], "model"),
        ("nested", "pay", ["pay"], "billing|pay"),
        ("building", "build", ["build"], "build|pay"),
        ("foreign", "pay", ["pay", "call"], "call|pay"),
        ("handled", "charge", ["charge"], "__error_handler__charge"),
        ("workflow", "workflow", ["workflow"], "workflow|charge"),
    ],
)
@pytest.mark.slow
def test_no_name_or_place_lets_a_node_through(experiments, graph, start, safe, stops_at):
    experiments.record(graph)
    experiments.say(dict.fromkeys(safe, "safe"))
    experiment = experiments.fork(start, nth=0)
    assert (held(experiment), experiments.app.payments()) == ([(stops_at, "unclassified")], [])
    assert "pay(" in GraphSetup.named(experiments.name).nodes[stops_at].code.replace(
        "charge(", "pay("
    )
    experiments.classify(experiment, "safe")
    assert len(experiments.app.payments()) == 1


def test_an_async_task_is_held_though_its_caller_catches_everything(experiments):
    graph = graphs.awaiting.copy({"checkpointer": AsyncAdapter(experiments.app.saver)})
    asyncio.run(graph.ainvoke({"amount": 5}, experiments.app.config("t-1")))
    experiments.take("awaiting")
    experiments.say({"awaiting": "safe"})
    experiment = experiments.fork("awaiting", nth=0)
    assert (held(experiment), experiments.app.payments()) == (
        [("awaiting|charge_later", "unclassified")],
        [],
    )
    assert (experiments.classify(experiment, "safe").status, experiments.app.payments()) == (
        "done",
        ["charged 5"],
    )


def test_a_guarded_entrypoint_gives_its_recorded_or_given_result(experiments):
    thread = experiments.record("workflow")
    experiments.say({"workflow": "guarded"})
    recorded = plain(ArchivedHistory(thread).state(thread.head).values)
    replay = experiments.fork("workflow", nth=0)
    assert (replay.status, values(replay), experiments.app.payments()) == ("done", recorded, [])
    other = experiments.choose(
        experiments.fork("workflow", nth=0, input={"amount": 1}), "result", "declined"
    )
    assert (other.status, values(other)["__end__"]) == ("done", "declined")


def test_a_choice_for_one_call_stands_though_its_node_is_called_safe_meanwhile(experiments):
    experiments.record("shop")
    experiment = experiments.fork("pay")
    experiments.say({"pay": "safe"})
    done = experiments.choose(experiment, "result", {"seen": "given"})
    assert (done.status, values(done)["seen"], experiments.app.payments()) == ("done", "given", [])


@pytest.mark.slow
def test_replay_on_the_command_line_prints_lines_that_let_it_through(experiments, tmp_path):
    experiments.record("shop")
    (folder := tmp_path / "shell").mkdir()
    shell = ci_in(folder)
    assert shell.run("ingest", experiments.app.address).returncode == 0
    arguments = "replay", "t-1", "before:price", "--graph", "tests.runs.graphs.graphs:shop"
    told = shell.run(*arguments).stderr
    assert "price did not run" in told
    (folder / "timetravel.toml").write_text(
        told[told.index("[experiments]") :].partition("Waits")[0]
    )
    assert ("replay  done" in shell.run(*arguments).stdout, experiments.app.payments()) == (
        True,
        [],
    )


@pytest.mark.slow
def test_an_agent_of_langchains_own_parts_replays_with_no_answer(experiments):
    experiments.record("plain_agent", says("refund"))
    assert (experiments.fork("__start__").status, experiments.app.payments()) == ("done", [])


def test_an_applications_own_hook_is_asked_about(experiments):
    experiments.record("billing_agent", says("refund"))
    assert held(experiments.fork("__start__")) == [("bill.before_model", "unclassified")]
    assert 'effect("billed")' in GraphSetup.named(experiments.name).nodes["bill.before_model"].code
    assert experiments.app.payments() == []


@pytest.mark.slow
def test_a_subagents_own_hook_is_asked_about_when_it_really_runs(experiments, configure):
    configure(experiments=ExperimentsConfig(safe_tools=["task"]))
    experiments.record("deep", says("delegate"))
    experiment = experiments.fork("__start__", nth=0)
    assert held(experiment) == [("tools|bill.before_model", "unclassified")]
    assert experiments.app.payments() == []
    assert (experiments.classify(experiment, "safe").status, experiments.app.payments()) == (
        "done",
        ["billed"],
    )


def test_only_the_applications_own_code_is_listed_for_an_answer():
    class Paying(ToolNode):
        pass

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        react = create_react_agent(Obedient(), [refund], pre_model_hook=pay)
    assert asks(react) == ["pre_model_hook"]
    assert asks(graphs.plain_agent) == []
    assert asks(graphs.deep()) == ["tools|bill.before_model"]
    assert asks(graphs.workflow) == ["workflow", "workflow|charge"]
    assert asks(graphs.agent(graphs.Counting(run_limit=1)))[0] == "Counting.after_model"
    assert "ShellToolMiddleware.before_agent" in asks(graphs.agent(ShellToolMiddleware()))
    assert asks(line(ours=Paying([refund]), theirs=ToolNode([refund])).compile()) == ["ours"]
    assert asks(line(inner=line(pay=pay).compile(checkpointer=False)).compile()) == ["inner|pay"]


@pytest.mark.parametrize(
    "code",
    [
        'key = os.getenv("API_KEY", "HUSH")',
        "def pay(state, token: str = 'HUSH'): ...",
        'headers = {"Authorization": f"Basic HUSH{x}"}',
        'password = (\n    "HUSH"\n)',
        'key = """\n-----BEGIN PRIVATE KEY-----\nHUSH\n-----END PRIVATE KEY-----"""',
        "log_in()  # password=HUSH",
        'password = """\nHUSH\n"""',
        'connect("postgresql://app:HUSH@db/shop")',
    ],
)
def test_secrets_in_source_are_masked(code):
    assert "HUSH" not in masked_code(code)


def test_masking_leaves_the_calls_that_a_reader_has_to_see():
    code = 'token = bank.pay(order["amount"], api_key=settings.KEY)'
    assert masked_code(code) == code


def test_the_lines_to_add_name_odd_nodes_exactly():
    lines = lines_for_nodes(['say "hi"', "pay[*]"])
    assert tomllib.loads("\n".join(lines))["experiments"] == {
        "guarded_nodes": ['say "hi"', "pay[[][*]]"],
        "safe_nodes": [],
    }


def test_the_demo_comes_set_up():
    for name in GRAPHS:
        graph = import_module(f"timetravel.demo.{name}").graph
        assert asks(graph) == ["transfer_funds"] * (name == "transfer")  # its settings guard that
        assert all_context_fields(graph).keys() <= preset_values(graph).keys()


@pytest.mark.slow
def test_a_suite_in_ci_exits_2_with_the_lines_to_add_and_an_export_carries_answers(
    experiments, tmp_path
):
    start = before(experiments.record("shop"), "price").key._asdict()
    case = save_case(
        actor=ENGINEER, suite="s", thread=experiments.thread(), name="c", definition={}, **start
    )
    (folder := tmp_path / "ci").mkdir()
    file, ci = folder / "s.json", ci_in(folder)
    arguments = "suite", "run", str(file), "--graph", "tests.runs.graphs.graphs:shop"
    file.write_bytes(export_suite(actor=ENGINEER, suite=case.suite))
    stopped = ci.run(*arguments)
    assert stopped.returncode == 2
    assert 'guarded_nodes = ["price", "pay"]' in stopped.stdout

    settings = stopped.stdout[stopped.stdout.index("\n[experiments]") :]
    (folder / "timetravel.toml").write_text(settings)
    assert ci.run(*arguments).returncode == 0

    (folder / "timetravel.toml").unlink()
    experiments.say({"price": "safe", "pay": "guarded"})
    file.write_bytes(export_suite(actor=ENGINEER, suite=case.suite))
    (exported,) = json.loads(file.read_text())["cases"]
    assert exported["node_answers"] == {"pay": "guarded", "price": "safe"}
    assert (ci.run(*arguments).returncode, experiments.app.payments()) == (0, [])
