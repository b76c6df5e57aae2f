"""What the server derives from the archive."""

import datetime as dt
import threading
import time
from contextlib import suppress

import pytest
from django.utils import timezone

import timetravel
from tests.monitoring.health.support import checked, counts, enter, figures, on, source, stock
from tests.support import bank
from tests.support.archives import on_both_archives
from timetravel.archive.erasure import erase_thread
from timetravel.archive.rollups import Entries
from timetravel.audit.events import SHELL
from timetravel.models import Checkpoint, Item, Run, Source, Thread, Write
from timetravel.models.monitoring import Bucket, Survey, ThreadCount
from timetravel.monitoring.health import collector
from timetravel.monitoring.health.collector import CollectorLock, Superseded

ONE = {"configurable": {"thread_id": "t-1"}}


@pytest.fixture
def saver(archive):
    with timetravel.Checkpointer() as opened:
        yield opened


def test_a_second_run_on_a_busy_thread_is_a_conflict(saver, monkeypatch):
    monkeypatch.setattr(collector, "AT_ONCE", 0)

    def intrude(state):
        intruder = on(saver, bank.plain)
        worker = threading.Thread(target=intruder.invoke, args=[{}, ONE])
        worker.start()
        worker.join()

    on(saver, bank.line(slow=intrude).compile()).invoke({}, ONE, durability="sync")
    stock()
    assert counts("written", "conflict") == (8, 1)
    assert checked("conflict_percent").state == "crossed"


def test_replays_edits_and_subgraphs_are_not_conflicts(saver, monkeypatch):
    monkeypatch.setattr(collector, "AT_ONCE", 0)
    graph = on(saver, bank.line(outer=bank.plain, last=bank.note("last")).compile())
    graph.invoke({}, ONE)
    history = list(graph.get_state_history(ONE))
    graph.invoke(None, history[1].config)
    edited = graph.update_state(history[1].config, {"note": "edited"})
    graph.invoke(None, edited), graph.invoke(None, edited)
    graph.invoke({"note": "new input"}, history[0].config)
    graph.invoke({"note": "other input"}, history[0].config)
    stock()
    assert counts("written", "conflict") == (Checkpoint.objects.count(), 0)
    assert "outer/second" in {node.name for node in figures().nodes}


@on_both_archives
def test_each_step_and_error_counts_once_and_erasure_takes_the_size(saver):
    def fail(state):
        raise ConnectionError("card 4111 is unknown")

    graph = on(saver, bank.line(nap=lambda state: time.sleep(0.03), pay=fail).compile())
    for rounds in (1, 2):
        with suppress(ConnectionError):
            graph.invoke({}, ONE)
        stock(), stock()
        pay, nap = figures().nodes
        assert (pay.name, pay.errors, nap.errors, nap.time.count) == ("pay", rounds, 0, rounds)
    assert nap.time.quantile(50) > 0.03
    stored = [*Item.objects.values_list("data", flat=True)]
    stored += [row.stored for model in (Checkpoint, Write) for row in model.objects.all()]
    assert figures().sampled("size") == [sum(map(len, stored))] == [ThreadCount.objects.get().size]
    assert not any(word in str(list(Bucket.objects.values())) for word in ("t-1", "4111"))

    erase_thread(actor=SHELL, thread=Thread.objects.get(), reason="asked")
    stock()
    assert (ThreadCount.objects.count(), figures().sampled("size")) == (0, [0])


def test_old_threads_are_swept_up_before_any_size_is_sampled(saver, monkeypatch):
    for name in "abc":
        on(saver, bank.plain).invoke({}, {"configurable": {"thread_id": name}})
    long_ago = timezone.now() - dt.timedelta(days=3)
    Thread.objects.update(started_at=long_ago, updated_at=long_ago)
    monkeypatch.setattr(collector, "SWEEP", 2)
    stock()
    assert (ThreadCount.objects.count(), figures().sampled("size")) == (2, [])
    stock()
    assert (ThreadCount.objects.count(), len(figures().sampled("size"))) == (3, 1)


def test_a_run_that_commits_late_is_counted_and_experiments_are_not(saver):
    on(saver, bank.plain).invoke({}, ONE)
    ended = {"thread": Thread.objects.get(), "live": True, "finished_at": timezone.now()}
    Run.objects.create(pk=2, status="failed", **ended)
    stock()
    Run.objects.create(pk=1, status="succeeded", result={"settled_by": "admin"}, **ended)
    stock(), stock()
    assert checked("failed_runs").detail == "1 failed, 1 unknown."

    on(saver, bank.plain).invoke({}, ONE)
    Run.objects.create(pk=3, status="failed", **ended)
    Source.objects.update(kind=Source.Kind.EXPERIMENTS)
    before = list(Bucket.objects.values())
    stock()
    assert (list(Bucket.objects.values()), figures().sources) == (before, [])


def test_one_process_counts_and_a_frozen_one_commits_nothing(archive):
    frozen = CollectorLock.take()
    assert CollectorLock.take() is None
    Survey.objects.update(due_at=timezone.now())
    assert CollectorLock.take()
    with pytest.raises(Superseded), frozen.committing(thread=5):
        enter("save")
    assert (Survey.objects.get().cursors, Bucket.objects.count()) == ({}, 0)


@pytest.mark.slow
def test_buckets_and_labels_are_bounded(db, monkeypatch):
    began = time.time()
    for day in range(120):
        monkeypatch.setattr(time, "time", lambda day=day: began + day * 86400)
        enter("save")
    assert Bucket.objects.count() == 1 + 92 + 8 + 2 + 1
    assert [figures(window=w).tally("save").count for w in ("3h", "7d", "90d")] == [1, 7, 90]
    assert Bucket.objects.get(span=0).count == 120

    entries = Entries(source().pk)
    for number in range(130):
        entries.at(time.time(), "node_error", f"node-{number}").count += 1
    entries.save()
    enter("node_error", label="node-0"), enter("node_error", label="one more")
    errors = {node.name: node.errors for node in figures().nodes}
    assert (len(errors), errors["(other)"], errors["node-0"]) == (101, 31, 2)
