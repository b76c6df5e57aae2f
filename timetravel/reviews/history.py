"""Everything that was tried at one review, in order, and what each run left unfinished."""

import datetime as dt
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from timetravel.models import Approval, Decision, Review, Run
from timetravel.models.live_actions import Operation
from timetravel.runs.unfinished import WorkProgress


class WorkOutcome(StrEnum):
    """What one run did with a tool call or a node."""

    EXECUTED = "executed"
    REPORTED_ERROR = "reported_error"
    RAISED = "raised"
    CUT_OFF = "cut_off"
    TOOK_EFFECT = "took_effect"
    NO_EFFECT = "no_effect"
    BY_HAND = "by_hand"
    NOT_RUN = "not_run"
    UNKNOWN = "unknown"

    @property
    def words(self) -> str:
        return WORDS[self]


WORDS: dict[str, str] = {
    WorkOutcome.EXECUTED: "ran",
    WorkOutcome.REPORTED_ERROR: "reported an error",
    WorkOutcome.RAISED: "raised an error",
    WorkOutcome.CUT_OFF: "was cut off, and may have taken effect",
    WorkOutcome.TOOK_EFFECT: "was cut off, and the run was found to have taken effect",
    WorkOutcome.NO_EFFECT: "was cut off, and was found to have had no effect",
    WorkOutcome.BY_HAND: "was given its result by hand",
    WorkOutcome.NOT_RUN: "did not run",
    WorkOutcome.UNKNOWN: "left no result",
}
_RECOVERIES = {"retry": "tried again", "continue": "ran what was unfinished"}


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    at: dt.datetime
    reason: str


@dataclass(frozen=True, slots=True)
class Unfinished:
    name: str
    outcome: WorkOutcome
    id: str = field(repr=False)
    call_id: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """A first approval, or a decision or live action with its run. `did` reads on from the name.

    `results` has the `name`, and the `result` or `error`, of each thing that was given by hand.
    """

    did: str
    by: Signature
    answer: Any = None
    edits: dict[str, Any] = field(default_factory=dict)
    results: list[dict[str, Any]] = field(default_factory=list)
    voided: bool = False
    run: int | None = None
    status: str = ""
    error: str = ""
    unfinished: list[Unfinished] = field(default_factory=list)
    settled_by: Signature | None = None
    took_effect: bool | None = None

    @property
    def status_words(self) -> str:
        return self.status.replace("_", " ")


def runs_of(review: Review) -> list[Run]:
    """Its decisions and recoveries, and what operators did while it was stuck, oldest first."""
    runs = review.thread.runs.filter(live=True).select_related("decision", "operation")
    own = list(runs.filter(review=review))
    later = runs.filter(review=None, pk__gt=min(run.pk for run in own)) if own else []
    operated = [run for run in later if review.pk in run.request.get("stuck", ())]
    return sorted([*own, *operated], key=lambda run: run.pk)


def unfinished_by(run: Run) -> list[Unfinished]:
    found = []
    for left in run.request.get("unfinished", ()):
        if left["progress"] == WorkProgress.NOT_STARTED:
            outcome = WorkOutcome.NOT_RUN
        elif run.was_settled:
            outcome = (
                WorkOutcome.TOOK_EFFECT if run.result["took_effect"] else WorkOutcome.NO_EFFECT
            )
        else:
            outcome = WorkOutcome(left["progress"])
        found.append(Unfinished(left["name"], outcome, left["id"], left["call"]))
    return found


def history_of(review: Review) -> list[HistoryEntry]:
    entries = [_approval_entry(approval, review) for approval in review.approvals.all()]
    entries += [_run_entry(run, review) for run in runs_of(review)]
    return sorted(entries, key=lambda entry: entry.by.at)


def _approval_entry(approval: Approval, review: Review) -> HistoryEntry:
    """An approval's entry. Unless seconded, it is void once its review is edited or has ended."""
    used = bool(approval.decision_id or approval.operation_id)
    waits = review.status in Review.IN_QUEUE and approval.checkpoint_id == review.checkpoint_id
    did = "gave a first approval to go on" if approval.recovery else "gave a first approval"
    return HistoryEntry(
        did,
        Signature(approval.actor_name, approval.created_at, approval.reason),
        answer=approval.answer,
        edits=approval.edits | approval.argument_edits,
        results=list(approval.recovery.get("results", {}).values()),
        voided=not used and (approval.voided or not waits),
    )


def _run_entry(run: Run, review: Review) -> HistoryEntry:
    asked: Decision | Operation = run.decision or run.operation
    parts: dict[str, Any]
    if isinstance(asked, Decision):
        did = review.words_for(asked.action)
        parts = {"answer": asked.answer, "edits": asked.edits | asked.argument_edits}
    else:
        did = _RECOVERIES.get(asked.action, asked.done)
        parts = {"edits": asked.edits, "results": list(asked.results.values())}
    if run.was_settled and run.finished_at:
        found = run.result
        parts["settled_by"] = Signature(found["settled_by"], run.finished_at, found["reason"])
        parts["took_effect"] = found["took_effect"]
    return HistoryEntry(
        did,
        Signature(asked.actor_name, run.created_at, asked.reason),
        run=run.pk,
        status=run.status,
        error=run.error,
        unfinished=unfinished_by(run),
        **parts,
    )
