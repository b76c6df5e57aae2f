"""Connecting to the store behind an address or a source."""

import os
from pathlib import Path

from timetravel.access.sealing import unseal
from timetravel.errors import SourceError
from timetravel.models import Source

from .addresses import Address, parse_address
from .sqlite import SqliteStore
from .stores import Store


def address_of(source: Source) -> Address:
    if source.url_env:
        if not os.environ.get(source.url_env):
            raise SourceError(f"{source.url_env}, which holds the URL of {source}, is not set.")
        return parse_address(os.environ[source.url_env])
    return parse_address(unseal(source.secret) if source.secret else source.address)


def open_address(address: Address, schema: str = "") -> Store:
    if address.postgres:
        from .postgres import PostgresStore  # its driver is slow to import

        return PostgresStore(address.target, schema)
    return SqliteStore(Path(address.target))


def open_source(source: Source) -> Store:
    return open_address(address_of(source), source.schema)
