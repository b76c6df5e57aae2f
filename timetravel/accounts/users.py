"""People, their roles, and the one-time links with which they first sign in."""

import datetime as dt
import logging
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import connection, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.audit.events import SHELL, SYSTEM, Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models import Grant, Identity, Role, SignInLink, Source

from .permissions import Permission, actor_for, may, require, require_somewhere
from .tokens import actor_now, administered_sources, check_role, digest_of, revoke_orphans

log = logging.getLogger(__name__)

_ADVISORY_LOCK = 0x74745F616363

_LINK_LIFETIME = dt.timedelta(hours=24)


@contextmanager
def lock_accounts() -> Iterator[None]:
    """A transaction that overlaps no other of its kind, for rules that span rows."""
    with transaction.atomic():
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_ADVISORY_LOCK])
        yield


class LastAdmin(Conflict):
    """The change would leave nobody to manage the installation."""


def all_users() -> QuerySet[Any]:
    return get_user_model()._default_manager.all()


def find_user(name: str, lookup: str = "exact") -> Any:
    if not name.isprintable():
        return None
    return all_users().filter(**{f"{get_user_model().USERNAME_FIELD}__{lookup}": name}).first()


def new_user(name: str) -> Any:
    """Create a user with no password."""
    model = get_user_model()
    user = model(**{model.USERNAME_FIELD: name})
    user.set_unusable_password()
    try:
        user.full_clean()
    except ValidationError as error:
        problem = f"{name[:160]!r} cannot be a user name. {error.messages[0]}"
        raise Invalid(problem, field="name") from None
    user.save()
    return user


def owns_accounts() -> bool:
    """Whether the users are timetravel's own, and not those of a surrounding Django project."""
    return bool(getattr(settings, "TIMETRAVEL_OWNS_ACCOUNTS", False))


def uses_provider(user: Any) -> bool:
    identity: Identity | None = getattr(user, "timetravel_identity", None)
    return identity is not None and identity.issuer == conf.current().sign_in.oidc.issuer


def _can_sign_in(user: Any) -> bool:
    return bool(user.is_active) and (uses_provider(user) or user.has_usable_password())


def admins() -> list[Any]:
    """The active admins of all sources, oldest account first."""
    wanted = Q(pk__in=Grant.objects.filter(role=Role.ADMIN, source=None).values("user"))
    if hasattr(get_user_model(), "is_superuser"):
        wanted |= Q(is_superuser=True)
    found = all_users().filter(wanted).select_related("timetravel_identity").order_by("pk")
    return [user for user in found if user.is_active]


@contextmanager
def keeping_an_admin(*, force: bool = False) -> Iterator[None]:
    """A transaction that is undone if it takes away the last admin, or the last who can sign in."""
    with lock_accounts():
        before = admins()
        yield
        after = admins()
        able = [user for user in before if _can_sign_in(user)]
        if not force and ((before and not after) or (able and not any(map(_can_sign_in, after)))):
            raise LastAdmin(
                f"{(able or before)[0].get_username()} is the last admin"
                + (" who can sign in. " if after else ". ")
                + "First make somebody else an admin of all sources, and let them set a password."
            )


def set_roles(
    *,
    actor: Actor,
    name: str,
    roles: Collection[str],
    source: Source | None = None,
    force: bool = False,
) -> Any:
    """Give a user exactly these roles on one source, or on all. The provider's roles stay."""
    require(actor, Permission.ADMINISTER, source)
    for role in roles:
        check_role(role)
    with keeping_an_admin(force=force or actor == SHELL):  # the shell can always add one again
        user = find_user(name) or new_user(name)
        grants = Grant.objects.filter(user=user, source=source)
        was = sorted(grants.filter(from_provider=False).values_list("role", flat=True))
        grants.filter(Q(from_provider=False) | Q(role__in=roles)).delete()
        Grant.objects.bulk_create(Grant(user=user, role=role, source=source) for role in set(roles))
        SignInLink.objects.filter(user=user).exclude(limited_to__in=["", actor.key]).delete()
        details = {"user": user.get_username(), "roles": sorted(set(roles)), "roles_before": was}
        record(Event.USER_CHANGED, actor=actor, source=source, details=details)
        if set(was) - set(roles):
            end_lost_access(actor, user)
    return user


def end_lost_access(actor: Actor, user: Any) -> None:
    """End the tokens and links that rested on what a user has just lost.

    They are ended for good, so that giving the access back revives none of them.
    """
    revoke_orphans(actor)
    now = actor_for(user)
    if not (user.is_active and (now.roles or now.scoped)):
        SignInLink.objects.filter(user=user).delete()
    for link in SignInLink.objects.filter(issued_by=now.key).select_related("user"):
        if not _issuer_has_access(link):
            link.delete()


def _issuer_has_access(link: SignInLink) -> bool:
    """Whether the link's issuer, who may have kept it, could still issue it."""
    issuer = SHELL if link.issued_by == SYSTEM.key else actor_now(link.issued_by)
    return issuer is not None and not why_no_link(issuer, link.user)


def grants_of(user: Any) -> list[Grant]:
    return list(Grant.objects.filter(user=user).select_related("source").order_by("pk"))


def why_not_the_account(actor: Actor, user: Any) -> str:
    """Why the actor cannot disable this account or take it over, whatever their sources."""
    if actor == SHELL or (owns_accounts() and not getattr(user, "is_superuser", False)):
        return ""
    acting = find_user(actor.name) if actor.key.startswith("user:") else None
    if getattr(acting, "is_superuser", False):
        return ""
    return "This account belongs to the Django project, so it takes one of its superusers."


def why_no_link(actor: Actor, user: Any) -> str:
    """Why the actor may not issue this user a link, which must give its issuer nothing new."""
    if not user.is_active:
        return f"{user.get_username()} is disabled. Enable the account first."
    if may(actor, Permission.ADMINISTER):
        return why_not_the_account(actor, user)
    grants, mine = grants_of(user), set(administered_sources(actor))
    if not grants or any(grant.source not in mine for grant in grants):
        return "Their roles are not all on your sources, so it takes an admin of all sources."
    if user.last_login or _can_sign_in(user):
        return "They have signed in before, so a new link takes an admin of all sources."
    return why_not_the_account(actor, user)


@lock_accounts()
def issue_link(*, actor: Actor, user: Any, at_start: bool = False) -> str:
    """Make a sign-in link in place of the user's earlier ones, and return its secret.

    One that a server prints `at_start` replaces only its like, since another may be in the post.
    """
    require_somewhere(actor, Permission.ADMINISTER)
    if reason := why_no_link(actor, user):
        raise Forbidden(reason)
    secret = secrets.token_urlsafe(32)
    earlier = SignInLink.objects.filter(user=user)
    (earlier.filter(issued_by=SYSTEM.key) if at_start else earlier).delete()
    SignInLink.objects.create(
        user=user,
        digest=digest_of(secret),
        expires_at=timezone.now() + _LINK_LIFETIME,
        limited_to="" if may(actor, Permission.ADMINISTER) else actor.key,
        issued_by=SYSTEM.key if at_start else actor.key,
    )
    record(Event.LINK_ISSUED, actor=actor, details={"user": user.get_username()})
    return secret


def owner_of_link(secret: str) -> Any:
    """The user whom a link would sign in, or None if it no longer works. It is not spent."""
    valid = SignInLink.objects.filter(digest=digest_of(secret), expires_at__gt=timezone.now())
    link = valid.select_related("user").first()
    return link.user if link and _issuer_has_access(link) else None


def redeem_link(secret: str) -> Any:
    """Spend a link, and any other of its user's. Returns the user, to the first caller only."""
    user = owner_of_link(secret)
    if not (user and SignInLink.objects.filter(digest=digest_of(secret)).delete()[0]):
        return None
    SignInLink.objects.filter(user=user).delete()
    return user


def first_admin_link(*, always: bool = False) -> str | None:
    """A link for the first admin, unless some admin can already sign in."""
    found = admins()
    if not always and any(map(_can_sign_in, found)):
        return None
    try:
        admin = found[0] if found else set_roles(actor=SHELL, name="admin", roles=[Role.ADMIN])
    except Invalid:  # a project's own user model need not allow that name
        log.warning("There is no admin yet. Add one with the command: user add NAME --role admin")
        return None
    return issue_link(actor=SHELL, user=admin, at_start=True) if admin.is_active else None
