"""What a person types to name a store, and how to show it without its password."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from timetravel.errors import Invalid

_POSTGRES = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_SQLITE = re.compile(r"sqlite(\+\w+)?:///", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Address:
    """`target` is an absolute path, or a URL that may hold a password; `shown` never does."""

    postgres: bool
    target: str = field(repr=False)
    shown: str
    default_name: str


def parse_address(text: str) -> Address:
    text = text.strip()
    if not text or "\x00" in text:
        raise Invalid("Give the path of a SQLite file or a postgresql:// URL.", field="address")
    if scheme := _POSTGRES.match(text):
        return _postgres("postgresql://" + text[scheme.end() :])
    text = _SQLITE.sub("", text, count=1) if _SQLITE.match(text) else text
    if "://" in text or re.search(r"\bpassword\s*=", text):
        raise Invalid(
            "Only a SQLite path or a postgresql:// URL can be attached. For other savers, use "
            "timetravel.client.push or mirror.",
            field="address",
        )
    path = Path(text).expanduser().absolute()
    return Address(False, str(path), str(path), path.stem)


def _postgres(url: str) -> Address:
    malformed = Invalid(
        "The Postgres URL is malformed. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any @, /, # or % in the password percent-encoded.",
        field="address",
    )
    try:
        parts = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        raise malformed from None  # libpq's own message quotes the URL
    host, port, database = (parts.get(name, "") for name in ("host", "port", "dbname"))
    # An unescaped password spills into these, and would be shown with them.
    if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
        raise malformed
    user = f"{quote(parts['user'])}@" if "user" in parts else ""
    shown = f"postgresql://{user}{host}{f':{port}' if port else ''}/{database}"
    return Address(True, url, shown, database or parts.get("user", "postgres"))


def place_of(shown: str) -> str:
    """Where an address that is fit to show leads, whichever role connects."""
    if not shown.startswith("postgresql://"):
        return shown
    return re.sub(r"(?<=//)[^@/]*@|:5432(?=/)", "", shown)


def without_password(text: str) -> str:
    """What was typed, as far as it is safe to send back."""
    try:
        return parse_address(text).shown
    except Invalid:
        return ""


def hide_password(message: str, url: str) -> str:
    """libpq names hosts and users in its errors, but a password only by quoting the URL."""
    shown = _postgres(url).shown
    return message.replace(url, shown).replace(unquote(url), shown)
