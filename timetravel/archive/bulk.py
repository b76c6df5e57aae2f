"""Writing many rows at once, each database in its own fastest way."""

from collections.abc import Sequence
from typing import Any

from django.db import connections, models


def insert(model: type[models.Model], rows: Sequence[dict[str, Any]]) -> None:
    """Every row names the same columns, and all that have no default in the database."""
    if not rows:
        return
    connection = connections["default"]
    table, columns, values = _prepare(model, rows)
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            statement = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
            with connection.wrap_database_errors, cursor.copy(statement) as copy:
                for row in values:
                    copy.write_row(row)
        else:
            marks = ", ".join(["%s"] * len(columns))
            cursor.executemany(
                f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", values
            )


def update(model: type[models.Model], rows: Sequence[dict[str, Any]]) -> None:
    """Every row names the same columns, with `id` last."""
    if not rows:
        return
    table, columns, values = _prepare(model, rows)
    changes = ", ".join(f"{column} = %s" for column in columns[:-1])
    with connections["default"].cursor() as cursor:
        cursor.executemany(f"UPDATE {table} SET {changes} WHERE {columns[-1]} = %s", values)


def _prepare(
    model: type[models.Model], rows: Sequence[dict[str, Any]]
) -> tuple[str, list[str], list[Any]]:
    connection = connections["default"]
    by_name = {field.attname: field for field in model._meta.fields}
    columns = []
    for name in rows[0]:
        field, column = by_name[name], [row[name] for row in rows]
        if isinstance(field, models.DateTimeField):
            column = [field.get_db_prep_save(value, connection) for value in column]
        elif field.get_internal_type() == "TextField":
            column = list(map(field.get_prep_value, column))
        columns.append(column)
    quote = connection.ops.quote_name
    names = [quote(name) for name in rows[0]]
    return quote(model._meta.db_table), names, list(zip(*columns, strict=True))
