"""Aegra's own tables, which lie beside a PostgresSaver's.

Its checkpoints name neither their graph nor their thread's metadata or their run's context, so
those are read from here. The statements are templates of `PostgresStore`.
"""

from collections.abc import Mapping
from typing import Any

from timetravel.formats.channels import application_metadata, is_servers_own

NAME = "Aegra"
# An application may well have tables of these names, but not with all of these columns.
COLUMNS = {
    "thread": {"thread_id", "status", "metadata_json", "user_id"},
    "runs": {"run_id", "thread_id", "assistant_id", "status", "config", "user_id"},
}

CHANGES = "UNION ALL SELECT thread_id, 0 FROM {aegra_threads} WHERE {changed}"
# `to_jsonb` reads a column that some versions of Aegra lack.
KEYS = """
SELECT t.thread_id, t.metadata_json, (
    SELECT to_jsonb(r) -> 'context' FROM {aegra_runs} AS r WHERE r.thread_id = t.thread_id
    ORDER BY r.created_at DESC LIMIT 1
) FROM {aegra_threads} AS t WHERE t.thread_id = ANY({threads})
"""
BEHAVIOR = """
SELECT to_jsonb(r) -> 'execution_params' -> 'behavior' FROM {aegra_runs} AS r WHERE r.run_id = %s
"""


def are_among(tables: Mapping[str, set[str]]) -> bool:
    """Whether a schema's tables, given with their columns, include Aegra's."""
    return all(columns <= tables.get(table, set()) for table, columns in COLUMNS.items())


def keys_in(metadata: Any, context: Any) -> dict[str, Any]:
    """The business keys in a thread's metadata, and in the context of its last run."""
    parts = [part for part in (context, metadata) if isinstance(part, dict)]
    given = application_metadata({name: value for part in parts for name, value in part.items()})
    return {name: value for name, value in given.items() if not is_servers_own(name, value)}


def breakpoints_in(behavior: Any) -> dict[str, Any] | None:
    if not isinstance(behavior, dict):
        return None
    sides = ("interrupt_before", "interrupt_after")
    return {side: behavior[side] for side in sides if behavior.get(side)}
