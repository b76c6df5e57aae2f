import pytest

from tests.archive.reading import ingest, thread
from tests.audit.retention.support import FINAL_STAGE, TRANSFER, apply, erase_thread
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.search_index import index_again
from timetravel.audit.log import details_of
from timetravel.conf import MaskingConfig
from timetravel.models import AuditEntry


@pytest.mark.parametrize("thinned", [False, True], ids=["current", "thinned away"])
@pytest.mark.parametrize("masked", [False, True], ids=["readable", "masked"])
def test_erasing_a_thread_strikes_its_keys_from_the_reason(
    archive, app, configure, masked, thinned
):
    masking = MaskingConfig(fields=["phone"] * masked, patterns=[r"\S+@\S+"] * masked)
    configure(masking=masking, retention=FINAL_STAGE)
    for keys in ({"phone": "+44 20 7946", "contact": "Ann@example.com"}, {"phone": 5550100}):
        app.graph("plain").invoke(TRANSFER, app.config("t-1", **keys), durability="sync")
    ingest(app.address)
    if thinned:
        assert apply().threads == 1
        index_again(ArchivedHistory(thread("t-1")))
    erase_thread("t-1", reason="ann@EXAMPLE.com (+44 20 7946, 5550100) on t-1; case 55501001")
    reason = details_of(AuditEntry.objects.get(event="thread.erased"))["reason"]
    assert reason == "[erased] ([erased], [erased]) on [erased]; case 55501001"
