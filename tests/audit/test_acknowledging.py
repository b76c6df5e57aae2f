"""Verifying from cron: quiet about deletions and explained changes, and about nothing else."""

import re

import pytest
from django.core.management import CommandError
from django.test import Client

from tests.audit.retention.support import FINAL_STAGE, apply, command, erase_thread, tables_with
from tests.audit.support import attached, findings, recorded
from tests.audit.tampering import drop_guards
from tests.audit.test_bundles import made, verified
from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.archive.erasure import delete_rows
from timetravel.audit.events import SHELL, Event
from timetravel.audit.retention.thinning import ALTERED
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.verification import check_everything
from timetravel.errors import Invalid
from timetravel.models import AuditPayload, Checkpoint, Thread
from timetravel.sources.sync import sync_source

FIRST = "UPDATE checkpoints SET metadata = ? WHERE parent_checkpoint_id IS NULL"


@pytest.fixture
def source(archive, app):
    app.start("plain")
    found = attached(app)
    seal()
    return found


def failure(*options):
    with pytest.raises(CommandError) as error:
        command("audit", "verify", *options)
    return re.search(r"\[(\d+-\w+)\]$", str(error.value))[1]


def test_an_applications_own_deletion_is_told_and_fails_only_strictly(app, source):
    app.saver.delete_thread("t-1")
    assert "5 checkpoints of 1 thread deleted at the source" in command("audit", "verify")
    failure("--strict")
    assert "Acknowledged 0" in command("audit", "acknowledge", "--all", "--reason", "closed")
    command("audit", "acknowledge", "--all", "--strict", "--reason", "closed")
    sync_source(source, full=True)
    assert "5 changes acknowledged" in command("audit", "verify", "--strict")


def test_a_write_that_is_taken_from_a_checkpoint_that_stays_is_no_ordinary_deletion(app, source):
    app.execute("DELETE FROM writes WHERE channel = 'log'")
    failure()


def test_an_acknowledgement_covers_one_change_and_not_the_next_to_that_row(app, source):
    app.execute(FIRST, b'{"a": 1}')
    first = failure()
    with pytest.raises(CommandError, match="Say what explains"):
        command("audit", "acknowledge", first, "--reason", " ")
    command("audit", "acknowledge", first, "--reason", "Migration 12")
    assert recorded(Event.ACKNOWLEDGED)[0]["reason"] == "Migration 12"
    assert "1 change acknowledged" in command("audit", "verify")
    sync_source(source, full=True)
    seal()
    assert findings() == []

    app.execute(FIRST, b'{"a": 2}')
    assert failure() != first
    with pytest.raises(CommandError, match="is not an open finding"):
        command("audit", "acknowledge", first, "--reason", "Migration 12")
    erase_thread()
    assert not tables_with("Migration 12") and "intact" in command("audit", "verify")


def test_changes_to_the_archive_are_acknowledged_but_a_bundle_still_fails(source):
    one = Checkpoint.objects.filter(pk=Checkpoint.objects.order_by("checkpoint_id")[1].pk)
    for parent in ("elsewhere", "somewhere else"):
        one.update(parent_id=parent)
        command("audit", "acknowledge", failure(), "--reason", "a bad disk")
    with pytest.raises(Invalid, match="already altered"):
        verified(made(Thread.objects.get()))
    delete_rows(Thread.objects.get())
    command("audit", "acknowledge", failure(), "--reason", "a slip in SQL")
    assert findings() == [] and recorded(Event.ACKNOWLEDGED)[-1]["source"] == "bank"

    drop_guards()
    payloads = AuditPayload.objects.filter(entry__event=Event.ACKNOWLEDGED)
    payloads.update(text=payloads.latest("pk").text + " ")
    assert findings()


def test_an_auditor_acknowledges_on_the_page_or_through_the_api(app, source):
    key, auditor = Thread.objects.get().pk, signed_in("auditor")
    app.execute(FIRST, b'{"a": 1}')
    page = f"/threads/{key}/evidence/"
    shown = re.search(r'name="findings"\s+value="(.*?)"', auditor.get(page).text)[1]
    form = {"findings": shown, "reason": "Incident 4"}
    app.execute(FIRST, b'{"a": 2}')
    refused = auditor.post(f"{page}acknowledge/", form)
    assert refused.status_code == 409 and "Incident 4" in refused.text
    form["findings"] = check_everything().findings[0].id
    assert "what was acknowledged" in auditor.post(f"{page}acknowledge/", form, follow=True).text

    app.execute(FIRST, b'{"a": 3}')
    token = create_token(actor=SHELL, name="checker", role="auditor")
    api, url = Client(headers={"Authorization": f"Bearer {token}"}), f"/api/v1/threads/{key}"
    form["findings"] = [found["id"] for found in api.get(f"{url}/seals/").json()["findings"]]
    entry = api.post(f"{url}/acknowledgements/", form, "application/json").json()["entry"]
    report = api.get(f"{url}/seals/").json()
    assert (report["findings"], report["acknowledged"][0]["acknowledged_in"]) == ([], entry)


def test_thinning_waits_until_a_change_is_acknowledged(app, source, configure):
    configure(retention=FINAL_STAGE)
    app.execute(FIRST, b"{}")
    sync_source(source, full=True)
    assert apply().spared == {ALTERED: 1}
    command("audit", "acknowledge", failure(), "--reason", "Migration 12")
    assert apply().checkpoints == 4 and findings() == []


def test_a_thinned_row_that_changes_in_the_store_still_shows(app, source, configure):
    configure(retention=FINAL_STAGE)
    assert apply().checkpoints == 4 and findings() == []
    app.execute(FIRST, b"{}")
    assert len(findings()) == 1
    app.execute("UPDATE writes SET value = ? WHERE channel = 'log'", b"\x91\xa1x")
    assert [text.endswith("was changed at the source.") for text in findings()] == [True] * 4
