"""The `[sign_in]` table: throttling and single sign-on."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from timetravel.errors import Invalid

PERSON_ROLES = ("viewer", "reviewer", "engineer", "operator", "auditor", "admin")


@dataclass(frozen=True)
class RoleRule:
    role: str
    group: str = ""
    email: str = ""  # one address, or "@example.com"
    source: str = ""

    def __post_init__(self) -> None:
        if self.role not in PERSON_ROLES:
            raise Invalid(f"role must be one of {', '.join(PERSON_ROLES)}.")
        if not self.group and not self.email:
            raise Invalid("group or email must say who gets the role.")
        if self.email and self.email.count("@") != 1:
            raise Invalid('email must be an address, or a domain such as "@example.com".')


@dataclass(frozen=True)
class OidcConfig:
    issuer: str = ""
    client_id: str = ""
    client_secret_env: str = "TIMETRAVEL_OIDC_SECRET"
    label: str = "single sign-on"
    scopes: list[str] = field(default_factory=lambda: ["profile", "email"])
    name_claim: str = "preferred_username"
    groups_claim: str = "groups"
    verified_claim: str = "email_verified"
    session: float = 12 * 3600
    roles: list[RoleRule] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (self.client_id or self.roles) and not self.issuer:
            raise Invalid("issuer is missing.")
        if self.issuer and not self.client_id:
            raise Invalid("client_id is missing.")
        if self.issuer and not _is_safe(self.issuer):
            raise Invalid("issuer must be an https:// URL of at most 255 characters.")


def _is_safe(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    local = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
    return len(url) <= 255 and bool(parts.hostname) and (parts.scheme == "https" or local)


@dataclass(frozen=True)
class SignInConfig:
    """Each limit is of failures within `lock_period` seconds, and locks for as long."""

    attempts: int = 5  # at one name from one address
    attempts_per_address: int = 20
    attempts_per_name: int = 50
    lock_period: float = 900
    oidc: OidcConfig = field(default_factory=OidcConfig)


def proxies() -> int:
    """How many proxies of the operator's own stand between a browser and this server."""
    text = os.environ.get("TIMETRAVEL_PROXIES", "").strip() or "0"
    if not (text.isdecimal() and len(text) == 1):
        raise Invalid("TIMETRAVEL_PROXIES must be the number of proxies in front, from 0 to 9.")
    return int(text)
