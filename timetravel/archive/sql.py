"""Plain SQL on both databases, for bulk inserts and the few statements that every save makes.

The ORM takes longer to compose such a statement than the database takes to run it.
"""

import datetime as dt
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import chain
from typing import Any, Generic, Self, TypeVar

from django.db import InterfaceError, OperationalError, connections, models
from django.db.models.base import ModelState

from timetravel.models.fields import AnyText, is_storable

Values = Sequence[Any]
M = TypeVar("M", bound=models.Model)
Columns = dict[str, Any]
# Starting a COPY costs more than this many rows of an INSERT.
_WORTH_COPYING = 10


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
    """A session that bypasses Django, which takes longer over a short statement than SQLite.

    It goes through Django if somebody listens there, as a profiler or `DEBUG` does.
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
    """A session whose changes wait, and travel with the next read, be it the ORM's."""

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
    """This thread's connection. `django.db.connection` is as slow to find as a short query."""
    return _open.session.connection if _open.session else connections["default"]


def marks(values: Collection[Any]) -> str:
    """The list for an `IN`. It must not be empty."""
    return f"({', '.join(['%s'] * len(values))})"


def query(statement: str, values: Values = ()) -> list[Any]:
    """Run a query. Values go in and come out as stored: see `models.fields.stored_text`."""
    with session() as opened:
        return opened.query(statement, values)


class Table(Generic[M]):
    """A model's columns, and how to make instances of them."""

    def __init__(
        self, model: type[M], *, defer: Collection[str] = (), only: Collection[str] = ()
    ) -> None:
        self.model, self.name = model, model._meta.db_table
        chosen = [field for field in model._meta.concrete_fields if field.name not in defer]
        self._fields = [field for field in chosen if field.name in only] if only else chosen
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
        connection = current_connection()
        made = object.__new__(self.model)
        (values := vars(made)).update(zip(self.names, row, strict=True))
        for name, convert, column in self._converters(connection.vendor):
            values[name] = convert(values[name], column, connection)
        made._state = ModelState()
        made._state.adding, made._state.db = False, "default"
        return made

    def select(self, clauses: str, values: Values = ()) -> list[M]:
        found = query(f"SELECT {self.columns} FROM {self.name} {clauses}", values)
        return list(map(self.instance, found))


def insert(
    model: type[models.Model], rows: Sequence[Columns], *, ignore_conflicts: bool = False
) -> None:
    """Insert rows. Each names the same columns, and all that have no default in the database."""
    if not rows:
        return
    with session() as opened:
        plan = _Plan(model, tuple(rows[0]), opened.postgres)
        values, ending = plan.values(rows), " ON CONFLICT DO NOTHING" if ignore_conflicts else ""
        if not opened.postgres:
            opened.change(f"INSERT INTO {plan.target} VALUES {plan.marks}{ending}", values)
        elif ignore_conflicts or len(values) < _WORTH_COPYING:
            marks = ", ".join([plan.marks] * len(values))
            flat = [*chain.from_iterable(values)]
            opened.change(f"INSERT INTO {plan.target} VALUES {marks}{ending}", [flat])
        else:
            opened.flush()
            statement = f"COPY {plan.target} FROM STDIN (FORMAT BINARY)"
            with opened.connection.wrap_database_errors, opened.cursor.copy(statement) as copy:
                copy.set_types(plan.types)
                for row in values:
                    copy.write_row(row)


def update(model: type[models.Model], rows: Sequence[Columns], *, key_columns: int = 1) -> None:
    """Update rows. Each names the same columns, ending with those that find it, such as `id`."""
    if not rows:
        return
    with session() as opened:
        plan = _Plan(model, tuple(rows[0]), opened.postgres)
        changes, where = plan.pairs[:-key_columns], plan.pairs[-key_columns:]
        statement = f"UPDATE {plan.table} SET {', '.join(changes)} WHERE {' AND '.join(where)}"
        opened.change(statement, plan.values(rows))


def is_outage(error: BaseException) -> bool:
    """Whether trying again may work: a lost connection, a restart, a lock or a full disk."""
    cause = error.__cause__
    bad_statement = getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
    state = getattr(cause, "sqlstate", None) or ""
    past_a_limit = state.startswith("54")
    is_operational = isinstance(error, OperationalError | InterfaceError)
    # A server that has become a standby refuses writes until connections find the new primary.
    return state == "25006" or (is_operational and not (bad_statement or past_a_limit))


@cache
class _Plan:
    """How some columns of a model are written. `postgres` is only part of the cache's key."""

    def __init__(self, model: type[models.Model], names: tuple[str, ...], postgres: bool) -> None:
        connection, by_name = connections["default"], {f.attname: f for f in model._meta.fields}
        fields, quoted = [by_name[name] for name in names], [f'"{name}"' for name in names]
        self.names, self.table = names, f'"{model._meta.db_table}"'
        self.target, self.marks = f"{self.table} ({', '.join(quoted)})", marks(names)
        self.pairs = [f"{name} = %s" for name in quoted]
        self.types = [str(field.db_type(connection)).partition("(")[0] for field in fields]
        self._texts: list[tuple[int, Callable[[Any], Any]]] = []
        self._others: list[tuple[int, Callable[[Any], Any]]] = []
        for at, field in enumerate(fields):
            if isinstance(field, AnyText):
                self._texts.append((at, field.get_prep_value))
            elif isinstance(field, models.DateTimeField):
                self._others.append((at, _time_adapter(connection)))
            elif field.get_internal_type() == "TextField":
                self._others.append((at, field.get_prep_value))

    def values(self, rows: Sequence[Columns]) -> list[list[Any]]:
        values = [list(map(row.__getitem__, self.names)) for row in rows]
        plain = is_storable([row[at] for at, _ in self._texts for row in values])
        for at, adapt in self._others if plain else self._others + self._texts:
            for row in values:
                row[at] = adapt(row[at])
        return values


def _time_adapter(connection: Any) -> Callable[[Any], Any]:
    """Django's own, but for the usual case, in which that reads three settings for nothing."""
    adapt: Callable[[Any], Any] = connection.ops.adapt_datetimefield_value
    if connection.vendor != "sqlite":
        return adapt

    def quickly(time: dt.datetime | None) -> Any:
        usual = time and time.tzinfo is dt.UTC and connection.timezone is dt.UTC
        return str(time.replace(tzinfo=None)) if time and usual else adapt(time)

    return quickly
