import threading
from contextlib import ExitStack

import pytest

from tests.archive.reading import ingest
from timetravel.sources import watcher as watching
from timetravel.sources.backends import open_source
from timetravel.sources.sync import Sync


@pytest.fixture
def following(archive):
    """Ingests a store and keeps it open, as the server does, to be synced a turn at a time."""
    with ExitStack() as stack:

        def follow(address):
            source = ingest(address)
            sync = Sync(source, stack.enter_context(open_source(source)))
            sync.run()
            return sync

        yield follow


@pytest.fixture
def watcher(archive, monkeypatch):
    """The server's own sync loop, running in this process."""
    monkeypatch.setattr(watching, "RETRY_INTERVAL", 0.2)
    monkeypatch.setattr(watching, "CENSUS_INTERVAL", 0.2)
    stop = threading.Event()
    loop = threading.Thread(target=watching.watch_sources, args=[stop])
    yield loop
    stop.set()
    if loop.ident:
        loop.join()
