"""The policies that the archive remembers, so that no process goes on without them.

A server puts its own on record when it starts, unless they have lost a safeguard. That takes
`accept_policies`. Every command, request and chore compares its process's with the record.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from pathlib import Path

from django.utils import timezone

from timetravel import conf
from timetravel.audit.actors import SHELL, Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.conf.masking import MaskingConfig
from timetravel.conf.parsing import Section, read_section
from timetravel.conf.safeguards import Tables, losses, masking_digest, tables_of
from timetravel.errors import Invalid, TimetravelError
from timetravel.models.access import Policies

from .locking import in_turn
from .permissions import Permission, require

_STARTED = timezone.now()
_NAMED = 6  # losses in one message
_REREAD = 5  # seconds
_borrowed: ContextVar[conf.Config | None] = ContextVar("borrowed policies", default=None)


class PoliciesMissing(TimetravelError):
    """This process lacks safeguards that the archive has on record."""


def own_file() -> str:
    """The configuration file of this process, or an empty string if it has none."""
    path = conf.config_path()
    return str(path) if path.exists() else ""


def follow_file(fallback: str = "") -> None:
    """Take the archive's own file, if this process has none and that one can be found."""
    if own_file() or (known := Policies.objects.first()) is None:
        return
    path = known.path or fallback
    if path and os.access(path, os.R_OK) and Path(path).is_file():
        os.environ["TIMETRAVEL_CONFIG"] = path
        conf.current.cache_clear()


def lost_policies() -> list[str]:
    """The safeguards on record that a process which starts with this configuration would lack."""
    if (known := Policies.objects.first()) is None:
        return []
    edited = known.path in ("", own_file())
    return losses(known.tables, tables_of(conf.current()), edited=edited)


def changed_tables() -> list[str]:
    """The names of the tables that differ from those on record."""
    known, tables = Policies.objects.first(), _for_the_trail(tables_of(conf.current()))
    before = _for_the_trail(known.tables if known else tables_of(conf.Config()))
    return [name for name, table in tables.items() if before[name] != table]


def require_policies() -> None:
    """Refuse to start with a configuration that has lost a safeguard."""
    if not (lost := lost_policies()):
        return
    named = ", ".join(lost[:_NAMED])
    if len(lost) > _NAMED:
        named += f" and {len(lost) - _NAMED} more"
    known, own = Policies.objects.get().path, own_file()
    lacking = f"{own} lacks" if own else f"are missing, since there is no {conf.config_path()}"
    remedy = "Put them back"
    if not own or known not in ("", own):
        remedy = f"Set TIMETRAVEL_CONFIG to the archive's file{known and f', last seen at {known}'}"
    raise PoliciesMissing(
        f"This archive has policies that {lacking}: {named}. {remedy}. "
        'To drop them on purpose, run: timetravel policies accept --reason "WHY"'
    )


def require_latest_policies() -> None:
    """Refuse a request or a chore in a process that lacks a safeguard on record."""
    known = Policies.objects.first()
    # Somebody who edits the file and runs a command has not yet asked this process to follow.
    if known is None or (not known.served and known.since > _STARTED):
        return
    if losses(known.tables, tables_of(conf.current()), edited=False):
        raise PoliciesMissing(
            "This process does not have the archive's policies, so it shows and changes nothing. "
            "Restart it with the current timetravel.toml. `timetravel policies` says which file "
            "that is."
        )


def remember_policies(*, serving: bool) -> None:
    """Put this process's policies on record. Once a server has done so, a command does not."""
    known = Policies.objects.first()
    if not (serving or changed_tables()) or (not serving and known and known.served):
        return
    with in_turn():
        require_policies()
        if serving or not Policies.objects.filter(served=True).exists():
            _save(SHELL, served=serving)


@in_turn()
def accept_policies(*, actor: Actor, reason: str) -> list[str]:
    """Put this process's policies on record, whatever they have lost. Returns the losses."""
    require(actor, Permission.ADMINISTER)
    if not reason.strip():
        raise Invalid("Say why the policies change. It goes on the audit trail.", field="reason")
    lost, served = lost_policies(), Policies.objects.filter(served=True).exists()
    _save(actor, served=served, dropped=lost, reason=reason.strip())
    return lost


def _save(actor: Actor, *, served: bool, **details: object) -> None:
    tables, changed, path = tables_of(conf.current()), changed_tables(), own_file()
    values = {"tables": tables, "path": path, "served": served, "since": timezone.now()}
    Policies.objects.update_or_create(pk=1, defaults=values)
    if changed:
        details |= {"changed": changed, "file": path, "policies": _for_the_trail(tables)}
        record(Event.POLICIES_CHANGED, actor=actor, details=details)


def _for_the_trail(tables: Tables) -> Tables:
    masking = tables["masking"]
    return tables | {"masking": masking if isinstance(masking, str) else masking_digest(masking)}


def in_force() -> conf.Config:
    """The configuration by which to mask and to route: this process's, or the one it borrows."""
    return _borrowed.get() or conf.current()


class BorrowedPolicies:
    """The archive's masks and queues, for an application that saves to it.

    The application needs no copy of the file, and never stops saving because a policy changed.
    """

    def __init__(self) -> None:
        self._config: conf.Config | None = None
        self._read_at: float | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._read_at is None or time.monotonic() - self._read_at > _REREAD:
            self._config, self._read_at = _on_record(), time.monotonic()
        outer = _borrowed.set(self._config)
        try:
            yield
        finally:
            _borrowed.reset(outer)


def _on_record() -> conf.Config | None:
    known = Policies.objects.first()
    if known is None or isinstance(known.tables["masking"], str):
        return None
    unannounced: Tables = {"notify": [], "escalate_notify": []}  # the channels are the server's
    try:
        masking = _section(MaskingConfig, known.tables["masking"])
        queues = {
            name: _section(conf.QueueConfig, table | unannounced)
            for name, table in known.tables["queues"].items()
        }
    except Invalid:  # rules of a newer release, whose server derives everything again by them
        return None
    return replace(conf.current(), masking=masking, queues=queues)


def _section(kind: type[Section], table: Tables) -> Section:
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return read_section(kind, {name: value for name, value in table.items() if name in known})
