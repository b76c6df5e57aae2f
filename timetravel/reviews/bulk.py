"""Actions on several reviews at once: deciding them, and dismissing a backlog.

The backlog is what paused before its source was attached. Dismissing leaves its threads paused.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db import transaction
from django.db.models import QuerySet

from timetravel.accounts.permissions import Permission, require
from timetravel.audit.events import Actor, Event
from timetravel.errors import Conflict, Forbidden, Invalid, TimetravelError, Unconfirmed
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.story import is_middleware
from timetravel.formats.values import same
from timetravel.models import Review, Run
from timetravel.runs.live_actions.preconditions import why_not_live

from .actions import decide
from .claims import locked, open_to, record_on, require_free
from .context import ReviewContext
from .history import Earlier, earlier_of
from .policies import proposal_for
from .validation import Proposal, check_reason

MAX_ITEMS = 200


@dataclass(frozen=True, slots=True)
class BulkItem:
    """A review to decide, with the checkpoint and earlier decision that were seen, if known."""

    review: Review
    checkpoint_id: str | None = None
    shown: Earlier | None = None


@dataclass(frozen=True, slots=True)
class BulkItemResult:
    """What became of one review. With neither a run nor an error, it awaits a second approval."""

    review: Review
    run: Run | None = None
    error: str = ""


def require_alike(reviews: Sequence[Review]) -> None:
    if not 0 < len(reviews) <= MAX_ITEMS:
        raise Invalid(f"Choose from 1 to {MAX_ITEMS} reviews.", field="reviews")
    kinds = [words for words, _ in sorted({(_kind(review), review.node) for review in reviews})]
    if len(kinds) > 1:
        raise Invalid(
            f"Only like reviews are decided together, and these include {kinds[0]} and {kinds[1]}.",
            field="reviews",
        )


def _kind(review: Review) -> str:
    asked = read_calls(review.interrupt)
    tools = ", ".join(sorted({call.name for call in asked.calls})) if asked else ""
    what = f"calls of {tools}" if asked else f"{review.get_kind_display().lower()}s"
    place = "by the agent" if is_middleware(review.node) else f"at {review.node}"
    return f"{what} {place} ({review.thread.source}, {review.queue_title})"


def decide_alike(
    *, actor: Actor, items: Sequence[BulkItem], choice: str, reason: str
) -> list[BulkItemResult]:
    """Approve or reject each as it stands. One that cannot be decided does not stop the others."""
    require_alike([item.review for item in items])
    require(actor, Permission.DECIDE, items[0].review.thread.source)
    check_reason(reason)
    if not reason.strip():
        raise Invalid("Deciding in bulk needs a reason.", field="reason")
    results = []
    for item in items:
        try:
            results.append(BulkItemResult(item.review, _decide_one(actor, item, choice, reason)))
        except Unconfirmed as error:
            results.append(BulkItemResult(item.review, error=f"{error} Open the review to do so."))
        except TimetravelError as error:
            results.append(BulkItemResult(item.review, error=str(error)))
    return results


def why_not_in_bulk(context: ReviewContext) -> str:
    """Why approving it as it was asked would drop somebody's corrections, or an empty string."""
    earlier = earlier_of(context)
    if earlier is None:
        return ""
    as_asked = proposal_for(context, "approve").as_request()
    if same(earlier.proposal.as_request(), as_asked):
        return ""
    return f"{earlier.name} approved this with changes. Open it to see them."


@transaction.atomic
def _decide_one(actor: Actor, item: BulkItem, choice: str, reason: str) -> Run | None:
    review = locked(item.review)
    context = ReviewContext(review)
    proposal = proposal_for(context, choice)
    if choice == "approve" and (why := why_not_in_bulk(context)):
        raise Conflict(why)
    return decide(
        actor=actor,
        review=review,
        proposal=proposal,
        reason=reason,
        checkpoint_id=item.checkpoint_id,
        via="bulk",
    )


@transaction.atomic
def answer_together(
    *, actor: Actor, answers: Sequence[tuple[BulkItem, Proposal]], reason: str
) -> list[BulkItemResult]:
    """Answer a thread's parallel questions, all or none.

    Each gets a run of its own: one bad answer in a joint resume can run its siblings twice.
    """
    if len({item.review.thread_id for item, _ in answers}) != 1:
        raise Invalid("Answer at least one question, and only those of one thread.")
    results = []
    for item, proposal in answers:
        try:
            run = decide(
                actor=actor,
                review=item.review,
                proposal=proposal,
                reason=reason,
                checkpoint_id=item.checkpoint_id,
                via="together",
                shown=item.shown,
            )
        except Invalid as error:
            field = f"q{item.review.pk}.answer" if error.field == "answer" else error.field
            raise Invalid(str(error), field=field) from None
        results.append(BulkItemResult(item.review, run))
    return results


def may_be_dismissed(review: Review) -> bool:
    """Whether it is in the backlog, or is stuck where nobody here can do anything about it."""
    if review.status == Review.Status.STUCK:
        return bool(why_not_live(review.thread))
    return review.backlog


@transaction.atomic
def dismiss(*, actor: Actor, review: Review, reason: str = "") -> Review:
    check_reason(reason)
    review = open_to(actor, review)
    require_free(actor, review)
    if not may_be_dismissed(review):
        raise Invalid("Only the backlog can be dismissed. This pause is newer than its source.")
    return _set_dismissed(actor, review, True, reason)


def dismiss_all(*, actor: Actor, reviews: QuerySet[Review], reason: str = "") -> int:
    """Dismiss and count those that the actor may decide, and no colleague has claimed."""
    check_reason(reason)
    count = 0
    backlog = reviews.filter(backlog=True, dismissed=False, status__in=Review.WAITING)
    for review in list(backlog.defer("payload")):
        try:
            dismiss(actor=actor, review=review, reason=reason)
        except (Conflict, Forbidden, Review.DoesNotExist):
            continue
        count += 1
    return count


@transaction.atomic
def restore(*, actor: Actor, review: Review) -> Review:
    return _set_dismissed(actor, open_to(actor, review), False, "")


def _set_dismissed(actor: Actor, review: Review, dismissed: bool, reason: str) -> Review:
    if review.dismissed != dismissed:
        review.dismissed = dismissed
        review.save(update_fields=["dismissed"])
        event = Event.REVIEW_DISMISSED if dismissed else Event.REVIEW_RESTORED
        record_on(review, event, actor, {"question": review.title, "reason": reason})
    return review
