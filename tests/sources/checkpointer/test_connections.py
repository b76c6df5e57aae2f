import asyncio
import gc
import threading

import pytest
from django.db import transaction
from django.db.backends.signals import connection_created
from langgraph.types import Command

import timetravel
from tests.support import bank
from tests.support.archives import on_both_archives
from tests.support.dashboards import wait_for
from timetravel.models import Thread
from timetravel.sources.checkpointer.db_threads import DatabaseThreads

on_postgres = pytest.mark.parametrize("archive", ["postgres"], indirect=True)


@on_both_archives
def test_many_runs_share_a_few_connections(archive, bind, config):
    opened = []

    def count(**details):
        opened.append(details)

    connection_created.connect(count)
    with timetravel.Checkpointer() as saver:
        for number in range(6):
            bind("plain", saver).invoke({}, config(f"sync-{number}"))
            asyncio.run(bind("plain", saver).ainvoke({}, config(f"async-{number}")))
    assert 1 <= len(opened) <= (4 if archive.startswith("postgres") else 1)


@on_postgres
def test_it_survives_a_dropped_connection(archive, postgres, bind, config, transfer):
    bind("approval").invoke(transfer, config())
    database = archive.rpartition("/")[2]
    drop = (
        f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname='{database}'"
    )
    assert postgres.execute(drop)
    assert bind("approval").invoke(Command(resume=True), config())["outcome"] == "sent"


@on_postgres
def test_a_nodes_result_is_saved_if_the_connection_dropped_while_it_ran(
    archive, postgres, bind, config
):
    database = archive.rpartition("/")[2]
    sessions = f"pg_stat_activity WHERE datname='{database}'"

    def pay(state):
        assert postgres.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM {sessions}")
        return {"log": ["paid"]}

    graph = bind(bank.line(pay=pay).compile())
    graph.invoke({}, config(), durability="sync")
    assert graph.get_state(config())[:2] == ({"log": ["paid"]}, ())


@on_postgres
def test_a_callers_rollback_does_not_undo_a_checkpoint(bind, config):
    with transaction.atomic():
        bind("plain").invoke({}, config())
        transaction.set_rollback(True)
    assert Thread.objects.get().standing == "done"


def test_a_forgotten_saver_gives_its_thread_back(archive):
    before = set(threading.enumerate())
    saver = timetravel.Checkpointer()
    (thread,) = set(threading.enumerate()) - before
    del saver
    gc.collect()
    assert wait_for(lambda: not thread.is_alive())


def test_saves_that_wait_are_committed_together_and_fail_alone(archive):
    threads, release, calls = DatabaseThreads(), threading.Event(), []

    def save(items):
        calls.append(items)
        if "bad" in items:
            raise ValueError

    threads.submit("t", release.wait)
    futures = [threads.submit("t", save, [item]) for item in ("a", "bad", "b")]
    release.set()
    threads.close()
    assert calls == [["a", "bad", "b"], ["a"], ["bad"], ["b"]]
    assert [future.exception() is None for future in futures] == [True, False, True]
