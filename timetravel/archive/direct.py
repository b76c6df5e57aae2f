"""Plain SQL, for the few statements that every save makes.

The ORM takes longer to compose such a statement than the database takes to run it.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

from django.db import connections, models
from django.db.models.base import ModelState

from .sessions import current_connection, session

M = TypeVar("M", bound=models.Model)


def marks(values: Collection[Any]) -> str:
    """The list for an `IN`. It must not be empty."""
    return f"({', '.join(['%s'] * len(values))})"


def query(statement: str, values: Sequence[Any] = ()) -> list[Any]:
    """Values go in and come out as they are stored: see `models.fields.stored_text`."""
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

    def select(self, clauses: str, values: Sequence[Any] = ()) -> list[M]:
        found = query(f"SELECT {self.columns} FROM {self.name} {clauses}", values)
        return list(map(self.instance, found))
