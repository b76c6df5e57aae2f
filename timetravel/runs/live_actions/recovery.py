"""Dealing with a thread that a run left unfinished: trying again, giving a result, or ending it.

After a decision this falls to the reviewers of its queue, under the queue's policies. Where no
review needs attention, it falls to operators. Either way it is a live action.
"""

import json
from functools import cached_property
from typing import Any

from django.db import transaction

from timetravel import conf
from timetravel.accounts import permissions
from timetravel.accounts.permissions import Permission, may, require, why_not_theirs
from timetravel.accounts.tokens import actor_now, person_behind
from timetravel.archive.open_reviews import route
from timetravel.archive.status import lock_thread
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.values import same
from timetravel.models import Approval, OperationApproval, Review, Run, Source, Thread
from timetravel.reviews import policies
from timetravel.reviews.actions import changes_of
from timetravel.reviews.claims import require_free, set_claim
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.history import approve_first, void_pending
from timetravel.reviews.policies import apply_policies, require_reviewer_of
from timetravel.reviews.validation import NO_ANSWER, Proposal, check_storable
from timetravel.reviews.warnings import calls_were_edited
from timetravel.runs.queue import IdempotencyKey
from timetravel.runs.served.limits import why_behind_its_server
from timetravel.runs.unfinished import Work, last_decision

from . import approvals
from .actions import enqueue, require_reason
from .definitions import DEFINITIONS, Action, ActionRequest
from .preconditions import Position, why_not_live
from .preview import ActionPreview

ACTIONS = (Action.RETRY, Action.RESULT, Action.END)
Results = dict[str, dict[str, Any]]


class Recovery:
    """Where an unfinished thread stands, and who may do what about it."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        troubled = thread.reviews.filter(status__in=Review.TROUBLED)
        self.reviews = sorted(troubled, key=lambda r: (r.status != Review.Status.STUCK, r.pk))
        self.review = next(iter(self.reviews), None)
        self.position = Position(thread, recovering=self.review)

    @cached_property
    def last_run(self) -> Run | None:
        return self.thread.runs.filter(live=True).order_by("pk").last()

    @cached_property
    def unsettled(self) -> Run | None:
        return self.thread.runs.filter(live=True, status__in=Run.UNSETTLED).order_by("pk").first()

    @property
    def seen(self) -> str:
        """Changes with the thread, and with each attempt, which may leave the store as it was."""
        run = self.last_run
        return f"{self.position.seen}.{run.pk}.{run.status}" if run else self.position.seen

    def preview(self, action: str, results: Results | None = None) -> ActionPreview:
        if action == Action.RETRY and not self.position.standing.failures:
            action = Action.CONTINUE
        intent = ActionRequest(action, results=results or {}, recovers=True, review=self.review)
        return ActionPreview(self.thread, intent, self.position.catalog)

    def why_not_theirs(self, actor: Actor) -> str:
        """Why this actor may not deal with it, or an empty string."""
        needed = Permission.DECIDE if self.review else Permission.OPERATE
        if not may(actor, needed, self.thread.source):
            return permissions.why_not(needed)
        return next(filter(None, (why_not_theirs(actor, r) for r in self.reviews)), "")

    @property
    def left_to_others(self) -> str:
        """Who has to act where timetravel may not write to the store, or an empty string."""
        if not (reason := why_not_live(self.thread, self.position.history)):
            return ""
        if reason == why_behind_its_server(self.thread, self.position.history):
            return reason
        who = "Whoever runs the application can resume the thread there, or start a new turn."
        source = self.thread.source
        if not source.capabilities.synced or source.hand_over:
            return f"{reason} {who}"
        return f"{reason} {who} An admin can allow writing, so that it can be done here."

    @cached_property
    def takes_two(self) -> bool:
        """Going on takes two people if the decision did, or would today. Ending never does."""
        return any(map(_took_two, self.reviews))

    @cached_property
    def first_approval(self) -> Approval | None:
        """The first of two approvals for going on, if it still counts."""
        for approval in Approval.objects.pending().filter(review__in=self.reviews):
            approver = actor_now(approval.actor)
            current = approval.recovery.get("seen") == self.seen
            if current and approver and permissions.may_decide(approver, approval.review):
                return approval
        return None


def _took_two(review: Review) -> bool:
    context, decision = ReviewContext(review), last_decision(review)
    if decision and hasattr(decision, "approval"):
        return True
    if decision and policies.is_rejection(context, Proposal(decision.action, decision.answer)):
        return False
    return policies.takes_two_as_asked(context)


@transaction.atomic
def recover(
    *,
    actor: Actor,
    thread: Thread,
    action: str,
    reason: str,
    results: Results | None = None,
    seen: str | None = None,
    confirm_stalled: bool = False,
    confirm_repeat: bool = False,
    idempotency_key: str = "",
) -> Run | None:
    """Record the action and queue its run. There is no run while a second approval is awaited.

    `results` maps the ID of each piece of `Position.work` that is not to run to its `result` or
    `error`. `seen` is the `Recovery.seen` that the person was looking at.
    """
    require_role(actor, thread)
    thread = lock_thread(thread.pk)
    key = IdempotencyKey(actor, idempotency_key)
    if done := key.used_in(thread.operations.all()).first():
        return done.run
    first_approvals = Approval.objects.filter(review__thread=thread), thread.operation_approvals
    if any(key.used_in(found.all()).exists() for found in first_approvals):
        return None
    recovery = Recovery(thread)
    _require_say(actor, recovery, action, seen)
    preview = recovery.preview(action, _checked(recovery, action, results or {}))
    preview.require_possible()
    require_reason(reason)
    given = preview.intent.results
    preview.position.require_confirmed(
        preview.action, stalled=confirm_stalled, repeat=confirm_repeat, given=given
    )
    confirmed = dict.fromkeys(preview.confirmations, True)
    details = _details(recovery, preview) | {"reason": reason} | confirmed
    review = recovery.review
    first: Approval | OperationApproval | None = None
    subject: dict[str, Any] = {"actor": actor, "thread": thread, "review": review}
    queues = approvals.guarding_queues(preview, {})
    if queues and not review:
        if (first := approvals.seconded(actor, preview, {}, queues)) is None:
            approvals.approve_first(actor, preview, {}, details, key.digest)
            return None
    elif review:
        require_reviewer_of(actor, {n: queues[n] for n in queues.keys() - review.policies.keys()})
        takes_two = action != Action.END and _apply_policies(actor, recovery, given, reason)
        takes_two = takes_two or bool(queues)
        first = _seconded(actor, recovery, given) if takes_two else None
        if not first and (voided := void_pending(review)):
            record(Event.APPROVAL_VOIDED, **subject, details={"approved_by": voided.actor_name})
        set_claim(review, None)
        if takes_two and not first:
            asked = {"seen": recovery.seen, "results": given}
            approve_first(actor, review, reason, key.digest, recovery=asked)
            record(Event.APPROVAL_GIVEN, **subject, details=details | {"action": action})
            return None
    run = enqueue(actor, preview, live=True, reason=reason, idempotency_key=key.digest, **confirmed)
    if review:
        Review.objects.filter(pk=review.pk).update(status=Review.Status.DECIDED, dismissed=False)
    if first:
        details |= approvals.use(first, run)
    record(DEFINITIONS[Action(preview.action)].event, **subject, run=run, details=details)
    return run


def require_role(actor: Actor, thread: Thread) -> None:
    """Require an operator or a reviewer. Which it takes is known only under the thread's lock."""
    if not may(actor, Permission.OPERATE, thread.source):
        require(actor, Permission.DECIDE, thread.source)


def _require_say(actor: Actor, recovery: Recovery, action: str, seen: str | None) -> None:
    if action not in ACTIONS:
        raise Invalid(f"The action must be one of {', '.join(ACTIONS)}.", field="action")
    if recovery.unsettled and recovery.unsettled.active:
        raise Conflict("Another run is under way on this thread. Wait for it to end.")
    if seen not in (None, recovery.seen):
        raise Conflict("The thread has changed since you opened it. Look at it again.")
    position = recovery.position
    for review in recovery.reviews:
        route(review, position.history, position.catalog)  # policies never rest on a stale column
    if why := recovery.why_not_theirs(actor):
        raise Forbidden(why) if recovery.review else Conflict(f"No review needs attention. {why}")
    if recovery.left_to_others:
        raise Invalid(recovery.left_to_others)
    if recovery.review:
        require_free(actor, recovery.review)
    if recovery.review and action == Action.END:
        for other in recovery.thread.reviews.filter(status=Review.Status.OPEN, for_end_user=False):
            if why := why_not_theirs(actor, other):
                raise Forbidden(f"Ending the run would drop another waiting review. {why}")


def _checked(recovery: Recovery, action: str, results: Results) -> Results:
    """The results in the form in which they are stored, each with its tool's or node's `name`."""
    if action == Action.RETRY and results:
        raise Invalid("Trying again takes no results.", field="results")
    if action == Action.RESULT and not results:
        raise Invalid("Give the result or the error of at least one step.", field="results")
    known = {work.id: work for work in recovery.position.work}
    checked = {}
    for name, said in results.items():
        where = f"results.{name}"
        if (work := known.get(name)) is None:
            unfinished = ", ".join(known) or "nothing"
            raise Invalid(f"{name!r} is not unfinished. There is: {unfinished}.", field=where)
        if work.why_no_result:
            raise Invalid(work.why_no_result, field=where)
        if action == Action.END and not work.call_id:
            raise Invalid(f"Ending the run does not use a result for {work.name}.", field=where)
        checked[name] = {"name": work.name} | _checked_result(work, said, recovery.thread.source)
    for work in known.values() if action == Action.RESULT else ():
        together = [other for other in known.values() if other.task is work.task]
        left_out = work.id not in results and not work.waits
        if left_out and any(other.id in results for other in together):
            raise Invalid(
                f"{work.node} makes these calls in one step, so they run again together. Give a "
                f"result or an error for {work.name} too.",
                field=f"results.{work.id}",
            )
    return checked


def _checked_result(work: Work, said: dict[str, Any], source: Source) -> dict[str, Any]:
    where = f"results.{work.id}"
    check_storable(said, f"The result for {work.name}", where)
    if ("result" in said) == ("error" in said):
        raise Invalid(f"Give either a result or an error for {work.name}.", field=where)
    if said.get("goto") and (work.call_id or "error" in said):
        raise Invalid("Only a node's result can choose the next node.", field=where)
    part = "error" if "error" in said else "result"
    value = said[part]
    if work.call_id or part == "error":
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if not text.strip():
            raise Invalid(f"The {part} for {work.name} is empty.", field=where)
        return {part: text}
    if not isinstance(value, dict):
        message = f"The result for {work.name} must be a JSON object of the fields that it sets."
        raise Invalid(message, field=where)
    has_nul = any(isinstance(item, str) and "\0" in item for item in value.values())
    if has_nul and not source.capabilities.stores_nul:
        raise Invalid("Postgres cannot store a NUL character in a field.", field=where)
    return {"result": value} | ({"goto": said["goto"]} if said.get("goto") else {})


def _updates(results: Results) -> dict[str, Any]:
    """The state fields that nodes' results set."""
    updates = [said["result"] for said in results.values() if isinstance(said.get("result"), dict)]
    return {name: value for update in updates for name, value in update.items()}


def _apply_policies(actor: Actor, recovery: Recovery, results: Results, reason: str) -> bool:
    """Refuse what the queue does not allow, and say whether it takes two approvals.

    A node's result sets the state, so it is held to the rules for an edit. It also stands in for
    any question of that node, whose queue therefore has a say.
    """
    takes_two = recovery.takes_two
    for work in recovery.position.work:
        if work.call_id or work.id not in results:
            continue
        update = results[work.id].get("result", {})
        for review in recovery.reviews:
            context = ReviewContext(review)
            guarded = context.calls and conf.current().queues
            if guarded and calls_were_edited(review, context.history, update):
                raise Invalid(
                    "Where reviews have queues, a result may not set the agent's messages. Try "
                    "the step again, or end the run.",
                    field=f"results.{work.id}",
                )
            proposal = Proposal("resume", NO_ANSWER, update)
            takes_two |= apply_policies(actor, context, proposal, reason)
        own = {name for review in recovery.reviews for name in review.policies}
        asked_here = any(work.node == review.node for review in recovery.reviews)
        for name, queue in conf.current().queues.items():
            if work.node in queue.nodes and not asked_here:
                if name not in own and not permissions.is_reviewer(actor, queue):
                    title = queue.title or name
                    raise Forbidden(f"Only the reviewers of {title} may stand in for {work.node}.")
                takes_two |= bool(queue.two_approvals_when)
    return takes_two


def _seconded(actor: Actor, recovery: Recovery, results: Results) -> Approval | None:
    """The first approval, if somebody else asked for exactly this."""
    first = recovery.first_approval
    if first is None or not same(first.recovery["results"], results):
        return None
    if first.person == person_behind(actor):
        raise Conflict("You gave the first approval. The second must come from somebody else.")
    return first


def _details(recovery: Recovery, preview: ActionPreview) -> dict[str, Any]:
    """The audit entry's details. A node's result is given as changes, so that it is masked."""
    results = preview.intent.results
    details: dict[str, Any] = {"head": recovery.thread.head_id, **preview.key._asdict()}
    details["unfinished"] = [work.name for work in recovery.position.work]
    if results:
        details["given_by_hand"] = [
            {part: value for part, value in said.items() if not isinstance(value, dict)}
            for said in results.values()
        ]
    if updates := _updates(results):
        details["changes"] = changes_of(updates, {})
    return details
