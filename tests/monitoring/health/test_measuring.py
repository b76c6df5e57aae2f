"""Real savers, and what they report of themselves."""

import asyncio
import gc
import threading

import pytest
from django.db import connection
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

import timetravel
from tests.monitoring.health.support import (
    checked,
    counts,
    enter,
    figures,
    on,
    program,
    source,
    stock,
)
from tests.support import bank
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from timetravel.client import mirror
from timetravel.client.http import Dashboard, PushError
from timetravel.client.readings import Reporter
from timetravel.models import Checkpoint, Source
from timetravel.models.monitoring import Bucket

CALLS = ("save", "save_failed", "restore", "restore_failed")
ONE = {"configurable": {"thread_id": "t-1"}}


class Brittle(JsonPlusSerializer):
    broken = False

    def loads_typed(self, data):
        if self.broken:
            raise ValueError("unreadable")
        return super().loads_typed(data)


def exercise(saver, serde):
    """Ten saves, a restore, and one that fails. The first read finds nothing, so is neither."""
    graph = on(saver, bank.plain)
    graph.invoke({}, ONE)
    asyncio.run(graph.ainvoke({}, ONE))
    serde.broken = True
    with pytest.raises(ValueError, match="unreadable"):
        graph.invoke({}, ONE)


@on_both_archives
def test_the_checkpointer_measures_in_memory_and_stores_on_closing(archive, monkeypatch):
    monkeypatch.setattr(Reporter, "linger", 600)
    with timetravel.Checkpointer(serde=(serde := Brittle())) as saver:
        exercise(saver, serde)
        assert not Bucket.objects.exists()
    stock()
    assert counts(*CALLS, "written", "conflict") == (10, 0, 1, 1, 10, 0)
    assert (checked("restore_percent").state, checked("restore_percent").shown) == (
        "crossed",
        "50%",
    )


def test_a_saver_that_is_dropped_unclosed_still_reports(archive, monkeypatch):
    monkeypatch.setattr(Reporter, "linger", 0.2)
    on(timetravel.Checkpointer(), bank.plain).invoke({}, ONE)
    gc.collect(1)
    assert wait_for(lambda: counts("save") == (5,))


@pytest.fixture
def refusals(archive, monkeypatch):
    """Takes a mirror's requests to the real routes. Measures first meet the statuses put here."""
    client, statuses = program("agent"), []

    def call(endpoint, path, body, expect):
        if path == "health/measures/" and statuses:
            raise PushError("refused", statuses.pop())
        try:
            reply = client.post(f"/api/v1/{path}", body, content_type="application/json").json()
        finally:
            connection.close()
        assert expect <= reply.keys()
        return reply

    monkeypatch.setattr(Dashboard, "_call", call)
    return statuses


def mirrored(serde=None):
    return mirror(InMemorySaver(serde=serde), url="http://127.0.0.1:1", token="unused")


def test_a_mirror_keeps_its_readings_through_an_outage(refusals):
    with mirrored(serde := Brittle()) as saver:
        exercise(saver, serde)
        refusals.append(503)
        assert saver.flush() and not saver.shipper.meter.flush()
    stock()
    assert counts(*CALLS, "written") == (10, 0, 1, 1, 10)


def test_an_older_dashboard_or_client_loses_only_the_figures(refusals):
    refusals.append(404)
    with mirrored() as saver:
        on(saver, bank.plain).invoke({}, ONE)
    assert (Checkpoint.objects.count(), refusals) == (5, [])
    assert checked("save_ms").state == "not_measured"
    assert "A mirror last reported a p99" in checked("save_ms").detail


def test_bad_readings_are_refused_whole(db):
    source(), source("other")
    client, good = program("agent", sources=["app"]), {"seconds": 1, "bins": [[3, 2]]}

    def send(measures, name="app"):
        body = {"source": name, "measures": measures}
        return client.post("/api/v1/health/measures/", body, content_type="application/json")

    bins = ([[110, 1]], [[-1, 1]], [[1, -1]], [[1, 10**13]], [[1.5, 1]], [[1]], [3], {})
    entries = [*(good | {"bins": bad} for bad in bins), good | {"seconds": -1}, {}, 5]
    for bad in (None, [], {"run": good}, *({"save": good, "restore": e} for e in entries)):
        assert (bad, send(bad).json()["field"]) == (bad, "measures")
    assert send({"save": good}, "other").status_code == 403
    assert (send({"save": good}).json(), counts("save")) == ({"calls": 2}, (2,))


def test_an_attached_store_is_measured_only_in_our_own_runs(reviews):
    review = reviews.pause("transfer")
    stock()
    names = ("save_ms", "restore_percent", "conflict_percent")
    assert {checked(name).state for name in names} == {"not_measured"}
    assert checked("queue_depth").value == 1

    reviews.decide(review)
    stock()
    assert (figures().level("runs"), counts("run", "decision")) == ([1], (0, 1))
    reviews.drain()
    stock(), stock()
    assert counts("save", "written", "conflict", "run", "decision") == (2, 2, 0, 1, 1)
    assert checked("restore_percent").state == "too_few_samples"
    assert (checked("queue_depth").value, checked("failed_runs").detail) == (0, "1 succeeded.")
    # The step that waited at the breakpoint is not timed.
    assert {node.name for node in figures().nodes} == {"assess", "notify"}


@on_both_archives
def test_writers_that_report_at_once_lose_nothing(archive):
    def report():
        for _ in range(8):
            enter("save")
        connection.close()

    source()
    writers = [threading.Thread(target=report) for _ in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert list(Bucket.objects.values_list("count", flat=True).filter(span=0)) == [32]
    assert counts("save") == (32,)
    Source.objects.all().delete()
    assert not Bucket.objects.exists()
