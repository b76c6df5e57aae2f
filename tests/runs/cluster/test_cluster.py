"""Real Postgres, Redis, `serve` and two `worker` processes, shared by all of these tests."""

import signal
import time

import pytest

from bench.faults.cluster import WORKERS, Cluster
from bench.faults.load import Load
from bench.faults.servers import has_small_disks
from bench.faults.trial import DEAF, broken_promises, run_trial
from tests.support.dashboards import wait_for
from tests.support.servers import program

pytestmark = pytest.mark.slow

# Only `make faults` has the time for these. Each has a near relative that is tried here.
SLOW = (
    "hang the broker",
    "SIGKILL a worker in a large first read",
    "fill the store's disk",
    "lose the reply to the commit of a run's claim",
    "lose the reply to the commit of a run's end",
)


@pytest.fixture(scope="module")
def cluster():
    program("initdb", "usr/lib/postgresql/*/bin/initdb")
    program("redis-server")
    with Cluster(lease=1.5, slots=1) as running:
        yield running


def test_processes_that_start_together_share_the_duties(cluster):
    assert "serves only pages and the API" in cluster.log("web")
    assert "Working on runs, ingest, chores" in cluster.log("worker-1")
    assert cluster.archive.query("SELECT name FROM timetravel_source") == [("bank",)]
    duties = "SELECT name FROM timetravel_lease WHERE name ~ '^(beat|source)' ORDER BY name"
    wait_for(lambda: cluster.archive.query(duties) == [("beat",), ("source:1",)])
    with cluster.redis.client.monitor() as monitor:  # beat's message, and a worker's receipt
        commands = (seen["command"] for seen in monitor.listen())
        assert any("LPUSH" in line and "tend_queues" in line for line in commands)
        assert any("HDEL" in line and "unacked" in line for line in commands)


def test_workers_hear_the_broker_except_while_it_is_away(cluster):
    def deaf():
        return len(cluster.archive.query(DEAF))

    time.sleep(2 * cluster.lease)  # a new worker counts as hearing for one lease
    wait_for(lambda: deaf() == 0)
    cluster.redis.close()
    try:
        wait_for(lambda: deaf() == len(WORKERS))
    finally:
        cluster.redis.start()
    wait_for(lambda: deaf() == 0)
    assert all(cluster.log(name).count("Connected to redis://") >= 2 for name in WORKERS)


def test_no_fault_loses_a_decision_or_pays_twice(cluster):
    result = run_trial(
        cluster, seed=1, decisions=20, rounds=1, gap=0, reviewers=3, leave_out=SLOW, say=print
    )
    assert result.problems == []
    assert len(result.faults) == (13 if has_small_disks() else 12)
    assert result.figures["runs that were unknown, and settled"] > 0


def test_a_process_with_another_secret_key_is_refused(cluster):
    refused = cluster.run("worker", TIMETRAVEL_SECRET_KEY="another")
    assert refused.returncode == 1
    assert refused.stderr.endswith("Give all the same TIMETRAVEL_SECRET_KEY.\n")


@pytest.mark.parametrize("command", [["worker"], ["serve", "--port=0"]])
def test_a_broker_option_that_celery_does_not_take_is_refused(cluster, command):
    url = f"redis://127.0.0.1:{cluster.to_redis.port}/0?password=hunter2"
    refused = cluster.run(*command, TIMETRAVEL_BROKER_URL=url)
    assert refused.returncode == 1
    assert "an option after its ?" in refused.stderr
    assert "hunter2" not in refused.stderr and "Traceback" not in refused.stderr


def test_workers_finish_a_payment_before_they_stop_and_decisions_wait_for_them(cluster):
    load = Load(cluster, seed=1, reviewers=0, prefix="stop")
    slow, later = load.open_case(seconds=0.5), load.open_case()
    assert slow.owed
    wait_for(lambda: cluster.api(f"reviews/?thread_id={later.thread_id}")[1]["results"])
    run = load.decide(slow)
    wait_for(lambda: cluster.api(f"runs/{run}/")[1]["started_at"])
    for name in WORKERS:
        cluster.processes[name].send_signal(signal.SIGTERM)
    assert [cluster.processes[name].wait(60) for name in WORKERS] == [0, 0]
    assert all("Stopping," in log and "Stopped." in log for log in map(cluster.log, WORKERS))
    assert dict(cluster.payments())[slow.thread_id] == slow.owed
    assert cluster.api(f"runs/{run}/")[1]["status"] == "queued"  # its receipt is still to be filed
    assert cluster.archive.query("SELECT FROM timetravel_lease WHERE name !~ '^process'") == []
    assert cluster.archive.query("SELECT DISTINCT state FROM timetravel_graph") == [("ready",)]

    waiting = load.decide(later)
    assert cluster.api(f"runs/{waiting}/")[1]["status"] == "queued"
    cluster.start("worker-1")
    cluster.start("worker-2", "--queues=ingest")
    assert (load.outcome(run), load.outcome(waiting)) == ("succeeded", "succeeded")
    cluster.wait_ready(*WORKERS)
    assert list(broken_promises(cluster, load.cases)) == []

    cluster.ledger.write_text((kept := cluster.ledger.read_text()) + f"{slow.thread_id} 1\n")
    assert next(broken_promises(cluster, load.cases)) == f"{slow.thread_id} was paid 2 times."
    cluster.ledger.write_text(kept)
