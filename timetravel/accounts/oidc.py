"""Single sign-on: the OpenID Connect code flow, and the account and roles that follow from it.

Authlib, an extra, does the protocol.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from django.http import HttpRequest, HttpResponse

from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.conf import OidcConfig, RoleRule
from timetravel.errors import Forbidden, Invalid, TimetravelError, needs_extra
from timetravel.models import Grant, Identity, SignInLink, Source

from . import users
from .actions import SourceRoles
from .permissions import actor_for

log = logging.getLogger(__name__)

_TIMEOUT = 10

_PROVIDER = Actor("system", "single sign-on")
# Whether a rule matches, or else why that cannot be told.
_Match = bool | TimetravelError


class Unavailable(TimetravelError):
    """The provider or its set-up is at fault, not the person."""


@dataclass(frozen=True, slots=True)
class Claims:
    """What the provider says of a person."""

    values: Mapping[str, Any]
    # Why UserInfo could not be used. A claim that is absent is then not known, rather than empty.
    gap: TimetravelError | None = None

    @property
    def subject(self) -> str:
        return str(self.values["sub"])

    def get(self, name: str) -> Any:
        """A claim by its name, which may hold dots, or by a path into nested claims."""
        found: Any = self.values
        for part in [name] if name in self.values else name.split("."):
            found = found.get(part) if isinstance(found, Mapping) else None
        return found


def _what_is_missing(config: OidcConfig) -> str:
    if not (find_spec("authlib") and find_spec("requests")):
        return needs_extra("Single sign-on", "oidc")
    if config.client_secret_env and not os.environ.get(config.client_secret_env):
        return f"Single sign-on needs the client's secret in {config.client_secret_env}."
    return ""


@cache
def _registered(issuer: str, client_id: str, secret: str | None, scope: str) -> Any:
    """Authlib's client. It is cached, since it remembers the provider's endpoints and keys."""
    from authlib.integrations.django_client import OAuth

    return OAuth().register(
        "timetravel",
        client_id=client_id,
        client_secret=secret,
        server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": scope,
            "code_challenge_method": "S256",
            "default_timeout": _TIMEOUT,
        },
    )


@contextmanager
def _client(config: OidcConfig) -> Iterator[Any]:
    """The client, with its errors turned into ours. No page shows more of one than its code."""
    if missing := _what_is_missing(config):
        raise Unavailable(missing)
    from authlib.common.errors import AuthlibBaseError
    from joserfc.errors import JoseError

    scope = " ".join(dict.fromkeys(["openid", *config.scopes]))
    secret = os.environ.get(config.client_secret_env)
    try:
        client = _registered(config.issuer, config.client_id, secret, scope)
        if (named := client.load_server_metadata().get("issuer")) != config.issuer:
            raise Unavailable(f"The provider calls itself {named!r}. Set that as the issuer.")
        yield client
    except (AuthlibBaseError, JoseError) as error:
        code = str(error.error)
        if code == "mismatching_state":
            raise Forbidden("That sign-in was not started here, or has expired.") from None
        code = code if code.isidentifier() and len(code) < 40 else "an error"
        raise Forbidden(f"Single sign-on did not succeed: {code}.") from None
    except (OSError, ValueError, RuntimeError) as error:
        log.warning("The provider %s could not be used: %s", config.issuer, type(error).__name__)
        raise Unavailable("The sign-in provider is not answering as it should.") from None


def send_to_provider(config: OidcConfig, request: HttpRequest, callback: str) -> HttpResponse:
    with _client(config) as client:
        response: HttpResponse = client.authorize_redirect(request, callback)
    return response


def claims_from(config: OidcConfig, request: HttpRequest) -> Claims:
    """The checked ID token's claims, and those that the provider only gives when asked."""
    with _client(config) as client:
        required = {
            "iss": {"essential": True, "value": config.issuer},
            "aud": {"essential": True, "value": config.client_id},
        }
        token = client.authorize_access_token(request, claims_options=required)
        claims = dict(token.get("userinfo") or {})
        subject = claims.get("sub")
        if not (isinstance(subject, str) and 0 < len(subject) <= 255 and subject.isprintable()):
            raise Forbidden("The provider sent no ID token that names you.")
        lacking = any(Claims(claims).get(name) is None for name in _needed(config))
        if not (lacking and client.server_metadata.get("userinfo_endpoint")):
            return Claims(claims)
        try:
            more = dict(client.userinfo(token=token))
        except Exception as error:  # the ID token may be enough, whatever went wrong here
            log.warning("UserInfo of %s could not be read: %s", config.issuer, type(error).__name__)
            return Claims(claims, Unavailable("The provider's UserInfo endpoint gave no answer."))
    if more.get("sub") != subject:
        log.warning("UserInfo of %s has another sub than the ID token.", config.issuer)
        problem = "The provider's UserInfo is about somebody else: its sub is not the ID token's."
        return Claims(claims, Forbidden(problem))
    # That an address is verified counts only from where that same address was given.
    if claims.get("email") != more.get("email"):
        (more if "email" in claims else claims).pop(config.verified_claim, None)
    return Claims(more | claims)


def _needed(config: OidcConfig) -> Iterator[str]:
    yield config.name_claim
    if any(rule.group for rule in config.roles):
        yield config.groups_claim
    if any(rule.email for rule in config.roles):
        yield from ("email", config.verified_claim)


@dataclass(frozen=True, slots=True)
class _RuleRoles:
    """The roles that the rules give, and those for which the provider said too little to tell."""

    given: set[SourceRoles]
    doubted: dict[SourceRoles, TimetravelError]


def _in_group(config: OidcConfig, group: str, claims: Claims) -> _Match:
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


def _has_address(config: OidcConfig, wanted: str, claims: Claims) -> _Match:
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


def _matches(config: OidcConfig, rule: RoleRule, claims: Claims) -> _Match:
    parts = [
        _in_group(config, rule.group, claims) if rule.group else True,
        _has_address(config, rule.email, claims) if rule.email else True,
    ]
    if False in parts:
        return False
    return next((part for part in parts if part is not True), True)


def _roles_by_rule(config: OidcConfig, claims: Claims) -> _RuleRoles:
    """Apply the configured rules. One for a source that does not exist gives nothing."""
    named = Source.objects.filter(name__in=[rule.source for rule in config.roles], origin=None)
    sources: dict[str, Source | None] = {"": None, **{source.name: source for source in named}}
    matches = [
        ((sources[rule.source], rule.role), _matches(config, rule, claims))
        for rule in config.roles
        if rule.source in sources
    ]
    given = {role_at for role_at, match in matches if match is True}
    doubted = {
        role_at: match
        for role_at, match in matches
        if not isinstance(match, bool) and role_at not in given
    }
    return _RuleRoles(given, doubted)


def _known(config: OidcConfig, claims: Claims) -> Any:
    identities = Identity.objects.filter(issuer=config.issuer, subject=claims.subject)
    return users.all_users().filter(pk__in=identities.values("user")).first()


def _new_account(config: OidcConfig, claims: Claims) -> Any:
    """Create the account. A name or an address never opens an existing one: people choose those."""
    name = str(claims.get(config.name_claim) or claims.get("email") or claims.subject)
    if users.find_user(name, "iexact"):
        raise Forbidden(
            f"An account named {name} exists already. If it is yours, sign in with its password "
            f"or a link, and connect {config.label} on your account page."
        )
    try:
        user = users.new_user(name)
    except Invalid as error:
        raise Forbidden(f"{error} Ask an admin to change sign_in.oidc.name_claim.") from None
    Identity.objects.create(user=user, issuer=config.issuer, subject=claims.subject)
    record(Event.USER_CHANGED, actor=_PROVIDER, details={"user": name, "account": "created"})
    return user


def _apply(user: Any, roles: _RuleRoles) -> None:
    """Bring the user's roles from the provider up to date.

    One in doubt is neither given nor taken.
    """
    grants = {(grant.source, grant.role): grant for grant in users.grants_of(user)}
    lost = {role_at for role_at, grant in grants.items() if grant.from_provider}
    lost -= roles.given | roles.doubted.keys()
    gained = roles.given - grants.keys()
    Grant.objects.filter(pk__in=[grants[role_at].pk for role_at in lost]).delete()
    Grant.objects.bulk_create(
        Grant(user=user, source=source, role=role, from_provider=True) for source, role in gained
    )
    for source in {source for source, _ in lost | gained}:
        details = {"user": user.get_username()}
        for name, pairs in (("roles", grants.keys() - lost | gained), ("roles_before", grants)):
            details[name] = sorted(role for where, role in pairs if where == source)
        record(Event.USER_CHANGED, actor=_PROVIDER, source=source, details=details)
    if lost:
        users.end_lost_access(_PROVIDER, user)


def admit(config: OidcConfig, claims: Claims) -> tuple[Any, str]:
    """The user to sign in, and why they may lack a role, if the provider said too little.

    Roles that the rules no longer give are lost even if the sign-in is refused.
    """
    with users.lock_accounts():
        user, roles = _known(config, claims), _roles_by_rule(config, claims)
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
    for grant in users.grants_of(user):
        if grant.from_provider and (unconfirmed := roles.doubted.get((grant.source, grant.role))):
            raise type(unconfirmed)(f"{unconfirmed} You keep your role {grant.role} meanwhile.")
    return user, str(doubt or "")


@users.lock_accounts()
def connect(config: OidcConfig, claims: Claims, user: Any) -> None:
    """Tie an account to an identity, for a user who has just shown that both are theirs."""
    if _known(config, claims) not in (None, user):
        raise Forbidden("That identity belongs to another account here.")
    identity = {"issuer": config.issuer, "subject": claims.subject}
    Identity.objects.update_or_create(user=user, defaults=identity)
    # Whoever invited them may hold a session or a link, and must not gain the provider's roles.
    SignInLink.objects.filter(user=user).delete()
    if users.owns_accounts():
        user.set_unusable_password()
        user.save(update_fields=["password"])
    details = {"user": user.get_username(), "connected_to": config.issuer}
    record(Event.USER_CHANGED, actor=actor_for(user), details=details)
    _apply(user, _roles_by_rule(config, claims))
