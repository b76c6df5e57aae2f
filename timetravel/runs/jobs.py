"""Turning a run into a job for the child, from what the archive holds."""

import json
from itertools import groupby
from typing import Any

from timetravel.archive import open_reviews
from timetravel.archive.branches import delta_ancestors, turn_metadata
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.store_claims import require_unclaimed
from timetravel.errors import Conflict
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Task
from timetravel.models import Decision, Review, Run
from timetravel.runner.protocol.jobs import Ending, GivenReply, LiveJob, Pause, StandIn
from timetravel.runs.graphs.setup import GraphSetup
from timetravel.runs.live_actions.preconditions import Position

from .repeats import note_finished
from .unfinished import Work, WorkProgress, callers_of, finished_inner_calls


def job_for_run(run: Run) -> LiveJob:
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
        if nodes := open_reviews.in_progress(review, history):
            raise Conflict(f"The application may be running {', '.join(nodes)} right now.")
    note_finished(run, history)
    return job


def _request_of(decision: Decision) -> dict[str, Any]:
    names = ("action", "answer", "edits", "argument_edits")
    return {name: getattr(decision, name) for name in names}


def build_job(
    run_id: int, review: Review, history: ArchivedHistory, graph: str = "", **request: Any
) -> LiveJob:
    """The set-up that applies is that of `graph`: by default, the one that wrote the thread."""
    if not open_reviews.is_pending(review, history):
        why = Review.Closure(open_reviews.why_closed(review, history)).label
        raise Conflict(f"The thread has moved on since this was reviewed. {why}.")
    heads = history.standing.heads
    keys = [*heads, *(key for head in heads for key in delta_ancestors(history, head))]
    source = review.thread.source
    graph = graph or str(Catalog().match(review.thread).graph or "")
    return LiveJob(
        run_id=run_id,
        thread_id=review.thread.thread_id,
        at=_pause(review, history),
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
    question = open_reviews.question_of(review, history)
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


# MERGED: What a person gave for unfinished work, as the stand-ins or the ending of a job.

_ENDED = "A person ended the run."


def stand_ins(position: Position, results: dict[str, Any]) -> list[StandIn]:
    given = [work for work in position.work if work.id in results]
    found = []
    for (key, path), group in groupby(given, lambda work: (work.key, work.task.path)):
        first, *others = group
        if first.call_id:
            replies = [_given_reply(work, results[work.id]) for work in (first, *others)]
            partial = has_waiting_calls(position, first.task)
            found.append(
                StandIn(key, path, first.node, first.conversation, replies, partial=partial)
            )
        else:
            said = results[first.id]
            parts = {"goto": said.get("goto", ""), "error": said.get("error", "")}
            found.append(StandIn(key, path, first.node, update=said.get("result") or {}, **parts))
    return found


def has_waiting_calls(position: Position, task: Task) -> bool:
    """Such a task runs even when it is given results, so that its other calls can ask."""
    return any(work.waits and work.task is task for work in position.work)


def _given_reply(work: Work, said: dict[str, Any]) -> GivenReply:
    text = said["error"] if "error" in said else said["result"]
    if work.edited:  # or the model would take it for the result of the call that it made
        arguments = json.dumps(work.args, ensure_ascii=False)
        text = f"A reviewer changed this call to {work.tool} with {arguments}.\n\n{text}"
    return GivenReply(work.call_id, work.tool, text, failed="error" in said)


def ending(position: Position, results: dict[str, Any]) -> Ending:
    """Each open call is told what is known of it, so that the model does not make it again.

    A subgraph's messages end with the run, so the call that started it is told of its calls.
    """
    replies = []
    inner = [
        (key, f"{_named(call['name'], call['args'])}: This call had already been dealt with.")
        for key, call in finished_inner_calls(position.history)
    ]
    for work in position.work:
        if work.id in results:
            reply = _given_reply(work, results[work.id])
        else:
            took_effect = position.took_effect and work.progress != WorkProgress.NOT_STARTED
            certain = bool(took_effect) and _only_one_started(position)
            text = f"{_ENDED} {_fate(work, position)}"
            reply = GivenReply(work.call_id, work.tool, text, failed=not certain)
        if work.key.ns and work.call_id:
            fate = reply.text.removeprefix(_ENDED).strip()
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
                text = f"{so_far}\n{line}"
                told[caller["id"]] = GivenReply(
                    caller["id"], caller.get("name", ""), text, failed=True
                )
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
