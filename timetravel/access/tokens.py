"""API tokens."""

import hashlib
import secrets

from django.db import transaction
from django.utils import timezone

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Invalid
from timetravel.models import Role, Token

from .permissions import Permission, require


def digest_of(secret: str) -> str:
    """A fast hash is enough: the secret is 256 random bits, not a password."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def check_role(role: str) -> None:
    if role not in Role.values:
        raise Invalid(f"{role!r} is not a role. Choose from {', '.join(Role.values)}.")


@transaction.atomic
def create_token(*, actor: Actor, name: str, role: str) -> str:
    """Returns the token, which cannot be recovered later."""
    require(actor, Permission.ADMINISTER)
    check_role(role)
    if not name.strip() or len(name) > 100 or not name.isprintable():
        raise Invalid("A token's name must be 1 to 100 printable characters.")
    secret = f"tt_{secrets.token_urlsafe(32)}"
    token = Token.objects.create(name=name, role=role, digest=digest_of(secret))
    record(Event.TOKEN_CREATED, actor=actor, details={"name": name, "role": role, "id": token.pk})
    return secret


@transaction.atomic
def revoke_tokens(*, actor: Actor, name: str) -> int:
    require(actor, Permission.ADMINISTER)
    count = Token.objects.filter(name=name, revoked_at=None).update(revoked_at=timezone.now())
    if not count:
        raise Invalid(f"No token in use is named {name!r}.")
    record(Event.TOKEN_REVOKED, actor=actor, details={"name": name, "count": count})
    return count


def actor_for_token(secret: str) -> Actor | None:
    token = Token.objects.filter(digest=digest_of(secret), revoked_at=None).first()
    return Actor(f"token:{token.pk}", token.name, frozenset({token.role})) if token else None
