"""The stores of `langgraph-checkpoint-mongodb`. Its driver is an extra, loaded on opening."""

import re
from importlib.util import find_spec

from timetravel.errors import SourceError, needs_extra
from timetravel.formats.mongodb import Url
from timetravel.models.kinds import Capabilities
from timetravel.sources.backends.base import Address, Backend, Store


class MongoBackend(Backend):
    kind = "mongodb"
    capabilities = Capabilities(
        label="MongoDB",
        synced=True,
        can_resume=True,
        saver="langgraph-checkpoint-mongodb",
        can_verify=True,
        can_erase=True,
    )
    address_help = "a mongodb:// URL"
    is_server = True

    def parse(self, text: str) -> Address | None:
        if not (scheme := re.match(r"(?i)mongodb(\+srv)?://", text)):
            return None
        url = Url.read(target := scheme[0].lower() + text[scheme.end() :])
        return Address(self, target, url.shown, url.database)

    def place(self, shown: str) -> str:
        """The database in a URL is only where its user is kept, and a source has its own."""
        hosts = Url.read(shown).hosts.lower().split(",")
        return ",".join(sorted(host.removesuffix(":27017") for host in hosts))

    def open(self, target: str, schema: str) -> Store:
        if not find_spec("pymongo"):
            raise SourceError(needs_extra("MongoDB", "mongodb"))
        from .store import MongoStore

        return MongoStore(target, schema)
