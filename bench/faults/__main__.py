"""`make faults`. Exits with 1 if a promise was broken."""

import argparse
import logging
import os
import shutil
import signal
import sys
import tempfile
from functools import partial

from .cluster import Cluster
from .servers import Broken, has_small_disks, postgres_tools
from .trial import run_trial


def main() -> None:
    parser = argparse.ArgumentParser(prog="make faults ARGS=", description=__doc__)
    for name, default, meaning in (
        ("seed", 1, "for the payments, and for the faults' order and victims"),
        ("decisions", 500, "the least number of threads to decide"),
        ("rounds", 2, "how often each fault strikes"),
        ("lease", 3, "in seconds"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    options = parser.parse_args()
    if not (postgres_tools() and shutil.which("redis-server")):
        sys.exit("The fault run needs Postgres's initdb and redis-server to be installed.")
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
    os.environ["LANGCHAIN_TRACING_V2"] = "false"
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # the application meets the faults too
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Cluster(options.lease, slots=2) as cluster:
        result = run_trial(
            cluster,
            seed=options.seed,
            decisions=options.decisions,
            rounds=options.rounds,
            gap=6,
            say=partial(print, file=sys.stderr),
        )
        if result.problems:
            kept = tempfile.mkdtemp(prefix="timetravel-faults-")
            for log in cluster.folder.glob("*.log"):
                shutil.copy(log, kept)
            result.problems.append(f"The logs are in {kept}.")
    for name, value in (*sorted(result.faults.items()), *result.figures.items()):
        print(f"{name:50} {value}")
    if not has_small_disks():
        print("No disk was filled: this machine allows no user and mount namespaces (unshare).")
    sys.exit("\n".join(result.problems) or print("Every promise held."))


try:
    main()
except Broken as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(130)
