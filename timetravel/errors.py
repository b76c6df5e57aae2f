"""Errors that a person can act on. The message is one line, fit to show as it is."""


class TimetravelError(Exception):
    """The base of every error that is reported without a traceback."""


class Invalid(TimetravelError):
    """The input is wrong. `field` names the part of a form or body that is at fault."""

    def __init__(self, message: str, *, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class Forbidden(TimetravelError):
    """The caller's roles do not allow this."""


class Conflict(TimetravelError):
    """Somebody or something else got there first."""


class Unconfirmed(Conflict):
    """The person has to confirm something first. The API names the key, where a page has a box."""

    def __init__(self, request: str, key: str) -> None:
        super().__init__(f"{request} ({key}).")
        self.without_key = f"{request}."


class SourceError(TimetravelError):
    """A store cannot be reached or read."""


def first_line(error: BaseException) -> str:
    """An exception's type and message, cut to one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:500]}" if lines else type(error).__name__
