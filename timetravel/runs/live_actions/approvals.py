"""Live actions that take two people: which they are, and the first person's approval.

An action that deals with a review's failure keeps its approval on that review instead.
"""

from typing import Any

from timetravel.accounts.permissions import Permission, is_reviewer, may
from timetravel.accounts.tokens import actor_now, person_behind
from timetravel.archive.related_tables import Belongings
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict
from timetravel.formats.values import plain, same
from timetravel.models import Approval, OperationApproval, Run, Thread
from timetravel.reviews.policies import Queues, StateEdit, Thresholds, require_reviewer_of

from .definitions import Action
from .preconditions import Position
from .preview import ActionPreview


def guarding_queues(preview: ActionPreview, edits: dict[str, Any]) -> Queues:
    """The queues for which this action takes two people."""
    thresholds, key = Thresholds(preview.history, preview.position.catalog), preview.key
    if not thresholds.queues or preview.action in (Action.RETRY, Action.CONTINUE, Action.END):
        return {}
    if preview.action == Action.RESULT:
        return _guarding_results(preview, thresholds)
    before = plain(preview.result.values)
    found = thresholds.crossed(StateEdit(key, edits, before | edits))
    if preview.action == Action.EDIT:
        return found
    live = preview.history.state(preview.position.standing.heads[0]).values
    replaced = thresholds.raised(StateEdit.between(key, live, before | edits))
    if preview.action == Action.ADOPT:
        return replaced
    assert preview.action == Action.ROLLBACK, "a new action must say what it gets past a queue"
    # A rollback opens a new review, which would not know that the old one needed two.
    lowered = thresholds.raised(StateEdit(key, edits, before))
    unasked = {name: queue for name, queue in replaced.items() if thresholds.is_past(name, key)}
    return found | lowered | unasked


def _guarding_results(preview: ActionPreview, thresholds: Thresholds) -> Queues:
    """The queues that guard a node's result, which sets the state and may skip a question."""
    found: Queues = {}
    for work in preview.position.work:
        if work.call_id or (said := preview.intent.results.get(work.id)) is None:
            continue
        update = said.get("result", {})
        # A reducer decides what its field becomes, and that takes the graph's code to tell.
        fields = preview.review_context_at(work.key).fields
        reduced = {name for name in update if name in fields and fields[name].reducer}
        merged = plain(preview.history.state(work.key).values) | update
        after = {name: value for name, value in merged.items() if name not in reduced}
        found |= thresholds.crossed(StateEdit(work.key, update, after))
        for name, queue in thresholds.above(after).items():
            if said.get("goto") or (work.node in queue.nodes and not preview.intent.review):
                found[name] = queue
    return found


def _unused(thread: Thread) -> OperationApproval | None:
    return thread.operation_approvals.filter(voided=False, operation=None).first()


def first_approval(thread: Thread, has: Belongings | None = None) -> OperationApproval | None:
    """The approval that waits for a second, if nothing has happened to the thread since."""
    found = _unused(thread) if has is None or OperationApproval in has else None
    if found is None or (found.action == Action.ADOPT and found.adopted_id is None):
        return None
    approver = actor_now(found.actor)
    if approver is None or not may(approver, Permission.OPERATE, thread.source):
        return None
    if thread.runs.filter(live=True, created_at__gt=found.created_at).exists():
        return None
    return found if found.seen == Position(thread).seen else None


def _asked(preview: ActionPreview, edits: dict[str, Any]) -> dict[str, Any]:
    experiment = preview.intent.experiment
    return {
        "action": str(preview.action),
        **preview.key._asdict(),
        "adopted_id": experiment.thread_id if experiment else None,
        "edits": edits,
        "results": preview.intent.results,
    }


def seconded(
    actor: Actor, preview: ActionPreview, edits: dict[str, Any], queues: Queues
) -> OperationApproval | None:
    """The first approval, if somebody else asked for exactly this. Hold the thread's lock."""
    require_reviewer_of(actor, queues)
    first, asked = first_approval(preview.thread), _asked(preview, edits)
    if first is None or not same({name: getattr(first, name) for name in asked}, asked):
        return None
    if first.person == person_behind(actor):
        raise Conflict("You gave the first approval. The second must come from somebody else.")
    approver = actor_now(first.actor)
    return first if approver and all(is_reviewer(approver, q) for q in queues.values()) else None


def approve_first(
    actor: Actor, preview: ActionPreview, edits: dict[str, Any], details: dict[str, Any], key: str
) -> None:
    """Keep the action for a second person, in place of any that waited. Hold the thread's lock."""
    thread = preview.thread
    void_unused(actor, thread)
    thread.operation_approvals.create(
        **_asked(preview, edits),
        seen=preview.position.seen,
        confirmed=preview.confirmations,
        reason=details["reason"],
        actor=actor.key,
        actor_name=actor.name,
        person=person_behind(actor),
        idempotency_key=key,
    )
    details = details | {"action": str(preview.action)}
    record(Event.APPROVAL_GIVEN, actor=actor, thread=thread, details=details)


def use(first: Approval | OperationApproval, run: Run) -> dict[str, str]:
    """Tie the approval to its run. Returns what the run's audit entry says of it."""
    first.operation = run.operation
    first.save(update_fields=["operation"])
    return {"first_approved_by": first.actor_name}


def void_unused(actor: Actor, thread: Thread) -> None:
    if found := _unused(thread):
        found.voided = True
        found.save(update_fields=["voided"])
        details = {"approved_by": found.actor_name, "action": found.action}
        record(Event.APPROVAL_VOIDED, actor=actor, thread=thread, details=details)
