"""Attaching, moving, changing and removing sources.

A copy of a store must never pass for its original. A snapshot, branch or replica of a Postgres
cluster has that cluster's identifier, so two addresses are one store only if they reach the same
running server.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet

from timetravel import conf
from timetravel.accounts.permissions import Permission, require
from timetravel.archive import status
from timetravel.archive.erasure import delete_rows
from timetravel.audit.events import SHELL, Actor, Event
from timetravel.audit.log import details_of, find_entries, record
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.models import Hold, Run, Source, Thread
from timetravel.models.encryption import encrypt_url

from . import pairs
from .agent_servers.connection import Server, headers_from_environment
from .backends import address_of, how_to_move, open_source, parse_address, without_password
from .backends.base import Address, Store

# A store and its copies share this much of `Source.identity`.
_SHARED = 32
SETTINGS = (
    *("graph", "interrupt_before", "interrupt_after", "key_paths"),
    *("read_only", "follow_deletions", "index_encrypted", "hand_over", "paused"),
    "resume_as_own_user",
)


@dataclass(frozen=True, slots=True)
class Location:
    """A store that was just reached, and where."""

    address: Address
    schema: str
    identity: str
    server: str

    @classmethod
    def of(cls, address: Address, store: Store) -> "Location":
        identity = hashlib.sha256(store.identity().encode(errors="replace")).hexdigest()
        address = replace(address, default_name=store.default_name or address.default_name)
        return cls(address, store.schema, identity, store.server())

    @classmethod
    def reach(cls, text: str, schema: str, headers: Mapping[str, str] | None = None) -> "Location":
        """Reach the store that a person named. Raises SourceError unless it can be read."""
        with (address := address_given(text, headers)).open(schema) as store:
            return cls.of(address, store)

    def relatives(self) -> list[Source]:
        """The sources of this store, of its original and of its copies."""
        return list(_relatives_of(self.identity))

    def source(self) -> Source | None:
        """The source that this very store is attached as."""
        relatives = self.relatives()
        # A database that is restored on a new server keeps its address, but not its identity.
        restored = Source.objects.filter(address=self.address.shown, schema=self.schema)
        candidates = [*restored.exclude(identity=""), *relatives]
        for source in candidates:
            if self._is_given_by(source):
                return source
        return next((s for s in candidates if self._is_store_of(s, s in relatives)), None)

    def _is_given_by(self, source: Source) -> bool:
        try:
            return address_of(source).target == self.address.target
        except TimetravelError:
            return False

    def _is_store_of(self, source: Source, related: bool) -> bool:
        try:
            with open_source(source) as store:
                theirs = Location.of(self.address, store)
        except TimetravelError:
            # Its credentials may have lapsed. Without them, only the same place counts.
            backend = self.address.backend
            same_place = backend.place(source.address) == backend.place(self.address.shown)
            return same_place or (related and not backend.is_server)
        return theirs == self

    def columns(self, source: Source | None = None, *, url_env: str = "") -> dict[str, str]:
        """What a source keeps of it: a new one, or the one that is given."""
        relatives, identity = self.relatives(), self.identity
        if source and source in relatives:
            identity = source.identity
        elif relatives:
            identity = identity[:_SHARED] + secrets.token_hex(16)
        encrypted = self.address.backend.is_server and not url_env
        return {
            "identity": identity,
            "address": self.address.shown,
            "schema": self.schema,
            "url_env": url_env,
            "secret": encrypt_url(self.address.target) if encrypted else "",
            **self.address.columns(),
        }


def address_given(text: str, headers: Mapping[str, str] | None = None) -> Address:
    """What a person named. Without headers, a server that is attached keeps those that it has."""
    address = parse_address(text).with_headers(headers or {})
    attached = Source.objects.filter(kind=address.backend.kind, server_url=address.shown)
    source = None if headers else attached.first()
    return address.of(source) if source else address


def _relatives_of(identity: str) -> QuerySet[Source]:
    return Source.objects.filter(identity__startswith=identity[:_SHARED]).order_by("pk")


def original_of(source: Source) -> Source | None:
    """The source that was attached first, if this one's store is a copy of another's."""
    if not source.identity:
        return None
    return _relatives_of(source.identity).filter(pk__lt=source.pk).first()


def check_name(name: str) -> str:
    name = name.strip()
    if not name or len(name) > 100 or not name.isprintable():
        raise Invalid("A source's name must be 1 to 100 printable characters.", field="name")
    return name


def name_taken(source: Source) -> Conflict:
    what = source.address or source.get_kind_display().lower()
    return Conflict(f"The name {source.name!r} belongs to another source ({what}). Choose another.")


def _options(config: conf.SourceConfig) -> dict[str, Any]:
    return {key: getattr(config, key) for key in SETTINGS if hasattr(config, key)}


def create_source(*, actor: Actor, **fields: Any) -> Source:
    """Make a source, and record that. The caller has checked the actor's permission."""
    # A pushed source is made long after start-up, and its first rows need its options too.
    if config := conf.current().sources.get(fields["name"]):
        fields = _options(config) | fields
    try:
        with transaction.atomic():
            source = Source.objects.create(**fields)
            details = {"kind": source.kind, "address": source.address}
            record(Event.SOURCE_ATTACHED, actor=actor, source=source, details=details)
    except IntegrityError:
        raise Conflict(f"A source named {fields['name']!r} exists already.") from None
    return source


def attach(
    *,
    actor: Actor,
    address: str,
    name: str = "",
    schema: str = "",
    url_env: str = "",
    server: str = "",
    headers: Mapping[str, str] | None = None,
) -> Source:
    """Attach a store once it proves readable. Attaching it again returns the same source.

    `server` is the Agent Server or Aegra that writes to the store, and `headers` are for a server.
    A store and its server become one source, also if they are attached one after the other.
    """
    require(actor, Permission.ADMINISTER)
    name = name.strip()
    if parse_address(address).columns():
        if server:
            raise Invalid("Give a store as the address, and its server beside it.", field="server")
        if source := _as_server_of_a_store(actor, address, name, headers):
            return source
    location = Location.reach(address, schema, None if server else headers)
    same, shown = location.source(), location.address.shown
    if same and name and same.name != name:
        raise Conflict(f"{shown} is already attached, as {same.name!r}.")
    if same:
        source = _readdress(actor, same, location.columns(same, url_env=url_env))
        return (
            pair(actor=actor, source=source, server=server, headers=headers) if server else source
        )
    fields: dict[str, Any] = location.columns(url_env=url_env)
    by_api, proved = None, False
    if not location.address.columns():
        with location.address.open(location.schema) as store:
            fields["owner"] = store.owner
            if server:
                pairs.require_same(None, store, reached := _server_given(server, headers))
                fields |= reached.columns()
                by_api, proved = pairs.source_served_by(reached.url), True
            else:
                by_api, proved = pairs.api_source_of(store)
    if by_api and proved:
        return _read_from_store(
            actor, by_api, name, fields | {"kind": location.address.backend.kind}
        )
    if relatives := location.relatives() or ([by_api] if by_api else []):
        _require_own_name(name, shown, relatives)
        fields["read_only"] = True
    name = check_name(name or re.sub(r"\s+", " ", location.address.default_name)[:100])
    if other := Source.objects.filter(name=name).first():
        moved = f" {how_to_move(other)}" if other.kind == location.address.backend.kind else ""
        raise Conflict(f"{name_taken(other)}{moved}")
    return create_source(actor=actor, name=name, kind=location.address.backend.kind, **fields)


def _server_given(text: str, headers: Mapping[str, str] | None) -> Server:
    """What a person named. Without headers, a server that a source has keeps those."""
    server = Server.parse(text, headers)
    known = None if server.headers else Source.objects.filter(server_url=server.url).first()
    return Server.of(known) if known else server


def _require_one_table(source: Source, name: str) -> None:
    """Refuse to pair under another name where roles or queues may go by the one that is lost."""
    if name != source.name and name in conf.current().sources:
        raise Conflict(
            f"sources.{name} has the same threads as the source {source}. Give the store and its "
            f"`server` in one table, [sources.{source}]."
        )


def _as_server_of_a_store(
    actor: Actor, url: str, name: str, headers: Mapping[str, str] | None
) -> Source | None:
    """The source whose store this server writes to, with that server. None if there is none."""
    server = _server_given(url, headers)
    known = pairs.source_served_by(server.url)
    if known and pairs.is_read_by_api(known):
        return None
    if (source := known or pairs.source_written_by(server)) is None:
        return None
    _require_one_table(source, name)
    return pair(actor=actor, source=source, server=url, headers=headers)


def pair(
    *, actor: Actor, source: Source, server: str, headers: Mapping[str, str] | None = None
) -> Source:
    """Have a source's decisions go through the server that writes to its store."""
    # As for attaching: an admin of one source may not have the server open what they name.
    require(actor, Permission.ADMINISTER)
    pairs.require_pairable(source)
    reached = _server_given(server, headers)
    if (other := pairs.source_served_by(reached.url)) and other != source:
        raise Conflict(f"{reached.url} is already attached, as {other.name!r}. Remove that first.")
    if source.server_url and Server.of(source) == reached:
        return source
    if not other:
        _require_no_live_run(source)
    with pairs.store_of(source) as store:
        pairs.require_same(source, store, reached)
    columns = reached.columns() | {"address": source.address}
    return _readdress(actor, source, columns, server=reached.url)


def _read_from_store(actor: Actor, source: Source, name: str, columns: dict[str, Any]) -> Source:
    """Have a source that was read through its server's API go on with that server's store.

    It keeps its threads, reviews and decisions. The stored bytes replace the JSON, which stays as
    revisions.
    """
    if not pairs.is_read_by_api(source):
        raise Conflict(f"{source.server_url} is already the server of {source} ({source.address}).")
    _require_one_table(source, name)
    _require_no_live_run(source)
    return _readdress(actor, source, columns | {"cursor": {}}, server=source.server_url)


def _require_no_live_run(source: Source) -> None:
    if Run.objects.filter(thread__source=source, live=True, status__in=Run.UNSETTLED).exists():
        raise Conflict(f"{source} has a run that is not finished or settled.")


def _require_own_name(name: str, shown: str, relatives: list[Source]) -> None:
    original = next((source for source in relatives if source.name == name), relatives[0])
    if not name or name == original.name:
        raise Conflict(
            f"{shown} is a copy of the store of {original} ({original.address}), or that store on "
            "another server. Nothing was changed. To attach a copy, give it a name of its own. "
            + how_to_move(original)
        )


def note_on_copy(source: Source) -> str:
    """Why a source that was just attached is read-only, if it is the copy of another."""
    if not (source.read_only and (original := original_of(source))):
        return ""
    return (
        f"{source} is a copy of the store of {original}. It is read-only, so that a run that "
        "waits in both is not resumed twice."
    )


def note_on_server(source: Source) -> str:
    """Which server carries out the decisions on a store, or that one must be named."""
    if source.server_url and not pairs.is_read_by_api(source):
        return f"{source} is read from its store, and its runs go through {source.server_url}."
    if source.owner and not source.read_only:
        return (
            f"The store of {source} is {source.owner}'s, so its reviews can be decided only "
            "through that server. Name it with --server URL."
        )
    return ""


def _readdress(actor: Actor, source: Source, columns: dict[str, Any], **details: Any) -> Source:
    with transaction.atomic():
        Source.objects.filter(pk=source.pk).update(**columns)
        if details or source.address != columns["address"]:
            details["address"] = columns["address"]
            record(Event.SOURCE_CHANGED, actor=actor, source=source, details=details)
    return Source.objects.get(pk=source.pk)


def move_source(
    *,
    actor: Actor,
    source: Source,
    address: str,
    schema: str = "",
    headers: Mapping[str, str] | None = None,
) -> Source:
    """Have a source follow its store to another server or file, which is then read in full."""
    # As for attaching: an admin of one source may not have the server open what they name.
    require(actor, Permission.ADMINISTER)
    location = Location.reach(address, schema, headers)
    shown = location.address.shown
    if source.kind != location.address.backend.kind:
        kind = source.get_kind_display()
        raise Invalid(f"{source} is of the kind {kind}, so it cannot move to {shown}.")
    if (same := location.source()) and same != source:
        raise Conflict(f"{shown} is already attached, as {same.name!r}.")
    _require_no_live_run(source)
    _require_known_threads(source, location)
    # The variable stays in use if it already names the new place.
    kept = source.url_env and without_password(os.environ.get(source.url_env, "")) == shown
    columns: dict[str, Any] = location.columns(source, url_env=source.url_env if kept else "")
    return _readdress(actor, source, columns | {"cursor": {}}, moved_from=source.address)


def _require_known_threads(source: Source, location: Location) -> None:
    """Refuse a store with none of the source's threads, which would all be marked as deleted."""
    ours = source.threads.filter(deleted_at=None).values_list("thread_id", flat=True)
    with location.address.open(location.schema) as store:
        theirs = {thread_id for thread_id, _ in store.census()}
    if ours.exists() and theirs.isdisjoint(ours.iterator()):
        raise Conflict(
            f"{location.address.shown} has none of the threads of {source}, so nothing was "
            "moved. Attach it as a source of its own."
        )


def change_source(
    *, actor: Actor, source: Source, was_graph: str | None = None, **settings: Any
) -> Source:
    """Set any of `SETTINGS`. `was_graph` is the graph that the person means to replace."""
    require(actor, Permission.ADMINISTER, source)
    if unknown := settings.keys() - set(SETTINGS):
        raise Invalid(f"A source has no setting named {min(unknown)!r}.")
    if settings.get("hand_over") and not source.capabilities.live:
        raise Invalid(f"No application runs the threads of {source}, so none could take decisions.")
    if settings.get("hand_over") and source.server_url:
        raise Invalid(f"The server of {source} resumes its runs, so none is handed over.")
    with transaction.atomic():
        now = Source.objects.select_for_update(no_key=True).get(pk=source.pk)
        changed = {name: value for name, value in settings.items() if getattr(now, name) != value}
        if "graph" in changed and was_graph not in (None, now.graph):
            raise Conflict("Its graph was changed meanwhile. Nothing was saved, so look again.")
        if changed:
            Source.objects.filter(pk=source.pk).update(**changed)
            record(Event.SOURCE_CHANGED, actor=actor, source=source, details=changed)
    source.refresh_from_db()
    if changed.keys() & {"graph", "interrupt_before", "interrupt_after"}:
        status.refresh_all_statuses(status.unfinished_threads().filter(source=source))
    if changed.keys() & {"key_paths", "index_encrypted"}:
        affected = Q() if "key_paths" in changed else Q(encrypted=True)
        status.derive_threads(source.threads.filter(affected))
    return source


def remove_source(*, actor: Actor, source: Source, keep_logs: bool = False) -> None:
    """Forget a source, with its threads, experiments and log lines. The store is not touched.

    `keep_logs` is for taking back a source that failed to arrive, whose lines came before it.
    """
    from timetravel.threads.logs.actions import remove_lines_of  # sync need not load the readers

    require(actor, Permission.ADMINISTER, source)
    _require_no_live_run(source)
    experiments = Thread.objects.filter(source__origin=source)
    if Run.objects.filter(thread__in=experiments, status=Run.Status.RUNNING).exists():
        raise Conflict(f"{source} has an experiment that is running. Cancel it, or let it end.")
    if Hold.objects.filter(Q(thread__source=source) | Q(thread__source__origin=source)).exists():
        raise Conflict(f"{source} has a thread under a legal hold. Lift the hold first.")
    # A large source goes in short transactions. If that is cut off, a full sync mends it.
    Source.objects.filter(pk=source.pk).update(paused=True, cursor={})
    if source.threads.exists():
        record(Event.SOURCE_REMOVING, actor=actor, source=source)
    count, lines = 0, 0 if keep_logs else remove_lines_of(source)
    while True:
        with transaction.atomic():
            page = list(source.threads.values_list("pk", flat=True)[:100])
            count += len(page)
            # A cascade would leave the items and search rows of any remaining experiment behind.
            page = page or list(experiments.values_list("pk", flat=True)[:1])
            for thread in status.lock_threads(Thread.objects.filter(pk__in=page)):
                delete_rows(thread)
            if not page:
                lines += 0 if keep_logs else remove_lines_of(source)  # any that came meanwhile
                Source.objects.filter(pk=source.pk).delete()
                details = {"threads": count, "log_lines": lines}
                record(Event.SOURCE_REMOVED, actor=actor, source=source, details=details)
                return


def configured_address(name: str, config: conf.SourceConfig) -> str:
    """The address in a `[sources.NAME]` table, which is empty if the table only sets options."""
    if "://" in config.path:
        raise Invalid(
            f"sources.{name}.path is for SQLite. Name a URL's variable with url_env, or give an "
            "Agent Server's URL as server."
        )
    if config.url_env and not os.environ.get(config.url_env):
        raise Invalid(f"{config.url_env}, which sources.{name}.url_env names, is not set.")
    if config.url_env:
        return os.environ[config.url_env]
    if config.path:
        return str(conf.config_path().parent / os.path.expanduser(config.path))
    return config.server


def configured_headers(config: conf.SourceConfig) -> dict[str, str]:
    return headers_from_environment(config.headers_env, config.api_key_env)


def _was_set_on_the_page(source: Source, setting: str) -> bool:
    changes = find_entries(event=Event.SOURCE_CHANGED).filter(source_key=source.pk)
    last = next((entry for entry in changes if setting in (details_of(entry) or {})), None)
    return last is not None and last.actor != SHELL.key


def attach_configured(name: str, config: conf.SourceConfig) -> None:
    """Apply a `[sources.NAME]` table. Options come first: they hold even if the store is down."""
    if source := Source.objects.filter(name=name).first():
        _apply_options(source, config)
    if address := configured_address(name, config):
        source = attach(
            actor=SHELL,
            address=address,
            name=name,
            schema=config.schema_name,
            url_env=config.url_env,
            server=config.server if address != config.server else "",
            headers=configured_headers(config),
        )
        _apply_options(source, config)


def _apply_options(source: Source, config: conf.SourceConfig) -> None:
    """Apply a table's options, but lift no guard that the page set: a restart must not write."""
    settings = _options(config)
    for guard in ("read_only", "hand_over"):
        if getattr(source, guard) and _was_set_on_the_page(source, guard):
            del settings[guard]
    if source.read_only and original_of(source):
        settings.pop("read_only", None)
    change_source(actor=SHELL, source=source, **settings)
