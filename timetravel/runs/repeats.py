"""Which nodes a run itself ran, and whether somebody who took no store claim ran them too.

An application that answers by interrupt ID leaves no trace until its node ends. Then it saves a
second child of the checkpoint that the run started from.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from django.db import transaction

from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.archive.status import lock_thread
from timetravel.audit.events import SYSTEM, Event
from timetravel.audit.log import record
from timetravel.formats.rows import Key
from timetravel.models import Run, Thread

from .live_actions.preconditions import runs_nodes

Step = tuple[Key, dict[str, Any]]  # a checkpoint, with its summary


def repeated_nodes(run: Run, steps: Steps) -> list[str]:
    """The nodes that somebody else ran from a checkpoint that this run went on from."""
    ours = [step for step in steps.values() if step.summary.get("run") == run.pk]
    parents = {step.parent for step in ours if step.parent_id and step.origin != "fork"}
    rivals = [
        step
        for step in steps.values()
        if step.parent in parents and step.origin == "loop" and step.summary.get("run") != run.pk
    ]
    return sorted({node for step in rivals for node in step.summary.get("nodes") or ["A node"]})


def repeat_warning(run: Run, nodes: list[str]) -> str:
    names = ", ".join(nodes) or (run.review.node if run.review else "The step")
    if runs_nodes(run):
        return (
            f"{names} ran twice: the application resumed the same step without taking a claim. "
            "Check whether its effect happened twice."
        )
    return f"{names} ran all the same: the application resumed the step without taking a claim."


def with_any_repeat(run: Run, result: dict[str, Any]) -> dict[str, Any]:
    """A result for a run that is ending. Its `ran_twice` is True if the run itself saw a repeat."""
    nodes = repeated_nodes(run, Steps(run.thread))
    if not (nodes or result.get("ran_twice")):
        return result
    return _with_repeat(result, repeat_warning(run, nodes))


def _with_repeat(result: dict[str, Any], warning: str) -> dict[str, Any]:
    return result | {"ran_twice": warning, "warnings": [warning, *result.get("warnings", ())]}


def notice_repeats(thread: Thread, steps: Steps) -> list[Run]:
    """Mark the runs whose step was repeated after they had ended, and return them."""
    marked = []
    for run in thread.runs.filter(live=True, started_at__isnull=False, finished_at__isnull=False):
        nodes = [] if "ran_twice" in run.result else repeated_nodes(run, steps)
        if nodes and _mark(run, repeat_warning(run, nodes)):
            marked.append(run)
    return marked


@transaction.atomic
def _mark(run: Run, warning: str) -> bool:
    thread = lock_thread(run.thread_id)
    run.refresh_from_db()
    if "ran_twice" in run.result:
        return False
    run.result = _with_repeat(run.result, warning)
    run.save(update_fields=["result"])
    subject: dict[str, Any] = {"thread": thread, "review": run.review, "run": run}
    record(Event.RUN_REPEATED, actor=SYSTEM, details={"warning": warning}, **subject)
    return True


def note_finished(run: Run, history: ArchivedHistory) -> None:
    """Keep the parallel tasks that had finished before the run. Later, the store cannot tell."""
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
