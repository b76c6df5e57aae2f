"""A live action's run, from the worker's side: its job, and what its end means."""

import json
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from timetravel.accounts.permissions import Permission
from timetravel.archive import open_reviews
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.status import refresh_status
from timetravel.archive.store_claims import author_of, require_unclaimed
from timetravel.errors import Conflict
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Task
from timetravel.models import Attempt, Operation, Review, Run, Thread
from timetravel.runner.protocol.jobs import Ending, GivenReply, LiveJob, OperateJob, StandIn
from timetravel.runs import unfinished
from timetravel.runs.finish import Step, note_finished, without_finished
from timetravel.runs.jobs import LiveKind, build_job, job_at
from timetravel.runs.unfinished import Work, WorkProgress, callers_of, last_decision

from .definitions import Action
from .preconditions import MOVED, Position

_ENDED = "A person ended the run."


class LiveActionKind(LiveKind):
    """A retry, edit, rollback or the like, or its preview."""

    @staticmethod
    def permission(run: Run) -> Permission:
        return Permission.DECIDE if run.review_id else Permission.OPERATE

    @staticmethod
    def job_for(run: Run) -> OperateJob:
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
            # A thread that fell quiet while this was queued is no more likely to be running.
            position.require_confirmed(
                action, stalled=True, repeat=operation.confirm_repeat, given=results
            )
        history, heads = position.history, position.standing.heads
        if action in Operation.RUNS_NODES:
            note_finished(run, history)
            live = _answer_again(run, position, results) or job_at(run, history, heads, key)
            return OperateJob(
                replace(live, action="resume"), stand_ins=_stand_ins(position, results)
            )
        save = partial(job_at, run, action="save")
        if action == Action.END:
            return OperateJob(save(history, heads, key), ending=_ending(position, results))
        if action == Action.EDIT:
            return OperateJob(save(history, heads, key, edits=operation.edits))
        assert action in (Action.ROLLBACK, Action.ADOPT), "a new action needs a job of its own"
        live = save(history, heads, heads[0])
        if action == Action.ADOPT:
            if operation.adopted is None or operation.adopted.head != key:
                raise Conflict("The experiment was deleted or continued since it was previewed.")
            history = ArchivedHistory(operation.adopted)
        other = save(history, [key], key)
        unwritten = [write for write in other.writes if write.key != key]
        becomes = replace(other, writes=unwritten, edits=operation.edits)
        return OperateJob(live, becomes, adopts=action == Action.ADOPT)

    @staticmethod
    def proven(run: Run, history: ArchivedHistory) -> str:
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

    @staticmethod
    def release(run: Run, thread: Thread) -> None:
        """Open and close the reviews that were left alone while the run had the thread."""
        if run.status == Run.Status.UNKNOWN or not thread.derived_version:
            return
        refresh_status([ArchivedHistory(thread)])
        if run.started_at:
            _warn_reviewers(thread)


def written_by(run: Run, thread: Thread) -> list[Step]:
    """The run's checkpoints with their summaries, oldest first."""
    later = thread.checkpoint_set.filter(checkpoint_id__gt=run.request["head"])
    found = later.order_by("checkpoint_id").values_list("ns", "checkpoint_id", "summary")
    ours = [(Key(ns, id_), summary) for ns, id_, summary in found if summary.get("run") == run.pk]
    return without_finished(run, ours)


def _answer_again(run: Run, position: Position, results: dict[str, Any]) -> LiveJob | None:
    """The review's last answer, if its node is to run again. A run that died did not store it."""
    review = position.recovering
    question = review and open_reviews.question_of(review, position.history)
    if not (review and question and (decision := last_decision(review))):
        return None
    given = any(work.task is question.task and work.id in results for work in position.work)
    if given and not _has_waiting_calls(position, question.task):
        return None
    return build_job(run.pk, review, position.history, run.graph, answer=decision.answer)


def _warn_reviewers(thread: Thread) -> None:
    """Mark rolled-back steps as tried: they come up for review as if new, but may have paid."""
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


def _stand_ins(position: Position, results: dict[str, Any]) -> list[StandIn]:
    """The results that a person gave for unfinished work, task by task."""
    given = [work for work in position.work if work.id in results]
    found = []
    for (key, path), group in groupby(given, lambda work: (work.key, work.task.path)):
        first, *others = group
        if first.call_id:
            replies = [_given_reply(work, results[work.id]) for work in (first, *others)]
            partial = _has_waiting_calls(position, first.task)
            found.append(
                StandIn(key, path, first.node, first.conversation, replies, partial=partial)
            )
        else:
            said = results[first.id]
            parts = {"goto": said.get("goto", ""), "error": said.get("error", "")}
            found.append(StandIn(key, path, first.node, update=said.get("result") or {}, **parts))
    return found


def _has_waiting_calls(position: Position, task: Task) -> bool:
    """Whether a call of the task has yet to ask. The task then runs even if given results."""
    return any(work.waits and work.task is task for work in position.work)


def _given_reply(work: Work, said: dict[str, Any]) -> GivenReply:
    text = said["error"] if "error" in said else said["result"]
    if work.edited:  # or the model would take it for the result of the call that it made
        arguments = json.dumps(work.args, ensure_ascii=False)
        text = f"A reviewer changed this call to {work.tool} with {arguments}.\n\n{text}"
    return GivenReply(work.call_id, work.tool, text, failed="error" in said)


def _ending(position: Position, results: dict[str, Any]) -> Ending:
    """What each open call is told when a run is ended, so that the model does not repeat it.

    A subgraph's messages end with the run, so the call that started it is told of its calls.
    """
    replies = []
    inner = [
        (key, f"{_named(call['name'], call['args'])}: This call had already been dealt with.")
        for key, call in unfinished.finished_inner_calls(position.history)
    ]
    for work in position.work:
        if work.id in results:
            reply = _given_reply(work, results[work.id])
            fate = reply.text.strip()
        else:
            took_effect = position.took_effect and work.progress != WorkProgress.NOT_STARTED
            certain = bool(took_effect) and _only_one_started(position)
            fate = _fate(work, position)
            reply = GivenReply(work.call_id, work.tool, f"{_ENDED} {fate}", failed=not certain)
        if work.key.ns and work.call_id:
            inner.append((work.key, f"{_named(work.tool, work.args)}: {fate}"))
        elif work.call_id:
            replies.append(reply)
    if len(position.standing.heads) == 1:
        return Ending(replies, f"{_ENDED} This call has no result.")
    return _with_inner_calls(position, replies, inner)


def _with_inner_calls(
    position: Position, replies: list[GivenReply], inner: list[tuple[Key, str]]
) -> Ending:
    """Each caller of a subgraph gets the lines about its own. The rest go in the shared note."""
    note = f"{_ENDED} This call did not finish, but part of its work may have been done."
    told: dict[str, GivenReply] = {}
    shared = [note]
    for key, line in inner:
        match callers_of(position.history, key):
            case [caller]:
                so_far = told[caller["id"]].text if caller["id"] in told else note
                tool, text = caller.get("name", ""), f"{so_far}\n{line}"
                told[caller["id"]] = GivenReply(caller["id"], tool, text, failed=True)
            case []:
                shared.append(line)
            case _:
                shared.append(f"By this call or one beside it, {line}")
    return Ending([*told.values(), *replies], "\n".join(shared))


def _named(tool: str, args: Any) -> str:
    """A subagent's caller never saw its calls, and may have several of one tool to tell apart."""
    return f"{tool} with {json.dumps(args, ensure_ascii=False)}"


def _only_one_started(position: Position) -> bool:
    return len([work for work in position.work if work.progress != WorkProgress.NOT_STARTED]) == 1


def _fate(work: Work, position: Position) -> str:
    if work.progress == WorkProgress.NOT_STARTED:
        return "This call was not made."
    if position.took_effect:
        effect = "took effect" if _only_one_started(position) else "may have taken effect"
        return f"This call {effect}, but its result was lost. Do not repeat it."
    if work.progress == WorkProgress.RAISED:
        return "This call raised an error, and may have done part of its work."
    if position.had_no_effect:
        return "This call was cut off, and had no effect."
    return "This call was cut off, and may have taken effect."
