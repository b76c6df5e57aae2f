"""LangGraph copies config values such as `api_key` into metadata. They are never shown."""

import re
from functools import lru_cache
from typing import Any

from timetravel.formats.values import MASK
from timetravel.models import Source

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|bearer"
    r"|(api|access|private|signing|license)[-_ ]?key"
    r"|token($|[-_ ](id|value))|(^|[-_])(dsn|jwt|pwd)$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/\s]+@")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def mask_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    return {name: _masked(str(name), value) for name, value in metadata.items()}


def _masked(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return mask_metadata(value)
    if not isinstance(value, str):
        return value
    return MASK if is_secret_name(name) else mask_urls(value)


def mask_urls(text: str) -> str:
    return _URL_PASSWORD.sub(rf"\1{MASK}@", text)


def masked(value: Any, source: Source | None = None) -> Any:
    """A decoded value, or a state's fields, fit to show or send."""
    return _masked("", value)
