"""How plain SQL reaches each kind of database."""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from django.db import connections

Values = Sequence[Any]


class Session(ABC):
    """One cursor. Inner uses share the outermost's, so a change may fail only when that ends."""

    postgres = False

    def __init__(self, connection: Any) -> None:
        self.connection, self.cursor = connection, connection.cursor()
        self._depth = 0

    def __enter__(self) -> Self:
        self._depth += 1
        _open.session = self
        return self

    def __exit__(self, failed: object, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            _open.session = None
            with self.cursor:
                self._end(failed=bool(failed))

    def _end(self, *, failed: bool) -> None:  # noqa: B027
        """The outermost use is over."""

    def flush(self) -> None:  # noqa: B027
        """Send the changes that wait."""

    def query(self, statement: str, values: Values = ()) -> list[Any]:
        return self.queries((statement, values))[0]

    @abstractmethod
    def queries(self, *asked: tuple[str, Values]) -> list[list[Any]]:
        """The rows of each statement. They run in order, in one round trip."""

    @abstractmethod
    def change(self, statement: str, rows: Sequence[Values]) -> None:
        """Run a statement once for each row of values."""


class _Sqlite(Session):
    """Django takes longer to pass a short statement on than SQLite takes to run it.

    So it is passed by, unless somebody listens there, as a profiler or `DEBUG` does.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        connection.validate_no_broken_transaction()
        self._watched = bool(connection.execute_wrappers) or connection.queries_logged

    def queries(self, *asked: tuple[str, Values]) -> list[list[Any]]:
        return [self._run("execute", statement, values) for statement, values in asked]

    def change(self, statement: str, rows: Sequence[Values]) -> None:
        self._run("executemany", statement, rows)

    def _run(self, method: str, statement: str, values: Values) -> list[Any]:
        if self._watched:
            getattr(self.cursor, method)(statement, values)
            return list(self.cursor.fetchall())
        run = getattr(self.connection.connection, method)
        try:
            return list(run(statement.replace("%s", "?"), values))
        except sqlite3.Error:
            with self.connection.wrap_database_errors:
                raise


class _Postgres(Session):
    """Changes wait here, and travel together with the next read, be it the ORM's."""

    postgres = True

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._waiting: list[str] = []

    def __enter__(self) -> Self:
        if not self._depth:
            self.connection.execute_wrappers.append(self._flush_before)
        return super().__enter__()

    def _end(self, *, failed: bool) -> None:
        self.connection.execute_wrappers.remove(self._flush_before)
        if not failed:
            self.flush()

    def _flush_before(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        self.flush()
        return execute(*arguments)

    def flush(self) -> None:
        if self._waiting:
            statements, self._waiting = self._waiting, []
            self.cursor.execute(";".join(statements))

    def queries(self, *asked: tuple[str, Values]) -> list[list[Any]]:
        changes, found = len(self._waiting), []
        for statement, values in asked:
            self.change(statement, [values])
        self.flush()
        for at in range(changes + len(asked)):
            if at >= changes:
                found.append(self.cursor.fetchall())
            self.cursor.nextset()
        return found

    def change(self, statement: str, rows: Sequence[Values]) -> None:
        # A project that binds values on the server has cursors without `mogrify`.
        fill = getattr(self.cursor, "mogrify", None) or self.connection.ops.compose_sql
        self._waiting += [fill(statement, row) for row in rows]


class _Open(threading.local):
    session: Session | None = None


_open = _Open()


def session() -> Session:
    if _open.session:
        return _open.session
    connection = connections["default"]
    return _Postgres(connection) if connection.vendor == "postgresql" else _Sqlite(connection)


def current_connection() -> Any:
    """As `django.db.connection`, which takes as long to find as a short query does to run."""
    return _open.session.connection if _open.session else connections["default"]
