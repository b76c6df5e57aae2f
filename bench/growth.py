"""How ingest and the pages fare as the archive grows, and what an idle sync costs its source.

python bench/growth.py [--only sqlite|postgres] [--threads 1000] [--times 10]
python bench/growth.py --backfill [CHECKPOINTS] [--people 50]
"""

import argparse
import os
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

import crowd
import psycopg
import stores
import sync
import workload
from harness import SCRIPT, Cost, Installation, Visitor, clear_environment, measure, size_of

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.servers import run_postgres

ROUNDS = 3
# Each with a text that it must show. With `page`, a single result does not lead on to its thread.
PAGES = {
    "Thread list": ("threads/", "fleet-0-"),
    "Review queue": ("reviews/", "Approve this refund?"),
    "Search, a rare phrase": (f"threads/?q={quote(workload.NEEDLE)}&page=1", "<mark>the parcel"),
    "Search, a common word": ("threads/?q=order", "<mark>order"),
    "Thread page": ("threads/1/", "Timeline"),
}


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def head(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def ingest(site: Installation) -> Cost:
    return measure([SCRIPT, "ingest", site.store], site.env)


def settled_size(site: Installation) -> int:
    site.run("audit", "seal")
    return size_of(site.archive)


def page_seconds(name: str, *visitors: Visitor) -> list[float]:
    """The servers take turns, so that a busy moment of the machine does not fall on one alone."""
    path, expected = PAGES[name]
    rounds = [[visitor.get(path) for visitor in visitors] for _ in range(ROUNDS)]
    if not all(expected.encode() in body for _, body in rounds[-1]):
        raise SystemExit(f"{name} does not show {expected!r}.")
    return [statistics.median(seconds for seconds, _ in own) for own in zip(*rounds, strict=True)]


def compare(name: str, form: str, values: list[float], target: str = "") -> None:
    row(name, *map(form.format, values), f"{values[1] / values[0]:.2f}x", target)


def idle(name: str, sites: Sequence[Installation], seconds: float) -> None:
    with ThreadPoolExecutor() as pool:
        costs = pool.map(lambda site: sync.idle_cost(site.folder, site.env, seconds), sites)
        row(name, *(f"{count:.0f} statements, {ms:.0f} ms" for count, ms in costs), "", "")


@contextmanager
def writing_elsewhere(server: str) -> Iterator[None]:
    """Any transaction on its server may have changed a store, so sync has to look."""
    stop = threading.Event()

    def write() -> None:
        with psycopg.connect(server, autocommit=True) as db:
            while not stop.wait(0.1):
                db.execute("SELECT pg_current_xact_id()")

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            yield
        finally:
            stop.set()
        writing.result()


def grow(stack: ExitStack, server: str, options: argparse.Namespace) -> None:
    sites = small, large = Installation(stack, server), Installation(stack, server)
    if server:  # a server of their own, on which the archives' writes do not pass for changes
        apart = stack.enter_context(run_postgres()).url()
        small.store = stack.enter_context(stores.database(apart))
    stores.write_fleet(small.store, options.threads)
    if server:
        large.store = stack.enter_context(stores.database(apart, copy_of=small.store))
    else:
        shutil.copy(small.store, large.store)
    stores.multiply(large.store, options.times)
    sizes = (f"{options.threads * times:,} threads" for times in (1, options.times))
    head("Postgres" if server else "SQLite", *sizes, "Ratio", "Target")
    costs = list(map(ingest, sites))
    compare("Ingest", "{:.1f} s", [cost.seconds for cost in costs], f"{options.times * 1.2:g}x")
    compare("Its peak memory", "{:.0f} MiB", [cost.mebibytes for cost in costs], "The same")
    compare("Archive", "{:.0f} MB", [settled_size(site) / 1e6 for site in sites])
    with small.served() as first, large.served() as second:
        for name in PAGES:
            times = [seconds * 1000 for seconds in page_seconds(name, first, second)]
            compare(name, "{:.0f} ms", times, "1.5x")
    idle("Idle sync, a minute", sites, options.idle)
    if server:
        with writing_elsewhere(apart):
            idle("The same, on a server with other writes", sites, options.idle)


def leave_to_the_command(site: Installation, reading: Future[Cost]) -> None:
    """Wait for the first threads, and pause the source, or the server would read it as well."""
    with psycopg.connect(site.archive, autocommit=True) as db:
        while not (reading.done() or db.execute("SELECT 1 FROM timetravel_thread").fetchone()):
            time.sleep(0.2)
        db.execute("UPDATE timetravel_source SET paused = true")


def backfill(stack: ExitStack, server: str, options: argparse.Namespace) -> None:
    site = Installation(stack, server)
    count = stores.fill(site.store, options.backfill, options.threads)
    head("Postgres", f"{count:,} checkpoints")
    row("Store", f"{size_of(site.store) / 1e6:,.0f} MB")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(ingest, site)
        leave_to_the_command(site, reading)
        visitor = stack.enter_context(site.served())
        with crowd.browsing(site, visitor.url, options.people) as tally:
            cost = reading.result()
    row("Ingest, while people browse", f"{cost.seconds:.0f} s, {cost.mebibytes:.0f} MiB")
    if len(tally.seconds) < 2:
        raise SystemExit("The ingest ended before anybody had browsed. Ask for more checkpoints.")
    marks = statistics.quantiles(tally.seconds, n=20, method="inclusive")
    row(
        f"{options.people} people meanwhile",
        f"{len(tally.seconds):,} requests, {len(tally.errors)} errors, "
        f"median {marks[9] * 1000:.0f} ms, p95 {marks[18] * 1000:.0f} ms",
    )
    row("Archive", f"{settled_size(site) / 1e6:,.0f} MB")
    for name in PAGES:
        row(name, f"{page_seconds(name, visitor)[0] * 1000:.0f} ms")
    if tally.errors:
        raise SystemExit("\n".join(["Requests failed:", *tally.errors[:10]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    parser.add_argument("--threads", type=int, default=1000, help="of the fleet that is cloned")
    parser.add_argument("--times", type=int, default=10, help="how much larger the clones make it")
    parser.add_argument("--idle", type=float, default=15, help="seconds to watch an idle sync for")
    parser.add_argument(
        "--backfill",
        type=int,
        nargs="?",
        const=1_000_000,
        metavar="CHECKPOINTS",
        help="instead, ingest this many into Postgres while people browse; default: a million",
    )
    parser.add_argument("--people", type=int, default=50, help="who browse during the backfill")
    options = parser.parse_args()
    only = "postgres" if options.backfill else options.only
    for kind in [only] if only else ["sqlite", "postgres"]:
        with ExitStack() as stack:
            server = stack.enter_context(run_postgres()).url() if kind == "postgres" else ""
            (backfill if options.backfill else grow)(stack, server, options)
    print(f"\nLoad average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    clear_environment()
    main()
