"""Measure first ingest, and how sync keeps up with a large store that is being written.

python bench/sync.py [--postgres SERVER_URL] [--checkpoints 100000]
"""

import argparse
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import psycopg
import stores
import workload
from harness import SCRIPT, clear_environment, measure, size_of
from langchain_core.messages import HumanMessage

OPEN_REVIEW = """
SELECT 1 FROM timetravel_review r JOIN timetravel_thread t ON t.id = r.thread_id
WHERE r.status = 'open' AND r.id > ? AND t.thread_id = ?
"""


def child(*arguments: str) -> list[str]:
    return [sys.executable, __file__, "--child", *arguments]


def count_statements() -> threading.local:
    """Each thread's `count` of what it sends to any store. Django has cursors of its own."""
    sent, connect, execute = threading.local(), sqlite3.connect, psycopg.Connection.execute

    def add(statement: str) -> None:
        if not statement.startswith("--"):  # SQLite's own, within another
            sent.count = getattr(sent, "count", 0) + 1

    def traced(*arguments: Any, **options: Any) -> sqlite3.Connection:
        db = connect(*arguments, **options)
        db.set_trace_callback(add)
        return db

    def counted(*arguments: Any, **options: Any) -> Any:
        add("")
        return execute(*arguments, **options)

    sqlite3.connect, psycopg.Connection.execute = traced, counted
    return sent


def run_child(command: str, *arguments: str) -> None:
    """The saver's `list`, or the real command line with each sync's scans written to a file."""
    if command == "list":
        with workload.open_saver(arguments[0]) as saver:
            for _ in saver.list(None):
                pass
        return
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = "timetravel.settings"
    django.setup()
    from timetravel.cli import main as cli
    from timetravel.sources.sync import Sync, Synced

    sent = count_statements()

    def recording(method: Callable[..., Synced]) -> Callable[..., Synced]:
        def recorded(self: Sync, **options: Any) -> Synced:
            sent.count = 0
            result = method(self, **options)
            with open("scans", "a") as scans:
                print(
                    time.time(), result.scan_seconds + result.census_seconds, sent.count, file=scans
                )
            return result

        return recorded

    for name in ("run", "glance"):
        setattr(Sync, name, recording(getattr(Sync, name)))
    sys.argv = ["timetravel", command, *arguments]
    cli()


def timed(label: str, command: list[str], folder: Path) -> float:
    cost = measure(command, os.environ | {"TIMETRAVEL_HOME": str(folder / ".timetravel")})
    print(f"{label}: {cost.seconds:.1f} s, peak {cost.mebibytes:.0f} MiB")
    return cost.seconds


@contextmanager
def serving(folder: Path, env: dict[str, str] | None = None) -> Iterator[None]:
    command = child("serve", "--port", "0")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, **pipes) as server:
        try:
            next(line for line in server.stdout or () if "Serving on" in line)
            yield
        finally:
            server.terminate()


def say(graph: Any, thread_id: str, action: str) -> None:
    config = {"configurable": {"thread_id": thread_id}, "metadata": {"order_id": "ORD-1"}}
    graph.invoke({"messages": [HumanMessage("Hello")], "action": action}, config)


@contextmanager
def busy(store: str) -> Iterator[None]:
    """Another client starts a thread about five times a second."""
    stop, name = threading.Event(), random.random()

    def write() -> None:
        with workload.open_saver(store) as saver:
            graph, number = workload.build(saver), 0
            while not stop.wait(0.2):
                say(graph, f"busy-{name}-{(number := number + 1)}", "lookup_order")

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()


def delays(store: str, archive: Path, seconds: float) -> Iterator[float]:
    """For each pause, the time from when the graph returns until its review is open."""
    end, rng = time.monotonic() + seconds, random.Random(0)
    with workload.open_saver(store) as saver, closing(sqlite3.connect(archive)) as db:
        graph = workload.build(saver)
        last = db.execute("SELECT max(id) FROM timetravel_review").fetchone()[0]
        while time.monotonic() < end:
            time.sleep(rng.random())
            say(graph, thread_id := f"pause-{time.time()}", "refund_order")
            paused = time.monotonic()
            while not db.execute(OPEN_REVIEW, [last, thread_id]).fetchone():
                time.sleep(0.02)
            yield time.monotonic() - paused


def scans(folder: Path, began: float, ended: float) -> tuple[float, float]:
    """The statements that the store was sent in this time, and the seconds that they took."""
    lines = [list(map(float, line.split())) for line in (folder / "scans").read_text().splitlines()]
    within = [line for line in lines if began <= line[0] <= ended]
    return sum(line[2] for line in within), sum(line[1] for line in within)


def idle_cost(folder: Path, env: dict[str, str], seconds: float) -> tuple[float, float]:
    """Statements and milliseconds a minute, once a new server has looked through the store."""
    (folder / "scans").unlink(missing_ok=True)
    with serving(folder, env):
        while not (folder / "scans").exists():
            time.sleep(0.2)
        time.sleep(3)
        began = time.time()
        time.sleep(seconds)
    statements, took = scans(folder, began, began + seconds)
    return statements * 60 / seconds, took * 60_000 / seconds


def follow(store: str, folder: Path, seconds: float) -> None:
    with serving(folder), busy(store):
        time.sleep(3)
        began = time.time()
        found = list(delays(store, folder / ".timetravel/timetravel.sqlite3", seconds))
        ended = time.time()
    share = scans(folder, began, ended)[1] / (ended - began)
    print(
        f"pause to review: median {statistics.median(found):.2f} s, "
        f"worst {max(found):.2f} s, of {len(found)}; scanning {share:.1%} of the time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="SERVER_URL", help="default: a SQLite store")
    parser.add_argument("--checkpoints", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=45, help="how long to time pauses for")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = str(folder / "store.sqlite")
        if options.postgres:
            store = stack.enter_context(stores.database(options.postgres))
        count, size = stores.fill(store, options.checkpoints), size_of(store)
        print(f"store: {count:,} checkpoints, {size / 2**20:.0f} MiB")
        listing = timed("list(None)", child("list", store), folder)
        ingest = timed("ingest", [SCRIPT, "ingest", store], folder)
        size = sum(file.stat().st_size for file in folder.glob(".timetravel/*.sqlite3*"))
        print(f"ratio: {ingest / listing:.2f}; archive: {size / 2**20:.0f} MiB")
        follow(store, folder, options.seconds)
        print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run_child(*sys.argv[2:])
    else:
        clear_environment()
        main()
