"""Which account and roles a person has, given what the OpenID Connect provider says of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.conf.signing_in import OidcConfig, RoleRule
from timetravel.errors import Forbidden, Invalid, TimetravelError
from timetravel.models import Grant, SignInLink, Source
from timetravel.models.access import Identity

from .locking import in_turn
from .oidc import Claims
from .permissions import actor_for
from .users import all_users, end_lost_access, find_user, grants_of, new_user, owns_accounts

PROVIDER = Actor("system", "single sign-on")
Held = tuple[Source | None, str]
# Whether a rule matches, or else why that cannot be told.
Match = bool | TimetravelError


@dataclass(frozen=True, slots=True)
class RuleRoles:
    """The roles that the rules give, and those for which the provider said too little to tell."""

    given: set[Held]
    doubted: dict[Held, TimetravelError]


def _in_group(config: OidcConfig, group: str, claims: Claims) -> Match:
    name = config.groups_claim
    if (found := claims.get(name)) is not None:
        return group in (found if isinstance(found, list) else [found])
    elsewhere = claims.get("_claim_names")
    if (isinstance(elsewhere, Mapping) and name in elsewhere) or claims.get("hasgroups"):
        return Forbidden(
            f"You are in too many groups for the provider to list in {name} (a groups overage). "
            "Ask an admin to have it send only the groups that are assigned to this application."
        )
    return claims.gap or False


def _has_address(config: OidcConfig, wanted: str, claims: Claims) -> Match:
    if (found := claims.get("email")) is None:
        return claims.gap or False
    email = str(found)
    spellings = email.lower(), "@" + email.lower().partition("@")[2]
    if not email.isascii() or wanted.lower() not in spellings:
        return False
    if (verified := claims.get(config.verified_claim)) is None:
        return claims.gap or Forbidden(
            f"The provider sent no {config.verified_claim} claim, so your address cannot be "
            "relied on. Ask an admin to have it sent, or to set sign_in.oidc.verified_claim."
        )
    return verified in (True, "true")


def _matches(config: OidcConfig, rule: RoleRule, claims: Claims) -> Match:
    parts = [
        _in_group(config, rule.group, claims) if rule.group else True,
        _has_address(config, rule.email, claims) if rule.email else True,
    ]
    if False in parts:
        return False
    return next((part for part in parts if part is not True), True)


def roles_by_rule(config: OidcConfig, claims: Claims) -> RuleRoles:
    """A rule for a source that does not exist gives nothing."""
    named = Source.objects.filter(name__in=[rule.source for rule in config.roles], origin=None)
    sources: dict[str, Source | None] = {"": None, **{source.name: source for source in named}}
    matches = [
        ((sources[rule.source], rule.role), _matches(config, rule, claims))
        for rule in config.roles
        if rule.source in sources
    ]
    given = {held for held, match in matches if match is True}
    doubted = {
        held: match for held, match in matches if not isinstance(match, bool) and held not in given
    }
    return RuleRoles(given, doubted)


def _known(config: OidcConfig, claims: Claims) -> Any:
    identities = Identity.objects.filter(issuer=config.issuer, subject=claims.subject)
    return all_users().filter(pk__in=identities.values("user")).first()


def _new_account(config: OidcConfig, claims: Claims) -> Any:
    """People can often choose their name and address at a provider, so neither opens an account."""
    name = str(claims.get(config.name_claim) or claims.get("email") or claims.subject)
    if find_user(name, "iexact"):
        raise Forbidden(
            f"An account named {name} exists already. If it is yours, sign in with its password "
            f"or a link, and connect {config.label} on your account page."
        )
    try:
        user = new_user(name)
    except Invalid as error:
        raise Forbidden(f"{error} Ask an admin to change sign_in.oidc.name_claim.") from None
    Identity.objects.create(user=user, issuer=config.issuer, subject=claims.subject)
    record(Event.USER_CHANGED, actor=PROVIDER, details={"user": name, "account": "created"})
    return user


def _apply(user: Any, roles: RuleRoles) -> None:
    """A role that is in doubt is neither given nor taken."""
    grants = {(grant.source, grant.role): grant for grant in grants_of(user)}
    lost = {held for held, grant in grants.items() if grant.from_provider}
    lost -= roles.given | roles.doubted.keys()
    gained = roles.given - grants.keys()
    Grant.objects.filter(pk__in=[grants[held].pk for held in lost]).delete()
    Grant.objects.bulk_create(
        Grant(user=user, source=source, role=role, from_provider=True) for source, role in gained
    )
    for source in {source for source, _ in lost | gained}:
        details = {"user": user.get_username()}
        for name, held in (("roles", grants.keys() - lost | gained), ("roles_before", grants)):
            details[name] = sorted(role for where, role in held if where == source)
        record(Event.USER_CHANGED, actor=PROVIDER, source=source, details=details)
    if lost:
        end_lost_access(PROVIDER, user)


def admit(config: OidcConfig, claims: Claims) -> tuple[Any, str]:
    """The user to sign in, and why they may lack a role, if the provider said too little.

    Roles that the rules no longer give are lost even if the sign-in is refused.
    """
    with in_turn():
        user, roles = _known(config, claims), roles_by_rule(config, claims)
        if user is None and roles.given:
            user = _new_account(config, claims)
        if user is not None:
            _apply(user, roles)
    doubt = next(iter(roles.doubted.values()), None)
    if user is not None and not user.is_active:
        raise Forbidden(f"The account {user.get_username()} is disabled.")
    if user is None or not ((actor := actor_for(user)).roles or actor.scoped):
        raise doubt or Forbidden("You have no role here. Ask an admin for one.")
    # They keep a role that is in doubt, but get no session in which to use it.
    for grant in grants_of(user):
        if grant.from_provider and (unconfirmed := roles.doubted.get((grant.source, grant.role))):
            raise type(unconfirmed)(f"{unconfirmed} You keep your role {grant.role} meanwhile.")
    return user, str(doubt or "")


@in_turn()
def connect(config: OidcConfig, claims: Claims, user: Any) -> None:
    """For a user who has just shown that both the account and the identity are theirs."""
    if _known(config, claims) not in (None, user):
        raise Forbidden("That identity belongs to another account here.")
    identity = {"issuer": config.issuer, "subject": claims.subject}
    Identity.objects.update_or_create(user=user, defaults=identity)
    # Whoever invited them may hold a session or a link, and must not gain the provider's roles.
    SignInLink.objects.filter(user=user).delete()
    if owns_accounts():
        user.set_unusable_password()
        user.save(update_fields=["password"])
    details = {"user": user.get_username(), "connected_to": config.issuer}
    record(Event.USER_CHANGED, actor=actor_for(user), details=details)
    _apply(user, roles_by_rule(config, claims))
