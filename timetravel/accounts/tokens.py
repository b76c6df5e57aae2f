"""API tokens: one role each, on all sources or on some, until they expire or are revoked.

One that a person made lasts only while they could make it again.
"""

import datetime as dt
import hashlib
import re
import secrets
from collections.abc import Sequence

from django.contrib.auth import get_user_model
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel.audit.events import SHELL, SYSTEM, Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Forbidden, Invalid
from timetravel.models import Role, Source, Token, TokenScope
from timetravel.models.accounts import TokenQuerySet

from .permissions import Permission, actor_for, may, require_somewhere, visible

PROGRAM_ROLES = (Role.AGENT, Role.APPLICATION)
# In `Actor.scoped`, the key of a source that the token's first push will make. No row has it.
_NOT_YET = 0
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_USE_NOTED_EVERY = dt.timedelta(hours=1)


def digest_of(secret: str) -> str:
    """The stored form of a secret. A fast hash is enough, since it is 256 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def check_role(role: str) -> None:
    if role not in Role.values:
        choices = ", ".join(Role.values)
        raise Invalid(f"{role!r} is not a role. Choose from {choices}.", field="role")


def read_expiry(text: str) -> dt.datetime | None:
    """Parse "12h", "90d", "never", a date or a time. A date lasts to its end."""
    text = text.strip()
    if text == "never":
        return None
    try:
        if period := re.fullmatch(r"(\d{1,5}) ?([smhd])", text):
            return timezone.now() + dt.timedelta(seconds=int(period[1]) * _SECONDS[period[2]])
        when = dt.datetime.fromisoformat(f"{text}T23:59:59" if len(text) == 10 else text)
        return (when if when.tzinfo else timezone.make_aware(when)).astimezone(dt.UTC)
    except (ValueError, OverflowError):
        problem = f"{text[:40]!r} is not an expiry. Write 12h, 90d, 2030-06-30 or never."
        raise Invalid(problem, field="expires") from None


def administered_sources(actor: Actor) -> QuerySet[Source]:
    """The sources on which the actor can give roles. Experiments follow their origin's."""
    return visible(actor, Source.objects.filter(origin=None), "pk", Permission.ADMINISTER)


def administered_source(actor: Actor, name: str) -> Source:
    sources = administered_sources(actor)
    if _is_name(name) and (found := sources.filter(name=name).first()):
        return found
    if not may(actor, Permission.ADMINISTER):
        raise Forbidden(f"You are not an admin of a source named {name!r}.")
    known = ", ".join(source.name for source in sources[:20]) or "none"
    raise Invalid(f"No source is named {name!r}. Known: {known}.", field="sources")


@transaction.atomic
def create_token(
    *,
    actor: Actor,
    name: str,
    role: str,
    sources: Sequence[Source | str] = (),
    expires_at: dt.datetime | None = None,
) -> str:
    """Make a token, and return its secret, which is not kept. With no sources, it is for all."""
    require_somewhere(actor, Permission.ADMINISTER)
    check_role(role)
    if not _is_name(name):
        raise Invalid("A token's name must be 1 to 100 printable characters.", field="name")
    if expires_at and expires_at <= timezone.now():
        raise Invalid("A token must expire in the future.", field="expires")
    if expires_at and expires_at.year >= 9000:
        raise Invalid("A token that should never expire needs no date.", field="expires")
    if not sources and not may(actor, Permission.ADMINISTER):
        raise Forbidden("Only an admin of all sources can make a token for all sources.")
    names = sorted({str(source).strip() for source in sources})
    scopes = [_scope(actor, role, source) for source in names]
    secret = f"tt_{secrets.token_urlsafe(32)}"
    token = Token.objects.create(
        name=name,
        role=role,
        digest=digest_of(secret),
        expires_at=expires_at,
        created_by=actor.key,
        created_by_name=actor.name,
        everywhere=not scopes,
    )
    token.scopes.add(*scopes, bulk=False)
    details = {"name": name, "role": role, "id": token.pk, "sources": names or "all"}
    details["expires_at"] = expires_at and expires_at.isoformat(timespec="seconds")
    record(Event.TOKEN_CREATED, actor=actor, source=_only_source(token), details=details)
    return secret


def managed_tokens(actor: Actor) -> TokenQuerySet:
    """The tokens that the actor manages: those that reach no further than their sources."""
    if may(actor, Permission.ADMINISTER):
        return Token.objects.all()
    within = TokenScope.objects.filter(source__in=administered_sources(actor))
    beyond = TokenScope.objects.exclude(pk__in=within).values("token")
    return Token.objects.filter(pk__in=within.values("token")).exclude(pk__in=beyond)


@transaction.atomic
def revoke_tokens(*, actor: Actor, name: str = "", key: int | None = None) -> int:
    """Revoke all tokens of a name, or the one with this key."""
    require_somewhere(actor, Permission.ADMINISTER)
    tokens = managed_tokens(actor).filter(revoked_at=None)
    if key is not None:
        found = list(tokens.filter(pk=key))
    else:
        found = list(tokens.filter(name=name)) if _is_name(name) else []
    keys = [token.pk for token in found]
    count = Token.objects.filter(pk__in=keys, revoked_at=None).update(revoked_at=timezone.now())
    if not count:
        wanted = f"is named {name!r}" if key is None else f"has the ID {key}"
        raise Invalid(f"No token in use {wanted}.")
    details = {"name": found[0].name, "count": count, "ids": keys}
    source = _only_source(found[0]) if len(found) == 1 else None
    record(Event.TOKEN_REVOKED, actor=actor, source=source, details=details)
    return count


def revoke_orphans(actor: Actor = SYSTEM) -> None:
    """Revoke the tokens whose makers could not make them today. Call it when access is reduced."""
    for token in Token.objects.exclude(created_by=SHELL.key).in_use().order_by("pk"):
        if not _maker_has_access(token):
            _revoke_orphan(token, actor)


def actor_for_token(secret: str) -> Actor | None:
    token = Token.objects.filter(digest=digest_of(secret)).in_use().first()
    if token is None:
        return None
    # A Django project can disable, demote or delete its users without telling this app.
    if not _maker_has_access(token):
        _revoke_orphan(token, SYSTEM)
        return None
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at > _USE_NOTED_EVERY:
        Token.objects.filter(pk=token.pk).update(last_used_at=now)
    return _actor_of(token)


def actor_now(key: str) -> Actor | None:
    """The actor with this key, with today's roles. None if they are revoked or disabled."""
    if key.startswith("user:"):
        lookup = "pk__startswith" if len(key) == 40 else "pk"  # a UUID does not fit a key whole
        users = get_user_model()._default_manager.filter(**{lookup: key.removeprefix("user:")})
        return actor_for(user) if (user := users.first()) and user.is_active else None
    if key == SHELL.key:
        return SHELL
    token = Token.objects.filter(pk=_token_key(key) or 0).in_use().first()
    return _actor_of(token) if token and _maker_has_access(token) else None


def require_push(actor: Actor, source_name: str) -> None:
    """Like `require`, for a source that may not exist yet. No name stands for all sources."""
    if may(actor, Permission.PUSH):
        return
    require_somewhere(actor, Permission.PUSH)
    name = source_name.strip()
    if not _is_name(name):
        raise Forbidden("You may push to some sources only, so name the source.")
    key = _token_key(actor.key)
    if key and TokenScope.objects.filter(token=key, name=name).exists():
        return
    if not may(actor, Permission.PUSH, Source.objects.filter(name=name).first()):
        raise Forbidden(f"You may not push to a source named {name!r}.")


def person_behind(actor: Actor) -> str:
    """The key of the person who made this token, or else of the actor itself.

    Tokens from the command line all stand for the command line, since one person can make any
    number of them.
    """
    key = _token_key(actor.key)
    maker = key and Token.objects.filter(pk=key).values_list("created_by", flat=True).first()
    return person_behind(Actor(maker, "")) if maker else actor.key


def _scope(actor: Actor, role: str, name: str) -> TokenScope:
    if role in PROGRAM_ROLES and may(actor, Permission.ADMINISTER):
        if not _is_name(name):
            raise Invalid("A source's name must be 1 to 100 printable characters.", field="sources")
        if not Source.objects.filter(name=name).exists():
            return TokenScope(name=name)
    return TokenScope(name=name, source=administered_source(actor, name))


def _only_source(token: Token) -> Source | None:
    """The source to whose part of the trail a change of this token belongs."""
    scopes = list(token.scopes.all())
    return scopes[0].source if len(scopes) == 1 else None


def _maker_has_access(token: Token) -> bool:
    if token.created_by == SHELL.key:
        return True
    if (maker := actor_now(token.created_by)) is None:
        return False
    if may(maker, Permission.ADMINISTER):
        return True
    scopes = token.scopes.select_related("source")
    return not token.everywhere and all(
        may(maker, Permission.ADMINISTER, scope.source) for scope in scopes
    )


@transaction.atomic
def _revoke_orphan(token: Token, actor: Actor) -> None:
    if Token.objects.filter(pk=token.pk, revoked_at=None).update(revoked_at=timezone.now()):
        details = {"name": token.name, "count": 1, "ids": [token.pk]}
        details["reason"] = f"Its maker, {token.created_by_name}, no longer has that access."
        record(Event.TOKEN_REVOKED, actor=actor, source=_only_source(token), details=details)


def _actor_of(token: Token) -> Actor:
    if token.everywhere:
        return Actor(f"token:{token.pk}", token.name, frozenset({token.role}))
    scoped = frozenset((token.role, _bind(scope)) for scope in token.scopes.all())
    return Actor(f"token:{token.pk}", token.name, scoped=scoped)


def _bind(scope: TokenScope) -> int:
    """The key of a scope's source. Once bound, it never passes to a later source of that name."""
    if scope.source_id is None:
        scope.source = Source.objects.filter(name=scope.name, origin=None).first()
        if scope.source:
            scope.save(update_fields=["source"])
    return scope.source_id or _NOT_YET


def _token_key(actor_key: str) -> int | None:
    kind, _, key = actor_key.partition(":")
    return int(key) if kind == "token" and key.isdecimal() else None


def _is_name(text: str) -> bool:
    return bool(text.strip()) and len(text) <= 100 and text.isprintable()
