"""Telling the nodes that a run ran from the parallel ones that had finished before it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.formats.rows import Key
from timetravel.models import Run

Step = tuple[Key, dict[str, Any]]  # a checkpoint, with its summary


def note_finished(run: Run, history: ArchivedHistory) -> None:
    """Before it starts: afterwards, the store cannot tell which of a step's tasks it did."""
    finished = {
        head.ns: [task.name for task in history.tasks(head) if task.scheduled and task.finished]
        for head in history.standing.heads
    }
    if any(finished.values()):
        run.request |= {"finished": finished}
        Run.objects.filter(pk=run.pk).update(request=run.request)


def without_finished(run: Run, steps: Iterable[Step]) -> list[Step]:
    """The run's checkpoints, oldest first, each naming only the nodes that the run itself ran."""
    finished, own = dict(run.request.get("finished", {})), []
    for key, summary in steps:
        if nodes := Counter[str](summary.get("nodes", ())):
            nodes -= Counter(finished.pop(key.ns, ()))
        own.append((key, summary | {"nodes": list(nodes.elements())}))
    return own
