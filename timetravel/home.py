"""The data folder, and what is kept in it: the secret key and, by default, the archive."""

import os
import re
import secrets
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import environ
from django.db import connection
from filelock import FileLock

from timetravel import conf
from timetravel.errors import Invalid


@cache
def secret_key() -> str:
    """Made at random on first use, unless the environment gives one."""
    if key := os.environ.get("TIMETRAVEL_SECRET_KEY"):
        return key
    path = conf.make_home() / "secret_key"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists() or not path.read_text().strip():
            path.touch(mode=0o600)
            path.write_text(secrets.token_urlsafe(50))
        return path.read_text().strip()


def broker_url() -> str:
    """Empty in the default mode, where one process does everything."""
    if not (url := os.environ.get("TIMETRAVEL_BROKER_URL", "").strip()):
        return ""
    try:
        parts = urlsplit(url)
        fits = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path)
    except ValueError:
        fits = False
    if not (fits and url.startswith(("redis://", "rediss://"))):
        raise Invalid("TIMETRAVEL_BROKER_URL must be like redis://HOST:6379/0, or rediss://.")
    if connection.vendor != "postgresql":
        raise Invalid(
            "Workers share the archive through Postgres. Set TIMETRAVEL_DATABASE_URL to a "
            "postgresql:// URL, or unset TIMETRAVEL_BROKER_URL."
        )
    return url


def database_settings(url: str | None, folder: Path) -> dict[str, Any]:
    scheme = (url or "").partition("://")[0]
    if url and scheme not in ("postgres", "postgresql", "sqlite"):
        raise Invalid("TIMETRAVEL_DATABASE_URL must start with postgresql:// or sqlite:///.")
    try:
        found = dict(environ.Env.db_url_config(url)) if url else {}
    except ValueError:
        raise Invalid("TIMETRAVEL_DATABASE_URL is malformed.") from None
    if scheme.startswith("postgres"):
        options = {"connect_timeout": 10, **found.get("OPTIONS", {})}
        return found | {"OPTIONS": options, "CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": found.get("NAME") or folder / "timetravel.sqlite3",
        "CONN_MAX_AGE": 600,
        # Without these, two writers at once fail where they should wait. A commit is synced to
        # disk, or a power cut could forget that a payment's run had started.
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
        },
    }
