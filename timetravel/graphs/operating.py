"""Acting on a live thread where no review is decided. It takes the same care as a decision."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from .deciding import Procedure, decide, preview
from .jobs import DecideJob, Gate, Outcome
from .loading import Graph, LoadedGraph
from .notes import notes_on
from .operation_jobs import OperateJob
from .pauses import MOVED, find_head, find_pause
from .recovery import StandIns, rehearse_ending
from .rehearsing import Plan, rehearse_at
from .replacing import rehearse_replacement
from .savers import OpenSaver
from .scratch import serializer_for

# The checks are shared with decisions, whose advice is for a reviewer.
_ADVICE = {
    MOVED: "The thread has moved on since it was previewed: look at it again.",
    "decide without edits": "roll back to an earlier step, and edit the state there",
    "Edit it at a later pause": "Roll back to this step with the edit instead",
    "the decision had no effect": "this had no effect",
    "did not pass the breakpoint, and no node ran": "ended, though no node ran",
    "the pause still stands": "the thread is as it was",
    "Do not decide again": "Do not try again",
}


async def rehearse_operation(loaded: LoadedGraph, job: OperateJob) -> Outcome:
    stand_ins = StandIns(job.stand_ins, job.live.run_id)
    return _reported(await preview(loaded, job.live, _procedure(job, stand_ins)))


async def operate(
    loaded: LoadedGraph, job: OperateJob, open_saver: OpenSaver, gate: Gate
) -> Outcome:
    stand_ins = StandIns(job.stand_ins, job.live.run_id)
    with stand_ins.in_place() if job.stand_ins else nullcontext():
        outcome = await decide(loaded, job.live, open_saver, gate, _procedure(job, stand_ins))
    if outcome.status != "refused":
        unused = [f"The result for {given.node} was not used." for given in stand_ins.unused]
        outcome = replace(outcome, warnings=(*outcome.warnings, *unused))
    return _reported(outcome)


def _procedure(job: OperateJob, stand_ins: StandIns) -> Procedure:
    if job.ending:
        return Procedure(partial(rehearse_ending, ending=job.ending), _notes)
    if job.becomes is None:
        return Procedure(partial(_rehearse_in_place, stand_ins=stand_ins), _notes)
    return Procedure(partial(rehearse_replacement, becomes=job.becomes, adopts=job.adopts), _notes)


async def _rehearse_in_place(graph: Graph, job: DecideJob, *, stand_ins: StandIns) -> Plan:
    """A job names a question when it tries again with the answer that a review was given."""
    paused = find_pause(job) if job.pause.kind == "interrupt" else find_head(job)
    plan = await rehearse_at(graph, serializer_for(graph, job), paused)
    if stand_ins.unused:
        await stand_ins.check(graph, plan)
    return plan


def _notes(plan: Plan) -> list[str]:
    return notes_on(plan) if plan.edited else []


def _reported(outcome: Outcome) -> Outcome:
    """Edited values stay out of the run's result: they may hold what was masked in the form."""
    return replace(
        outcome,
        error=_reworded(outcome.error),
        warnings=tuple(map(_reworded, outcome.warnings)),
        rehearsal=outcome.rehearsal and replace(outcome.rehearsal, edited={}),
    )


def _reworded(text: str) -> str:
    for said, meant in _ADVICE.items():
        text = text.replace(said, meant)
    return text
