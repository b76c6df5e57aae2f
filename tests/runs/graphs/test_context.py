"""A context field that nothing supplies takes its default only if an engineer has said so."""

from dataclasses import dataclass, field
from typing import NotRequired

import pytest
from langgraph.runtime import get_runtime
from langgraph.types import Command
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from tests.experiments.support import ENGINEER, before
from tests.runner.harness import Sqlite, Thread, wire
from tests.runner.payments import TEN, Payment
from tests.runs.graphs import graphs
from tests.runs.graphs.conftest import ci_in
from tests.runs.graphs.graphs import Mode
from tests.runs.live_actions.conftest import OPERATOR
from tests.support.reviews import signed_in
from timetravel.conf import GraphConfig
from timetravel.experiments.suites.actions import save_case
from timetravel.experiments.suites.files import export_suite
from timetravel.models import Graph, Run
from timetravel.runs.graphs.setup import context_problem
from timetravel.runs.live_actions.actions import operate
from timetravel.runs.live_actions.definitions import ActionRequest


@dataclass
class Listed:
    dry_run: list = field(default_factory=list)


class Model(BaseModel):
    dry_run: bool = Field(False, alias="dryRun")


class Partial(TypedDict, total=False):
    dry_run: bool


class Postponed(TypedDict):
    dry_run: "NotRequired[bool]"


class Other(TypedDict):
    bank: str


def paying(schema, **options):
    nodes = {"pay": lambda state: {"note": repr(get_runtime().context)}}
    return wire(Payment, nodes, context_schema=schema).compile(**options)


def around(inner, schema=None):
    builder = wire(Payment, {"inner": inner}, context_schema=schema)
    return builder.compile(interrupt_before=["inner"])


@pytest.fixture
def store(tmp_path):
    return Sqlite(tmp_path / "store.sqlite")


@pytest.mark.parametrize(
    "graph",
    [
        *(paying(s, interrupt_before=["pay"]) for s in (Mode, Listed, Model, Partial, Postponed)),
        around(paying(Mode)),
        around(paying(Mode, checkpointer=False)),
        around(paying(Partial), Other),
    ],
)
def test_a_default_is_refused_until_it_is_accepted(store, graph):
    thread = Thread(store, graph).invoke(TEN, metadata={"bank": "DNB"})
    assert "what the application passed for dry_run in" in thread.refusal().error
    thread.decide(context_defaults=["dry_run"])


@pytest.mark.parametrize("given", [{"dry_run": True}, {"dryRun": True}, Model(dryRun=True)])
def test_a_hook_supplies_a_field_by_name_by_alias_or_in_an_object(store, given):
    graph = paying(Model, interrupt_before=["pay"])
    thread = Thread(store, graph, hook=lambda **_: {"context": given}).invoke(TEN)
    thread.decide()
    assert thread.values["note"] == "Model(dry_run=True)"


@pytest.mark.parametrize("given", [{}, {"context": {"dryrun": True}}])
def test_a_hook_that_leaves_a_field_out_is_refused(store, given):
    graph = paying(Partial, interrupt_before=["pay"])
    assert "dry_run" in Thread(store, graph, hook=lambda **_: given).invoke(TEN).refusal().error


@pytest.mark.slow
def test_a_decision_is_refused_with_its_review_open_until_an_engineer_answers(experiments):
    experiments.record("careful", context=Mode(dry_run=True))
    (review,), graph = experiments.waiting(), Graph.objects.get(name="new_careful")
    run = experiments.carry_out(review, answer=True)
    assert (run.status, review.status, experiments.app.payments()) == ("refused", "open", [])
    assert "An engineer can supply it" in run.error
    assert (context_problem(graph), context_problem(graph, {"dry_run": True})) == (run.error, "")
    page = signed_in("reviewer").get(review.get_absolute_url()).text
    assert page.count("An engineer can supply it") == 1
    experiments.say(defaults=["dry_run"])
    assert context_problem(graph) == ""
    assert (experiments.carry_out(review, answer=True).status, experiments.app.payments()) == (
        "succeeded",
        ["paid"],
    )


@pytest.mark.slow
def test_a_field_that_is_added_later_is_asked_about(experiments, configure):
    configure(graphs={"new_careful": GraphConfig(context_defaults=["dry_run"])})
    experiments.record("careful")
    assert experiments.fork("transfer").status == "held"
    experiments.change_to("wider")
    assert (
        "passed for tenant in" in experiments.carry_out(experiments.waiting()[0], answer=True).error
    )


@pytest.mark.slow
def test_a_retry_is_refused_likewise(experiments):
    experiments.record("careful")
    (experiments.app.folder / "fail").touch()
    with pytest.raises(ConnectionError):
        experiments.app.invoke(graphs.careful, "t-1", Command(resume=True))
    (experiments.app.folder / "fail").unlink()
    experiments.sync()

    def retry():
        run = operate(
            actor=OPERATOR,
            thread=experiments.thread(),
            intent=ActionRequest("retry"),
            reason="back",
        )
        experiments.drain()
        return Run.objects.get(pk=run.pk).status, experiments.app.payments()

    assert retry() == ("refused", [])
    experiments.say(defaults=["dry_run"])
    assert retry() == ("succeeded", ["paid"])


def test_an_experiment_is_refused_unless_its_fork_supplies_the_field(experiments):
    experiments.record("careful")
    experiments.say({"transfer": "safe"})
    assert experiments.fork("transfer").status == "refused"
    fork = experiments.answer(experiments.fork("transfer", context={"dry_run": True}), True)
    assert (fork.status, experiments.app.payments()) == ("done", ["simulated"])


@pytest.mark.slow
def test_a_suite_exits_2_with_the_line_that_accepts_the_default(experiments, tmp_path):
    start = before(experiments.record("careful"), "transfer").key._asdict()
    experiments.say({"transfer": "safe"})
    case = save_case(
        actor=ENGINEER, suite="s", thread=experiments.thread(), name="c", definition={}, **start
    )
    (folder := tmp_path / "ci").mkdir()
    (folder / "s.json").write_bytes(export_suite(actor=ENGINEER, suite=case.suite))
    ci, arguments = ci_in(folder), ("s.json", "--graph", "app=tests.runs.graphs.graphs:careful")
    stopped = ci.run("suite", "run", *arguments)
    assert stopped.returncode == 2
    (folder / "timetravel.toml").write_text(stopped.stdout[stopped.stdout.index("[graphs.app]") :])
    assert ci.run("suite", "run", *arguments).returncode == 0
