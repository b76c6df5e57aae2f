import csv
import datetime as dt
import io
import json

import pytest
from Crypto.PublicKey import ECC
from django.contrib.auth import get_user_model
from django.test import Client
from django.utils import timezone

from tests.audit.support import AUDITOR, SECRET, body, recorded, selected
from tests.audit.tampering import drop_guards
from tests.audit.test_seals import pushed, row
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.accounts.tokens import create_token
from timetravel.archive.erasure import erase_thread
from timetravel.archive.writer import write_rows
from timetravel.audit.events import SHELL, Event
from timetravel.audit.export import Export
from timetravel.audit.log import record
from timetravel.audit.seals.actions import seal
from timetravel.audit.signatures import public_key, read_heads, save_head
from timetravel.audit.verification import examine
from timetravel.conf import AuditConfig, MaskingConfig
from timetravel.errors import Forbidden, Invalid
from timetravel.models import AuditEntry, AuditPayload, Grant, Thread

CARD = {"card": {"before": {"number": "4111-0000"}, "after": {"number": "5500-9999"}}}


@pytest.fixture
def threads(archive, configure):
    """Entries 1 to 4: a note on each of two sources' threads, an edit with secrets, a sign-in."""
    configure(masking=MaskingConfig(fields=["card.number"]))
    for name in ("eu", "us"):
        write_rows(pushed(name), [row(f"{name}-1", 1)])
    eu, us = Thread.objects.order_by("pk")
    for thread in (eu, us):
        record(Event.NOTE_ADDED, actor=AUDITOR, thread=thread, details={"reason": "checked"})
    changes = CARD | {"api_key": {"before": SECRET, "after": f"{SECRET}-2"}}
    record(Event.THREAD_EDITED, actor=SHELL, thread=eu, details={"changes": changes})
    record(Event.SIGNED_IN, actor=SHELL)
    return eu, us


def exported(actor=SHELL, unmasked=False, **filters):
    reveal = "court order" if unmasked else None
    made = Export(actor=actor, selection=selected(**filters), form="jsonl", reveal=reveal)
    return list(map(json.loads, made))


def numbers(lines):
    return [line["seq"] for line in lines if "seq" in line]


def is_clean(data):
    return not any(secret.encode() in data for secret in (SECRET, "4111-0000", "5500-9999"))


@on_both_archives
def test_filters_by_person_thread_action_and_time(threads):
    def found(**filters):
        return sorted(entry.seq for entry in selected(**filters).entries)

    assert found(person=" Auditor-1 ") == found(person="user:7") == [1, 2]
    assert found(person="auditor") == found(person="%") == found(person="\0") == []
    assert found(thread_id="eu-1") == found(thread=threads[0].pk) == [1, 3]
    assert found(person="command line", event="thread.edited") == [3]
    today, third = timezone.localdate(), AuditEntry.objects.get(seq=3).at
    assert found(since=str(today - dt.timedelta(1)), until=str(today)) == [1, 2, 3, 4]
    assert found(since=third.isoformat(), until=third.isoformat(timespec="microseconds")) == [3]
    assert found(since=str(today + dt.timedelta(1))) == []
    for bad in ({"since": "01/02/2026"}, {"until": "9999-12-31"}, {"thread": "9" * 30}):
        with pytest.raises(Invalid, match="must be"):
            selected(**bad)


@pytest.mark.parametrize(
    ("until", "before"),
    [
        ("2026-03-29", "2026-03-29 22:00:00"),  # a day of 23 hours
        ("2026-03-31T14", "2026-03-31 13:00:00"),
        ("2026-03-31 14:30", "2026-03-31 12:31:00"),
        ("2026-03-31T14:30:05Z", "2026-03-31 14:30:06"),
    ],
)
def test_until_takes_in_all_of_the_local_day_or_time_that_it_names(archive, until, before):
    with timezone.override("Europe/Berlin"):
        assert selected(until=until).filters == {"before": f"{before}+00:00"}


def test_the_api_refuses_and_applies_filters_alike_in_the_list_and_the_export(threads):
    api = Client(
        headers={"Authorization": f"Bearer {create_token(actor=SHELL, name='a', role='auditor')}"}
    )
    for bad in ({"since": "soon"}, {"since": "2026-02-01", "until": "2026-01-01"}, {"thread": -1}):
        listed = api.get("/api/v1/audit/", bad)
        export = api.post("/api/v1/audit/export/", bad, content_type="application/json")
        assert (listed.status_code, listed.json()) == (400, export.json())
        assert listed.json()["field"] == [*bad][-1]
    assert api.get("/api/v1/audit/?thread=0").json()["results"] == []
    assert numbers(exported(thread=0)) == []


def test_a_masked_export_holds_no_secret_and_still_verifies(threads):
    lines = exported(AUDITOR)
    result = examine(lines, trusted={public_key()})
    assert (result.count, result.withheld, result.extract) == (5, 1, False)
    assert is_clean(json.dumps(lines).encode()) and lines[2]["salt"] is None
    assert recorded(Event.EXPORTED) == [
        {"actor": "auditor-1", "what": "audit trail", "format": "jsonl", "masked": True}
    ]
    with pytest.raises(Forbidden):
        exported(AUDITOR, unmasked=True)
    whole = exported(unmasked=True)
    assert SECRET in whole[2]["payload"] and examine(whole).withheld == 0
    refused = signed_in("admin").post("/audit/export/", {"unmasked": "on", "reveal": " "})
    assert refused.status_code == 400 and b"Say why" in refused.content
    assert [details["reason"] for details in recorded(Event.UNMASKED)] == ["court order"]


def test_withholding_does_not_launder_an_altered_payload(threads):
    drop_guards()
    AuditPayload.objects.filter(pk=3).update(text=json.dumps({"api_key": SECRET}))
    lines = exported()
    assert is_clean(json.dumps(lines).encode())
    with pytest.raises(Invalid, match="details of entry 3 were altered"):
        examine(lines)


def test_tampering_with_a_signed_export_is_noticed(threads, tmp_path, configure):
    whole, extract, key = exported(), exported(thread_id="eu-1"), public_key()
    assert examine(extract).extract and numbers(extract) == [1, 3, 6]
    withheld = whole[0] | {"salt": None, "payload": None, "masked": {"actor": "somebody else"}}
    unsigned = {"head": 2, "hash": whole[1]["hash"]}
    for lines, message in (
        (whole[:-1], "cut short"),
        (extract[:-1], "cut short"),
        ([*whole[:3], whole[-1]], "stops at entry 3"),
        ([*whole[:2], unsigned], "not signed"),
        ([*whole[:2], whole[-1] | unsigned], "signature does not match"),
        ([withheld, *whole[1:]], "after the file was signed"),
        ([*whole[:2], whole[2] | {"masked": {}}, *whole[3:]], "after the file was signed"),
        ([{"extract": {}}, *whole[1:]], "after the file was signed"),
        ([*extract[:2], *extract[3:]], "after the file was signed"),
        ([extract[0], extract[2], extract[1], *extract[3:]], "out of order"),
        (extract[1:], "Entry 2 is missing"),
        ([*whole, *whole], "follow the end"),
    ):
        with pytest.raises(Invalid, match=message):
            examine(lines, trusted={key})

    (tmp_path / "key.pem").write_text(ECC.generate(curve="Ed25519").export_key(format="PEM"))
    configure(audit=AuditConfig(signing_key=str(tmp_path / "key.pem")))
    with pytest.raises(Invalid, match="signed with another key"):
        examine(exported(), trusted={key})


def test_an_export_is_checked_against_heads_from_before_it_and_serves_as_one(threads, tmp_path):
    save_head(tmp_path)
    lines = exported(unmasked=True)
    record(Event.SIGNED_IN, actor=SHELL)
    save_head(tmp_path)
    result = examine(lines, read_heads(tmp_path))
    assert (result.heads, result.later_heads) == (1, 1)
    with pytest.raises(Invalid, match="cut short: entry 3 is missing"):
        examine([*lines[:2], {"head": 2, "hash": lines[1]["hash"]}], read_heads(tmp_path))
    (tmp_path / "export").write_text("\n".join(map(json.dumps, lines)))
    assert examine(exported(), read_heads(tmp_path / "export")).heads == 1


def test_an_erased_thread_leaves_no_id_in_the_trail_and_its_entries_still_export(threads):
    exported(thread_id="eu-1")
    erase_thread(actor=SHELL, thread=threads[0], reason=f"password={SECRET}")
    whole, extract = exported(), exported(person="user:7")
    assert "eu-1" not in json.dumps(whole)
    assert (examine(whole).erased, examine(extract).erased) == (3, 1)
    assert b"details erased" in signed_in("auditor").get("/audit/").content
    AuditPayload.objects.filter(pk=2).delete()
    with pytest.raises(Invalid, match="details of entry 2 were removed"):
        examine(exported(person="user:7"))


def test_csv_is_safe_in_a_spreadsheet(threads):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "  =1", "\r=1", "\uff1d1"]
    for reason in [*formulas, 'a,"b"\nc \0 \ud800 茶', "x" * 40_000]:
        record(Event.NOTE_ADDED, actor=SHELL, details={"reason": reason})
    data = body(signed_in("auditor").post("/audit/export/", {"format": "csv"}))
    assert data.startswith(b"\xef\xbb\xbf") and is_clean(data)
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    reasons = [row["reason"] for row in rows[4:14]]
    assert reasons[:9] == [*(f"'{text}" for text in formulas), 'a,"b"\nc \\x00 \\ud800 茶']
    assert len(reasons[9]) < 32_767 and "cut" in reasons[9]
    assert [rows[0][name] for name in ("seq", "person", "action", "source", "thread_id")] == [
        *("1", "auditor-1", "added a note", "eu", "eu-1")
    ]


def test_an_auditor_of_one_source_sees_nothing_of_another(threads):
    eu, us = threads
    seal()
    us.checkpoint_set.all().delete()
    write_rows(us.source, [row("us-1", 2)])
    client = signed_in("viewer")
    Grant.objects.create(user=get_user_model().objects.get(), role="auditor", source=eu.source)
    token = create_token(actor=SHELL, name="eu", role="auditor", sources=["eu"])
    api = Client(headers={"Authorization": f"Bearer {token}"})
    replies = [
        client.get("/audit/").content,
        body(client.post("/audit/export/", {"format": "csv"})),
        body(client.post("/audit/export/")),
        api.get("/api/v1/audit/").content,
        body(api.post("/api/v1/audit/export/", {}, content_type="application/json")),
    ]
    for reply in replies:
        assert b"eu-1" in reply and b"us-1" not in reply and is_clean(reply)
        assert b"signed in" not in reply.partition(b'id="results"')[2]
    assert examine(map(json.loads, replies[-1].splitlines())).extract
    assert b"The seals hold" in client.post("/audit/verify/").content
    assert b"us-1" in signed_in("auditor").post("/audit/verify/").content
    assert client.get(f"/threads/{us.pk}/evidence/").status_code == 403
    assert client.post(f"/threads/{us.pk}/evidence/bundle/").status_code == 403
    assert api.get(f"/api/v1/threads/{us.pk}/seals/").status_code == 404
    assert api.get(f"/api/v1/threads/{eu.pk}/seals/").json()["intact"] == 1


def test_the_page_verifies_against_an_uploaded_head_and_names_bad_input(threads):
    client = signed_in("auditor")
    head = io.BytesIO(client.get("/audit/head/").content.decode().encode("utf-16"))
    assert b"matches 1 saved head" in client.post("/audit/verify/", {"heads": head}).content
    reply = client.post("/audit/verify/", {"heads": io.BytesIO(b"{")})
    assert reply.status_code == 400 and b"is not JSON" in reply.content
    reply = client.get("/audit/?since=soon")
    assert reply.status_code == 400 and b"must be a date" in reply.content
    drop_guards()
    AuditPayload.objects.filter(pk=2).update(text="no JSON at all")
    assert client.get("/audit/").status_code == 200
    assert b"details of entry 2 were altered" in client.post("/audit/verify/").content


def test_the_page_takes_as_many_queries_for_many_entries_as_for_few(
    threads, django_assert_max_num_queries
):
    client, counts = signed_in("auditor"), []
    for _ in range(2):
        with django_assert_max_num_queries(20) as queries:
            client.get("/audit/")
        counts.append(len(queries))
        for thread in threads * 10:
            record(Event.NOTE_ADDED, actor=AUDITOR, thread=thread)
    assert counts[0] == counts[1]
