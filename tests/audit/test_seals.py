import contextlib
import copy
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction
from langgraph.types import Command

import timetravel
from tests.audit.support import attached, findings, recorded
from tests.audit.tampering import drop_guards, undone
from tests.support import bank
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from timetravel.archive.compressing import compress
from timetravel.archive.erasure import delete_rows, erase_thread
from timetravel.archive.recipes import items_of
from timetravel.archive.writer import write_rows
from timetravel.audit.events import SHELL, Event
from timetravel.audit.log import record
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.digests import root_of, unpack
from timetravel.audit.seals.verification import check_everything
from timetravel.audit.verification import export_lines, verify
from timetravel.conf import AuditConfig
from timetravel.formats.rows import CheckpointRow, Encoded
from timetravel.models import AuditPayload, Checkpoint, Item, Source, Thread, Write
from timetravel.models.audit import Seal
from timetravel.sources.actions import remove_source
from timetravel.sources.sync import sync_source


def row(thread_id, number):
    empty = Encoded("json", b"{}")
    return CheckpointRow(thread_id, "", f"{number:04}", None, empty, empty)


def pushed(name="pushed"):
    return Source.objects.create(name=name, kind=Source.Kind.PUSH)


@on_both_archives
def test_each_change_to_the_archive_is_reported(archive, app):
    app.start("plain", note="a note that is long enough to be stored as an item of its own " * 3)
    attached(app)
    assert (seal().checkpoints, seal().entries) == (5, 0)
    report = check_everything()
    assert (report.findings, report.intact) == ([], 5 + Write.objects.count())

    thread, other = Thread.objects.get(), pushed()
    first, second = Checkpoint.objects.order_by("checkpoint_id")[:2]
    one = Checkpoint.objects.filter(pk=second.pk)
    write = Write.objects.filter(pk=Write.objects.filter(channel="log")[0].pk)

    def swap():
        """The new row is stored properly, with a digest of its own."""
        one.delete()
        forged = dataclasses.replace(row("t-1", 0), checkpoint_id=second.checkpoint_id)
        write_rows(thread.source, [forged])

    def reseal():
        """The seal and its entry's details are both made to fit a shorter list of rows."""
        drop_guards()
        made, payload = Seal.objects.get(), AuditPayload.objects.get(entry__event=Event.SEALED)
        roots = [root_of("t-1", made.salt, leaves) for leaves in (made.leaves, b"")]
        Seal.objects.update(leaves=b"")
        AuditPayload.objects.filter(pk=payload.pk).update(text=payload.text.replace(*roots))

    def slip_in():
        sealed = Thread.objects.get(pk=thread.pk).generation
        write_rows(thread.source, [row("t-1", 1)])
        Thread.objects.update(generation=sealed)

    for tamper, message in (
        (lambda: one.update(stored=first.stored), f"{second.checkpoint_id} was altered"),
        (lambda: one.update(stored=b"\x01garbage"), "was altered in the archive"),
        (lambda: one.update(parent_id="elsewhere"), "was altered in the archive"),
        (lambda: one.update(digest=b"x"), "was altered in the archive"),
        (lambda: write.update(channel="amount"), "write to 'amount' at checkpoint"),
        (lambda: items_of(thread).update(data=compress(b"\xa3bad")), "was altered in the archive"),
        (lambda: Item.objects.all().delete(), "was altered in the archive"),
        (one.delete, f"{second.checkpoint_id} was removed or replaced"),
        (write.delete, "A write at checkpoint"),
        (swap, "was removed or replaced"),
        (slip_in, "0001 was put into the archive"),
        (lambda: Seal.objects.update(leaves=b""), "seal was altered"),
        (reseal, "seal was altered"),
        (lambda: Seal.objects.all().delete(), "seal was altered or removed"),
        (lambda: Thread.objects.update(thread_id="t-2"), "its ID was changed"),
        (lambda: Thread.objects.update(source=other), "moved to another source"),
        (lambda: delete_rows(thread), "no erasure says so"),
    ):
        with undone():
            tamper()
            assert message in " ".join(findings(stores=False)), message
    assert findings() == []


@pytest.mark.slow
@on_both_stores
def test_each_change_to_the_source_is_reported_before_and_after_sync_sees_it(db, app):
    writes = "checkpoint_writes" if app.is_postgres else "writes"
    value = "blob" if app.is_postgres else "value"
    no = b"\x91\xc2"  # [false]
    ways = {
        "result": (f"UPDATE {writes} SET {value} = ? WHERE channel = 'outcome'", b"\xa4held"),
        "answer": (f"UPDATE {writes} SET {value} = ? WHERE idx = -4 AND task_id > '000001'", no),
        "question": (f"UPDATE {writes} SET {value} = ? WHERE channel = '__interrupt__'", no),
        "metadata": (
            "UPDATE checkpoints SET metadata = ? WHERE parent_checkpoint_id IS NULL",
            "{}",
        ),
        "parent": ("UPDATE checkpoints SET parent_checkpoint_id = NULL WHERE checkpoint_ns = ''",),
        "write": (f"DELETE FROM {writes} WHERE channel = 'outcome'",),
        "checkpoint": ("DELETE FROM checkpoints WHERE parent_checkpoint_id IS NULL",),
        "thread": ("DELETE FROM checkpoints WHERE checkpoint_ns = ''",),
    }
    for name in (*ways, "untouched"):
        app.start("approval", name)
        app.invoke("approval", name, Command(resume=True))
    source = attached(app)
    seal()
    for name, (statement, *values) in ways.items():
        app.execute(f"{statement} AND thread_id = ?", *values, name)
    names = dict(Thread.objects.values_list("pk", "thread_id"))
    verbs = dict.fromkeys(ways, "changed") | dict.fromkeys([*ways][-3:], "deleted")

    def reported(**options):
        found = check_everything(**options).failing(strict=True)
        assert not any(finding.in_archive for finding in found)
        return {names[finding.thread_key]: finding.text.split()[-4] for finding in found}

    assert (reported(), reported(stores=False)) == (verbs, {})
    sync_source(source, full=True)
    seal()
    assert reported() == reported(stores=False) == verbs


@pytest.mark.slow
@on_both_stores
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_what_langgraph_revises_in_place_is_not_tampering(archive, app, durability):
    source = attached(app)

    def call(graph, value):
        with contextlib.suppress(ConnectionError, ValueError):
            app.graph(graph).invoke(value, app.config(graph), durability=durability)
        assert findings() == []
        sync_source(source)
        seal()

    start = {"amount": 5, "risk_score": 0.1}
    for value in (start, None, *(Command(resume=answer) for answer in ("Ada", 36, "late"))):
        call("form", value)
    for value in (start, Command(resume="crash"), Command(resume=True)):
        call("approval", value)
    (app.folder / "fail").touch()
    for value in (start, Command(resume=True), None):
        call("nested", value)
    (app.folder / "fail").unlink()
    call("nested", None)
    report = check_everything()
    assert report.findings == [] and report.revised > 0 and report.unsealed == 0


def strictly():
    return [found.text for found in check_everything().failing(strict=True)]


def test_strictly_a_deletion_needs_a_planned_trim_or_the_configuration(db, app, configure):
    app.start("plain")
    source = attached(app)
    seal()
    thread, ids = Thread.objects.get(), sorted(c.checkpoint_id for c in Checkpoint.objects.all())
    details = {"checkpoints": [["", ids[0]]]}
    record(Event.STORE_TRIM_PLANNED, actor=SHELL, thread=thread, details=details)
    app.execute("DELETE FROM checkpoints WHERE checkpoint_id <= ?", ids[1])
    assert strictly() == [f"Checkpoint {ids[1]} was deleted at the source."]

    record(Event.STORE_TRIM_PLANNED, actor=SHELL, thread=thread)
    app.saver.delete_thread("t-1")
    sync_source(source)
    app.start("plain")
    sync_source(source)
    seal()
    assert strictly() == []
    app.saver.delete_thread("t-1")
    assert (len(strictly()), findings()) == (5, [])
    configure(audit=AuditConfig(expect_deletions=["bank"]))
    assert strictly() == []


def test_a_store_that_cannot_be_read_is_named_and_the_archive_is_still_checked(db, app):
    app.start("plain")
    attached(app)
    seal()
    Source.objects.update(address=str(app.folder / "moved.sqlite"))
    report = check_everything()
    assert report.intact and not report.findings
    assert report.unchecked[0].startswith("The store of bank was not compared.")


@on_both_archives
def test_recorded_deletions_are_accepted_and_leave_nothing_in_a_seal(archive, app):
    app.start("plain", "kept")
    app.start("plain", "ada@example.org")
    source = attached(app)
    with timetravel.Checkpointer() as saver:
        graph = copy.copy(bank.plain)
        graph.checkpointer = saver
        for name in ("pruned", "deleted"):
            graph.invoke({}, {"configurable": {"thread_id": name}})
        seal()
        saver.prune(["pruned"], strategy="keep_latest")
        saver.delete_thread("deleted")
    erased = Thread.objects.get(thread_id="ada@example.org")
    erase_thread(actor=SHELL, thread=erased, reason="asked to be forgotten")
    seal()
    report = check_everything()
    assert report.findings == [] and report.deleted and verify(export_lines())
    assert not Seal.objects.filter(thread=erased.pk).exists()
    assert not AuditPayload.objects.filter(text__contains="ada@").exists()

    remove_source(actor=SHELL, source=source)
    assert findings() == []
    Checkpoint.objects.all().delete()
    assert findings() == ["A checkpoint was removed or replaced in the archive."]


def test_batches_are_bounded_hold_one_source_and_skip_experiments(
    db, monkeypatch, django_assert_num_queries
):
    monkeypatch.setattr("timetravel.archive.queries.BATCH_THREADS", 2)
    one, two = pushed("one"), pushed("two")
    experiments = Source.objects.create(
        name="experiments", kind=Source.Kind.EXPERIMENTS, origin=one
    )
    for source, names in ((one, "abc"), (two, "a"), (experiments, "a")):
        write_rows(source, [row(name, 1) for name in names])
    seal()
    batches = [(details["source"], details["checkpoints"]) for details in recorded(Event.SEALED)]
    assert batches == [("one", 2), ("one", 1), ("two", 1)]
    with django_assert_num_queries(1):
        seal()


@pytest.mark.parametrize("archive", ["postgres"], indirect=True)
def test_a_row_that_commits_after_later_ones_were_sealed_is_not_missed(archive):
    source, written, sealed = pushed(), threading.Event(), threading.Event()

    def slowly():
        with transaction.atomic():
            write_rows(source, [row("slow", 1)])
            written.set()
            sealed.wait(60)
        connection.close()

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(slowly)
        written.wait(60)
        write_rows(source, [row("quick", 1)])
        assert seal().checkpoints == 1
        sealed.set()
        slow.result()
    assert seal().checkpoints == 1


@pytest.mark.slow
@on_both_archives
def test_sealers_and_a_checker_racing_with_ingest_seal_each_row_once(archive):
    source, done = pushed(), threading.Event()

    def ingest(name):
        for number in range(15):
            write_rows(source, [row(name, number)])
        connection.close()

    def repeat(work):
        results = [work()]
        while not done.is_set():
            results.append(work())
        connection.close()
        return results

    with ThreadPoolExecutor(5) as pool:
        others = [pool.submit(repeat, work) for work in (seal, seal, findings)]
        try:
            list(pool.map(ingest, "ab"))
        finally:
            done.set()
    assert not any([other.result() for other in others][-1])
    seal()
    leaves = [(made.thread_id, leaf) for made in Seal.objects.all() for leaf in unpack(made.leaves)]
    assert len(leaves) == len(set(leaves)) == check_everything().intact == 30
    assert verify(export_lines())
