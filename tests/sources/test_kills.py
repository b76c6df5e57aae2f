"""Graphs write from several threads while the real script syncs and is killed."""

import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langgraph.types import Command

from tests.archive.reading import fresh_picture, picture
from tests.support import bank
from tests.support.apps import Application
from tests.support.dashboards import wait_for
from timetravel.audit.events import SHELL
from timetravel.models import Checkpoint, Review
from timetravel.sources import sync
from timetravel.sources.actions import attach, change_source

pytestmark = pytest.mark.slow

BREAKPOINTS = {"interrupt_before": ["transfer_funds"]}


def drive(app, seed, stop):
    """Starts, answers, crashes, edits and supersedes threads of its own."""
    rng, threads = random.Random(seed), []
    with Application(app.address, app.folder) as own:
        while not stop.wait(0.12):
            if not threads or rng.random() < 0.3:
                threads.append((rng.choice(bank.GRAPHS), f"{seed}-{len(threads)}"))
            name, thread_id = rng.choice(threads[-5:])
            graph, config = own.graph(name), own.config(thread_id)
            state, value = graph.get_state(config), {"amount": 5, "risk_score": rng.random()}
            if state.next and rng.random() < 0.85:
                answers = {i.id: rng.choice([True, "no", "crash"]) for i in state.interrupts[:1]}
                value = Command(resume=answers) if answers else None
            with suppress(ValueError):
                graph.invoke(value, config, durability=rng.choice(["sync", "async", "exit"]))
            if name == "transfer" and rng.random() < 0.3:
                graph.update_state(config, {"note": "edited"}, as_node="assess")


@pytest.mark.parametrize(
    ("app", "archive"), [("sqlite", "postgres"), ("postgres", "sqlite")], indirect=True
)
def test_an_archive_whose_sync_keeps_being_killed_ends_equal_to_a_fresh_one(dashboard, app):
    rng, stop = random.Random(1), threading.Event()
    source = attach(actor=SHELL, address=app.address)
    change_source(actor=SHELL, source=source, **BREAKPOINTS)

    def start(*command):
        options = {"env": dashboard.env, "cwd": dashboard.folder, "stdout": subprocess.DEVNULL}
        return subprocess.Popen([dashboard.script, *command, app.address], **options)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(drive, app, seed, stop) for seed in range(3)]
        try:
            for command in (["ingest"], ["serve", "--port", "0"], ["ingest"]):
                enough = Checkpoint.objects.count() + rng.randint(1, 40)
                with start(*command) as process:
                    try:
                        wait_for(
                            lambda enough=enough, process=process: (
                                Checkpoint.objects.count() >= enough or process.poll() is not None
                            )
                        )
                        stop.wait(rng.random() * 0.6 * ("serve" in command))
                    finally:
                        process.kill()
                assert process.returncode in (0, -signal.SIGKILL)
        finally:
            stop.set()
    for writer in writers:
        writer.result()
    assert dashboard.run("ingest", app.address).returncode == 0
    assert picture(source) == fresh_picture(app.address, **BREAKPOINTS)
    assert set(Review.objects.values_list("status", flat=True)) == {"open", "closed"}


@pytest.mark.parametrize("app", ["sqlite", "postgres"], indirect=True)
def test_a_sync_cut_off_within_a_thread_opens_no_stale_review(archive, app, monkeypatch):
    app.start("nested")
    app.invoke("nested", "t-1", Command(resume=True))
    app.start("form", "t-2")
    source = attach(actor=SHELL, address=app.address)
    monkeypatch.setattr(sync, "BATCH_ROWS", 2)

    def die_after(batches):
        countdown = iter(range(batches, -1, -1))

        def progress(done, total):
            if not next(countdown):
                raise KeyboardInterrupt

        return progress

    for batches in range(0, 100, 3):
        with suppress(KeyboardInterrupt):
            sync.sync_source(source, progress=die_after(batches))
            break
        assert not Review.objects.filter(thread__thread_id="t-1").exists()
    assert batches > 6
    assert picture(source) == fresh_picture(app.address)
