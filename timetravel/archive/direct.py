"""Plain SQL, for the few statements that every save makes.

The ORM takes longer to compose such a statement than the database takes to run it.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, Generic, Self, TypeVar

from django.db import connections, models
from django.db.models.base import ModelState

M = TypeVar("M", bound=models.Model)


class Session:
    """One cursor. On Postgres, changes wait here, and travel together with the next read.

    Inner uses share the outermost one's, so a change may fail only when that ends.
    """

    def __init__(self) -> None:
        self.connection: Any = connections["default"]
        self.cursor = self.connection.cursor()
        self.postgres: bool = self.connection.vendor == "postgresql"
        self._waiting: list[str] = []
        self._depth = 0

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth == 1:
            _open.session = self
            if self.postgres:
                self.connection.execute_wrappers.append(self._flush_before)
        return self

    def __exit__(self, failed: object, *error: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        _open.session = None
        if self.postgres:
            self.connection.execute_wrappers.remove(self._flush_before)
        with self.cursor:
            if not failed:
                self.flush()

    def query(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        if self._waiting:
            self.change(statement, [values])
            self.flush()
            while self.cursor.nextset():
                pass
        else:
            self.cursor.execute(statement, values)
        return list(self.cursor.fetchall())

    def change(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        """Run a statement once for each row of values."""
        if self.postgres:
            # A project that binds values on the server has cursors without `mogrify`.
            fill = getattr(self.cursor, "mogrify", None) or self.connection.ops.compose_sql
            self._waiting += [fill(statement, row) for row in rows]
        else:
            self.cursor.executemany(statement, rows)

    def flush(self) -> None:
        if self._waiting:
            statements, self._waiting = self._waiting, []
            self.cursor.execute(";".join(statements))

    def _flush_before(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        self.flush()
        return execute(*arguments)


class _Open(threading.local):
    session: Session | None = None


_open = _Open()


def session() -> Session:
    return _open.session or Session()


def marks(values: Collection[Any]) -> str:
    """The list for an `IN`. It must not be empty."""
    return f"({', '.join(['%s'] * len(values))})"


def query(statement: str, values: Sequence[Any] = ()) -> list[Any]:
    """Values go in and come out as they are stored: see `models.fields.stored_text`."""
    with session() as opened:
        return opened.query(statement, values)


class Table(Generic[M]):
    """A model's columns, and how to make instances of them."""

    def __init__(self, model: type[M], *, defer: Collection[str] = ()) -> None:
        self.model, self.name = model, model._meta.db_table
        self._fields = [field for field in model._meta.concrete_fields if field.name not in defer]
        self.names = [field.attname for field in self._fields]
        self.columns = ", ".join(f'{self.name}."{field.column}"' for field in self._fields)
        self._converters = cache(self._find_converters)

    def _find_converters(self, vendor: str) -> list[tuple[str, Any, Any]]:
        connection, found = connections["default"], []
        for field in self._fields:
            column = field.get_col(self.name)
            both = connection.ops.get_db_converters(column) + column.get_db_converters(connection)
            found += [(field.attname, convert, column) for convert in both]
        return found

    def instance(self, row: Sequence[Any]) -> M:
        connection = _open.session.connection if _open.session else connections["default"]
        made = object.__new__(self.model)
        (values := vars(made)).update(zip(self.names, row, strict=True))
        for name, convert, column in self._converters(connection.vendor):
            values[name] = convert(values[name], column, connection)
        made._state = ModelState()
        made._state.adding, made._state.db = False, "default"
        return made

    def select(self, clauses: str, values: Sequence[Any] = ()) -> list[M]:
        found = query(f"SELECT {self.columns} FROM {self.name} {clauses}", values)
        return list(map(self.instance, found))
