import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import DatabaseError, connection

from tests.support.archives import on_both_archives
from timetravel.audit.events import SHELL, Event
from timetravel.audit.log import details_of, record
from timetravel.audit.verification import export_lines, read_lines, verify
from timetravel.errors import Invalid
from timetravel.models import AuditEntry


def append(count):
    for number in range(count):
        record(Event.SIGNED_IN, actor=SHELL, details={"n": number, "text": "nul \x00 \ud800 茶"})


@on_both_archives
def test_concurrent_writers_leave_one_linear_chain(archive):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: (append(10), connection.close()), range(6)))
    assert verify(export_lines())[0] == 60
    assert details_of(AuditEntry.objects.get(seq=1))["text"] == "nul \x00 \ud800 茶"


@on_both_archives
def test_the_database_refuses_to_change_or_delete_an_entry(archive):
    append(2)
    for statement in (
        "UPDATE timetravel_auditentry SET actor = 'x'",
        "DELETE FROM timetravel_auditentry",
        "UPDATE timetravel_auditpayload SET text = '{}'",
        "REPLACE INTO timetravel_auditentry SELECT * FROM timetravel_auditentry"
        if connection.vendor == "sqlite"
        else "TRUNCATE timetravel_auditentry CASCADE",
    ):
        with pytest.raises(DatabaseError, match="append-only"), connection.cursor() as cursor:
            cursor.execute(statement)


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda lines: lines[1].update(actor="user:9"), "Entry 2 was altered"),
        (lambda lines: lines.pop(1), "Entry 2 is missing"),
        (lambda lines: lines.insert(0, lines.pop(1)), "Entry 1 is missing or out of order"),
        (lambda lines: lines.pop(2), "stops at entry 2"),
        (lambda lines: lines.pop(), "cut short"),
        (lambda lines: lines.clear(), "cut short"),
        (lambda lines: lines[0].update(note="added"), "not an audit entry"),
    ],
)
def test_tampering_with_an_export_is_named(db, tmp_path, tamper, message):
    append(3)
    lines = list(export_lines())
    tamper(lines)
    (tmp_path / "trail").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(Invalid, match=message):
        verify(read_lines(tmp_path / "trail"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_that_windows_saved_again_still_verifies(db, tmp_path, encoding):
    append(2)
    text = "\r\n".join(map(json.dumps, export_lines())) + "\r\n\r\n"
    (tmp_path / "trail").write_bytes(text.encode(encoding))
    assert verify(read_lines(tmp_path / "trail"))[0] == 2
