"""What each role allows, and whom a review's queues let decide it."""

from enum import Enum
from typing import Any, TypeVar

from django.db.models import Q, QuerySet

from timetravel import conf
from timetravel.audit.events import SYSTEM, Actor
from timetravel.errors import Forbidden
from timetravel.models import Grant, Review, Role, Source

Rows = TypeVar("Rows", bound=QuerySet[Any])

# Each role in a few words, for whoever has to choose one.
ABOUT = {
    "viewer": "reads threads, logs and reviews",
    "reviewer": "decides reviews",
    "engineer": "runs experiments, and pushes",
    "operator": "retries, edits and rolls back live threads",
    "auditor": "reads the trail, and places legal holds",
    "admin": "does everything, and gives roles",
    "agent": "only pushes checkpoints and logs",
    "application": "pushes, and reads the feed of decisions",
}


class Permission(Enum):
    VIEW = "read threads and reviews"
    ANNOTATE = "write notes"
    DECIDE = "decide reviews"
    PREVIEW = "preview decisions"
    PUSH = "push checkpoints and logs"
    FEED = "read the feed and carry out decisions that are handed over"
    EXPERIMENT = "run experiments"
    OPERATE = "act on live threads"
    UNMASK = "reveal masked values"
    HOLD = "place legal holds"
    AUDIT = "read the audit trail"
    ADMINISTER = "manage sources, users and tokens"


_WORK = {Permission.VIEW, Permission.ANNOTATE, Permission.PREVIEW}
_ALLOWED: dict[str, set[Permission]] = {
    Role.VIEWER: {Permission.VIEW},
    Role.REVIEWER: _WORK | {Permission.DECIDE},
    Role.ENGINEER: _WORK | {Permission.PUSH, Permission.EXPERIMENT},
    Role.OPERATOR: _WORK | {Permission.OPERATE},
    Role.AUDITOR: {Permission.VIEW, Permission.AUDIT, Permission.HOLD},
    Role.ADMIN: set(Permission),
    Role.AGENT: {Permission.PUSH},
    Role.APPLICATION: {Permission.PUSH, Permission.FEED},
}


def actor_for(user: Any) -> Actor:
    """A user as an actor, with their roles. A superuser of the Django project is an admin."""
    grants = list(Grant.objects.filter(user=user).values_list("role", "source"))
    roles = {role for role, source in grants if source is None}
    if getattr(user, "is_superuser", False):
        roles.add(Role.ADMIN)
    scoped = frozenset((role, source) for role, source in grants if source is not None)
    return Actor(f"user:{user.pk}"[:40], user.get_username(), frozenset(roles), scoped)


def may(actor: Actor, permission: Permission, source: Source | None = None) -> bool:
    """Whether the actor has the permission on the source or, without one, on every source."""
    if any(_allows(role, permission) for role in actor.roles):
        return True
    return source is not None and (source.origin_id or source.pk) in _scope(actor, permission)


def may_somewhere(actor: Actor, permission: Permission) -> bool:
    """Whether the actor has the permission on any source. Then fetch rows through `visible`."""
    return may(actor, permission) or bool(_scope(actor, permission))


def require_somewhere(actor: Actor, permission: Permission) -> None:
    if not may_somewhere(actor, permission):
        raise Forbidden(why_not(permission))


def visible(actor: Actor, rows: Rows, path: str, permission: Permission = Permission.VIEW) -> Rows:
    """The rows of the sources on which the actor has the permission, and of their experiments.

    `path` leads from a row to its source: "source" for a thread, "thread__source" for a review,
    and "pk" for a source.
    """
    if may(actor, permission):
        return rows
    keys = _scope(actor, permission)
    sources = Source.objects.filter(Q(pk__in=keys) | Q(origin__in=keys))
    return rows.filter(**{f"{path}__in": sources.values("pk")})


def why_not(permission: Permission) -> str:
    if not (roles := [str(role) for role in _ALLOWED if _allows(role, permission)]):
        return f"No role may {permission.value} here."
    return f"To {permission.value} you need the role {' or '.join(roles)}."


def require(actor: Actor, permission: Permission, source: Source | None = None) -> None:
    if not may(actor, permission, source):
        raise Forbidden(why_not(permission))


def is_reviewer(actor: Actor, queue: conf.QueueConfig, *, escalated: bool = False) -> bool:
    """Whether the queue lets the actor decide.

    A token is listed as `token:NAME`, unlike a person.
    """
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


def _allows(role: str, permission: Permission) -> bool:
    if permission is Permission.UNMASK:
        return role in conf.current().masking.reveal_roles
    return permission in _ALLOWED.get(role, ())


def _scope(actor: Actor, permission: Permission) -> set[int]:
    return {key for role, key in actor.scoped if _allows(role, permission)}
