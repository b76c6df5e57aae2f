"""The kinds of store that can be attached.

Each is one module here, which declares its `Capabilities`, subclasses `Backend` and `Store`, and is
listed in `BACKENDS`. To resume its threads with a saver, the runner needs one in `runner/savers/`.
"""

import os
import shlex

from timetravel.errors import Invalid, SourceError
from timetravel.models import Source
from timetravel.models.encryption import decrypt_url

from .agent_server import AgentServerBackend
from .base import Address, Backend, Store
from .mongodb import MongoBackend
from .postgres import PostgresBackend
from .sqlite import SqliteBackend

BACKENDS: dict[str, Backend] = {
    backend.kind: backend
    for backend in (
        SqliteBackend(),
        PostgresBackend(),
        MongoBackend(),
        AgentServerBackend(),
    )
}


def parse_address(text: str) -> Address:
    """Read what a person typed to name a store."""
    text, forms = text.strip(), " or ".join(b.address_help for b in BACKENDS.values())
    if not text or "\x00" in text:
        raise Invalid(f"Give {forms}.", field="address")
    for backend in BACKENDS.values():
        if address := backend.parse(text):
            return address
    raise Invalid(
        f"Only {forms} can be attached. For other savers, use timetravel.client.push or mirror.",
        field="address",
    )


def without_password(text: str) -> str:
    """What was typed, as far as it is safe to send back."""
    try:
        return parse_address(text).shown
    except Invalid:
        return ""


def how_to_move(source: Source) -> str:
    return (
        f"If the store of {source} has moved, say so in its settings on the Sources page, or run: "
        f"timetravel ingest STORE --name {shlex.quote(source.name)} --move"
    )


def address_of(source: Source) -> Address:
    """An attached source's address, with its password."""
    if source.url_env:
        if not os.environ.get(source.url_env):
            raise SourceError(f"{source.url_env}, which holds the URL of {source}, is not set.")
        address = parse_address(os.environ[source.url_env])
        if address.backend.place(address.shown) != address.backend.place(source.address):
            raise SourceError(
                f"{source.url_env} now leads to {address.shown}, but {source} is attached at "
                f"{source.address}. Set it back. {how_to_move(source)}"
            )
        return address.of(source)
    return parse_address(decrypt_url(source.secret) if source.secret else source.address).of(source)


def open_source(source: Source) -> Store:
    """Open an attached source's store, and note which server owns that."""
    store = address_of(source).open(source.schema)
    if store.owner != source.owner:
        source.owner = store.owner
        Source.objects.filter(pk=source.pk).update(owner=store.owner)
    return store
