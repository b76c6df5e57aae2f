"""What admins do with people: listing, adding, changing, removing and disabling them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import QuerySet

from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Forbidden
from timetravel.models import Grant, Role, Source, Token

from . import users
from .permissions import Permission, may, require, visible
from .tokens import revoke_tokens

SourceRoles = tuple[Source | None, str]


@dataclass(frozen=True, slots=True)
class Person:
    """A user with their grants, for display."""

    user: Any
    grants: list[Grant]

    @property
    def key(self) -> int:
        """The user's number in addresses. Django finds a project's UUID by its number too."""
        return int(self.user.pk)

    @property
    def name(self) -> str:
        return str(self.user.get_username())

    @property
    def state(self) -> str:
        if not self.user.is_active:
            return "disabled"
        if users.uses_provider(self.user):
            return "single sign-on"
        return "password" if self.user.has_usable_password() else "no password yet"

    @property
    def roles(self) -> list[tuple[str, list[str]]]:
        """The roles by source's name. The empty name, which comes first, stands for all sources."""
        found = defaultdict(list)
        for grant in sorted(self.grants, key=lambda grant: Role.values.index(grant.role)):
            found[grant.source.name if grant.source else ""].append(grant.role)
        return sorted(found.items())


def _managed_grants(actor: Actor) -> QuerySet[Grant]:
    return visible(actor, Grant.objects.all(), "source", Permission.ADMINISTER)


def managed_users(actor: Actor) -> QuerySet[Any]:
    """The users that the actor manages: not a project's customers, nor other sources' people."""
    found = users.all_users().select_related("timetravel_identity")
    found = found.order_by(get_user_model().USERNAME_FIELD)
    if users.owns_accounts() and may(actor, Permission.ADMINISTER):
        return found
    return found.filter(pk__in=_managed_grants(actor).values("user"))


def as_people(actor: Actor, found: Iterable[Any]) -> list[Person]:
    people = {user.pk: Person(user, []) for user in found}
    for grant in _managed_grants(actor).filter(user__in=people).select_related("source"):
        people[grant.user_id].grants.append(grant)
    return list(people.values())


def change_roles(
    *,
    actor: Actor,
    name: str,
    add: Collection[SourceRoles] = (),
    drop: Collection[SourceRoles] = (),
) -> Any:
    """Add and drop some roles. The rest stay, so two admins at once keep each other's work."""
    with users.keeping_an_admin():
        user = users.find_user(name)
        grants = users.grants_of(user) if user else []
        current = {(grant.source, grant.role) for grant in grants if not grant.from_provider}
        wanted = (current | set(add)) - set(drop)
        for source in dict.fromkeys(source for source, _ in (*add, *drop)):
            roles = [role for where, role in wanted if where == source]
            user = users.set_roles(actor=actor, name=name, roles=roles, source=source, force=True)
    return user


def remove_roles(
    *, actor: Actor, user: Any, sources: Collection[Source | None] = (), force: bool = False
) -> None:
    """Take away a user's roles on these sources, or else all, the provider's included."""
    with users.keeping_an_admin(force=force):
        name, current = user.get_username(), [grant.source for grant in users.grants_of(user)]
        for source in dict.fromkeys(sources or current):
            Grant.objects.filter(user=user, source=source).update(from_provider=False)
            users.set_roles(actor=actor, name=name, roles=[], source=source, force=True)


def tokens_made_by(user: Any) -> QuerySet[Token]:
    return Token.objects.filter(created_by=f"user:{user.pk}"[:40]).in_use()


def ended_among(tokens: Iterable[Token]) -> str:
    """A sentence that names those of the tokens that are now revoked, if there are any."""
    ended = Token.objects.filter(pk__in=[token.pk for token in tokens]).exclude(revoked_at=None)
    names = ", ".join(token.name for token in ended.order_by("pk"))
    return names and f"These tokens that they made are revoked: {names}."


def revoke_tokens_of(*, actor: Actor, user: Any) -> None:
    """Revoke all the tokens that a user made, although they keep their access."""
    for token in tokens_made_by(user):
        revoke_tokens(actor=actor, key=token.pk)


def set_active(*, actor: Actor, user: Any, active: bool, force: bool = False) -> None:
    """Enable or disable an account. Disabling drops the password, and so ends all sessions."""
    require(actor, Permission.ADMINISTER)
    if reason := users.why_not_the_account(actor, user):
        raise Forbidden(reason)
    with users.keeping_an_admin(force=force):
        user = users.all_users().get(pk=user.pk)
        if not user.is_active:  # perhaps by the Django project, which ends nothing here
            users.end_lost_access(actor, user)
        user.is_active = active
        if not active:
            user.set_unusable_password()
        user.save(update_fields=["is_active", "password"])
        details = {"user": user.get_username(), "account": "enabled" if active else "disabled"}
        record(Event.USER_CHANGED, actor=actor, details=details)
        if not active:
            users.end_lost_access(actor, user)
