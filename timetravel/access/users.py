"""People, their roles, and the one-time links with which they first sign in."""

import datetime as dt
import secrets
from collections.abc import Sequence
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from timetravel.audit.actors import SHELL, Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Invalid
from timetravel.models import Grant, Role, SignInLink, Source

from .permissions import Permission, require
from .tokens import check_role, digest_of

LINK_LIFETIME = dt.timedelta(hours=24)


def find_user(name: str) -> Any:
    model = get_user_model()
    return model._default_manager.filter(**{model.USERNAME_FIELD: name}).first()


@transaction.atomic
def set_roles(
    *, actor: Actor, name: str, roles: Sequence[str], source: Source | None = None
) -> Any:
    """Give a user exactly these roles on one source, or on all. A new user has no password."""
    require(actor, Permission.ADMINISTER, source)
    for role in roles:
        check_role(role)
    user = find_user(name)
    if user is None:
        model = get_user_model()
        user = model(**{model.USERNAME_FIELD: name})
        user.set_unusable_password()
        try:
            user.full_clean()
        except ValidationError as error:
            raise Invalid(f"{name!r} cannot be a user name. {error.messages[0]}") from None
        user.save()
    Grant.objects.filter(user=user, source=source).delete()
    Grant.objects.bulk_create(Grant(user=user, role=role, source=source) for role in set(roles))
    details = {"user": name, "roles": sorted(set(roles))}
    record(Event.USER_CHANGED, actor=actor, source=source, details=details)
    return user


@transaction.atomic
def issue_link(*, actor: Actor, user: Any) -> str:
    """The secret part of a new sign-in link, which replaces the user's earlier one."""
    require(actor, Permission.ADMINISTER)
    secret = secrets.token_urlsafe(32)
    SignInLink.objects.filter(user=user).delete()
    expires_at = timezone.now() + LINK_LIFETIME
    SignInLink.objects.create(user=user, digest=digest_of(secret), expires_at=expires_at)
    record(Event.LINK_ISSUED, actor=actor, details={"user": user.get_username()})
    return secret


def redeem_link(secret: str) -> Any:
    """The link's user, for the first caller only."""
    valid = SignInLink.objects.filter(digest=digest_of(secret), expires_at__gt=timezone.now())
    link = valid.select_related("user").first()
    return link.user if link and valid.delete()[0] and link.user.is_active else None


def first_admin_link(*, always: bool = False) -> str | None:
    """A link for the first admin, unless some admin can already sign in with a password."""
    grants = (
        Grant.objects.filter(role=Role.ADMIN, source=None).select_related("user").order_by("pk")
    )
    admins = [grant.user for grant in grants if grant.user.is_active]
    if not always and any(admin.has_usable_password() for admin in admins):
        return None
    admin = admins[0] if admins else set_roles(actor=SHELL, name="admin", roles=[Role.ADMIN])
    return issue_link(actor=SHELL, user=admin)
