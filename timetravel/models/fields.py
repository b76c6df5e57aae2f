"""Columns that hold any text and any JSON alike on SQLite and Postgres."""

import json
import re
from typing import TYPE_CHECKING, Any

from django.db import models

if TYPE_CHECKING:
    _Text = models.TextField[str, str]
    _Json = models.Field[Any, Any]
else:
    _Text = models.TextField
    _Json = models.Field

# U+FFFF is no character, so real text is stored as it is.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff\uffff]")
_ESCAPED = re.compile("\uffff([0-9a-f]{4})")
_JSON = json.JSONEncoder(separators=(",", ":"))


def stored_text(text: str) -> str:
    if text.isascii() and "\x00" not in text:
        return text
    return _UNSTORABLE.sub(lambda found: f"\uffff{ord(found[0]):04x}", text)


def is_storable(texts: list[Any]) -> bool:
    """A quick test that all of these are text, and are stored as they are."""
    try:
        joined = "".join(texts)
    except TypeError:
        return False
    return joined.isascii() and "\x00" not in joined


class AnyText(_Text):
    """Text that may hold NUL or half a surrogate pair, which databases refuse."""

    def get_prep_value(self, value: Any) -> Any:
        return None if value is None else stored_text(str(value))

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> str | None:
        if value is None or "\uffff" not in value:
            return value
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


class AnyJson(_Json):
    """JSON kept as text: jsonb refuses NUL, reorders keys and rewrites numbers."""

    def get_internal_type(self) -> str:
        return "TextField"

    def get_prep_value(self, value: Any) -> str:
        return _JSON.encode(value)

    def from_db_value(self, value: str | None, expression: Any, connection: Any) -> Any:
        return None if value is None else [] if value == "[]" else json.loads(value)
