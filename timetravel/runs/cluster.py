"""Which web processes and workers share the archive. One `serve` with no broker lists none."""

import datetime as dt
import logging
import os
import re
import socket
import time
import uuid
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from django.db import connection
from django.db.models import Q
from django.db.models.functions import Now
from django.utils.crypto import salted_hmac

from timetravel import conf
from timetravel.archive.leases import LeaseLock
from timetravel.errors import Conflict, Invalid
from timetravel.models import Lease

log = logging.getLogger(__name__)
# For this long, a process that has gone is listed, and its graphs are expected back.
REMEMBERED = dt.timedelta(minutes=10)
_PREFIX = "process:"

END_STUCK = """
SELECT application_name, pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user AND application_name = ANY(%s)
AND xact_start IS NOT NULL AND wait_event_type = 'Client'
AND state_change < now() - %s * interval '1s'
"""
WRITING_SINCE = """
SELECT 1 FROM pg_stat_activity
WHERE datname = current_database() AND backend_xid IS NOT NULL AND xact_start < %s
"""


@dataclass(frozen=True, slots=True)
class Process:
    """A web process or worker. If neither `alive` nor `stopped`, it is dead, frozen or cut off."""

    session: str  # the name of its connections to Postgres
    alive: bool
    since: dt.datetime
    until: dt.datetime
    name: str = ""  # host:pid
    role: str = ""  # "web" or "worker"
    stopped: bool = False
    queues: list[str] = field(default_factory=list)
    graphs: list[str] = field(default_factory=list)
    loaded: list[str] = field(default_factory=list)
    hears_broker: bool = True
    url: str = ""
    key: str = ""
    read_only: bool = False


def broker_url() -> str:
    """TIMETRAVEL_BROKER_URL, checked. It is empty where one process does everything."""
    if not (url := os.environ.get("TIMETRAVEL_BROKER_URL", "").strip()):
        return ""
    try:
        parts = urlsplit(url)
        fits = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path)
    except ValueError:
        fits = False
    if not (fits and url.startswith(("redis://", "rediss://"))):
        raise Invalid("TIMETRAVEL_BROKER_URL must be like redis://HOST:6379/0, or rediss://.")
    if connection.vendor != "postgresql":
        raise Invalid(
            "Workers share the archive through Postgres. Set TIMETRAVEL_DATABASE_URL to a "
            "postgresql:// URL, or unset TIMETRAVEL_BROKER_URL."
        )
    return url


def processes() -> list[Process]:
    """The processes that are alive or lately were, oldest first."""
    rows = Lease.objects.filter(name__startswith=_PREFIX, until__gt=Now() - REMEMBERED)
    known = Process.__slots__  # a newer release may tell more
    return [
        Process(
            session=row.name.removeprefix(_PREFIX),
            alive=row.alive and not row.details.get("stopped"),
            since=row.since,
            until=row.until,
            **{name: value for name, value in row.details.items() if name in known},
        )
        for row in rows.annotate(alive=Q(until__gt=Now())).order_by("since")
    ]


def alive() -> list[Process]:
    return [process for process in processes() if process.alive]


class Presence:
    """This process's entry. Make it before any thread connects, since it names the connections."""

    def __init__(self, role: str, **details: Any) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        session = f"timetravel {role} {uuid.uuid4().hex[:12]}"
        connection.settings_dict["OPTIONS"]["application_name"] = session
        connection.close()
        self._lease = LeaseLock(_PREFIX + session)
        self._told: dict[str, Any] = {}
        self._details = details | {
            "name": self.name,
            "role": role,
            "key": salted_hmac("timetravel.presence", "", algorithm="sha256").hexdigest()[:16],
            "read_only": conf.read_only(),
        }

    def join(self) -> None:
        """Register this process, unless another would read or write differently."""
        for other in alive():
            who = f"The {other.role} process {other.name}"
            if other.key != self._details["key"]:
                raise Conflict(
                    f"{who} has another secret key. Give all the same TIMETRAVEL_SECRET_KEY."
                )
            if other.read_only != conf.read_only():
                raise Conflict(
                    f"{who} is {'' if other.read_only else 'not '}read-only. "
                    "Give --read-only to all processes, or to none."
                )
        self.tell()

    def tell(self, **details: Any) -> None:
        """Send a heartbeat. It writes only when that is due, or there is news."""
        self._details |= details
        if self._lease.keep(None if self._told == self._details else self._details):
            self._told = dict(self._details)

    def leave(self) -> None:
        self.tell(stopped=True)


def require_alone() -> None:
    """Raise if another process is alive, since a `serve` with no broker fences no run."""
    for other in alive():
        raise Conflict(
            f"The {other.role} process {other.name} shares this archive through a broker. "
            "Set the same TIMETRAVEL_BROKER_URL here, or stop all such processes first."
        )


def end_stuck_transactions() -> None:
    """End the transactions of silent processes, which would keep their row locks for ever."""
    if silent := {process.session: process.name for process in processes() if not process.alive}:
        with connection.cursor() as cursor:
            cursor.execute(END_STUCK, [list(silent), conf.current().lease])
            for session, _ in cursor.fetchall():
                log.warning("%s went silent in a transaction, which was ended.", silent[session])


def forget_the_gone() -> None:
    """Delete old leases. They outlast any likely freeze, as a thawed process needs its entry."""
    Lease.objects.filter(until__lt=Now() - dt.timedelta(days=7)).delete()


def wait_for_writers() -> None:
    """Wait until other processes have ended their present transactions, or a lease has passed."""
    deadline = time.monotonic() + conf.current().lease
    with connection.cursor() as cursor:
        cursor.execute("SELECT now()")
        began = cursor.fetchone()
        while time.monotonic() < deadline:
            cursor.execute(WRITING_SINCE, began)
            if not cursor.fetchone():
                return
            time.sleep(0.05)
