"""Which account and roles a person has, given what the OpenID Connect provider says of them."""

from collections.abc import Mapping
from typing import Any

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.conf.signing_in import OidcConfig, RoleRule
from timetravel.errors import Forbidden, Invalid
from timetravel.models import Grant, SignInLink, Source
from timetravel.models.access import Identity

from .locking import in_turn
from .permissions import actor_for
from .users import all_users, find_user, grants_of, new_user, owns_accounts

PROVIDER = Actor("system", "single sign-on")
Claims = Mapping[str, Any]


def _groups(config: OidcConfig, claims: Claims) -> list[Any]:
    """A claim's name may itself hold dots, as a URL does, or be a path into nested claims."""
    found: Any = claims
    for part in [name] if (name := config.groups_claim) in claims else name.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    return found if isinstance(found, list) else [found]


def _matches(rule: RoleRule, groups: list[Any], claims: Claims) -> bool:
    if rule.group and rule.group not in groups:
        return False
    if not rule.email:
        return True
    email = str(claims.get("email", ""))
    if claims.get("email_verified") not in (True, "true") or not email.isascii():
        return False
    return rule.email.lower() in (email.lower(), "@" + email.lower().partition("@")[2])


def roles_by_rule(config: OidcConfig, claims: Claims) -> set[tuple[Source | None, str]]:
    """A rule for a source that does not exist gives nothing."""
    groups = _groups(config, claims)
    rules = [rule for rule in config.roles if _matches(rule, groups, claims)]
    named = Source.objects.filter(name__in=[rule.source for rule in rules], origin=None)
    sources: dict[str, Source | None] = {"": None, **{source.name: source for source in named}}
    return {(sources[rule.source], rule.role) for rule in rules if rule.source in sources}


def _known(config: OidcConfig, claims: Claims) -> Any:
    identities = Identity.objects.filter(issuer=config.issuer, subject=claims["sub"])
    return all_users().filter(pk__in=identities.values("user")).first()


def _new_account(config: OidcConfig, claims: Claims) -> Any:
    """People can often choose their name and address at a provider, so neither opens an account."""
    name = str(claims.get(config.name_claim) or claims.get("email") or claims["sub"])
    if find_user(name, "iexact"):
        raise Forbidden(
            f"An account named {name} exists already. If it is yours, sign in with its password "
            f"or a link, and connect {config.label} on your account page."
        )
    try:
        user = new_user(name)
    except Invalid as error:
        raise Forbidden(f"{error} Ask an admin to change sign_in.oidc.name_claim.") from None
    Identity.objects.create(user=user, issuer=config.issuer, subject=claims["sub"])
    record(Event.USER_CHANGED, actor=PROVIDER, details={"user": name, "account": "created"})
    return user


def _apply(user: Any, wanted: set[tuple[Source | None, str]]) -> None:
    grants = {(grant.source, grant.role): grant for grant in grants_of(user)}
    lost = {held for held, grant in grants.items() if grant.from_provider} - wanted
    gained = wanted - grants.keys()
    Grant.objects.filter(pk__in=[grants[held].pk for held in lost]).delete()
    Grant.objects.bulk_create(
        Grant(user=user, source=source, role=role, from_provider=True) for source, role in gained
    )
    for source in {source for source, _ in lost | gained}:
        details = {"user": user.get_username()}
        for name, held in (("roles", grants.keys() - lost | gained), ("roles_before", grants)):
            details[name] = sorted(role for where, role in held if where == source)
        record(Event.USER_CHANGED, actor=PROVIDER, source=source, details=details)


def admit(config: OidcConfig, claims: Claims) -> Any:
    """The user to sign in. Roles that the rules no longer give are lost even if that fails."""
    with in_turn():
        user, wanted = _known(config, claims), roles_by_rule(config, claims)
        if user is None and wanted:
            user = _new_account(config, claims)
        if user is not None:
            _apply(user, wanted)
    if user is not None and not user.is_active:
        raise Forbidden(f"The account {user.get_username()} is disabled.")
    if user is None or not ((actor := actor_for(user)).roles or actor.scoped):
        raise Forbidden("You have no role here. Ask an admin for one.")
    return user


@in_turn()
def connect(config: OidcConfig, claims: Claims, user: Any) -> None:
    """For a user who has just shown that both the account and the identity are theirs."""
    if _known(config, claims) not in (None, user):
        raise Forbidden("That identity belongs to another account here.")
    identity = {"issuer": config.issuer, "subject": claims["sub"]}
    Identity.objects.update_or_create(user=user, defaults=identity)
    # Whoever invited them may hold a session or a link, and must not gain the provider's roles.
    SignInLink.objects.filter(user=user).delete()
    if owns_accounts():
        user.set_unusable_password()
        user.save(update_fields=["password"])
    details = {"user": user.get_username(), "connected_to": config.issuer}
    record(Event.USER_CHANGED, actor=actor_for(user), details=details)
    _apply(user, roles_by_rule(config, claims))
