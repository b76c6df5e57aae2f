"""Turning a run into a job for the child, from what the archive holds."""

from typing import Any

from timetravel.archive import queue
from timetravel.archive.branches import delta_ancestors, turn_metadata
from timetravel.archive.catalog import Catalog
from timetravel.archive.claims import require_unclaimed
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Conflict
from timetravel.graphs.jobs import DecideJob, Pause
from timetravel.models import Decision, Review, Run

from .graph_setup import GraphSetup
from .siblings import note_finished


def job_for_run(run: Run) -> DecideJob:
    """Raises Conflict if the thread is no longer as the person saw it."""
    review = Review.objects.select_related("thread__source").get(pk=run.review_id or 0)
    history, decision = ArchivedHistory(review.thread), run.decision
    for row in filter(None, (run, decision)):
        row.require_readable()
    request = run.request if decision is None else _request_of(decision)
    job = build_job(run.pk, review, history, run.graph, **request)
    if decision is None:
        return job
    if decision.checkpoint_id != review.checkpoint_id:
        raise Conflict("The state was edited after this decision was made. Review it again.")
    require_unclaimed(history, confirmed_at=run.created_at if run.request["repeat"] else None)
    # Resuming also retries every failed task, with any answer that it was given.
    if decision.action == Decision.Action.RESUME and not run.request["repeat"]:
        if history.standing.failures:
            raise Conflict("A node of this step has failed since this decision. Review it again.")
        if nodes := queue.in_progress(review, history):
            raise Conflict(f"The application may be running {', '.join(nodes)} right now.")
    note_finished(run, history)
    return job


def _request_of(decision: Decision) -> dict[str, Any]:
    names = ("action", "answer", "edits", "argument_edits")
    return {name: getattr(decision, name) for name in names}


def build_job(
    run_id: int, review: Review, history: ArchivedHistory, graph: str = "", **request: Any
) -> DecideJob:
    """The set-up that applies is that of `graph`: by default, the one that wrote the thread."""
    if not queue.is_pending(review, history):
        why = Review.Closure(queue.why_closed(review, history)).label
        raise Conflict(f"The thread has moved on since this was reviewed. {why}.")
    heads = history.standing.heads
    keys = [*heads, *(key for head in heads for key in delta_ancestors(history, head))]
    source = review.thread.source
    graph = graph or str(Catalog().match(review.thread).graph or "")
    return DecideJob(
        run_id=run_id,
        thread_id=review.thread.thread_id,
        pause=_pause(review, history),
        heads=dict(heads),
        checkpoints=[row for key in keys if (row := history.row(key))],
        writes=[write for key in keys for write in history.writes(key)],
        metadata=turn_metadata(history, heads[0]),
        interrupt_before=source.interrupt_before,
        interrupt_after=source.interrupt_after,
        context_defaults=GraphSetup.named(graph).context_defaults,
        **request,
    )


def _pause(review: Review, history: ArchivedHistory) -> Pause:
    question = queue.question_of(review, history)
    if question is None:
        return Pause("breakpoint", review.ns, review.checkpoint_id, review.node)
    return Pause(
        "interrupt",
        review.ns,
        review.checkpoint_id,
        review.node,
        task_id=question.task.id or "",
        task_path=question.task.path,
        interrupt_id=question.interrupt.id or "",
        number=question.number,
        digest=question.interrupt.digest,
        crashed=question.crashed,
    )
