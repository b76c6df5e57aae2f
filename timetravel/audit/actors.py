from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Actor:
    """Who is acting. `key` is "user:7", "token:3", "shell" or "system", and never names anyone."""

    key: str
    name: str
    roles: frozenset[str] = frozenset()  # those that hold for every source
    scoped: frozenset[tuple[str, int]] = frozenset()  # a role, and the key of its one source


SYSTEM = Actor("system", "timetravel")
# Whoever can run commands can also read and write the archive directly.
SHELL = Actor("shell", "command line", frozenset({"admin"}))
