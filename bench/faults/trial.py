"""One run of faults, and the promises that are checked after it."""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from .cluster import WORKERS, Cluster
from .injuries import Injuries
from .load import Case, Load
from .servers import Broken, wait_for

RUNS = "SELECT id, status FROM timetravel_run WHERE decision_id IS NOT NULL"
ENTRIES = "SELECT run_key, event, count(*) FROM timetravel_auditentry GROUP BY 1, 2"
STORED = "SELECT thread_id, checkpoint_id FROM checkpoints"
ARCHIVED = """
SELECT t.thread_id, c.checkpoint_id FROM timetravel_checkpoint c
JOIN timetravel_thread t ON t.id = c.thread_id JOIN timetravel_source s ON s.id = t.source_id
WHERE s.name = 'bank' AND NOT c.gone
"""
STANDINGS = "SELECT thread_id, standing FROM timetravel_thread"
CONNECTIONS = """
SELECT array_agg(n ORDER BY role) FROM (
    SELECT application_name AS role, count(*) AS n FROM pg_stat_activity
    WHERE application_name ~ '^timetravel ' GROUP BY 1
) AS processes
"""
DEAF = """
SELECT name FROM timetravel_lease
WHERE until > now() AND details::jsonb ->> 'hears_broker' = 'false'
"""
DECIDED = """
SELECT t.thread_id, extract(epoch FROM min(r.created_at))::float FROM timetravel_run r
JOIN timetravel_thread t ON t.id = r.thread_id WHERE decision_id IS NOT NULL GROUP BY 1
"""


@dataclass
class Result:
    faults: Counter[str] = field(default_factory=Counter)
    figures: dict[str, object] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def run_trial(
    cluster: Cluster,
    *,
    seed: int,
    decisions: int,
    rounds: int,
    gap: int,
    reviewers: int = 6,
    leave_out: Collection[str] = (),
    say: Callable[[str], None] = lambda line: None,
) -> Result:
    """Each round has every fault once, in a seeded order, with `gap` decisions between two."""
    chance, result, began = random.Random(seed), Result(), time.monotonic()
    load = Load(cluster, seed, reviewers)
    injuries = Injuries(cluster, load, chance)
    faults = [fault for fault in injuries.all().items() if fault[0] not in leave_out]
    load.start()
    try:
        for _ in range(rounds):
            for name, strike in chance.sample(faults, len(faults)):
                injuries.progress(gap)
                say(f"{time.monotonic() - began:5.0f} s {load.decided:5} decided: {name}")
                strike()
                result.faults[name] += 1
        while load.decided < decisions:
            injuries.progress()
        result.figures["connections of web and workers"] = cluster.archive.query(CONNECTIONS)[0][0]
    except Broken as error:
        result.problems.append(str(error))
    finally:
        load.finish()
    result.figures["seconds"] = round(time.monotonic() - began)
    result.problems += [problem for problem in load.problems if problem not in result.problems]
    result.problems += broken_promises(cluster, load.cases)
    result.figures |= _figures(cluster, load.cases)
    return result


def broken_promises(cluster: Cluster, cases: list[Case]) -> Iterator[str]:
    """Judged from the ledger and the databases themselves, and not by what the API said."""
    payments, query = cluster.payments(), cluster.archive.query
    for thread_id, times in Counter(thread_id for thread_id, _ in payments).items():
        if times > 1:
            yield f"{thread_id} was paid {times} times."
    paid = dict(payments)
    for case in cases:
        if paid.get(case.thread_id) != case.owed:
            yield f"{case.thread_id} was owed {case.owed}, and paid {paid.get(case.thread_id)}."

    runs = dict(query(RUNS))
    entries = {(run, event): count for run, event, count in query(ENTRIES)}
    for run in (run for case in cases for run in case.runs):
        if runs.get(run) in (None, "queued", "running", "unknown"):
            yield f"Run {run} was accepted, and is {runs.get(run, 'lost')}."
        counts = [entries.get((run, name), 0) for name in ("review.decided", "run.ended")]
        if counts != [1, 1] or entries.get((run, "run.started"), 0) > 1:
            yield f"Run {run} is not on the audit trail exactly once."

    def behind() -> set[object]:
        standings = dict(query(STANDINGS))
        late = {case.thread_id for case in cases if case.ending == "succeeded"}
        late = {thread_id for thread_id in late if standings.get(thread_id) != "done"}
        return late | set(cluster.store.query(STORED)) ^ set(query(ARCHIVED))

    try:
        wait_for(lambda: not behind(), "sync", timeout=60)
    except Broken:
        yield f"The archive differs from the store at {list(behind())[:5]}."
    try:
        wait_for(lambda: not query(DEAF), "the workers to hear the broker again")
    except Broken as error:
        yield str(error)
    for name in ("web", *WORKERS):
        if cluster.processes[name].poll() is not None:
            yield f"{name} ended by itself."
    if (verified := cluster.run("audit", "verify")).returncode:
        yield f"The audit chain does not verify: {verified.stdout}{verified.stderr}"


def _delays(cluster: Cluster) -> list[float]:
    """From each paid thread's first decision until the paying node's own first line ran."""
    decided, noted = dict(cluster.archive.query(DECIDED)), cluster.folder / "ledger.starts"
    lines = noted.read_text().splitlines() if noted.exists() else []
    starts = dict(map(str.split, reversed(lines)))
    ours = starts.keys() & decided.keys()  # the second archive decides some alone
    return sorted(float(starts[name]) - decided[name] for name in ours) or [0]


def _figures(cluster: Cluster, cases: list[Case]) -> dict[str, object]:
    runs = dict(cluster.archive.query(RUNS))
    accepted = [run for case in cases for run in case.runs]
    delays = _delays(cluster)
    middle, slowest = (delays[int(len(delays) * share)] for share in (0.5, 0.99))
    return {
        "threads decided": len(cases),
        "decisions accepted": len(accepted),
        "payments": len(cluster.payments()),
        "runs that were unknown, and settled": sum(case.unknown for case in cases),
        "runs, by last status": dict(Counter(runs.get(run) for run in accepted)),
        "threads, by their last run": dict(Counter(case.ending for case in cases)),
        "decision to its node, median and p99": f"{middle:.2f} s, {slowest:.2f} s",
        "audit entries": cluster.archive.query("SELECT count(*) FROM timetravel_auditentry")[0][0],
    }
