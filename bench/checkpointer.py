"""The cost of one chat turn on timetravel.Checkpointer, against the official saver.

python bench/checkpointer.py [--postgres SERVER_URL]
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack

import stores
import workload

import timetravel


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
        ours = stack.enter_context(timetravel.Checkpointer())
        for shape, threads, turns in (("fleet", 30, 3), ("chat", 1, 100)):
            costs = []
            for saver in (official, ours):
                began = time.perf_counter()
                workload.run(workload.build(saver), shape, threads, turns)
                costs.append((time.perf_counter() - began) / (threads * turns) * 1000)
            ratio = costs[1] / costs[0]
            print(f"{turns} turns: {costs[1]:.0f} ms against {costs[0]:.0f} ms, {ratio:.1f}x")


if __name__ == "__main__":
    main()
