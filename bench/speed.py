"""Sizes and times beside LangGraph's own savers, in one run, on SQLite and on Postgres.

python bench/speed.py [--only sqlite|postgres] [--threads 1000] [--turns 200]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psycopg
import stores
import workload

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.servers import run_postgres

SCRIPT = str(Path(sys.executable).with_name("timetravel"))
REPEATS = 15


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float


def peer(call: str, store: str) -> None:
    """In a process of its own. It prints the call's time, without that of the imports."""
    with workload.open_saver(store) as saver:
        graph, began = workload.build(saver), time.perf_counter()
        if call == "list":
            sum(1 for _ in saver.list(None))
        else:
            list(graph.get_state_history({"configurable": {"thread_id": "chat-0-00000"}}))
        print(time.perf_counter() - began)


def peak(pid: int | str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def measure(command: list[str], env: dict[str, str] | None = None) -> Cost:
    began, quiet = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, text=True, **quiet) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command[:3])} failed.")
    seconds = float(printed) if "--peer" in command else time.perf_counter() - began
    return Cost(seconds, usage.ru_maxrss / 1024)


class Pair:
    """An application's store with a workload in it, and an archive in the same kind of database."""

    def __init__(self, stack: ExitStack, server: str, shape: str, threads: int, turns: int) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.store, self.archive = (
            stack.enter_context(stores.database(server)) if server else str(self.folder / name)
            for name in ("store.sqlite", "timetravel.sqlite3")
        )
        self.env = os.environ | {"TIMETRAVEL_HOME": str(self.folder)}
        self.env |= {"TIMETRAVEL_DATABASE_URL": self.archive} if server else {}
        with workload.open_saver(self.store) as saver:
            workload.run(workload.build(saver), shape, threads, turns)
        self.token = self.run("token", "create", "bench", "--role", "viewer")
        self.empty = self._size(self.archive)
        self.ingest = measure([SCRIPT, "ingest", self.store], self.env)
        self.run("audit", "seal")
        self.stored, self.archived = self._size(self.store), self._size(self.archive) - self.empty

    def run(self, *arguments: str) -> str:
        return subprocess.check_output([SCRIPT, *arguments], env=self.env, text=True).strip()

    def peer(self, call: str) -> Cost:
        return measure([sys.executable, __file__, "--peer", call, self.store])

    def _size(self, address: str) -> int:
        if not address.startswith("postgres"):
            return Path(address).stat().st_size
        with psycopg.connect(address, autocommit=True) as database:
            database.execute("VACUUM ANALYZE")
            tables = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
            return int(database.execute(tables).fetchall()[0][0])

    @contextmanager
    def served(self) -> Iterator["Visitor"]:
        command, pipes = [SCRIPT, "serve", "--port", "0"], {"stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            command, env=self.env, stdout=subprocess.PIPE, text=True, **pipes
        ) as server:
            try:
                link, url = (server.stdout.readline() for _ in range(2))
                yield Visitor(link.split()[-1], url.split()[2], self.token, server.pid)
            finally:
                server.terminate()


class Visitor:
    def __init__(self, link: str, url: str, token: str, pid: int) -> None:
        self.url, self.pid = url, pid
        self.browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        self.browser.addheaders = [("Authorization", f"Bearer {token}")]
        self.browser.open(link).close()

    def get(self, path: str) -> tuple[float, bytes]:
        """The median time of the whole reply, and the reply."""
        times = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            with self.browser.open(self.url + path) as reply:
                body = reply.read()
            times.append(time.perf_counter() - began)
        return statistics.median(times), body


def row(name: str, ours: str, theirs: str, ratio: str) -> None:
    print(f"| {name} | {ours} | {theirs} | {ratio} |", flush=True)


def sizes(name: str, pair: Pair) -> None:
    megabytes = (f"{size / 1e6:.1f} MB" for size in (pair.archived, pair.stored))
    row(name, *megabytes, f"{pair.stored / pair.archived:.1f}x smaller")


def faster(name: str, seconds: float, other: Cost, more: str = "") -> None:
    theirs = f"{other.seconds:.1f} s, {other.mebibytes:.0f} MiB"
    row(name, f"{seconds * 1000:.0f} ms{more}", theirs, f"{other.seconds / seconds:.0f}x faster")


def chat(stack: ExitStack, server: str, turns: int) -> None:
    half, whole = (Pair(stack, server, "chat", 1, count) for count in (turns // 2, turns))
    sizes(f"Size, chat of {turns} turns", whole)
    growth = (whole.archived / half.archived, whole.stored / half.stored)
    row("Its growth as the turns double", *(f"{factor:.1f}x" for factor in growth), "")
    history = whole.peer("history")
    with whole.served() as visitor:
        before = peak(visitor.pid)
        seconds, _ = visitor.get("threads/1/")
        faster("Its thread page", seconds, history, f", {peak(visitor.pid) - before:.0f} MiB more")


def fleet(stack: ExitStack, server: str, threads: int) -> None:
    pair = Pair(stack, server, "fleet", threads, 3)
    sizes(f"Size, fleet of {threads:,} threads", pair)
    listing, ingest = pair.peer("list"), pair.ingest
    row(
        "Its first ingest",
        *(f"{cost.seconds:.1f} s, {cost.mebibytes:.0f} MiB" for cost in (ingest, listing)),
        f"{ingest.seconds / listing.seconds:.1f}x as long",
    )
    with pair.served() as visitor:
        for name, query in (
            ("paused threads", "status=interrupted"),
            ("a phrase", f"q={quote(workload.NEEDLE)}"),
        ):
            seconds, body = visitor.get(f"api/v1/threads/?{query}")
            if not json.loads(body)["results"]:
                raise SystemExit(f"The search for {name} found nothing.")
            faster(f"Finding {name}", seconds, listing)


def checkpointer(server: str) -> None:
    command = [sys.executable, str(Path(__file__).with_name("checkpointer.py"))]
    printed = subprocess.check_output(command + ["--postgres", server] * bool(server), text=True)
    for turns, ours, theirs, ratio in re.findall(r"(.*): (.*) against (.*), (.*)", printed):
        row(f"Checkpointer, a turn in {turns}", ours, theirs, f"{ratio} as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    parser.add_argument("--threads", type=int, default=1000, help="of the fleet")
    parser.add_argument("--turns", type=int, default=200, help="of the chat")
    options = parser.parse_args()
    for kind in [options.only] if options.only else ["sqlite", "postgres"]:
        print(f"\n| {kind} | timetravel | Official saver | Ratio |\n| --- | --- | --- | --- |")
        with ExitStack() as stack:
            server = stack.enter_context(run_postgres()).url() if kind == "postgres" else ""
            chat(stack, server, options.turns)
            fleet(stack, server, options.threads)
            checkpointer(server)
    print(f"\nLoad average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    for variable in [name for name in os.environ if name.startswith("TIMETRAVEL_")]:
        del os.environ[variable]
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    peer(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
