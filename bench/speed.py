"""Sizes and times beside LangGraph's own savers, in one run, on SQLite and on Postgres.

python bench/speed.py [--only sqlite|postgres] [--threads 1000] [--turns 200]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, TypedDict
from urllib.parse import quote

import stores
import workload
from harness import SCRIPT, Cost, Installation, clear_environment, measure, peak, size_of
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import add_messages

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.servers import run_postgres


def add_all(messages: Any, writes: Sequence[Any]) -> Any:
    return reduce(add_messages, writes, messages)


class DeltaState(TypedDict):
    messages: Annotated[list[Any], DeltaChannel(add_all)]
    action: str


def peer(call: str, store: str) -> None:
    """In a process of its own. It prints the call's time, without that of the imports."""
    with workload.open_saver(store) as saver:
        graph = workload.build(saver, DeltaState if call == "deltas" else workload.State)
        began = time.perf_counter()
        if call == "list":
            sum(1 for _ in saver.list(None))
        else:
            list(graph.get_state_history({"configurable": {"thread_id": "chat-0-00000"}}))
        print(time.perf_counter() - began)


class Pair(Installation):
    """An application's store with a workload in it, and an archive in the same kind of database."""

    def __init__(self, stack: ExitStack, server: str, shape: str, threads: int, turns: int) -> None:
        super().__init__(stack, server)
        with workload.open_saver(self.store) as saver:
            workload.run(workload.build(saver), shape, threads, turns)
        self.empty = size_of(self.archive)
        self.ingest = measure([SCRIPT, "ingest", self.store], self.env)
        self.run("audit", "seal")
        self.stored, self.archived = size_of(self.store), size_of(self.archive) - self.empty

    def peer(self, call: str) -> Cost:
        return measure([sys.executable, __file__, "--peer", call, self.store])


def row(name: str, ours: str, theirs: str, ratio: str) -> None:
    print(f"| {name} | {ours} | {theirs} | {ratio} |", flush=True)


def sizes(name: str, pair: Pair) -> None:
    megabytes = (f"{size / 1e6:.1f} MB" for size in (pair.archived, pair.stored))
    row(name, *megabytes, f"{pair.stored / pair.archived:.1f}x smaller")


def faster(name: str, seconds: float, other: Cost, more: str = "") -> None:
    theirs = f"{other.seconds:.1f} s, {other.mebibytes:.0f} MiB"
    row(name, f"{seconds * 1000:.0f} ms{more}", theirs, f"{other.seconds / seconds:.0f}x faster")


def delta_channel(stack: ExitStack, server: str, turns: int, ours: Pair) -> None:
    """LangGraph's own answer to the size, for those who can change their graph."""
    store = stack.enter_context(stores.database(server)) if server else f"{ours.folder}/delta.db"
    with workload.open_saver(store) as saver:
        workload.run(workload.build(saver, DeltaState), "chat", 1, turns)
    size, cost = size_of(store), measure([sys.executable, __file__, "--peer", "deltas", store])
    theirs = f"{size / 1e6:.1f} MB; history {cost.seconds:.1f} s, {cost.mebibytes:.0f} MiB"
    row("The chat in a DeltaChannel", "", theirs, f"{size / ours.archived:.1f}x smaller")


def chat(stack: ExitStack, server: str, turns: int) -> None:
    half, whole = (Pair(stack, server, "chat", 1, count) for count in (turns // 2, turns))
    sizes(f"Size, chat of {turns} turns", whole)
    growth = (whole.archived / half.archived, whole.stored / half.stored)
    row("Its growth as the turns double", *(f"{factor:.1f}x" for factor in growth), "")
    history = whole.peer("history")
    delta_channel(stack, server, turns, whole)
    with whole.served() as visitor:
        before = peak(visitor.pid)
        seconds, _ = visitor.get("threads/1/")
        faster("Its thread page", seconds, history, f", {peak(visitor.pid) - before:.0f} MiB more")


def fleet(stack: ExitStack, server: str, threads: int) -> None:
    pair = Pair(stack, server, "fleet", threads, 3)
    sizes(f"Size, fleet of {threads:,} threads", pair)
    ingests, listings = [pair.ingest], [pair.peer("list")]
    for _ in range(2):
        ingests.append(measure([SCRIPT, "ingest", pair.store], Installation(stack, server).env))
        listings.append(pair.peer("list"))
    ingest, listing = (sorted(costs, key=lambda c: c.seconds)[1] for costs in (ingests, listings))
    row(
        "Its first ingest",
        *(f"{cost.seconds:.1f} s, {cost.mebibytes:.0f} MiB" for cost in (ingest, listing)),
        f"{ingest.seconds / listing.seconds:.1f}x as long",
    )
    cpu = ingest.cpu_seconds
    row("Its CPU time, in all processes", f"{cpu:.1f} s", "", f"{cpu / listing.seconds:.1f}x")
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
    clear_environment()
    peer(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
