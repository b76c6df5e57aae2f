"""The policies that the archive remembers, so that no process goes on without them.

A server puts its own on record when it starts, unless they have lost a safeguard. That takes
`accept_policies`. Every command, request and periodic task compares its process's with the record.

Adding a safeguard or changing its value is an ordinary edit. Only taking one away is a loss, since
that is also what a wrong, old or truncated file looks like.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from django.utils import timezone

from timetravel import conf
from timetravel.audit.events import SHELL, Actor, Event
from timetravel.audit.log import record
from timetravel.conf import Config, MaskingConfig, RetentionConfig, Section, StoreRetention
from timetravel.errors import Invalid, TimetravelError
from timetravel.models import Policies

from .permissions import Permission, require
from .users import lock_accounts

S = TypeVar("S", bound=Section)
Tables = dict[str, Any]  # policies as plain data, which is how the archive stores them

_NAMES = (
    *("queues", "buttons", "experiments", "retention"),
    *("masking", "audit", "sign_in", "sources"),
)
_SOURCE_GUARDS = ("read_only", "hand_over", "interrupt_before", "interrupt_after")
_QUEUE_GUARDS = ("reviewers", "two_approvals_when", "require_reason", "for_end_user")
_MASKING = ("fields", "patterns", "readable", "sources", "reveal_roles", "reveal_period")
_STARTED = timezone.now()
_NAMED = 6  # losses in one message
_REREAD = 5  # seconds
_PIN = "pinned_config"  # in the data folder, with the path of a configuration file
_borrowed: ContextVar[Config | None] = ContextVar("borrowed policies", default=None)


class PoliciesMissing(TimetravelError):
    """This process lacks safeguards that the archive has on record."""


def own_file() -> str:
    """The configuration file of this process, or an empty string if it has none."""
    path = conf.config_path()
    return str(path) if path.exists() else ""


def pin_file(path: Path) -> None:
    """Tie the data folder to a configuration file, for commands that run in any other folder."""
    (conf.make_home() / _PIN).write_bytes(os.fsencode(path))


def follow_file() -> None:
    """Take the archive's own file, if this process has none and that one can be found."""
    if not own_file() and (known := Policies.objects.first()):
        _use_file(known.path or _pinned_file())


def prefer_pinned_file() -> None:
    """Take the pinned file, if the one in this folder is evidently for another archive."""
    if (path := _pinned_file()) and not os.environ.get("TIMETRAVEL_CONFIG") and lost_policies():
        _use_file(path)


def _pinned_file() -> str:
    pin = conf.home() / _PIN
    return os.fsdecode(pin.read_bytes()) if pin.is_file() else ""


def _use_file(path: str) -> None:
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
    before = _for_the_trail(known.tables if known else tables_of(Config()))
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
    """Refuse a request or a task in a process that lacks a safeguard on record."""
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
    with lock_accounts():
        require_policies()
        if serving or not Policies.objects.filter(served=True).exists():
            _save(SHELL, served=serving)


@lock_accounts()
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


def in_force() -> Config:
    """The configuration by which to mask and to route: this process's, or the one it borrows."""
    return _borrowed.get() or conf.current()


class BorrowedPolicies:
    """The archive's masks and queues, for an application that saves to it.

    The application needs no copy of the file, and never stops saving because a policy changed.
    """

    def __init__(self) -> None:
        self._config: Config | None = None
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


def _on_record() -> Config | None:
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
    return conf.current().model_copy(update={"masking": masking, "queues": queues})


def _section(kind: type[S], table: Tables) -> S:
    """Read a stored table, without the settings that only a newer release knows."""
    known = {name: table[name] for name in table if name in kind.model_fields}
    return conf.read_section(kind, known)


def tables_of(config: Config) -> Tables:
    """The tables that say what is allowed, shown and kept. A source's address is left out."""
    tables: Tables = json.loads(json.dumps(config.model_dump(include=set(_NAMES)), default=str))
    guards = {
        name: {key: table[key] for key in _SOURCE_GUARDS if table[key]}
        for name, table in tables["sources"].items()
    }
    tables["sources"] = {name: found for name, found in guards.items() if found}
    return {name: tables[name] for name in _NAMES}


def masking_digest(masking: Tables) -> str:
    """What the audit trail says of masking. A pattern may spell out the thing that it hides."""
    rules = {name: masking[name] for name in _MASKING}
    return hashlib.sha256(json.dumps(rules).encode()).hexdigest()


def losses(before: Tables, after: Tables, *, edited: bool) -> list[str]:
    """The safeguards of `before` that `after` lacks, each named as in `timetravel.toml`.

    `edited` says that `after` is a later version of the same file. Otherwise a different condition
    is a loss too, since nothing shows that it is the newer one.
    """
    found = []
    for name, queue in before["queues"].items():
        if (now := after["queues"].get(name)) is None:
            found.append(f"queues.{name}")
        else:
            found += [f"queues.{name}.{loss}" for loss in _queue_losses(queue, now, edited=edited)]
    return [
        *found,
        *_masking_losses(before["masking"], after["masking"]),
        *_retention_losses(before["retention"], after["retention"]),
        *_other_losses(before, after),
    ]


def _dropped(setting: str, before: Any, after: Any) -> Iterator[str]:
    """A setting that is off now, or the names that a list has lost."""
    if isinstance(before, list):
        yield from (f"{name!r} in {setting}" for name in before if name not in (after or ()))
    elif before and not after:
        yield setting


def _queue_losses(before: Tables, after: Tables, *, edited: bool) -> Iterator[str]:
    yield from (key for key in _QUEUE_GUARDS if before[key] and not after[key])
    if "*" in after["editable"] and "*" not in before["editable"]:
        yield "editable"
    for key in ("sources", "graphs", "nodes"):
        if after[key] and set(before[key]) - set(after[key]):
            yield f"{key} (it names fewer)"
    for key in () if edited else ("when", "two_approvals_when"):
        if after[key] and after[key] != before[key]:
            yield f"{key} (it differs)"


def _masking_losses(before: Tables | str, after: Tables) -> Iterator[str]:
    if isinstance(before, str):  # all that an upgraded archive knows, until a server has started
        if before not in (masking_digest(after), masking_digest(tables_of(Config())["masking"])):
            yield "masking (its rules differ)"
        return
    places = [("masking", before, after)] + [
        (f"masking.sources.{name}", rules, after["sources"].get(name, {}))
        for name, rules in before["sources"].items()
    ]
    for place, old, new in places:
        fields = new.get("fields", []) + after["fields"]
        yield from _dropped(f"{place}.fields", old["fields"], fields)
        for number, pattern in enumerate(old["patterns"], 1):
            if pattern not in new.get("patterns", []) + after["patterns"]:
                yield f"pattern {number} of {place}.patterns"
    if "admin" in after["reveal_roles"] and "admin" not in before["reveal_roles"]:
        yield "masking.reveal_roles"


def _retention_losses(before: Tables, after: Tables) -> Iterator[str]:
    """A line that is lost here falls back to a default that may delete more."""
    yield from _dropped("retention.preset", before["preset"], after["preset"])
    yield from _dropped("retention.stores", list(before["stores"]), after["stores"])
    if before["preset"] and after["preset"]:
        yield from _dropped("retention.sources", bool(before["sources"]), after["sources"])
        for key in ("thin_after_days", "final_after_days"):
            if before[key] > after[key] == RetentionConfig.model_fields[key].default:
                yield f"retention.{key}"
    for name, store in after["stores"].items():
        days = before["stores"].get(name, store)["after_days"]
        if days > store["after_days"] == StoreRetention.model_fields["after_days"].default:
            yield f"retention.stores.{name}.after_days"


def _other_losses(before: Tables, after: Tables) -> Iterator[str]:
    yield from _dropped("buttons", bool(before["buttons"]), after["buttons"])
    for setting in ("experiments.guarded_nodes", "audit.heads_folder", "audit.signing_key"):
        table, key = setting.split(".")
        yield from _dropped(setting, before[table][key], after[table][key])
    issuers = (tables["sign_in"]["oidc"]["issuer"] for tables in (before, after))
    yield from _dropped("sign_in.oidc", *issuers)
    for name, guards in before["sources"].items():
        for key, value in guards.items():
            now = after["sources"].get(name, {}).get(key)
            yield from _dropped(f"sources.{name}.{key}", value, now)
