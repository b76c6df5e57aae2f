"""Writing rows without the ORM, each database in its own fastest way."""

import datetime as dt
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

from django.db import connections, models

from timetravel.models.fields import AnyText, is_storable

from . import direct, sessions

Columns = dict[str, Any]
# Starting a COPY costs more than this many rows of an INSERT.
_WORTH_COPYING = 10


def insert(
    model: type[models.Model], rows: Sequence[Columns], *, ignore_conflicts: bool = False
) -> None:
    """Every row names the same columns, and all that have no default in the database."""
    if not rows:
        return
    with sessions.session() as session:
        plan = _plan(model, tuple(rows[0]), session.postgres)
        values, ending = plan.values(rows), " ON CONFLICT DO NOTHING" * ignore_conflicts
        if not session.postgres:
            session.change(f"INSERT INTO {plan.target} VALUES {plan.marks}{ending}", values)
        elif ignore_conflicts or len(values) < _WORTH_COPYING:
            marks = ", ".join([plan.marks] * len(values))
            flat = [*chain.from_iterable(values)]
            session.change(f"INSERT INTO {plan.target} VALUES {marks}{ending}", [flat])
        else:
            session.flush()
            statement = f"COPY {plan.target} FROM STDIN (FORMAT BINARY)"
            with session.connection.wrap_database_errors, session.cursor.copy(statement) as copy:
                copy.set_types(plan.types)
                for row in values:
                    copy.write_row(row)


def update(model: type[models.Model], rows: Sequence[Columns], *, key_columns: int = 1) -> None:
    """Every row names the same columns, ending with those that find it, such as `id`."""
    if not rows:
        return
    with sessions.session() as session:
        plan = _plan(model, tuple(rows[0]), session.postgres)
        changes, where = plan.pairs[:-key_columns], plan.pairs[-key_columns:]
        statement = f"UPDATE {plan.table} SET {', '.join(changes)} WHERE {' AND '.join(where)}"
        session.change(statement, plan.values(rows))


class _Plan:
    """How some columns of a model are written to one kind of database."""

    def __init__(self, model: type[models.Model], names: tuple[str, ...]) -> None:
        connection, by_name = connections["default"], {f.attname: f for f in model._meta.fields}
        fields, quoted = [by_name[name] for name in names], [f'"{name}"' for name in names]
        self.names, self.table = names, f'"{model._meta.db_table}"'
        self.target, self.marks = f"{self.table} ({', '.join(quoted)})", direct.marks(names)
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


@cache
def _plan(model: type[models.Model], names: tuple[str, ...], postgres: bool) -> _Plan:
    return _Plan(model, names)
