"""What syncing a server costs it, and what sync makes of its faults."""

import signal
import threading
import time
import uuid
from types import SimpleNamespace

import pytest

from tests.archive.reading import head, ingest, open_reviews, report, thread
from tests.sources.test_contract import closures
from tests.support.agent_servers import on_both_servers, run_server
from tests.support.dashboards import wait_for
from tests.support.gateway import Reply, gateway_to
from timetravel.audit.events import SHELL
from timetravel.models import Deletion, Source
from timetravel.sources import watcher as watching
from timetravel.sources.actions import change_source
from timetravel.sources.backends import agent_server, open_source, parse_address
from timetravel.sources.sync import sync_source


@pytest.fixture
def clock(monkeypatch):
    """The store's own clock. It notes each wait in place of waiting, and a test can move it on."""
    clock = SimpleNamespace(ahead=0.0, waits=[])
    clock.time = lambda: time.time() + clock.ahead
    clock.monotonic = lambda: time.monotonic() + clock.ahead
    clock.sleep = clock.waits.append
    monkeypatch.setattr(agent_server, "time", clock)
    return clock


def paths(gateway, sync):
    gateway.asked.clear()
    sync.run(census=False)
    return [asked.path for asked in gateway.asked]


@on_both_servers
def test_only_what_changed_is_asked_for(server, gateway, following, clock):
    long = server.start("counter", {"amount": 110}, config={"recursion_limit": 200})
    sync, costs = following(gateway.url), []
    assert thread(long).checkpoint_count == 112
    for more in (0, 60):
        for _ in range(more):
            server.call("POST", "/threads", {})
        sync.run()
        clock.ahead += 10
        sync.run(census=False)
        clock.ahead += 10
        costs.append([paths(gateway, sync), paths(gateway, sync)])
    assert costs == [[["/threads/search"] * 2, ["/threads/search"]]] * 2

    server.run(long, "counter", input={"amount": 1})
    assert paths(gateway, sync) == [
        "/threads/search",
        f"/threads/{long}",
        f"/threads/{long}/history",
    ]
    assert (gateway.asked[-1].body["limit"], head(long)["values"]["fees"]) == (10, 111)
    server.call("DELETE", f"/threads/{long}")
    sync.run(census=False)
    assert report(long)["deleted"]


@on_both_servers
def test_a_running_threads_steps_arrive_before_its_run_ends(server, following, clock):
    sync, thread_id = following(server.url), str(uuid.uuid4())
    with server.fault("hang", thread_id):
        server.call("POST", "/threads", {"thread_id": thread_id})
        run = {"assistant_id": "unasked", "input": {"amount": 1}}
        server.call("POST", f"/threads/{thread_id}/runs", run)

        def reaches(nodes):
            clock.ahead += 2
            sync.run(census=False)
            return [found.next for found in sync.source.threads.all()] == [nodes]

        wait_for(lambda: reaches(["pay"]))
        assert report(thread_id)["status"] == "running"
    wait_for(lambda: reaches([]))
    assert (report(thread_id)["status"], closures(thread_id)) == ("done", [])


def test_paging_misses_no_thread_among_ties_moves_and_deletions():
    def listed(number, second):
        moment = f"2024-01-01T00:00:{second:02}Z"
        return {"thread_id": str(number), "updated_at": moment, "status": "interrupted"}

    threads = [listed(number, 30) for number in range(2500)]
    moved, deleted = set(), set()

    def search(asked):
        if asked.path == "/info":
            return Reply(200, {"name": "Aegra"})
        if asked.body["limit"] > 300:
            return Reply(422)
        offset = asked.body["offset"]
        if offset and len(deleted) < 450:  # more than the pages overlap by
            deleted.update(threads.pop(1)["thread_id"] for _ in range(150))
            moved.add((last := threads.pop())["thread_id"])
            threads.insert(0, listed(last["thread_id"], 40))
        return Reply(200, threads[offset : offset + asked.body["limit"]])

    with gateway_to() as gateway:
        gateway.rule = search
        with parse_address(gateway.url).open() as store:
            first = store.scan_range({"floor": 0.0, "newest": 0.0, "at": 0.0, "seen": []})
            second = store.scan_range(first.cursor)
            assert set(second.since) <= moved
            assert {*first.since, *second.since} | deleted == set(map(str, range(2500)))
            assert store.scan_range(second.cursor).unchanged


def test_an_overloaded_server_is_given_time(archive, server, gateway, clock, monkeypatch):
    server.start("form")
    source = ingest(gateway.url)
    server.start("payment")
    refusals = [Reply(429, headers={"retry-after": "7"}), Reply(503), Reply(502)]
    gateway.rule = lambda asked: refusals.pop(0) if refusals and "history" in asked.path else None
    sync_source(source)
    assert (clock.waits, open_reviews()) == ([7, 1, 3], ["Name?", "Send this transfer?"])

    refusals = [Reply(503), Reply(503), Reply(500), Reply(429, headers={"retry-after": "900"})]
    gateway.rule = lambda asked: refusals.pop(0)
    stop, waits = threading.Event(), []
    monkeypatch.setattr(
        stop, "wait", lambda seconds: (waits.append(seconds), refusals or stop.set())
    )
    watching.watch(source.pk, stop)
    assert waits == [2, 4, 8, 900]
    assert "too many requests (429)" in Source.objects.get().error


def test_a_thread_that_the_server_cannot_serve_stops_no_other(server, gateway, following, clock):
    server.start("form")
    broken = server.start("payment")
    gateway.rule = lambda asked: Reply(500) if f"{broken}/history" in asked.path else None
    sync = following(gateway.url)
    assert open_reviews() == ["Name?"]
    assert sync.error.startswith(f"Thread {broken!r} could not be archived. {gateway.url} failed")
    assert not any(broken in path for path in paths(gateway, sync))

    gateway.rule = lambda asked: None
    clock.ahead += 10
    sync.run(census=False)
    assert (open_reviews(), sync.error) == (["Name?", "Send this transfer?"], "")


@pytest.mark.slow
def test_a_large_server_that_comes_back_empty_erases_nothing(archive, tmp_path):
    with run_server("langgraph", tmp_path) as server:
        long = server.start("counter", {"amount": 1005}, config={"recursion_limit": 2000})
        waiting = server.start("form")
        source = change_source(actor=SHELL, source=ingest(server.url), follow_deletions=True)
        assert thread(long).checkpoint_count == 1007
        unread = {"metadata": {"graph_id": "form"}}
        made = {server.call("POST", "/threads", unread)["thread_id"] for _ in range(1005)}
        with open_source(source) as store:
            assert set(store.scan_range(source.cursor).since) >= made
            assert set(dict(store.census())) == {long, waiting, *made}

        server.stop(signal.SIGKILL)
        for saved in (tmp_path / ".langgraph_api").iterdir():
            saved.unlink()
        server.launch()
        new = server.start("form")
        sync_source(source)
    assert (closures(new), closures(waiting)) == ([("Name?", "")], [("Name?", "deleted")])
    assert (report(long)["deleted"], thread(long).checkpoint_count) == (True, 1007)
    assert list(Deletion.objects.values_list("state", flat=True)) == ["restored"] * 2
