import json
from pathlib import Path

import pytest
from Crypto.PublicKey import ECC
from django.utils import timezone

from tests.audit.tampering import delete, drop_guards, move_head, rehash, renumber, undone
from tests.audit.test_chain import append
from tests.support.archives import on_both_archives
from timetravel.audit import tasks
from timetravel.audit.signatures import public_key, read_heads, save_head
from timetravel.audit.verification import examine, export_lines, own_heads, read_lines, verify
from timetravel.conf import AuditConfig
from timetravel.errors import Invalid
from timetravel.models import AuditEntry, AuditHead, AuditPayload


def edit(seq, **columns):
    AuditEntry.objects.filter(seq=seq).update(**columns)


def reword(seq):
    AuditPayload.objects.filter(pk=seq).update(text='{"actor":"somebody else"}')


def strip(seq):
    AuditPayload.objects.filter(pk=seq).delete()


ALWAYS_CAUGHT = [
    (lambda: edit(3, actor="user:9"), "Entry 3 was altered"),
    (lambda: edit(3, at=timezone.now()), "Entry 3 was altered"),
    (lambda: edit(3, event="thread.viewed"), "Entry 3 was altered"),
    (lambda: edit(3, thread_key=7), "Entry 3 was altered"),
    (lambda: (edit(4, actor="x"), edit(2, actor="x")), "Entry 2 was altered"),
    (lambda: reword(3), "details of entry 3 were altered"),
    (lambda: strip(3), "details of entry 3 were removed"),
    (lambda: (strip(2), edit(4, actor="x")), "details of entry 2 were removed"),
    (lambda: (reword(3), rehash(3, 3)), "Entry 3 was altered and given a new hash"),
    (lambda: (reword(5), rehash(5, 5)), "Entry 5 was altered: it does not match the trail's head"),
    (lambda: delete(seq=1), "Entry 1 is missing"),
    (lambda: delete(seq=3), "Entry 3 is missing"),
    (lambda: delete(seq=5), "stops at entry 4"),
    (lambda: (renumber(2, 9), renumber(3, 2), renumber(9, 3)), "Entry 2 was altered"),
    (lambda: renumber(5, -1), "Entry 1 is missing or out of order"),
    (lambda: move_head(3), "stops at entry 5, but its head is 3"),
    (lambda: AuditHead.objects.all().delete(), "head was deleted"),
]


@on_both_archives
def test_each_edit_deletion_and_reordering_names_the_first_bad_entry(archive):
    append(5)
    drop_guards()
    for tamper, message in ALWAYS_CAUGHT:
        with undone(), pytest.raises(Invalid, match=message):
            tamper()
            verify(export_lines())
    assert verify(export_lines())[0] == 5


@on_both_archives
def test_truncation_and_a_rewrite_show_only_against_a_saved_head(archive, tmp_path):
    for count in (2, 3):
        append(count)
        save_head(tmp_path)
    append(1)
    heads = read_heads(tmp_path, {public_key()})
    assert examine(export_lines(), heads).heads == 2
    drop_guards()
    for tamper, message in (
        (lambda: (delete(seq__gt=3), move_head(3)), "cut short: entry 4 is missing"),
        (lambda: (delete(seq__gt=3), move_head(3), append(4)), "rewritten between entries 3 and 5"),
        (lambda: (reword(1), rehash(1, 6), move_head(6)), "rewritten between entries 1 and 2"),
    ):
        with undone():
            tamper()
            verify(export_lines())
            with pytest.raises(Invalid, match=message):
                examine(export_lines(), heads)


def test_a_head_must_be_signed_by_the_expected_key(db, tmp_path, configure):
    append(1)
    path, usual = save_head(tmp_path / "heads"), public_key()
    head = json.loads(path.read_text())
    for forged, message in (
        (head | {"head": 0}, "signature does not match"),
        (head | {"key": 7}, "signature does not match"),
        ({"head": 1, "hash": head["hash"]}, "is not signed"),
        ({"seq": 1}, "holds no signed head"),
    ):
        (tmp_path / "forged").write_text(json.dumps(forged))
        with pytest.raises(Invalid, match=message):
            read_heads(tmp_path / "forged")

    (tmp_path / "key.pem").write_text(ECC.generate(curve="Ed25519").export_key(format="PEM"))
    configure(audit=AuditConfig(signing_key=str(tmp_path / "key.pem")))
    with pytest.raises(Invalid, match=f"signed with another key, {usual}"):
        own_heads([path])
    assert [head.seq for head in own_heads([path], [usual])] == [1]
    configure(audit=AuditConfig(signing_key=str(path)))
    with pytest.raises(Invalid, match="not an Ed25519 private key"):
        public_key()


def test_heads_are_saved_periodically_and_compared_unasked(db, tmp_path, configure, monkeypatch):
    configure(audit=AuditConfig(heads_folder=str(tmp_path / "heads")))
    monkeypatch.setattr(tasks, "_last", {})
    assert own_heads() == []
    for _ in range(2):
        append(1)
        tasks.save_head_when_due()
    assert [head.seq for head in own_heads()] == [1]
    configure(audit=AuditConfig(heads_folder=str(tmp_path / "heads"), head_interval=1e-9))
    for _ in range(2):
        tasks.save_head_when_due()
    assert [head.seq for head in own_heads()] == [1, 2]


def test_an_export_of_the_first_release_still_verifies():
    path = Path(__file__).with_name("released.jsonl")
    assert verify(read_lines(path))[0] == 2
    with pytest.raises(Invalid, match="closing line is not signed"):
        examine(read_lines(path), trusted={"0" * 64})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_export_verifies_as_windows_saves_it(tmp_path, encoding, newline):
    text = Path(__file__).with_name("released.jsonl").read_text().replace("\n", newline)
    (path := tmp_path / "saved").write_bytes(f"\ufeff{text}".encode(encoding))
    assert verify(read_lines(path))[0] == 2


def test_a_file_that_does_not_decode_is_named(tmp_path):
    (path := tmp_path / "heads").write_bytes('{"head": "é"}'.encode("cp1252"))
    with pytest.raises(Invalid, match="heads is not valid UTF-8 text"):
        read_heads(path)
