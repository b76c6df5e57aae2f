from decimal import Decimal

import pytest
from langchain_core.messages import HumanMessage
from langgraph.types import Command

from tests.experiments import graphs
from tests.experiments.suites import shop
from tests.experiments.support import before
from tests.support.apps import on_both_stores
from timetravel.conf import ExperimentsConfig
from timetravel.errors import Invalid
from timetravel.experiments.suites.reports import details_of
from timetravel.experiments.suites.storage import decode, pack
from timetravel.formats.masks import Masks
from timetravel.models.experiments import Case, Suite

AMOUNT = {"amount": Decimal("50")}
RAISES = {"kind": "raises", "node": "fetch_rate", "error": "TimeoutError: late"}
FELL_BACK = [
    {"kind": "visits", "node": "fallback"},
    {"kind": "equals", "field": "rate_source", "value": "fallback"},
    {"kind": "no_error"},
]


def told(report):
    return [report.headline(Masks()), *details_of(report, Masks())]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("routed", [AMOUNT, {"amount": Decimal("500")}]),
        ("commanded", [AMOUNT]),
        ("mapped", [{"items": [1, 2, 3]}]),
        ("beside", [AMOUNT]),
        ("persistent", [AMOUNT, AMOUNT]),
        ("deep", [AMOUNT]),
        ("journal", [{"log": ["start"]}]),
        ("typed", [{"quantity": 2}]),
        ("asking", [AMOUNT, Command(resume="A"), Command(resume=7), None]),
        ("agent", [{"messages": [HumanMessage("Refund")], "amounts": [5, 6]}]),
        ("workflow", [4]),
    ],
)
@pytest.mark.slow
def test_unchanged_code_does_not_drift_from_any_checkpoint(suites, name, inputs):
    points = [p for p in suites.record(name, *inputs).checkpoint_set.all() if p.summary.get("next")]
    assert points
    for point in points:
        report = suites.run(suites.save(point))
        assert (report.status, told(report)) == ("passed", [""]), (point.ns, point.step)
        assert report.trace.path == report.baseline.path is not None


@on_both_stores
def test_a_changed_node_is_caught_while_ids_and_times_are_not(suites):
    suites.shop()
    case = suites.save("__start__", reuse_recorded=True)
    same, changed = suites.run(case), suites.run(case, "dearer")
    assert same.status == "passed"
    assert same.trace.path == ["fetch_rate", "price", "reply", "pay"]
    assert same.trace.values["due"] != same.baseline.values["due"]
    assert changed.status == "drifted"
    assert told(changed)[:2] == ["Drift in total, the conversation.", 'total: "75.0" -> "76.0"']
    assert changed.code["digest"]
    assert suites.app.payments() == []


def test_a_time_that_did_not_move_with_the_clock_drifts_unless_it_is_ignored(suites):
    suites.shop()
    assert suites.run(suites.save("price", reuse_recorded=True), "later").drift.parts == ["due"]
    assert (
        suites.run(suites.save("price", reuse_recorded=True, ignore=["d*"]), "later").drift.parts
        == []
    )


def test_a_fault_case_proves_that_the_fallback_fires(suites):
    suites.shop()
    case = suites.save("fetch_rate", faults=[RAISES], expectations=FELL_BACK, reuse_recorded=True)
    report = suites.run(case)
    assert report.status == "passed"
    assert report.drift.path and report.trace.values["total"] == "60.0"
    without = suites.run(case, "no_fallback")
    assert without.status == "failed"
    assert [check["met"] for check in without.checks] == [False, False, False]
    assert without.error == "TimeoutError: late"


@on_both_stores
@pytest.mark.parametrize("node", ["__start__", "price"])
def test_values_are_emptied_removed_and_replaced(suites, node):
    suites.shop()

    def run(**fault):
        return suites.run(suites.save(node, faults=[fault], reuse_recorded=True))

    assert run(kind="missing", field="amount").error == "KeyError: 'amount'"
    assert "'NoneType' and 'decimal.Decimal'" in run(kind="empty", field="amount").error
    assert run(kind="empty", field="api_key").trace.values["api_key"] == ""
    assert run(kind="wrong", field="amount", value="2").trace.values["total"] == "3.0"


@pytest.mark.parametrize("kind", ["empty", "missing"])
def test_a_delta_channel_can_be_emptied(suites, kind):
    suites.record("journal", {"log": ["start"]})
    for node, rest in (("c", "cde"), ("d", "de")):
        report = suites.run(suites.save(node, faults=[{"kind": kind, "field": "log"}]))
        assert report.trace.values["log"] == list(rest)


def test_each_expectation_can_be_met_and_fail(suites):
    suites.shop()
    pairs = [
        ("visits", {"node": "price"}, {"node": "fallback"}),
        ("avoids", {"node": "fallback"}, {"node": "p*"}),
        ("equals", {"field": "total", "value": 75}, {"field": "total", "value": "75.01"}),
        (
            "equals",
            {"field": "messages.-1.type", "value": "ai"},
            {"field": "rate.x", "value": None},
        ),
        ("contains", {"field": "messages", "value": "owes 75"}, {"field": "receipt", "value": 9}),
        ("unchanged", {"field": "customer.name"}, {"field": "total"}),
    ]
    expected = [{"kind": kind, **keys} for kind, *both in pairs for keys in both]
    report = suites.run(suites.save("__start__", expectations=expected, reuse_recorded=True))
    assert [check["met"] for check in report.checks] == [True, False] * len(pairs)
    assert report.status == "failed"


def test_expectations_decide_and_drift_is_still_reported(suites):
    suites.shop()
    loose = [{"kind": "visits", "node": "pay"}]
    report = suites.run(suites.save("price", expectations=loose, reuse_recorded=True), "dearer")
    assert (report.status, report.drifted) == ("passed", True)
    strict = suites.save("price", expectations=[*loose, {"kind": "no_drift"}], reuse_recorded=True)
    assert suites.run(strict, "dearer").status == "failed"


def test_no_case_passes_for_lack_of_anything_happening(suites):
    suites.shop()
    case = suites.save("fetch_rate", expectations=[{"kind": "avoids", "node": "fallback"}])
    assert suites.run(case, "crashing").status == "failed"
    assert (
        suites.run(case, "renamed").problem
        == 'The graph has no node "fallback", which the case names.'
    )
    idle = suites.save("pay", faults=[RAISES], expectations=[{"kind": "no_error"}])
    assert suites.run(idle).problem == "The fault was never injected, since fetch_rate did not run."


def test_a_guarded_call_with_other_arguments_fails_the_case_and_has_no_effect(suites):
    suites.record("agent", {"messages": [HumanMessage("Refund")], "amounts": [5]})
    same = suites.run(suites.save("__start__"))
    assert {(e["name"], e["action"]) for e in same.effects} == {
        ("look_up", "recorded"),
        ("refund", "recorded"),
    }
    case = suites.save("__start__", faults=[{"kind": "wrong", "field": "amounts", "value": [500]}])
    report = suites.run(case)
    assert report.status == "error"
    assert "refund is guarded and its arguments differ" in report.problem
    assert "add it to safe_tools under [experiments]" in report.problem
    assert suites.app.payments() == []


def test_a_node_stays_guarded_where_the_servers_settings_are_absent(suites, configure):
    suites.record("paying")
    configure(experiments=ExperimentsConfig(guarded_nodes=["pay"]))
    same = suites.save("price")
    other = suites.save("price", faults=[{"kind": "wrong", "field": "amount", "value": 5000}])
    configure(experiments=ExperimentsConfig())
    assert suites.run(same).status == "passed"
    assert "The node pay is guarded" in suites.run(other).problem
    assert suites.app.payments() == []


def test_a_run_that_stored_only_its_end_has_a_baseline_with_no_path(suites):
    suites.app.graph(shop.graph).invoke(
        shop.order(), suites.app.config("t-1"), interrupt_before=["price"], durability="exit"
    )
    suites.app.graph(shop.graph).invoke(None, suites.app.config("t-1"), durability="exit")
    suites.shop("t-2")
    case = suites.save("price")
    assert decode(case.baseline)["path"] is None
    assert decode(case.baseline)["values"]["receipt"] == "paid 75.0"


def test_a_recorded_approval_is_never_given_again(suites):
    suites.record("careless", AMOUNT, Command(resume=True))
    report = suites.run(suites.save("__start__"))
    assert (report.status, report.trace.ending) == ("passed", "question")
    assert report.trace.questions == report.baseline.questions == ["Refund?"]
    assert suites.app.payments() == []


def test_a_recorded_failure_is_a_baseline_too(suites):
    suites.shop()
    with pytest.raises(KeyError):
        suites.app.invoke(graphs.routed, "t-2", {})
    suites.record("routed")
    thread = suites.thread("t-2")
    type(thread).objects.update(graph="forked_routed")
    suites.thread = lambda: thread
    report = suites.run(suites.save(before(thread, "price")))
    assert (report.status, report.baseline.errors) == ("passed", ["KeyError('amount')"])


@pytest.mark.slow
def test_a_node_that_hangs_is_killed_and_the_next_case_runs(suites):
    suites.shop()
    stuck = suites.save(
        "price", faults=[{"kind": "wrong", "field": "amount", "value": 13}], timeout=0.2
    )
    assert suites.run(stuck, "hanging").problem == "It took more than 0.2 seconds, and was killed."
    assert suites.run(suites.save("pay"), "hanging").status == "passed"


def test_a_case_that_could_never_work_is_refused_and_nothing_is_saved(suites):
    thread = suites.shop()
    for definition, message in [
        ({"expectations": [{"kind": "avoids", "node": "pya"}]}, "Did you mean pay"),
        ({"expectations": [{"kind": "unchanged", "field": "totl"}]}, "Did you mean total"),
        ({"expectations": [{"kind": "equals", "field": "total"}]}, "takes field and value"),
        ({"expectations": [{"kind": ["equals"]}]}, "needs a kind"),
        ({"faults": [{"kind": "empty", "field": "total"}]}, "total is not set at this step"),
        ({"faults": [RAISES, RAISES]}, "fetch_rate has two faults"),
        ({"faults": [RAISES | {"node": "nowhere"}]}, "no node named 'nowhere'"),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"suite": "../up"}, "Name the suite"),
    ]:
        with pytest.raises(Invalid, match=message):
            suites.save("price", **definition)
    with pytest.raises(Invalid, match="Nothing runs after this step"):
        suites.save(thread.checkpoint_set.get(checkpoint_id=thread.head_id))
    assert not Case.objects.exists() and not Suite.objects.exists()


@pytest.mark.parametrize("fault", [{"kind": "empty"}, {"kind": "wrong", "value": "7"}])
def test_a_fault_that_the_next_node_would_not_see_cannot_pass(suites, fault):
    suites.record("fanned", AMOUNT | {"seen": "once"})
    faults, sound = [fault | {"field": "amount"}], [{"kind": "no_error"}]
    with pytest.raises(Invalid, match="amount was already sent to work"):
        suites.save("work", faults=faults, expectations=sound)
    case = suites.save("work", faults=[fault | {"field": "seen"}], expectations=sound)
    assert suites.run(case).status == "passed"
    report = suites.runner.run(pack(case) | {"faults": faults})
    assert (report.status, "already sent" in report.problem) == ("error", True)
