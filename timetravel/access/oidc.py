"""The OpenID Connect code flow with PKCE. Authlib, an extra, does the protocol."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from django.http import HttpRequest, HttpResponse

from timetravel.conf.signing_in import OidcConfig
from timetravel.errors import Forbidden, TimetravelError

log = logging.getLogger(__name__)
_TIMEOUT = 10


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
        """A claim's name may itself hold dots, as a URL does, or be a path into nested claims."""
        found: Any = self.values
        for part in [name] if name in self.values else name.split("."):
            found = found.get(part) if isinstance(found, Mapping) else None
        return found


def what_is_missing(config: OidcConfig) -> str:
    if not (find_spec("authlib") and find_spec("requests")):
        return "Single sign-on needs an extra: pip install 'timetravel-dashboard[oidc]'."
    if config.client_secret_env and not os.environ.get(config.client_secret_env):
        return f"Single sign-on needs the client's secret in {config.client_secret_env}."
    return ""


@cache
def _registered(issuer: str, client_id: str, secret: str | None, scope: str) -> Any:
    """Kept, since it remembers the provider's endpoints and keys."""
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
    """What the provider or the address says goes to no page: only its short code is shown."""
    if missing := what_is_missing(config):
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
