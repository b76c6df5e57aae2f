"""Connecting to the store behind an address or a source."""

import os
import shlex
from pathlib import Path

from timetravel.errors import SourceError
from timetravel.models import Source
from timetravel.models.encryption import decrypt_url
from timetravel.sources.addresses import Address, parse_address, place_of

from .base import Store
from .sqlite import SqliteStore


def how_to_move(source: Source) -> str:
    return (
        f"If the store of {source} has moved, say so in its settings on the Sources page, or run: "
        f"timetravel ingest STORE --name {shlex.quote(source.name)} --move"
    )


def address_of(source: Source) -> Address:
    if source.url_env:
        if not os.environ.get(source.url_env):
            raise SourceError(f"{source.url_env}, which holds the URL of {source}, is not set.")
        address = parse_address(os.environ[source.url_env])
        if place_of(address.shown) != place_of(source.address):
            raise SourceError(
                f"{source.url_env} now leads to {address.shown}, but {source} is attached at "
                f"{source.address}. Set it back. {how_to_move(source)}"
            )
        return address
    return parse_address(decrypt_url(source.secret) if source.secret else source.address)


def open_address(address: Address, schema: str = "") -> Store:
    if address.postgres:
        from .postgres import PostgresStore  # its driver is slow to import

        return PostgresStore(address.target, schema)
    return SqliteStore(Path(address.target))


def open_source(source: Source) -> Store:
    return open_address(address_of(source), source.schema)
