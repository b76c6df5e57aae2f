"""Telling an archive that is out of reach from a statement that it will never take."""

import sqlite3

from django.db import InterfaceError, OperationalError


def is_outage(error: BaseException) -> bool:
    """Whether trying again may work: a lost connection, a restart, a lock or a full disk."""
    cause = error.__cause__
    bad_statement = getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
    past_a_limit = (getattr(cause, "sqlstate", None) or "").startswith("54")
    is_operational = isinstance(error, OperationalError | InterfaceError)
    # A server that has become a standby refuses writes until connections find the new primary.
    is_standby = getattr(cause, "sqlstate", None) == "25006"
    return is_standby or (is_operational and not (bad_statement or past_a_limit))
