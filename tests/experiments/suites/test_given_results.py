"""A case can carry the result of a guarded call that the original never made."""

import json
from contextlib import closing

import pytest

from tests.accounts.callers import Caller
from tests.experiments.suites.unreached import graph
from tests.experiments.support import ENGINEER, before, values
from tests.support.apps import REPOSITORY
from tests.support.reviews import signed_in
from timetravel.errors import Invalid
from timetravel.experiments.suites.actions import open_as_experiment
from timetravel.experiments.suites.files import read_suite, write_suite
from timetravel.experiments.suites.runs import CaseRunner
from timetravel.experiments.suites.storage import pack
from timetravel.models import Thread
from timetravel.models.experiments import Case
from timetravel.runner.protocol.specs import spec_from_target

pytestmark = pytest.mark.slow

SPEC = spec_from_target("giving=tests.experiments.suites.unreached:graph", REPOSITORY)
FAULTS = [{"kind": "wrong", "field": "amount", "value": 5}]
RESULTS = [
    {"kind": "node", "node": "pay", "value": {"paid": 4}},
    {"kind": "tool", "tool": "refund", "value": "pretended"},
]
EXPECTED = [
    {"kind": "equals", "field": "paid", "value": 4},
    {"kind": "equals", "field": "messages.-1.content", "value": "pretended"},
]


@pytest.fixture(scope="module")
def runner():
    with closing(CaseRunner([SPEC], ())) as shared:
        yield shared


@pytest.fixture(autouse=True)
def nothing_to_pay(suites):
    suites.load(SPEC)
    suites.app.invoke(graph, "t-1", {"amount": 0})
    suites.sync()
    Thread.objects.update(graph=SPEC.name)
    yield
    assert suites.app.payments() == []


def test_the_results_stand_in_for_the_calls_also_in_a_file_and_an_experiment(suites, tmp_path):
    assert "Give it a result in the case" in suites.run(suites.save("check", faults=FAULTS)).problem
    case = suites.save("check", faults=FAULTS, results=RESULTS, expectations=EXPECTED)
    file = tmp_path / "suite.json"
    file.write_bytes(write_suite("all", [pack(case)], masked=False))
    report = suites.runner.run(read_suite(file)["cases"][0], allowed=[])
    assert (report.status, [e["action"] for e in report.effects]) == ("passed", ["result"] * 2)
    experiment = suites.finish(open_as_experiment(actor=ENGINEER, case=case))
    assert (experiment.status, values(experiment)["paid"]) == ("done", 4)
    assert "Result of pay" in signed_in("engineer").get(experiment.get_absolute_url()).text


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([RESULTS[0] | {"node": "pai"}], "Did you mean pay"),
        ([RESULTS[0] | {"value": {"payd": 1}}], "Did you mean paid"),
        ([RESULTS[0] | {"value": 4}], "JSON of the fields"),
        (RESULTS[:1] * 2, "two results"),
        ([{"kind": "tool", "node": "refund", "value": ""}], "takes tool and value"),
    ],
)
def test_a_result_that_could_not_be_used_is_refused(suites, results, message):
    with pytest.raises(Invalid, match=message):
        suites.save("check", results=results)


def test_a_case_from_an_earlier_release_is_given_results_on_its_page_and_by_the_api(suites):
    case = suites.save("check", faults=FAULTS, expectations=EXPECTED)
    del case.definition["results"]
    case.save()
    api, client = Caller.holding("engineer"), signed_in("engineer")
    shown = api.call("get", f"api/v1/cases/{case.pk}/").text
    assert json.JSONDecoder().raw_decode(shown)[0]["results"] == []
    assert client.get(case.suite.get_absolute_url()).status_code == 200

    form = {"name": "given", "results.0.kind": "node", "results.0.target": "pay"}
    form |= {"results.1.kind": "tool", "results.1.target": "refund", "results.1.value": "pretended"}
    refused = client.post(case.get_absolute_url(), form | {"results.0.value": "{paid: 4}"})
    assert refused.status_code == 400 and "{paid: 4}" in refused.text
    client.post(case.get_absolute_url(), form | {"results.0.value": '{"paid": 4}'})
    assert Case.objects.get().definition["results"] == RESULTS
    assert suites.run(case).status == "passed"

    place = before(suites.thread(), "check").checkpoint_id
    body = {"suite": "checkout", "name": "new", "checkpoint_id": place, "results": RESULTS}
    made = api.call("post", f"api/v1/threads/{suites.thread().pk}/cases/", body)
    assert json.JSONDecoder().raw_decode(made.text)[0]["results"] == RESULTS
