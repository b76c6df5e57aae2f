"""Telling which source a store belongs to, where a copy must never pass for its original.

A snapshot, branch or replica of a Postgres cluster has the identifier of that cluster. Only the
running server tells them apart, so two addresses are one store if they reach the same server.
"""

import hashlib
import secrets
from dataclasses import dataclass

from django.db.models import QuerySet

from timetravel.errors import TimetravelError
from timetravel.models import Source
from timetravel.models.encryption import encrypt_url

from .backends import address_of, open_source
from .backends.base import Address, Store

# A store and its copies share this much of `Source.identity`.
_SHARED = 32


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
        return cls(address, store.schema, identity, store.server())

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
        }


def _relatives_of(identity: str) -> QuerySet[Source]:
    return Source.objects.filter(identity__startswith=identity[:_SHARED]).order_by("pk")


def original_of(source: Source) -> Source | None:
    """The source that was attached first, if this one's store is a copy of another's."""
    if not source.identity:
        return None
    return _relatives_of(source.identity).filter(pk__lt=source.pk).first()


def locate(address: Address, schema: str = "") -> Location:
    """Reach a store. Raises SourceError unless it can be read."""
    with address.open(schema) as store:
        return Location.of(address, store)
