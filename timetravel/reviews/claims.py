"""Working on a review as a team: claims, assignments and comments.

A claim ends by itself, and an assignment stands until it is changed.
"""

import datetime as dt
from typing import Any

from django.contrib.auth import get_user_model
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from timetravel import conf
from timetravel.accounts import permissions
from timetravel.accounts.permissions import Permission, require
from timetravel.accounts.users import find_user
from timetravel.archive.status import lock_thread
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Invalid
from timetravel.models import Comment, Grant, Review, Role

from .notifications import announce

MAX_COMMENT = 5000


def locked(review: Review) -> Review:
    """The review as it is now, under its thread's lock."""
    lock_thread(review.thread_id)
    return Review.objects.oldest_first().get(pk=review.pk)


def require_waiting(review: Review, checkpoint_id: str | None = None) -> None:
    if review.status == Review.Status.CLOSED:
        raise Conflict(f"This review no longer waits. {review.get_closure_display()}.")
    if review.status == Review.Status.STUCK:
        raise Conflict(
            "This review has already been decided, and its run did not finish. Try the step again, "
            "give its result, or end the run."
        )
    if review.status == Review.Status.DECIDED:
        last = review.decisions.order_by("pk").last()
        by = f" by {last.actor_name}" if last else ""
        raise Conflict(f"This review has already been decided{by}.")
    if checkpoint_id not in (None, review.checkpoint_id):
        raise Conflict("The state was edited while you were reviewing it. Check it again.")


def require_free(actor: Actor, review: Review) -> None:
    if review.claimed and review.holder != actor.key:
        how = "is working on" if review.held_until else "is assigned to"
        raise Conflict(f"{review.holder_name} {how} this review. Take it over first.")


def set_claim(review: Review, claimant: Actor | None, until: dt.datetime | None = None) -> None:
    review.holder, review.holder_name = (claimant.key, claimant.name) if claimant else ("", "")
    review.held_until = until
    review.save(update_fields=["holder", "holder_name", "held_until"])


def open_to(actor: Actor, review: Review) -> Review:
    """Lock a review in the queue on which the actor may work."""
    require(actor, Permission.DECIDE, review.thread.source)
    review = locked(review)
    if review.status != Review.Status.STUCK:
        require_waiting(review)
    permissions.require_reviewer(actor, review)
    return review


@transaction.atomic
def claim_review(*, actor: Actor, review: Review, take_over: bool = False) -> Review:
    """Claim a review. That extends one's own claim, and leaves one's own assignment as it is."""
    review = open_to(actor, review)
    if not take_over:
        require_free(actor, review)
    own, was = review.claimed and review.holder == actor.key, review.claimed and review.holder_name
    if not own or review.held_until:
        set_claim(review, actor, timezone.now() + dt.timedelta(seconds=conf.current().claim_period))
    if not own:
        record_on(review, Event.REVIEW_CLAIMED, actor, {"taken_from": was} if was else {})
    return review


@transaction.atomic
def release(*, actor: Actor, review: Review) -> Review:
    review = open_to(actor, review)
    if review.claimed:
        details = {"holder": review.holder_name}
        set_claim(review, None)
        record_on(review, Event.REVIEW_RELEASED, actor, details)
    return review


@transaction.atomic
def assign(*, actor: Actor, review: Review, to: str) -> Review:
    review, user = open_to(actor, review), find_user(to)
    colleague = permissions.actor_for(user) if user and user.is_active else None
    if colleague is None or not permissions.may_decide(colleague, review):
        raise Invalid(f"Nobody named {to[:150]!r} may decide this review.", field="to")
    set_claim(review, colleague)
    announce(review, "assigned")
    record_on(review, Event.REVIEW_ASSIGNED, actor, {"to": colleague.name})
    return review


def colleagues(review: Review) -> list[str]:
    """The people to whom it can be assigned."""
    grants = Grant.objects.filter(role__in=[Role.REVIEWER, Role.ADMIN])
    grants = grants.filter(Q(source=None) | Q(source=review.thread.source))
    everywhere = set(grants.filter(role=Role.ADMIN, source=None).values_list("user", flat=True))
    users = get_user_model()._default_manager.filter(pk__in=grants.values("user"))
    people = [
        Actor("", user.get_username(), frozenset([Role.ADMIN] if user.pk in everywhere else []))
        for user in users
        if user.is_active
    ]
    return sorted(
        person.name for person in people if not permissions.why_not_theirs(person, review)
    )


@transaction.atomic
def comment(*, actor: Actor, review: Review, text: str) -> Comment:
    require(actor, Permission.ANNOTATE, review.thread.source)
    text = text.replace("\r\n", "\n").strip()
    if not text or len(text) > MAX_COMMENT:
        raise Invalid(f"A comment must be 1 to {MAX_COMMENT:,} characters.", field="text")
    made = locked(review).comments.create(text=text, actor=actor.key, actor_name=actor.name)
    record_on(review, Event.REVIEW_COMMENTED, actor, {"comment": text})
    return made


def record_on(review: Review, event: Event, actor: Actor, details: dict[str, Any]) -> None:
    record(event, actor=actor, thread=review.thread, review=review, details=details)
