import copy
import datetime as dt
import io
from pathlib import Path

import pytest
from django.db import transaction
from django.utils import timezone
from langgraph.types import Command

import timetravel
from tests.archive.reading import head, ingest, rows_of, thread
from tests.audit.retention.support import (
    FINAL_STAGE,
    KEY_STAGE,
    TRANSFER,
    apply,
    assert_trail_verifies,
    states,
    tables_with,
)
from tests.corpus import graphs
from tests.corpus.test_corpus import store_for
from tests.support import bank
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.archive.history import Steps
from timetravel.archive.status import derive_threads
from timetravel.audit.events import SHELL
from timetravel.audit.retention import compaction, thinning
from timetravel.audit.retention.holds import place_hold
from timetravel.audit.retention.targets import BusinessKey
from timetravel.conf import RetentionConfig
from timetravel.errors import Invalid
from timetravel.experiments.actions import start_experiment
from timetravel.models import Checkpoint, Decision, Item, Run, Thread, Write
from timetravel.sources.actions import remove_source
from timetravel.sources.backends import open_source
from timetravel.sources.push import receive
from timetravel.sources.sync import Sync, sync_source
from timetravel.sources.uploads import upload
from timetravel.threads.actions import mark_complaint
from timetravel.threads.filters import ThreadFilter


def steps():
    return [step.step for step in Steps(thread()).values()]


def stored_bytes():
    rows = [*Checkpoint.objects.all(), *Write.objects.all()]
    return sum(len(row.stored) for row in rows) + sum(len(item.data) for item in Item.objects.all())


def age(days):
    Thread.objects.update(updated_at=timezone.now() - dt.timedelta(days=days))


def test_nothing_is_removed_until_retention_is_configured(archive, app):
    app.start("plain")
    ingest(app.address)
    age(400)
    with pytest.raises(Invalid, match="Retention is off"):
        apply()
    assert (apply(dry_run=True).checkpoints, len(steps())) == (4, 5)


@on_both_archives
def test_the_preset_keeps_all_then_three_then_one(archive, app, configure):
    configure(retention=RetentionConfig(preset="standard"))
    app.start("plain", "finished")
    app.start("plain", note="a note that is long enough to be kept as an item " * 3)
    app.start("approval", "waiting")
    ingest(app.address)
    Thread.objects.filter(thread_id="finished").delete()
    before = states()
    assert apply().threads == 0

    age(2)
    size, foreseen = stored_bytes(), apply(dry_run=True)
    assert (foreseen.threads, foreseen.checkpoints, len(steps())) == (1, 2, 5)
    assert apply() == foreseen
    assert size - stored_bytes() == foreseen.bytes > 0
    assert steps() == [-1, 2, 3]
    assert [step.gap and step.gap.length for step in Steps(thread()).values()] == [None, 2, None]
    assert states().items() <= before.items()
    assert apply().threads == 0

    age(31)
    assert apply().checkpoints == 2
    assert [(step.step, step.gap.length) for step in Steps(thread()).values()] == [(3, 4)]
    assert (thread().status, states()) == ("done", {thread().head: before[thread().head]})
    assert (thread("waiting").checkpoint_count, thread("waiting").reviews.count()) == (3, 1)
    assert_trail_verifies()


def test_the_key_checkpoint_is_where_something_went_wrong(archive, app, configure):
    configure(retention=KEY_STAGE)
    (app.folder / "fail").touch()
    graph = bank.line(a=bank.note("a"), pay=bank.pay, b=bank.assess, c=bank.note("c")).compile()
    with pytest.raises(ConnectionError):
        app.start(graph)
    (app.folder / "fail").unlink()
    app.invoke(graph, "t-1", None)
    ingest(app.address)
    apply()
    raised = [step.summary.get("raised") for step in Steps(thread()).values()]
    assert raised == [None, ["pay"], None]


@pytest.mark.parametrize(
    ("reason", "protect"),
    [
        ("legal hold", lambda found: place_hold(actor=SHELL, thread=found, reason="case 1")),
        ("a run", lambda found: Run.objects.create(thread=found, live=False, status="running")),
        ("a run", lambda found: Run.objects.create(thread=found, live=True, status="unknown")),
        ("saved case", lambda found: found.cases.create(checkpoint_id=found.head_id)),
        ("complaint", lambda found: mark_complaint(actor=SHELL, thread=found, reference="c-1")),
        ("open review", lambda found: found.reviews.create(number=0, asked_at=timezone.now())),
    ],
)
def test_a_protected_thread_keeps_everything_even_if_it_was_planned(
    archive, app, configure, reason, protect
):
    configure(retention=FINAL_STAGE)
    app.start("plain")
    ingest(app.address)
    plan = thinning.plan_thinning(thread())
    protect(thread())
    assert not thinning.thin(SHELL, plan)
    ((why, count),) = apply().spared.items()
    assert (reason in why, count, len(steps())) == (True, 1, 5)


@pytest.mark.slow
def test_checkpoints_of_decisions_and_experiments_stay(reviews, configure):
    configure(retention=FINAL_STAGE)
    review = reviews.pause("nested")
    assert reviews.carry_out(review, answer=True).status == "succeeded"
    start = thread().checkpoint_set.get(ns="", step=0)
    tried = start_experiment(
        actor=SHELL, thread=thread(), checkpoint_id=start.checkpoint_id, name="replay"
    )
    assert apply().spared == {"It has a run that is not finished or settled.": 1}
    reviews.drain()
    replayed = states(Thread.objects.get(pk=tried.thread_id))
    caller = thread().checkpoint_set.get(ns="", step=1)
    assert apply().threads == 1
    assert states().keys() == {start.key, caller.key, review.key, thread().head}
    assert Decision.objects.get().review == review
    assert states(Thread.objects.get(pk=tried.thread_id)) == replayed != {}
    client = signed_in("admin")
    for address in (review.get_absolute_url(), review.runs.get().get_absolute_url()):
        assert client.get(address).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("name", ["0.2.76/store.sql.expected.json", "1.3.6/store.expected.json"])
def test_every_kept_checkpoint_of_the_corpus_reads_as_before(archive, configure, name, request):
    def picture():
        return {
            found.thread_id: (found.status, found.head_id, found.next, states(found))
            for found in Thread.objects.all()
        }

    with store_for(name, request) as address, transaction.atomic():
        source = ingest(address)
        before = picture()
        for stage in (KEY_STAGE, FINAL_STAGE):
            configure(retention=stage)
            assert apply().checkpoints > 20
            if stage == FINAL_STAGE:
                assert sync_source(source, full=True).checkpoints == 0
                derive_threads(Thread.objects.all())
            for thread_id, (*standing, kept) in picture().items():
                assert standing == list(before[thread_id][:3]), thread_id
                earlier = {key: before[thread_id][3][key] for key in kept}
                assert repr(kept) == repr(earlier), thread_id  # one of them holds NaN


@on_both_stores
def test_a_thinned_delta_thread_goes_on_with_whole_values(archive, app, configure):
    configure(retention=FINAL_STAGE)
    for _ in range(3):
        app.invoke(graphs.delta, "t-1", graphs.GO)
    source = ingest(app.address)
    assert apply().checkpoints > 5
    values = app.invoke(graphs.delta, "t-1", {"log": ["more"]})
    sync_source(source)
    assert (head()["values"], len(values["log"])) == (values, 13)
    assert not any("in part" in note for s in states().values() for note in s.notes.values())


@on_both_stores
def test_no_way_in_brings_thinned_rows_back(archive, app, configure, monkeypatch):
    configure(retention=FINAL_STAGE)
    app.start("plain")
    source = ingest(app.address)
    apply()
    with open_source(source) as store:
        source.refresh_from_db()
        monkeypatch.setattr(store, "rows", lambda *_: pytest.fail("a census read it again"))
        assert Sync(source, store)._differing() == ({}, {})
    assert sync_source(source, full=True).checkpoints == 0

    remove_source(actor=SHELL, source=source)
    source = ingest(app.address)
    assert [(step.step, step.gap.length) for step in Steps(thread()).values()] == [(3, 4)]
    rows = rows_of(app.address)
    points = [row for row in rows if hasattr(row, "body")]
    writes = [(row, "keep") for row in rows if row not in points]
    pushed = {"whole": ["t-1"], "deleted": [], "report": None}
    got = receive(actor=SHELL, source="pushed", checkpoints=points, writes=writes, **pushed)
    assert (got.checkpoints, got.writes) == (1, 0)
    if not app.is_postgres:
        app.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        data = io.BytesIO(Path(app.address).read_bytes())
        copied = upload(actor=SHELL, filename="copy.sqlite", database=data)
        assert copied.threads.get().checkpoint_count == 1


@pytest.mark.slow
def test_a_thread_that_continues_is_reviewed_and_then_thinned_again(reviews, configure):
    configure(retention=FINAL_STAGE)
    reviews.app.start("approval")
    reviews.app.invoke("approval", "t-1", Command(resume=False))
    reviews.sync()
    apply()
    assert reviews.carry_out(reviews.pause("approval"), answer=True).status == "succeeded"
    assert head()["values"]["log"] == reviews.app.state("approval").values["log"]
    apply()
    gaps = [(step.step, step.gap.length) for step in Steps(thread()).values()]
    assert gaps == [(6, 7), (8, 1)]
    page = signed_in("viewer").get(thread().get_absolute_url()).text
    assert "Retention has removed 8 checkpoints" in page


def test_thinned_text_leaves_the_files_and_its_keys_stay(archive, app, configure):
    configure(retention=FINAL_STAGE)
    noise = " ".join(f"quartz{n * 7919 % 100003}" for n in range(20_000))
    app.start("plain", note=noise)
    app.invoke("plain", "t-1", {"note": "cleared"})
    ingest(app.address)
    compaction.compact_now(actor=SHELL)
    before = compaction.archive_size()
    apply()
    compaction.compact_now(actor=SHELL)
    assert compaction.archive_size() < before - 100_000
    assert not tables_with("quartz")
    for _ in range(2):
        assert list(BusinessKey("order_id", "ORD-7").threads()) == [thread()]
        assert list(ThreadFilter({"q": "ORD-7"}, SHELL).qs) == [thread()]
        derive_threads(Thread.objects.all())


def test_the_checkpointer_continues_a_subgraph_with_a_memory_after_thinning(archive, configure):
    configure(retention=FINAL_STAGE)
    inner = bank.line(count=lambda state: {"attempts": state.get("attempts", 0) + 1})
    forgetful = bank.line(inner=inner.compile(checkpointer=True)).compile()

    def call(graph, config):
        return graph.invoke(TRANSFER, config)["attempts"]

    with timetravel.Checkpointer() as saver:
        graph, config = copy.copy(forgetful), {"configurable": {"thread_id": "t-1"}}
        graph.checkpointer = saver
        assert call(graph, config) == 1
        apply()
        assert sorted(key.ns for key in states()) == ["", "inner"]
        assert call(graph, config) == 2
