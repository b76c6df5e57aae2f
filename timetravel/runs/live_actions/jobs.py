"""A live action's run, from the worker's side: its job, and what its end means."""

from dataclasses import replace
from typing import Any

from timetravel.archive import open_reviews
from timetravel.archive.branches import delta_ancestors, turn_metadata
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.status import refresh_status
from timetravel.archive.store_claims import author_of, require_unclaimed
from timetravel.errors import Conflict
from timetravel.formats.rows import Key
from timetravel.models import Attempt, Review, Run, Thread
from timetravel.models.live_actions import Operation
from timetravel.runner.protocol.jobs import LiveJob, OperateJob
from timetravel.runs.graphs.setup import GraphSetup
from timetravel.runs.jobs import build_job, ending, has_waiting_calls, stand_ins
from timetravel.runs.repeats import Step, note_finished, without_finished
from timetravel.runs.unfinished import last_decision

from .preconditions import MOVED, Position

Action = Operation.Action


def operation_job(run: Run) -> OperateJob:
    """Raises Conflict if the thread is no longer as it was previewed."""
    operation = Operation.objects.select_related("thread__source", "adopted").get(run=run)
    operation.require_readable()
    review = Review.objects.filter(pk=run.review_id or 0).first()
    position = Position(operation.thread, recovering=review)
    action, key, results = operation.action, operation.key, operation.results
    if position.seen != operation.seen:
        raise Conflict(MOVED)
    position.require_possible(action, key)
    if run.live:
        confirmed_at = run.created_at if operation.confirm_repeat else None
        require_unclaimed(position.history, confirmed_at=confirmed_at)
        # A thread that fell quiet while this waited in the queue is no more likely to be running.
        position.require_confirmed(
            action, stalled=True, repeat=operation.confirm_repeat, given=results
        )
    history, heads = position.history, position.standing.heads
    if action in Operation.RUNS_NODES:
        note_finished(run, history)
        live = _answer_again(run, position, results) or job_at(run, history, heads, key)
        return OperateJob(replace(live, action="resume"), stand_ins=stand_ins(position, results))
    if action == Action.END:
        return OperateJob(job_at(run, history, heads, key), ending=ending(position, results))
    if action == Action.EDIT:
        return OperateJob(replace(job_at(run, history, heads, key), edits=operation.edits))
    live = job_at(run, history, heads, heads[0])
    if action == Action.ADOPT:
        if operation.adopted is None or operation.adopted.head != key:
            raise Conflict("The experiment was deleted or continued since it was previewed.")
        history = ArchivedHistory(operation.adopted)
    other = job_at(run, history, [key], key)
    unwritten = [write for write in other.writes if write.key != key]
    becomes = replace(other, writes=unwritten, edits=operation.edits)
    return OperateJob(live, becomes, adopts=action == Action.ADOPT)


def _answer_again(run: Run, position: Position, results: dict[str, Any]) -> LiveJob | None:
    """The review's last answer, if its node is to run again. A run that died did not store it."""
    review = position.recovering
    question = review and open_reviews.question_of(review, position.history)
    if not (review and question and (decision := last_decision(review))):
        return None
    given = any(work.task is question.task and work.id in results for work in position.work)
    if given and not has_waiting_calls(position, question.task):
        return None
    return build_job(run.pk, review, position.history, run.graph, answer=decision.answer)


def job_at(run: Run, history: ArchivedHistory, heads: list[Key], at: Key) -> LiveJob:
    keys = [*heads, *(key for head in heads for key in delta_ancestors(history, head))]
    source = run.thread.source
    return LiveJob(
        run_id=run.pk,
        thread_id=run.thread.thread_id,
        at=at,
        heads=dict(heads),
        checkpoints=[row for key in keys if (row := history.row(key))],
        writes=[write for key in keys for write in history.writes(key)],
        metadata=turn_metadata(history, heads[0]),
        action="save",
        interrupt_before=source.interrupt_before,
        interrupt_after=source.interrupt_after,
        context_defaults=GraphSetup.named(run.graph).context_defaults,
    )


def release(run: Run, thread: Thread) -> None:
    """Open and close the reviews that were left alone while the run held the thread."""
    if run.status == Run.Status.UNKNOWN or not thread.derived_version:
        return
    refresh_status([ArchivedHistory(thread)])
    if run.started_at:
        _warn_reviewers(thread)


def _warn_reviewers(thread: Thread) -> None:
    """A step that was rolled back comes up for review as if new, though it may have paid."""
    turn = thread.checkpoint_set.filter(ns="", origin="input").order_by("checkpoint_id").last()
    done = thread.operations.filter(action=Action.ROLLBACK, run__started_at__isnull=False)
    if turn and turn.time:
        done = done.filter(run__started_at__gt=turn.time)
    started = {node for nodes in done.values_list("nodes", flat=True) for node in nodes}
    if not started:
        return
    history = ArchivedHistory(thread)
    for review in thread.reviews.filter(status=Review.Status.OPEN):
        if started.intersection(history.next_nodes(review.key)):
            Attempt.objects.get_or_create(digest=Attempt.digest_of(review))


def proven(run: Run, history: ArchivedHistory) -> str:
    """An unchanged store proves nothing where a node ran: it may have paid before the save."""
    standing = history.standing
    if run.operation.action not in Operation.RUNS_NODES:
        written = written_by(run, history.thread)
        return Run.Status.SUCCEEDED if written else Run.Status.FAILED
    heads = filter(None, map(history.outline, standing.heads))
    advanced = any(author_of(head) == run.pk for head in heads)
    if not advanced or standing.busy or standing.unapplied or standing.problem:
        return Run.Status.UNKNOWN
    retried = {Key(*place) for place in run.request["failed_at"]}
    if any(key in retried for key, _ in standing.failures):
        return Run.Status.UNKNOWN  # the error may be the old one, with the node still running
    return Run.Status.FAILED if standing.failures else Run.Status.SUCCEEDED


def written_by(run: Run, thread: Thread) -> list[Step]:
    """The run's checkpoints with their summaries, oldest first."""
    later = thread.checkpoint_set.filter(checkpoint_id__gt=run.request["head"])
    found = later.order_by("checkpoint_id").values_list("ns", "checkpoint_id", "summary")
    ours = [(Key(ns, id_), summary) for ns, id_, summary in found if summary.get("run") == run.pk]
    return without_finished(run, ours)
