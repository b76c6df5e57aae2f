"""Cases outlive the experiment that they were saved from, and no suite passes without cases."""

import pytest

from tests.audit.retention.support import command, erase_thread
from tests.experiments.support import ENGINEER, before
from tests.support.api import Api
from tests.support.reviews import signed_in
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.actions import delete_experiment, start_experiment
from timetravel.experiments.suites.actions import (
    delete_case,
    delete_suite,
    open_as_experiment,
    save_case,
)
from timetravel.experiments.suites.queries import reports_of
from timetravel.experiments.suites.runs import start_run
from timetravel.models import Experiment, Thread
from timetravel.models.experiments import Case, CaseResult, Suite

pytestmark = pytest.mark.slow


def replay(suites, thread):
    point = before(thread, "price")
    tried = start_experiment(actor=ENGINEER, thread=thread, name="try", **point.key._asdict())
    suites.drain()
    return Experiment.objects.get(pk=tried.pk)


@pytest.fixture
def saved(suites):
    """A case from a fork of an experiment, which has another fork too."""
    first = replay(suites, suites.shop())
    second, _ = replay(suites, first.thread), replay(suites, first.thread)
    place = before(second.thread, "price").key._asdict()
    definition = {"reuse_recorded": True}
    return first, save_case(
        actor=ENGINEER, suite="s", thread=second.thread, name="c", definition=definition, **place
    )


def test_a_case_runs_as_before_once_its_experiment_is_deleted(suites, saved):
    first, case = saved
    earlier = suites.run(case).status
    assert delete_experiment(actor=ENGINEER, experiment=first) == 3
    assert suites.run(case).status == earlier != "error"
    assert Thread.objects.count() == 3
    assert Api("engineer").get("experiments/")[1]["results"] == []
    client = signed_in("engineer")
    assert client.get(f"/experiments/{first.pk}/").status_code == 404
    assert client.get(case.get_absolute_url()).status_code == 200
    assert "stay for its saved cases" in client.get(case.thread.get_absolute_url()).text
    opened = open_as_experiment(actor=ENGINEER, case=case)
    assert client.get(opened.get_absolute_url()).status_code == 200
    with pytest.raises(Conflict, match="already been deleted"):
        delete_experiment(actor=ENGINEER, experiment=first)


@pytest.mark.parametrize("what", ["case", "suite", "thread"])
def test_a_deleted_experiments_steps_go_with_its_last_case(saved, what):
    first, case = saved
    delete_experiment(actor=ENGINEER, experiment=first)
    if what == "case":
        delete_case(actor=ENGINEER, case=case)
    elif what == "suite":
        delete_suite(actor=ENGINEER, suite=case.suite)
    else:
        erase_thread()
    assert not Experiment.objects.exists() and not Case.objects.exists()
    assert Thread.objects.count() == (0 if what == "thread" else 1)


@pytest.mark.parametrize("erased", [False, True])
def test_a_suite_that_lost_its_cases_no_longer_passes(suites, erased):
    suites.shop()
    case = suites.save("price")
    run = case.suite.runs.create(status="passed")
    CaseResult.objects.create(run=run, case=case, status="passed")
    erase_thread() if erased else delete_case(actor=ENGINEER, case=case)
    assert command("suite", "list") == "checkout\t0 cases\tcancelled\n"
    with pytest.raises(Conflict, match="nothing to report"):
        reports_of(run)
    with pytest.raises(Invalid, match="no cases"):
        start_run(actor=ENGINEER, suite=Suite.objects.get())
