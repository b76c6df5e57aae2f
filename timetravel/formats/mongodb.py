"""What both the reader and the runner know of a MongoDB store. Importing it needs no driver."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from timetravel.errors import Invalid

# The fields of each collection's unique index. They are also the identity of a row.
CHECKPOINT_KEY = ("thread_id", "checkpoint_ns", "checkpoint_id")
WRITE_KEY = (*CHECKPOINT_KEY, "task_id", "idx")
# Set by a saver that has a `ttl`, and read by the index that makes documents expire.
CREATED_AT = "created_at"
# The driver would wait 30 seconds before it says that nothing listens.
_CONNECT_MS = 5000
_URL = re.compile(
    r"(?P<scheme>mongodb(\+srv)?)://((?P<user>[^:@/?]+)(:(?P<password>[^@/?]*))?@)?"
    r"(?P<hosts>[^@/?]+)((?P<slash>/)(?P<database>[^@/?\s]*))?(\?(?P<options>.*))?"
)
_HOST = r"([^:,\[\]\s]+|\[[\w:.%]+\])(:\d{1,5})?"
_HOSTS = re.compile(f"{_HOST}(,{_HOST})*")


class Collections(NamedTuple):
    """Where on its server a store is. As text, this is a source's `schema`."""

    database: str
    checkpoints: str = ""
    writes: str = ""

    @classmethod
    def read(cls, schema: str) -> "Collections":
        return cls(*schema.split("/", 2))

    def __str__(self) -> str:
        return "/".join(self)


class Url(NamedTuple):
    """A connection string, cut up without asking the DNS."""

    scheme: str
    user: str
    password: str
    hosts: str
    database: str
    options: str

    @classmethod
    def read(cls, text: str) -> "Url":
        found = _URL.fullmatch(text)
        # An unescaped password spills into the later parts, and would be shown with them.
        has_at = found and "@" in (found["options"] or "")
        spilled = found and has_at and not (found["user"] and found["slash"])
        if not found or spilled or not _HOSTS.fullmatch(found["hosts"]):
            raise Invalid(
                "The MongoDB URL is malformed. Write it as mongodb://USER:PASSWORD@HOST:PORT/, "
                "with any @, /, :, ? or % in the password percent-encoded.",
                field="address",
            )
        return cls(*(found[name] or "" for name in cls._fields))

    @property
    def shown(self) -> str:
        """The URL without its password and options."""
        user = f"{self.user}@" if self.user else ""
        return f"{self.scheme}://{user}{self.hosts}/{self.database}"

    @property
    def client_options(self) -> dict[str, Any]:
        """Beside the URL's own. A secondary's reading may be old, so none is asked."""
        usual = {"serverSelectionTimeoutMS": _CONNECT_MS, "appName": "timetravel"}
        given = self.options.lower()
        options = {name: value for name, value in usual.items() if name.lower() not in given}
        return options | {"readPreference": "primary"}

    def reason(self, error: BaseException) -> str:
        """A driver's error in one short line, without the URL's secrets."""
        details = getattr(error, "details", None)
        text = str(details.get("errmsg", "")) if isinstance(details, dict) else ""
        # What follows these is the driver's picture of the servers, or the command that failed.
        text = re.split(
            r" \(configured timeouts|, Timeout: | to execute command", text or str(error)
        )[0]
        secrets = [self.password, *re.findall(r"(?i)(?:password|token)[=:]([^&,]*)", self.options)]
        for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
        return " ".join(text.split())[:200].rstrip(".") or type(error).__name__


def has_unique_index(indexes: Iterable[Mapping[str, Any]], key: tuple[str, ...]) -> bool:
    return any(
        index.get("unique")
        and set(index["key"]) == set(key)
        and "partialFilterExpression" not in index
        for index in indexes
    )


def name_of(thread_id: Any) -> str:
    """A thread's ID as text. Savers before 0.5 store whatever they are given."""
    return str(thread_id)


def stored_as(name: str) -> list[Any]:
    """The thread IDs that have this name."""
    from bson import ObjectId

    found: list[Any] = [name]
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name):
        found.append(int(name))
    if re.fullmatch(r"[0-9a-f]{24}", name):
        found.append(ObjectId(name))
    return found
