import pytest

from tests.client.conftest import gateway, server, to  # noqa: F401
from timetravel.audit.events import SHELL
from timetravel.models import Thread
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source


@pytest.fixture
def synced(archive, app):
    """Archives the application's store, and gives one of its threads."""

    def sync(thread_id="t-1", application=app, name="bank"):
        source = attach(actor=SHELL, address=application.address, name=name)
        sync_source(source)
        return Thread.objects.get(source=source, thread_id=thread_id)

    return sync
