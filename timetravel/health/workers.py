"""With a broker: whether every kind of work has a worker."""

from collections.abc import Iterable, Iterator, Sequence

from timetravel.executor.presence import Process

# What stops while a queue has none.
QUEUES = {
    "runs": "decisions are not carried out",
    "ingest": "attached stores are not synced",
    "chores": "deadlines, notifications and health figures stand still",
}


def workers_by_queue(processes: Sequence[Process]) -> dict[str, int]:
    """Empty where one `serve` does everything."""
    alive = [process for process in processes if process.alive]
    return {name: sum(name in p.queues for p in alive) for name in QUEUES} if processes else {}


def worker_problems(
    processes: Sequence[Process], graphs: Iterable[str], queues: Iterable[str] = QUEUES
) -> Iterator[str]:
    """Why work for these queues and graphs is waiting. Nothing, where one `serve` does it all."""
    if not (alive := [process for process in processes if process.alive]):
        return
    counts = workers_by_queue(alive)
    for queue in queues:
        if not counts[queue]:
            yield f"No worker serves the queue {queue}, so {QUEUES[queue]}."
    if counts["runs"]:
        for graph in sorted(set(graphs).difference(*(process.loaded for process in alive))):
            yield f"No worker has loaded the graph {graph}, so its runs wait."
