"""Everything that was tried at one review, in order, and the earlier decision that still stands.

Forms start from that, so that nobody undoes it unseen. Lock the thread before changing an approval.
"""

import datetime as dt
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from timetravel.accounts.permissions import may_decide
from timetravel.accounts.tokens import actor_now, person_behind
from timetravel.audit.events import Actor
from timetravel.errors import Conflict
from timetravel.formats.values import same
from timetravel.models import Approval, Decision, Operation, Review, Run
from timetravel.runs.unfinished import WorkProgress

from .context import ReviewContext
from .notifications import announce
from .validation import NO_ANSWER, Proposal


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
CHANGED = "The first approval was changed while you were reviewing it. Check it again."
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
            took_effect = run.result["took_effect"]
            outcome = WorkOutcome.TOOK_EFFECT if took_effect else WorkOutcome.NO_EFFECT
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


@dataclass(frozen=True, slots=True)
class Earlier:
    """A first approval, or a corrected decision that did not go through. Forms start from it."""

    record: Approval | Decision
    proposal: Proposal

    @property
    def kind(self) -> str:
        return "approval" if isinstance(self.record, Approval) else "attempt"

    @property
    def name(self) -> str:
        return str(self.record.actor_name)


def first_approval(review: Review) -> Approval | None:
    """The approval that awaits a second. An edit moves the review on, and leaves it behind."""
    found = review.approvals.pending().filter(checkpoint_id=review.checkpoint_id).first()
    approver = found and not found.recovery and actor_now(found.actor)
    return found if approver and may_decide(approver, review) else None


def _proposal_of(approval: Approval) -> Proposal:
    asks = approval.review.kind == Review.Kind.INTERRUPT
    answer = approval.answer if asks and approval.action == Decision.Action.RESUME else NO_ANSWER
    return Proposal(approval.action, answer, approval.edits, approval.argument_edits)


def seconded(actor: Actor, review: Review, proposal: Proposal) -> Approval | None:
    """The first approval, if this is exactly the same decision by somebody else."""
    first = first_approval(review)
    if first is None or not same(_proposal_of(first).as_request(), proposal.as_request()):
        return None
    if first.person == person_behind(actor):
        raise Conflict("You gave the first approval. The second must come from somebody else.")
    return first


def void_pending(review: Review) -> Approval | None:
    if found := review.approvals.pending().first():
        found.voided = True
        found.save(update_fields=["voided"])
    return found


def approve_first(actor: Actor, review: Review, reason: str, key: str, **asked: Any) -> None:
    """Keep what was asked for a second person, and tell the queue."""
    review.approvals.create(
        checkpoint_id=review.checkpoint_id,
        reason=reason,
        actor=actor.key,
        actor_name=actor.name,
        person=person_behind(actor),
        idempotency_key=key,
        **asked,
    )
    announce(review, "second_approval")


def as_earlier(record: Approval | Decision, review: Review) -> Earlier:
    if isinstance(record, Approval):
        return Earlier(record, _proposal_of(record))
    answered = review.kind == Review.Kind.INTERRUPT and record.action == Decision.Action.RESUME
    proposal = Proposal(answer=record.answer if answered else NO_ANSWER)
    if record.checkpoint_id == review.checkpoint_id:  # otherwise its edits are in the state
        proposal = replace(proposal, edits=record.edits, argument_edits=record.argument_edits)
    return Earlier(record, proposal)


def earlier_of(context: ReviewContext, actor: Actor | None = None) -> Earlier | None:
    """What a form must start from. One's own try is left out if the page has it as typed."""
    review = context.review
    if review.status not in Review.WAITING:
        return None
    if first := first_approval(review):
        return as_earlier(first, review)
    last = review.decisions.order_by("-pk").first()
    if last is None:
        return None
    typed_afresh = bool(last.draft) and not {"approval", "attempt"} & last.draft.keys()
    if actor and last.actor == actor.key and typed_afresh:
        return None
    earlier = as_earlier(last, review)
    return earlier if _changes_values(context, earlier.proposal) else None


def _changes_values(context: ReviewContext, proposal: Proposal) -> bool:
    decisions = context.calls.decisions(proposal.answer) if context.calls else []
    kinds = {decision.kind for decision in decisions}
    return proposal.edited or "edit" in kinds or len(kinds) > 1


def _corrects(context: ReviewContext, proposal: Proposal) -> bool:
    """Whether it is more than just one of the answers on offer."""
    offered = [NO_ANSWER, *(answer for _, answer in context.expected.choices)]
    if proposal.edited:
        return True
    if asked := context.calls:
        return any(decision.kind != "approve" for decision in asked.decisions(proposal.answer))
    return not any(same(proposal.answer, answer) for answer in offered)


def require_seen(
    actor: Actor, context: ReviewContext, proposal: Proposal, shown: Earlier | None
) -> None:
    """Raise if a form did not start from what stands now."""
    earlier = earlier_of(context, None if shown else actor)
    if shown and not (earlier and earlier.record == shown.record):
        seconds = Decision.objects.filter(approval=shown.record.pk)
        if shown.kind == "approval" and (winner := seconds.first()):
            raise Conflict(
                f"{winner.actor_name} gave the second approval before you, so yours was not sent. "
                "Check where the review stands."
            )
        other = "Somebody else decided this while you were reviewing it. Check it again."
        raise Conflict(CHANGED if shown.kind == "approval" else other)
    if shown or earlier is None or same(earlier.proposal.as_request(), proposal.as_request()):
        return
    if _corrects(context, earlier.proposal):
        raise Conflict(
            f"{earlier.name} corrected this after you opened it. Check the corrections, "
            "and send it again."
        )
