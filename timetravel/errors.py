"""Errors that a person can act on. The message is one line, fit to show as it is."""

from typing import Any


class TimetravelError(Exception):
    """The base of every error that is reported without a traceback.

    Code that has to tell one error from another, or word it otherwise, goes by its `code` and
    `params`, as with Django's ValidationError, and never by its text.
    """

    def __init__(self, *args: object, code: str = "", params: dict[str, Any] | None = None) -> None:
        super().__init__(*args)
        self.code, self.params = code, params or {}


class Invalid(TimetravelError):
    """The input is wrong. `field` names the part of a form or body that is at fault."""

    def __init__(self, message: str, *, field: str = "", **coded: Any) -> None:
        super().__init__(message, **coded)
        self.field = field


class Forbidden(TimetravelError):
    """The caller's roles do not allow this."""


class Conflict(TimetravelError):
    """Somebody or something else got there first."""


class Unconfirmed(Conflict):
    """The person has to confirm something first. The API names the key, where a page has a box."""

    def __init__(self, request: str, key: str) -> None:
        super().__init__(f"{request}.")
        self.field, self.with_key = key, f"{request} ({key})."


class SourceError(TimetravelError):
    """A store cannot be reached or read."""


def first_line(error: BaseException) -> str:
    """An exception's type and message, cut to one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:500]}" if lines else type(error).__name__


def needs_extra(what: str, extra: str) -> str:
    """The advice for a feature whose packages are not installed."""
    return (
        f"{what} needs the extra {extra}. Install timetravel again with it, as in: "
        f"uv tool install 'path/to/timetravel[{extra}]'"
    )
