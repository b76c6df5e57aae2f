"""Django's settings for running on its own. `docs/configuration.md` lists the variables."""

import os
import secrets
import sqlite3
from functools import cache
from pathlib import Path
from typing import Any

import environ
from csp.constants import NONE, SELF
from django.utils.functional import lazy
from filelock import FileLock

from timetravel import conf
from timetravel.errors import Invalid

_PACKAGE = Path(__file__).resolve().parent
# A wheel has these folders inside the package, and a checkout has them beside it.
_ASSETS = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent


def database_settings(url: str | None, folder: Path) -> dict[str, Any]:
    """The archive at this URL or, with none, a SQLite file in the folder."""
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
            "factory": _connect_to_sqlite,
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
        },
    }


def _connect_to_sqlite(database: Any, **options: Any) -> sqlite3.Connection:
    """Make the data folder at the first use of a file in it, whichever command that is."""
    if Path(database).parent == conf.home():
        conf.make_home()
    return sqlite3.Connection(database, **options)


@cache
def _secret_key() -> str:
    """The environment's key, or else one that is made at first use and kept in the data folder."""
    if key := os.environ.get("TIMETRAVEL_SECRET_KEY"):
        return key
    path = conf.make_home() / "secret_key"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists() or not path.read_text().strip():
            path.touch(mode=0o600)
            path.write_text(secrets.token_urlsafe(50))
        return path.read_text().strip()


def _listed(name: str) -> list[str]:
    return os.environ.get(name, "").replace(",", " ").split()


SECRET_KEY = lazy(_secret_key, str)()  # so that `--help` creates no files
DEBUG = False
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", *_listed("TIMETRAVEL_ALLOWED_HOSTS")]
DATABASES = {"default": database_settings(os.environ.get("TIMETRAVEL_DATABASE_URL"), conf.home())}
TIME_ZONE = os.environ.get("TIMETRAVEL_TIME_ZONE") or "UTC"
USE_TZ = True
USE_I18N = False

INSTALLED_APPS = [
    "timetravel",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "csp.middleware.CSPMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
ROOT_URLCONF = "timetravel.root_urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

STATIC_URL = "/static/"
STATICFILES_DIRS = [] if _ASSETS == _PACKAGE else [_ASSETS / "static"]
WHITENOISE_USE_FINDERS = True

TIMETRAVEL_OWNS_ACCOUNTS = True  # they open nothing but these pages
LOGIN_URL = "timetravel:sign-in"
# Cookies ignore ports, so the usual names would collide with another Django site on this host.
SESSION_COOKIE_NAME = "timetravel_session"
CSRF_COOKIE_NAME = "timetravel_csrf"
CSRF_FAILURE_VIEW = "timetravel.views.csrf_failure"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "NumericPassword")
]
_PROXIES = conf.proxies()
if conf.switch("TIMETRAVEL_HTTPS"):
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    CSRF_TRUSTED_ORIGINS = [f"https://{host}" for host in _listed("TIMETRAVEL_ALLOWED_HOSTS")]
    # Without a proxy's word that a request came by HTTPS, the redirect would never end.
    if _PROXIES:
        SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
        SECURE_SSL_REDIRECT = True
        SECURE_REDIRECT_EXEMPT = ["^healthz$"]
        SECURE_HSTS_SECONDS = 365 * 24 * 3600
        SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": [SELF],
        "img-src": [SELF, "data:"],
        "object-src": [NONE],
        "base-uri": [NONE],
        "form-action": [SELF],
        "frame-ancestors": [NONE],
    }
}
DATA_UPLOAD_MAX_MEMORY_SIZE = 16 * 2**20
DATA_UPLOAD_MAX_NUMBER_FIELDS = 5000

REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}
SPECTACULAR_SETTINGS = {
    "TITLE": "timetravel",
    "VERSION": "1",
    "DESCRIPTION": (
        "Make a token with `timetravel token create NAME --role ROLE`. Errors are"
        ' `{"detail": one line}`, with `field` where one part of the input is at fault.'
    ),
    "SCHEMA_PATH_PREFIX": "/",
    "SERVE_INCLUDE_SCHEMA": False,
    "ENUM_GENERATE_CHOICE_DESCRIPTION": False,
    "POSTPROCESSING_HOOKS": [],  # choices stay inline, as many fields are called "status"
}

# Requests are not logged: a sign-in link's secret is in its path.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        "celery": {"level": "ERROR"},
        "celery.worker.consumer.connection": {"level": "INFO"},  # says when the broker is back
        "kombu": {"level": "ERROR"},
        "timetravel.worker": {"level": "INFO"},
        "waitress.queue": {"level": "ERROR"},
    },
}
