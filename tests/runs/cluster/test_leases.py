import datetime as dt
import io
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.models import F

from tests.support.archives import on_both_archives
from timetravel.archive.leases import LeaseLock
from timetravel.errors import Conflict
from timetravel.models import Graph, Lease
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs import cluster
from timetravel.runs.graphs import registry

on_postgres = pytest.mark.parametrize("archive", ["postgres"], indirect=True)
HOUR = dt.timedelta(hours=1)


@on_both_archives
def test_a_lease_has_one_holder_and_passes_on_when_it_is_not_renewed(archive):
    def race(holds):
        def keep(hold):
            with closing(connection):
                return hold.keep()

        with ThreadPoolExecutor(len(holds)) as pool:
            (winner,) = [
                hold for hold, won in zip(holds, pool.map(keep, holds), strict=True) if won
            ]
        return winner

    frozen = race([LeaseLock("beat") for _ in range(6)])
    Lease.objects.update(until=F("until") - HOUR)
    heir = race([LeaseLock("beat") for _ in range(6)])
    assert not frozen.keep({})
    frozen.release()
    assert Lease.objects.get().holder == heir.holder


@on_postgres
def test_a_graph_is_absent_only_once_no_worker_has_named_it_for_long(archive, tmp_path):
    for name in ("ours", "theirs"):
        Graph.objects.create(name=name, state="ready")
    gone = cluster.Presence("worker", queues=["runs"], graphs=["theirs"])
    gone.leave()
    cluster.Presence("worker", queues=["runs"], graphs=["ours"]).join()
    registry.announce_beside_others([spec_from_target("ours=tests.support.bank:plain", tmp_path)])

    def states():
        registry.follow_workers()
        return list(Graph.objects.values_list("state", flat=True))

    assert [(p.alive, p.stopped) for p in cluster.processes()] == [(False, True), (True, False)]
    Lease.objects.update(since=F("since") - HOUR)
    assert states() == ["ready", "ready"]
    Lease.objects.filter(pk=Lease.objects.earliest("pk").pk).update(until=F("until") - HOUR)
    assert states() == ["ready", "absent"]
    gone.tell(stopped=False, loaded=["theirs"])  # as after a long freeze
    assert states() == ["ready", "ready"]


@on_postgres
def test_a_read_only_process_does_not_join_workers_that_write(archive, monkeypatch):
    cluster.Presence("worker").join()
    monkeypatch.setenv("TIMETRAVEL_READ_ONLY", "1")
    with pytest.raises(Conflict, match="is not read-only"):
        cluster.Presence("web").join()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "code"),
    [
        ("fence.move(now() + 0.1); sleep(60)", -signal.SIGKILL),
        ("fence.move(now() - 1)", -signal.SIGKILL),
        ("fence.move(now() + 2); fence.move(None); assert fence._timer.finished.is_set()", 0),
        pytest.param(
            "fence.move(now() + 0.1); os.kill(os.getpid(), signal.SIGSTOP)",
            -signal.SIGKILL,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it takes a Linux timer"),
        ),
    ],
    ids=["a slow node", "a late permit", "lifted", "frozen itself"],
)
def test_a_child_does_not_outlive_its_lease(steps, code):
    start = (
        "import os, signal; from time import monotonic as now, sleep;"
        "from timetravel.runner.link import Fence; fence = Fence();"
    )
    ended = subprocess.run(
        [sys.executable, "-c", start + steps], start_new_session=True, timeout=30
    )
    assert ended.returncode == code


@on_postgres
def test_a_server_without_the_broker_does_not_start_beside_workers(archive):
    Graph.objects.create(name="pay", state="ready")
    worker = cluster.Presence("worker", queues=["runs"], graphs=["pay"])
    worker.join()
    with pytest.raises(CommandError, match="Set the same TIMETRAVEL_BROKER_URL here"):
        call_command("serve", "--port=0")
    assert Graph.objects.get().state == "ready"
    worker.leave()
    cluster.require_alone()


@on_postgres
def test_doctor_counts_the_workers_and_says_when_nothing_runs(archive, monkeypatch):
    def about_workers():
        with suppress(CommandError):
            call_command("doctor", stdout=(printed := io.StringIO()))
        lines = printed.getvalue().splitlines()
        return [line for line in lines if "worker" in line and not line.startswith("FIX")]

    nothing = ["note  No web process or worker is running. Start `serve` and `worker`."]
    assert about_workers() == []
    monkeypatch.setenv("TIMETRAVEL_BROKER_URL", "redis://127.0.0.1:1/0")
    assert about_workers() == nothing
    workers = [cluster.Presence("worker", queues=some) for some in (["runs"], ["runs", "chores"])]
    for worker in workers:
        worker.join()
    assert about_workers() == ["ok    queue runs has 2 workers", "ok    queue chores has 1 worker"]
    for worker in workers:
        worker.leave()
    assert about_workers() == nothing


@on_postgres
def test_doctor_says_why_work_waits_for_workers(archive):
    def to_fix():
        with suppress(CommandError):
            call_command("doctor", stdout=(printed := io.StringIO()))
        return [line[6:] for line in printed.getvalue().splitlines() if line.startswith("FIX")]

    Graph.objects.create(name="pay", state="ready")
    assert to_fix() == []
    cluster.Presence("web").join()
    assert to_fix()[0] == "No worker serves the queue runs, so decisions are not carried out."
    assert len(to_fix()) == 3
    worker = cluster.Presence("worker", queues=["runs", "ingest", "chores"])
    worker.join()
    assert to_fix() == ["No worker has loaded the graph pay, so its runs wait."]
    worker.tell(loaded=["pay"], hears_broker=False)
    assert to_fix() == [
        f"The worker {worker.name} hears nothing from the broker. "
        "Work goes on. Check Redis and TIMETRAVEL_BROKER_URL."
    ]
    worker.tell(hears_broker=True)
    assert to_fix() == []
