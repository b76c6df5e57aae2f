"""Setting aside pauses from before their source was attached. Their threads stay as they are."""

from django.db import transaction
from django.db.models import QuerySet

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.executor.position import why_not_live
from timetravel.models import Review

from .checking import check_reason
from .claims import open_to, require_free


def may_be_dismissed(review: Review) -> bool:
    """The backlog, and a stuck review that nobody here can do anything about."""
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
    return _set(actor, review, True, Event.REVIEW_DISMISSED, reason)


def dismiss_all(*, actor: Actor, reviews: QuerySet[Review], reason: str = "") -> int:
    """How many were dismissed. What a colleague holds, or the actor may not decide, stays."""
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
    return _set(actor, open_to(actor, review), False, Event.REVIEW_RESTORED, "")


def _set(actor: Actor, review: Review, dismissed: bool, event: Event, reason: str) -> Review:
    if review.dismissed != dismissed:
        review.dismissed = dismissed
        review.save(update_fields=["dismissed"])
        details = {"question": review.title, "reason": reason}
        record(event, actor=actor, thread=review.thread, review=review, details=details)
    return review
