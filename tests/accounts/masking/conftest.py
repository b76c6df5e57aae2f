import pytest

from tests.accounts.masking import planted
from tests.threads.logs.lines import jsonl, load
from timetravel.audit.events import SHELL
from timetravel.conf import MaskingConfig
from timetravel.models import Thread
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source


@pytest.fixture
def rules(configure):
    def apply(**more):
        usual = {"fields": planted.FIELDS, "patterns": planted.PATTERNS}
        configure(masking=MaskingConfig(**usual | more))

    apply()
    return apply


@pytest.fixture
def plant(archive, app):
    """Archives a paused thread and a failed one, each with a log line, and gives the first."""

    def ingest():
        planted.start(app, "paused")
        planted.start(app, "failed", broken=True)
        sync_source(attach(actor=SHELL, address=app.address, name="bank"))
        load(jsonl(planted.log_line("paused"), planted.log_line("failed")))
        return Thread.objects.get(thread_id="paused")

    return ingest


@pytest.fixture
def thread(rules, plant):
    return plant()
