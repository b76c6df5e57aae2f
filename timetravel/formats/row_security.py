"""Finding out whether Postgres's row-level security keeps a role from some of a store's rows.

It hides them from a SELECT or a DELETE without an error, so the store would pass for empty.
`SET row_security = off` gives an error, but also to a role whose policy admits every row.
"""

from collections.abc import Sequence

from psycopg import sql

from timetravel.errors import SourceError

TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")

_RESTRICTED = """
SELECT c.relname::text AS name, command
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
CROSS JOIN unnest({commands}::text[]) AS command
WHERE c.oid = ANY({tables}::regclass[]) AND row_security_active(c.oid) AND (
    SELECT bool_or(permissive AND admits_all) AND bool_and(permissive OR admits_all)
    FROM (
        SELECT p.permissive = 'PERMISSIVE' AS permissive,
            (command = 'INSERT' OR p.qual IS NOT DISTINCT FROM 'true')
            AND (command IN ('SELECT', 'DELETE')
                OR coalesce(p.with_check, p.qual) IS NOT DISTINCT FROM 'true') AS admits_all
        FROM pg_policies p
        WHERE p.schemaname = n.nspname AND p.tablename = c.relname AND p.cmd IN ('ALL', command)
        AND EXISTS (
            SELECT FROM unnest(p.roles) AS role
            WHERE CASE WHEN role = 'public' THEN true ELSE pg_has_role(role, 'USAGE') END
        )
    ) AS policies
) IS NOT TRUE
ORDER BY name, command LIMIT 1
"""


def restriction_query(schema: str, commands: Sequence[str]) -> sql.Composed:
    """A query for one table `name` and `command` for which the role may not reach every row.

    With no schema, the tables are those on the search path.
    """
    names = [(schema, table) if schema else (table,) for table in TABLES]
    tables = [sql.Identifier(*name).as_string() for name in names]
    return sql.SQL(_RESTRICTED).format(
        tables=sql.Literal(tables), commands=sql.Literal(list(commands))
    )


def restricted(name: str, command: str) -> SourceError:
    """The error for a row that `restriction_query` found."""
    return SourceError(
        f"Row-level security on {name} does not let the database role {command} every row. Give "
        "the role BYPASSRLS, or a policy with USING (true) on each of the three checkpoint tables."
    )
