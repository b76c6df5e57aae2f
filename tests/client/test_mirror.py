import asyncio
import copy
import os
import subprocess
import sys

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from tests.corpus import graphs
from tests.support import bank
from tests.support.apps import REPOSITORY
from tests.support.dashboards import wait_for
from tests.support.servers import free_port
from timetravel.client import Pushed, mirror, push, sender
from timetravel.formats import wire
from timetravel.models import Source


@pytest.fixture(params=["memory", "sqlite"])
def inner(request):
    with SqliteSaver.from_conn_string(":memory:") as saver:
        yield saver if request.param == "sqlite" else InMemorySaver()


def report(to):
    return Source.objects.get(name=to["source"]).report


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "timetravel.client"]


def test_a_question_opens_and_closes_as_the_agent_goes_on(inner, to, threads, run):
    with mirror(inner, **to) as saver:
        run(saver, "nested")
        wait_for(lambda: Source.objects.filter(name=to["source"], threads__standing="interrupted"))
        run(saver, "nested", "t-1", True, start=False)
        assert saver.flush()
    thread = threads().get()
    assert (thread.standing, thread.reviews.get().closure) == ("done", "answered_elsewhere")
    figures = report(to)
    assert figures["calls"] > 10
    assert 0 < figures["p50_ms"] <= figures["p99_ms"]
    assert (figures["unsent"], bool(thread.source.synced_at)) == (0, True)


def test_a_push_after_mirroring_adds_nothing_and_keeps_task_paths(inner, to, threads, run):
    with mirror(inner, **to) as saver:
        run(saver, "form", "form", "Ada", 36)
        run(saver, "nested", "nested", True)
    assert push(inner, **to) == Pushed(2, 0, 0)
    asked = threads().get(thread_id="form").write_set.filter(channel__in=["__interrupt__", "log"])
    assert {write.task_path for write in asked} == {"~__pregel_pull, fill"}


def test_mirrored_rows_that_arrive_after_a_push_add_only_task_paths(gateway, to, threads, run):
    def writes():
        return sorted(threads().get().write_set.values_list("task_id", "idx", "channel"))

    gateway.responsive.clear()
    with SqliteSaver.from_conn_string(":memory:") as inner, mirror(inner, **gateway.to) as saver:
        run(saver, "approval", "t-1", True)
        push(inner, **to)
        before = writes()
        gateway.responsive.set()
        assert saver.flush()
    assert writes() == before
    assert threads().get().write_set.get(channel="outcome").task_path == "~__pregel_pull, confirm"


def test_an_async_saver_is_mirrored(to, threads):
    async def agent():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as inner:
            with mirror(inner, **to) as saver:
                await saver.setup()
                await bank.signoff.copy({"checkpointer": saver}).ainvoke({}, graphs.cfg("t-1"))

    asyncio.run(agent())
    assert sorted(review.node for review in threads().get().reviews.all()) == ["finance", "legal"]


def test_a_mirror_passes_the_conformance_suite_where_its_saver_does(to):
    @checkpointer_test(name="mirror", skip_capabilities={"prune", "copy_thread", "delete_for_runs"})
    async def fresh():
        with mirror(InMemorySaver(), **to) as saver:
            yield saver
            assert saver.flush()

    assert asyncio.run(validate(fresh)).passed_all_base()


def test_optional_calls_reach_the_saver_and_a_copy_is_reported_as_unsent(to):
    calls = []

    class Capable(InMemorySaver):
        def prune(self, thread_ids, *, strategy):
            calls.append((thread_ids, strategy))

        def copy_thread(self, *names):
            calls.append(names)

        def delete_for_runs(self, run_ids):
            calls.append(run_ids)

    with mirror(Capable(), **to) as saver:
        saver.prune(["a"])
        saver.copy_thread("a", "b")
        saver.delete_for_runs(["r"])
        assert (calls, saver.unsent) == ([(["a"], "keep_latest"), ("a", "b"), ["r"]], {"b"})


def test_a_saver_that_takes_no_task_path_and_a_delta_channel_work(to, threads):
    class Old(InMemorySaver):
        def put_writes(self, config, writes, task_id):
            super().put_writes(config, writes, task_id)

    with mirror(Old(), **to) as saver:
        graph = graphs.delta.copy({"checkpointer": saver})
        graph.invoke({}, graphs.cfg("t-1"))
        assert graph.get_state(graphs.cfg("t-1")).values["log"] == ["one", "two", "three"]
    assert threads().get().write_set.filter(task_path="~__pregel_pull, one").exists()


def test_an_allowlist_reaches_the_saver_and_the_clone_still_ships(to, threads):
    with mirror(
        InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=None)), **to
    ) as saver:
        graph = copy.copy(graphs.rich_values)
        graph.checkpointer = saver.with_allowlist([(graphs.__name__, "Point")])
        graph.invoke(graphs.GO, graphs.cfg("t-1"))
        assert graph.get_state(graphs.cfg("t-1")).values["point"] == graphs.Point(1, 2.5)
        assert isinstance(saver.get(graphs.cfg("t-1"))["channel_values"]["point"], dict)
    assert threads().get().standing == "done"


def test_the_agent_finishes_while_the_dashboard_hangs(gateway, threads, run):
    gateway.responsive.clear()
    with mirror(InMemorySaver(), **gateway.to) as saver:
        run(saver, "approval")
        wait_for(lambda: gateway.requests)
        assert run(saver, "approval", "t-1", True, start=False)["outcome"] == "sent"
        assert not saver.flush(0)
        gateway.responsive.set()
        assert saver.flush()
    assert threads().get().standing == "done"
    assert gateway.requests.count("/api/v1/push/") <= 3


@pytest.mark.parametrize("mode", ["down", "forgetful"])
def test_an_outage_is_logged_once_and_retried(gateway, threads, run, caplog, monkeypatch, mode):
    monkeypatch.setattr(sender, "_FIRST_DELAY", 0.01)
    gateway.mode = mode
    with mirror(InMemorySaver(), **gateway.to) as saver:
        run(saver, "form", "t-1", "Ada")
        wait_for(lambda: len(gateway.requests) >= 3)
        assert saver.unsent == {"t-1"}
        gateway.mode = "up"
        assert (saver.flush(), saver.unsent) == (True, set())
        assert push(saver, **gateway.to) == Pushed(1, 0, 0)
    assert threads().get().reviews.get(status="open").title == "Age?"
    assert len(warnings(caplog)) == 1
    assert gateway.to["token"] not in caplog.text


def test_what_overflows_the_buffer_is_reported_and_a_push_mends_it(gateway, threads, run, caplog):
    gateway.responsive.clear()
    with mirror(InMemorySaver(), **gateway.to, buffer_bytes=20_000) as saver:
        for number in range(6):
            run(saver, "plain", f"t-{number}")
        gateway.responsive.set()
        assert not saver.flush()
        assert "t-3" in saver.unsent
        assert "t-5" not in saver.unsent
        assert report(gateway.to)["unsent"] == len(saver.unsent)
        push(saver, **gateway.to, thread_ids=saver.unsent)
        assert (saver.flush(), report(gateway.to)["unsent"]) == (True, 0)
    assert [(t.standing, t.checkpoint_count) for t in threads()] == [("done", 5)] * 6
    assert len(warnings(caplog)) == 1


def test_a_thread_that_cannot_be_sent_costs_the_others_nothing(to, threads, run, monkeypatch):
    monkeypatch.setattr(wire, "MAX_VALUE_BYTES", 5000)
    with mirror(InMemorySaver(), **to) as saver:
        run(saver, "plain", "x" * 10_001)
        run(saver, "plain", "large", note="x" * 6000)
        run(saver, "plain", "fine")
        assert (saver.flush(), saver.unsent) == (False, {"x" * 10_001, "large"})
    assert threads().get(thread_id="fine").checkpoint_count == 5


def test_what_the_saver_refuses_is_not_shipped(to, run):
    class Full(InMemorySaver):
        def put(self, *arguments):
            raise OSError("disk full")

        put_writes = put

    with mirror(Full(), **to) as saver, pytest.raises(OSError, match="disk full"):
        run(saver, "plain")
    assert not Source.objects.filter(name=to["source"]).exists()


@pytest.mark.parametrize("follow", [False, True])
def test_a_deleted_thread_is_marked_or_erased(to, threads, run, follow):
    Source.objects.create(name=to["source"], kind="push", follow_deletions=follow)
    with mirror(InMemorySaver(), **to) as saver:
        run(saver, "approval")
        assert saver.flush()
        saver.delete_thread("t-1")
    found = [(bool(thread.deleted_at), thread.reviews.get().closure) for thread in threads()]
    assert found == ([] if follow else [(True, "deleted")])


SCRIPT = """
import os, sys
from langgraph.checkpoint.memory import InMemorySaver
from timetravel.client import mirror
from tests.support.bank import plain
def run(thread_id):
    plain.copy({"checkpointer": saver}).invoke({}, {"configurable": {"thread_id": thread_id}})
saver = mirror(InMemorySaver(), url=sys.argv[1], token=os.environ["TOKEN"], source=sys.argv[2])
run("parent")
assert "django" not in sys.modules
if child := os.fork():
    os.waitpid(child, 0)
else:
    run("child")
"""


def script(url, token, source):
    command = [sys.executable, "-c", SCRIPT, url, source]
    options = {"env": os.environ | {"TOKEN": token}, "cwd": REPOSITORY, "timeout": 60}
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


@pytest.mark.slow
def test_a_script_loads_no_django_and_flushes_at_exit_even_after_a_fork(to, threads):
    script(**to)
    assert {t.thread_id: t.standing for t in threads()} == {"parent": "done", "child": "done"}


@pytest.mark.slow
def test_a_script_exits_and_says_what_it_lost_when_the_dashboard_is_down(to):
    done = script(**to | {"url": f"http://127.0.0.1:{free_port()}"})
    assert "were not sent" in done.stderr
    assert "Traceback" not in done.stderr
