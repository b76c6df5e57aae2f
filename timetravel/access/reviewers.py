"""Who a queue lets decide."""

from timetravel import conf
from timetravel.audit.actors import SYSTEM, Actor
from timetravel.errors import Forbidden
from timetravel.models import Review, Role

from .permissions import Permission, may


def is_reviewer(actor: Actor, queue: conf.QueueConfig, *, escalated: bool = False) -> bool:
    """A token is listed as `token:NAME`, so that it cannot pass for a person of that name."""
    name = f"token:{actor.name}" if actor.key.startswith("token:") else actor.name
    names = [*queue.reviewers, *queue.escalate_to] if escalated else queue.reviewers
    return not queue.reviewers or Role.ADMIN in actor.roles or name in names


def why_not_theirs(actor: Actor, review: Review) -> str:
    """Why the review's queues keep this actor from deciding it, or an empty string."""
    if review.for_end_user:
        return "This question is meant for the end user, who answers it in the application."
    for name, queue in review.policies.items():
        if actor != SYSTEM and not is_reviewer(actor, queue, escalated=review.escalated):
            names = ", ".join(queue.reviewers)
            return f"Only the reviewers of {queue.title or name} decide this: {names}."
    return ""


def may_decide(actor: Actor, review: Review) -> bool:
    return may(actor, Permission.DECIDE, review.thread.source) and not why_not_theirs(actor, review)


def require_reviewer(actor: Actor, review: Review) -> None:
    if why := why_not_theirs(actor, review):
        raise Forbidden(why)
