"""The cost of one chat turn on timetravel.Checkpointer, against the official saver.

python bench/checkpointer.py [--postgres SERVER_URL]
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from itertools import count, cycle
from typing import Any

import stores
import workload
from harness import clear_environment

import timetravel

ROUNDS = 5


class InTurns:
    """One graph on several savers, as when each turn reaches another process."""

    def __init__(self, *savers: Any, durability: str | None = None) -> None:
        self._graphs, self._durability = cycle(map(workload.build, savers)), durability

    def invoke(self, *arguments: Any) -> Any:
        return next(self._graphs).invoke(*arguments, durability=self._durability)


def milliseconds(graph: InTurns, threads: int, turns: int, seed: int) -> float:
    began = time.perf_counter()
    workload.run(graph, "fleet" if threads > 1 else "chat", threads, turns, seed)
    return (time.perf_counter() - began) / (threads * turns) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="SERVER_URL", help="default: SQLite for both")
    server = parser.parse_args().postgres
    with ExitStack() as stack:
        folder = os.environ["TIMETRAVEL_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        store = stack.enter_context(stores.database(server)) if server else f"{folder}/store.sqlite"
        archive = stack.enter_context(stores.database(server)) if server else ""
        os.environ["TIMETRAVEL_DATABASE_URL"] = archive
        official = stack.enter_context(workload.open_saver(store))
        ours, other = (stack.enter_context(timetravel.Checkpointer()) for _ in range(2))
        graphs = [InTurns(official), InTurns(ours), InTurns(ours, other)]
        graphs += [InTurns(saver, durability="sync") for saver in (official, ours)]
        for threads, turns in ((30, 3), (1, 100)):
            seeds = count()
            rounds = [
                [milliseconds(graph, threads, turns, next(seeds)) for graph in graphs]
                for _ in range(ROUNDS)
            ]
            costs = list(map(statistics.median, zip(*rounds, strict=True)))
            for how, cost, theirs in (
                ("", costs[1], costs[0]),
                (", on two savers in turn", costs[2], costs[0]),
                (", with sync durability", costs[4], costs[3]),
            ):
                times = f"{cost:.1f} ms against {theirs:.1f} ms"
                print(f"{turns} turns{how}: {times}, {cost / theirs:.2f}x")


if __name__ == "__main__":
    clear_environment()
    main()
