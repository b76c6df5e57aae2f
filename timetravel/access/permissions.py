"""What each role allows."""

from enum import Enum
from typing import Any

from timetravel.audit.actors import Actor
from timetravel.errors import Forbidden
from timetravel.models import Grant, Role


class Permission(Enum):
    VIEW = "read threads and reviews"
    ANNOTATE = "write notes"
    DECIDE = "decide reviews"
    PREVIEW = "preview decisions"
    PUSH = "push checkpoints and logs"
    AUDIT = "read the audit trail"
    ADMINISTER = "manage sources, users and tokens"


_ALLOWED: dict[str, set[Permission]] = {
    Role.VIEWER: {Permission.VIEW},
    Role.REVIEWER: {Permission.VIEW, Permission.ANNOTATE, Permission.PREVIEW, Permission.DECIDE},
    Role.ENGINEER: {Permission.VIEW, Permission.ANNOTATE, Permission.PREVIEW, Permission.PUSH},
    Role.AUDITOR: {Permission.VIEW, Permission.AUDIT},
    Role.ADMIN: set(Permission),
}


def actor_for(user: Any) -> Actor:
    """A superuser of the surrounding Django project is an admin."""
    roles = set(Grant.objects.filter(user=user).values_list("role", flat=True))
    if getattr(user, "is_superuser", False):
        roles.add(Role.ADMIN)
    return Actor(f"user:{user.pk}"[:40], user.get_username(), frozenset(roles))


def may(actor: Actor, permission: Permission) -> bool:
    return any(permission in _ALLOWED.get(role, ()) for role in actor.roles)


def why_not(permission: Permission) -> str:
    roles = [str(role) for role, allowed in _ALLOWED.items() if permission in allowed]
    return f"To {permission.value} you need the role {' or '.join(roles)}."


def require(actor: Actor, permission: Permission) -> None:
    if not may(actor, permission):
        raise Forbidden(why_not(permission))
