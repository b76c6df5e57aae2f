"""With a broker: whether every kind of work has a worker."""

from collections.abc import Sequence

from timetravel.executor.presence import Process

# What stops while a queue has none.
QUEUES = {
    "runs": "decisions are not carried out",
    "ingest": "attached stores are not synced",
    "chores": "deadlines, notifications and this page's counts stand still",
}


def workers_by_queue(processes: Sequence[Process]) -> dict[str, int]:
    """Empty where one `serve` does everything."""
    alive = [process for process in processes if process.alive]
    return {name: sum(name in p.queues for p in alive) for name in QUEUES} if processes else {}
