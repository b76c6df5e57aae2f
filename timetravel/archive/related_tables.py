"""Which tables have rows about a thread. Most have none, and its page need not ask each in turn."""

from functools import cache

from django.db.models import Model

from timetravel.models import (
    Complaint,
    Experiment,
    Hold,
    Note,
    Operation,
    OperationApproval,
    OutsideAction,
    Review,
    Run,
    Thinning,
    Thread,
    Trim,
)

from . import sql

Belongings = frozenset[type[Model]]

_OWN = (
    Review,
    Run,
    Complaint,
    Note,
    OutsideAction,
    Operation,
    OperationApproval,
    Hold,
    Thinning,
    Trim,
)
_LINKS: list[tuple[type[Model], str]] = [
    *((model, "thread_id") for model in _OWN),
    *((Experiment, column) for column in ("thread_id", "origin_id", "root_id")),
]


@cache
def _statement() -> str:
    """Written out, since building these subqueries takes far longer than running them."""
    return "SELECT " + ", ".join(
        f"EXISTS (SELECT 1 FROM {model._meta.db_table} WHERE {column} = %s)"
        for model, column in _LINKS
    )


def belongings_of(thread: Thread) -> Belongings:
    (row,) = sql.query(_statement(), [thread.pk] * len(_LINKS))
    found = zip(_LINKS, row, strict=True)
    return frozenset(model for (model, _), exists in found if exists)
