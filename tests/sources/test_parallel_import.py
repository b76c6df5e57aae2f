"""A first read in two processes archives what one would, whatever becomes of the second."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.archive.reading import fresh_picture, picture
from tests.support import bank
from tests.support.dashboards import wait_for
from timetravel.models import Checkpoint, Source, Thread

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks a helper")

# The real command, with a group for each thread. The parent lets its helper begin.
INGEST = """
import os, pathlib, signal, sys, time, django
os.environ["DJANGO_SETTINGS_MODULE"] = "timetravel.settings"
django.setup()
from timetravel.cli import main
from timetravel.sources import sync

sync.GROUP_THREADS, os.sched_getaffinity = 1, lambda pid: {0, 1}
parent, write, log, fate = os.getpid(), sync.write_rows, pathlib.Path("helped"), sys.argv.pop()

def write_rows(source, rows, **options):
    if fate == "bad thread" and rows and rows[0].thread_id == "t-7":
        log.touch()
        raise ValueError("a bad row")
    if os.getpid() == parent:
        while not log.exists():
            time.sleep(0.01)
        return write(source, rows, **options)
    if fate == "orphaned":
        os.kill(parent, signal.SIGKILL)
        while os.getppid() == parent:
            time.sleep(0.01)
    written = write(source, rows, **options)
    with log.open("a") as file:
        print(os.getpid(), file=file)
    if fate == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return written

sync.write_rows = write_rows
main()
"""


@pytest.fixture
def ingest(dashboard, app):
    for number, name in enumerate(["nested", "approval", "plain", "form"] * 2):
        app.start(getattr(bank, name), f"t-{number}")

    def run(fate):
        command = [sys.executable, "-c", INGEST, "ingest", app.address, fate]
        options = {"env": dashboard.env, "cwd": dashboard.folder, "timeout": 120}
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run


def helped(dashboard):
    return (dashboard.folder / "helped").read_text().split()


@pytest.mark.parametrize(
    ("app", "archive"), [("sqlite", "sqlite"), ("postgres", "postgres")], indirect=True
)
def test_two_processes_archive_and_count_what_one_does(ingest, dashboard, app):
    done, count = ingest("ordinary"), Checkpoint.objects.count()
    assert done.stdout.endswith(f"8 threads, {count} checkpoints ({count} new)\n")
    assert helped(dashboard)
    source = Source.objects.get()
    assert (picture(source), source.progress) == (fresh_picture(app.address), [])
    printed = dashboard.run("history", "--json").stdout
    places = [printed.index(f'"t-{number}"') for number in range(8)]
    assert places == sorted(places)


def test_the_parent_finishes_what_a_killed_helper_left(ingest, dashboard, app):
    assert ingest("killed").returncode == 0
    assert len(helped(dashboard)) == 1
    assert picture(Source.objects.get()) == fresh_picture(app.address)


def test_a_thread_that_the_helper_cannot_archive_is_reported(ingest):
    done = ingest("bad thread")
    assert done.returncode == 1
    assert "Thread 't-7' could not be archived. ValueError: a bad row" in done.stderr
    assert Thread.objects.count() == 7


def test_a_helper_ends_with_its_parent_and_moves_no_cursor(ingest, dashboard, app):
    assert ingest("orphaned").returncode < 0
    (helper,) = helped(dashboard)
    status = Path(f"/proc/{helper}/cmdline")
    assert wait_for(lambda: not (status.exists() and status.read_bytes()))
    assert Source.objects.get().cursor == {}
    assert dashboard.run("ingest", app.address).returncode == 0
    assert picture(Source.objects.get()) == fresh_picture(app.address)
