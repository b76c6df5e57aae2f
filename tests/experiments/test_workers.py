"""Experiments that hang, die or are deleted, and what becomes of the runs around them."""

import datetime as dt
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.utils import timezone

from tests.experiments.support import ENGINEER, spec
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from tests.support.reviews import SPECS
from timetravel.audit.log import details_of
from timetravel.conf import ExperimentsConfig
from timetravel.errors import Conflict
from timetravel.experiments.actions import continue_experiment, delete_experiment
from timetravel.experiments.queries import blocked_calls_of
from timetravel.models import AuditEntry, Run, Thread
from timetravel.runner.protocol.forks import BlockedCallChoice
from timetravel.runs import queue
from timetravel.runs.finish import sweep
from timetravel.runs.workers import Executor

pytestmark = pytest.mark.slow


def ended(run):
    return wait_for(
        lambda: Run.objects.exclude(status__in=Run.ACTIVE).filter(pk=run.pk).first(), 120
    )


def hung_process(experiments):
    file = experiments.app.folder / "pid"
    pid = int(wait_for(lambda: file.exists() and file.read_text(), 120))
    file.unlink()
    return pid


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def test_a_hanging_node_is_killed_at_the_timeout_while_other_runs_go_on(experiments, configure):
    configure(workers=1, stop_grace=0.1, experiments=ExperimentsConfig(workers=1))
    experiments.record("hanging")
    experiments.app.start("transfer", "t-2")
    experiments.stored = None  # the decision is meant to write
    executor = Executor([spec("hanging"), SPECS["transfer"]])
    executor.start()
    experiments.callback(executor.stop)
    executor.published.wait()
    experiments.sync()

    endless = experiments.start("first", edits={"seen": "hang"}, timeout=3000)
    first = hung_process(experiments)
    timed = experiments.start("first", edits={"seen": "hang"}, timeout=1)
    after = experiments.start("first")
    decided = ended(experiments.decide(experiments.waiting("t-2")[0]))
    assert (decided.status, len(experiments.app.payments()), is_gone(first)) == (
        "succeeded",
        1,
        False,
    )
    started = AuditEntry.objects.get(event="run.started")
    assert details_of(started)["code"] == decided.result["code"]
    assert decided.result["code"]["digest"]

    (experiments.app.folder / "pid").unlink()
    delete_experiment(actor=ENGINEER, experiment=endless)
    second, killed = hung_process(experiments), ended(timed.run)
    assert (killed.status, is_gone(first), is_gone(second)) == ("timed_out", True, True)
    assert (
        killed.error == "It reached its timeout of 1 s. A node was still running, and was killed."
    )
    assert Thread.objects.get(pk=timed.thread_id).next == ["hang"]
    assert not Thread.objects.filter(pk=endless.thread_id).exists()
    assert ended(after.run).status == "succeeded"
    with pytest.raises(Conflict, match="was cut off"):
        experiments.go_on(timed)


def test_an_experiment_whose_worker_died_fails_and_is_not_run_again(experiments):
    experiments.record("paying")
    experiment, now = experiments.start("price"), timezone.now()
    queue.take_next_run(experiments.specs)
    Run.objects.update(started_at=now, lease_until=now - dt.timedelta(seconds=1))
    sweep()
    experiment = experiments.finish(experiment)
    assert (experiment.status, experiment.resumable, experiments.app.payments()) == (
        "failed",
        False,
        [],
    )


def race(action, count=4):
    """How many callers got through. The rest must get Conflict."""
    together = threading.Barrier(count)

    def attempt(_):
        together.wait()
        try:
            return bool(action())
        except Conflict:
            return False
        finally:
            connection.close()

    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(attempt, range(count)))


@on_both_archives
def test_of_racing_callers_one_confirms_an_effect_and_none_passes_the_cap(experiments, configure):
    configure(experiments=ExperimentsConfig(per_thread=2, guarded_nodes=["pay"]))
    experiments.record("paying")
    held = experiments.fork("price", edits={"amount": "60"})
    choices = {blocked_calls_of(held)[0].key: BlockedCallChoice("run")}
    assert race(lambda: continue_experiment(actor=ENGINEER, experiment=held, choices=choices)) == 1
    assert race(lambda: experiments.start("price")) == 1
    experiments.drain()
    assert experiments.app.payments() == ["paid 60"]
