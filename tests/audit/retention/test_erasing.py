import copy
import io
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from django.apps import apps
from django.db import connection, models
from langgraph.types import Command

import timetravel
from tests.archive.reading import head, ingest, rows_of, thread
from tests.audit.retention.support import (
    FINAL_STAGE,
    TRANSFER,
    apply,
    assert_trail_verifies,
    command,
    disguises_of,
    erase_thread,
    files,
    states,
    tables_with,
)
from tests.corpus import graphs
from tests.monitoring.notifications.receivers import SECRET, receiver
from tests.support import bank
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from tests.threads.logs.lines import jsonl, load
from timetravel.archive.erasure import lines_about
from timetravel.archive.writer import write_rows
from timetravel.audit import tasks
from timetravel.audit.events import SHELL, Actor
from timetravel.audit.log import details_of
from timetravel.audit.retention import compaction
from timetravel.audit.retention.erasure import erase, foreseen
from timetravel.audit.retention.holds import lift_hold, place_hold
from timetravel.audit.retention.targets import BusinessKey, target_of
from timetravel.conf import DeliveryConfig, MaskingConfig
from timetravel.errors import Conflict
from timetravel.experiments.actions import delete_experiment, start_experiment
from timetravel.models import AuditEntry, LogLine, Run, Source, Thread
from timetravel.models.audit import Hold
from timetravel.monitoring.notifications.messages import notify
from timetravel.sources.actions import change_source, remove_source
from timetravel.sources.backends import open_source
from timetravel.sources.push import receive
from timetravel.sources.sync import Sync, sync_source
from timetravel.sources.uploads import upload
from timetravel.threads.actions import add_note, mark_complaint
from timetravel.threads.logs.links import lines_of

# Each is one word, and no other word starts like it, so the search index keeps it whole.
ID, KEY, TEXT = "xqthreadname", "yqcustomer", "zqprivate"
PLANTED = (ID, KEY, TEXT)


def start(app, graph="plain", thread_id=ID, customer=KEY, **values):
    config = app.config(thread_id, customer_id=customer)
    app.graph(graph).invoke(TRANSFER | values, config, durability="sync")


def lines_for(found):
    step = found.checkpoint_set.get(ns="", step=0).checkpoint_id
    return jsonl(
        {"message": f"by its name {TEXT}", "thread_id": found.thread_id},
        {"message": f"by its step {TEXT}", "checkpoint_id": step},
        {"message": f"by its key {TEXT}", "customer_id": KEY, "time": found.updated_at},
    )


def push(source, rows=(), deleted=()):
    points = [row for row in rows if hasattr(row, "body")]
    writes = [(row, "keep") for row in rows if row not in points]
    more = {"whole": {row.thread_id for row in rows}, "deleted": deleted, "report": None}
    return receive(actor=SHELL, source=source, checkpoints=points, writes=writes, **more)


def upload_copy(app):
    app.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return upload(
        actor=SHELL, filename="copy.db", database=io.BytesIO(Path(app.address).read_bytes())
    )


def erase_key(actor=SHELL, **options):
    return erase(actor=actor, target=target_of(actor, BusinessKey("customerId", KEY)), **options)


@pytest.fixture
def hook():
    with receiver() as server:
        yield server


@pytest.fixture
def case(reviews, configure, hook, monkeypatch, tmp_path):
    """A thread that has been through everything that people do with one, and a bystander."""
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    address = {"url": hook.url, "secret_env": "HOOK_SECRET"}
    configure(
        delivery=DeliveryConfig(
            channels={"ops": address},
            applications={"bank": address},
        ),
    )
    if connection.vendor == "sqlite":  # as most builds of SQLite have it
        connection.cursor().execute("PRAGMA secure_delete = OFF")
    start(reviews.app, "plain", "bystander", "someone", note="harmless words")
    start(reviews.app, "approval", note=f"my {TEXT} matter, told at some length. " * 20)
    reviews.sync()
    review, client = reviews.waiting(ID)[0], signed_in("admin")
    notify(review=review, occasion="new", queue="", channels=["ops"])
    form = {"action": "resume", "answer": "json", "answer_json": f'"{TEXT}"', "reason": TEXT}
    form["checkpoint_id"] = review.checkpoint_id
    assert client.post(review.get_absolute_url(), form).status_code == 302
    reviews.drain()
    assert Run.objects.get().status == "succeeded"
    first = thread(ID).checkpoint_set.get(step=0).checkpoint_id
    for deleted in (True, False):
        tried = start_experiment(actor=SHELL, thread=thread(ID), checkpoint_id=first, name=TEXT)
        reviews.drain()
        assert Thread.objects.get(pk=tried.thread_id).checkpoint_count > 1
        if deleted:
            delete_experiment(actor=SHELL, experiment=tried)
    add_note(actor=SHELL, thread=thread(ID), text=f"she said {TEXT}")
    mark_complaint(actor=SHELL, thread=thread(ID), reference=TEXT, resolved=True)
    lift_hold(actor=SHELL, hold=place_hold(actor=SHELL, thread=thread(ID), reason=TEXT))
    load(lines_for(thread(ID)))
    client.get(thread(ID).get_absolute_url())
    command("audit", "seal")
    command("audit", "export", tmp_path / "trail.csv", "--thread-id", f" {ID}")
    command("audit", "bundle", ID, tmp_path / "bundle.zip")
    return reviews


@pytest.mark.parametrize(
    ("archive", "how"),
    [("postgres", "by_id"), *(("sqlite", how) for how in ("by_id", "by_key", "followed"))],
    indirect=["archive"],
)
def test_erased_text_is_nowhere_in_the_database(case, configure, how):
    holders = tables_with(TEXT)
    assert holders >= {"timetravel_item", "timetravel_auditpayload"}
    assert "django_session" not in holders  # which no erasure reaches
    assert tables_with(ID) >= {"timetravel_feedentry", "timetravel_delivery"}
    index = "timetravel_words" if connection.vendor == "sqlite" else "timetravel_passage"
    assert any(table.startswith(index) for table in holders)
    disguises, bystander = disguises_of(TEXT), states(thread("bystander"))
    assert len(disguises) >= 3
    before = files()
    assert all(needle in before for needle in (*map(str.encode, PLANTED), *disguises))

    if how == "by_id":
        command("audit", "import", case.app.folder / "bundle.zip")
        erased = erase_thread(ID, reason=f"Request 7 for {ID.upper()}, {KEY}")
        assert len(erased.threads) == 2
        # The imported bundle has its own copy of each line.
        assert (erased.log_lines, erased.experiments, erased.left_in_store) == (6, 1, 1)
        last = AuditEntry.objects.filter(event="thread.erased").last()
        assert details_of(last)["reason"] == "Request 7 for [erased], [erased]"
    elif how == "followed":
        change_source(actor=SHELL, source=case.source, follow_deletions=True)
        case.app.saver.delete_thread(ID)
        case.sync()
        tasks.compact_when_due()
    else:
        configure(retention=FINAL_STAGE)
        assert apply().threads == 2
        bystander = states(thread("bystander"))
        assert erase_key().log_lines == 3
    assert not compaction.is_due()
    sync_source(case.source, full=True)

    assert [tables_with(text) for text in PLANTED] == [set(), set(), set()]
    if connection.vendor == "postgresql":
        compaction.compact_now(actor=SHELL, rewrite=True)
    after = files()
    assert [needle for needle in (*map(str.encode, PLANTED), *disguises) if needle in after] == []
    assert states(thread("bystander")) == bystander
    assert b"harmless" in after
    assert_trail_verifies()


def test_every_table_that_refers_to_a_thread_goes_with_it():
    reached, fields = {Thread}, []
    for model in apps.get_app_config("timetravel").get_models():
        fields += [field for field in model._meta.fields if field.is_relation]
    while (
        more := {
            field.model
            for field in fields
            if field.related_model in reached and field.remote_field.on_delete is models.CASCADE
        }
        - reached
    ):
        reached |= more
    assert {field.model for field in fields if field.related_model in reached} <= reached


@on_both_stores
def test_no_way_in_brings_an_erased_thread_back(archive, app, monkeypatch):
    start(app, note=TEXT)
    source, rows = ingest(app.address), rows_of(app.address)
    load(lines := lines_for(thread(ID)))
    late = {"message": TEXT, "thread_id": ID, "checkpoint_id": thread(ID).head_id}
    erase_thread(ID)
    with open_source(source) as store:
        sync = Sync(source, store)
        sync.run(full=True)
        monkeypatch.setattr(sync, "_copy", lambda *_: pytest.fail("a census read it again"))
        monkeypatch.setattr(store, "changed_threads", lambda since: [])
        sync.run()
    remove_source(actor=SHELL, source=source)
    ingest(app.address)
    assert push("pushed", rows).checkpoints == 0
    if not app.is_postgres:
        upload_copy(app)
    assert load(lines + jsonl(late)).added == 0
    assert [tables_with(text) for text in PLANTED] == [set(), set(), set()]


@on_both_stores
@pytest.mark.slow
def test_a_thread_that_goes_on_after_its_erasure_is_read_from_there(reviews):
    reviews.app.start("approval")
    reviews.app.invoke("approval", "t-1", Command(resume=False))
    reviews.sync()
    erase_thread()
    review = reviews.pause("approval")
    assert thread().checkpoint_count == 3
    assert reviews.carry_out(review, answer=True).status == "succeeded"
    sync_source(reviews.source, full=True)
    assert head()["values"]["log"] == reviews.app.state("approval").values["log"]
    assert (thread().checkpoint_count, thread().thinning.withheld) == (5, 5)
    assert_trail_verifies()


def test_a_delta_value_whose_start_was_erased_says_so(archive, app):
    app.invoke(graphs.delta, "t-1", graphs.GO)
    source = ingest(app.address)
    erase_thread()
    app.invoke(graphs.delta, "t-1", graphs.GO)
    sync_source(source)
    first = min(states())
    assert "in part" in states()[first].notes["log"]
    assert head()["values"] == app.state(graphs.delta).values


@on_both_stores
@pytest.mark.slow
def test_erasing_in_the_store_too_leaves_nothing_to_continue(archive, app):
    start(app, note=TEXT)
    start(app, thread_id="bystander", customer="someone")
    source = ingest(app.address)
    Source.objects.update(read_only=True)
    assert "read-only" in erase_thread(ID, in_store=True).refused[0][1]
    Source.objects.update(read_only=False)
    assert erase_thread(ID, in_store=True).left_in_store == 0
    assert not any(ID in row for row in app.rows())
    sync_source(source)
    assert [found.thread_id for found in Thread.objects.all()] == ["bystander"]
    assert_trail_verifies()


def test_a_copy_goes_too_and_a_namesake_keeps_its_lines(archive, app):
    start(app)
    ingest(app.address)
    found, _ = thread(ID), upload_copy(app)
    app.saver.delete_thread(ID)
    start(app, customer="someone")
    push("other", rows_of(app.address))
    namesake = Thread.objects.get(source__name="other")
    lines = [{"thread_id": ID, "checkpoint_id": each.head_id} for each in (found, namesake)]
    load(jsonl(*({"message": "m"} | line for line in lines)))
    assert lines_about(found) == {line.pk for line in lines_of(found)}
    command("audit", "seal")
    erased = erase(actor=SHELL, target=target_of(SHELL, Thread.objects.filter(pk=found.pk)))
    assert (len(erased.threads), list(Thread.objects.all())) == (2, [namesake])
    assert list(LogLine.objects.all()) == list(lines_of(namesake)) != []
    assert_trail_verifies()


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_a_key_takes_its_threads_and_lines_but_not_what_is_held(archive, app, configure, masked):
    configure(masking=MaskingConfig(fields=["customer_id"] * masked))
    for thread_id in ("one", "two", "held"):
        start(app, thread_id=thread_id)
    start(app, thread_id="bystander", customer="someone")
    ingest(app.address)
    hold = place_hold(actor=SHELL, thread=thread("held"), reason="case 1")
    load(
        jsonl(
            {"message": "long ago", "customer": {"id": KEY}},
            {"message": "of a thread that never came", "thread_id": "lost", "customer_id": KEY},
            {"message": "shared", "customer_id": KEY, "time": thread("held").updated_at},
            {"message": "other", "customer_id": "someone"},
            {"message": "in a list", "batch": [{"customer_id": "someone"}, {"customer_id": KEY}]},
        )
    )
    expected = foreseen(target_of(SHELL, BusinessKey("customer_id", KEY.upper())))
    erased = erase_key()
    assert (len(erased.threads), erased.log_lines) == (2, 3)
    assert (erased.threads, erased.log_lines) == (expected.threads, expected.log_lines)
    assert erased.refused == [(thread("held"), "Thread 'held' is under a legal hold.")]
    assert sorted(line.message for line in LogLine.objects.all()) == ["other", "shared"]
    lift_hold(actor=SHELL, hold=hold)
    erase_key()
    assert (tables_with(KEY), Thread.objects.get().thread_id) == (set(), "bystander")


def test_another_sources_lines_stay_though_they_have_the_same_thread_id(archive, app):
    start(app)
    ingest(app.address)
    Source.objects.create(name="shop", kind=Source.Kind.PUSH)
    ours, theirs = {"message": "ours"}, {"message": "theirs", "timetravel_source": "shop"}
    load(jsonl(ours | {"thread_id": ID}, theirs | {"thread_id": ID}))
    assert erase_thread(ID).log_lines == 1
    assert LogLine.objects.get().message == "theirs"


@on_both_archives
def test_any_thread_id_is_held_thinned_and_erased(archive, app, configure):
    configure(retention=FINAL_STAGE)
    start(app)
    odd = "%_\\\x00\ud800<b>" + "é" * 20_000 + ID
    push("agent", [replace(row, thread_id=odd) for row in rows_of(app.address)])
    client, address = signed_in("admin"), Thread.objects.get().get_absolute_url()
    assert apply().threads == 1
    assert client.post(f"{address}holds/", {"reason": "a\x00b"}).status_code == 302
    assert "<b>" not in client.get(f"{address}erase/").text + client.get("/retention/").text
    lift_hold(actor=SHELL, hold=Hold.objects.get())
    assert (
        client.post(f"{address}erase/", {"confirm": "erase", "reason": odd[:4]}).status_code == 200
    )
    assert tables_with(ID) == set()


def test_an_admin_of_one_source_erases_only_there(archive, app):
    start(app)
    ours = ingest(app.address)
    theirs = upload_copy(app)
    load(jsonl({"message": "of no source", "customer_id": KEY}))
    erase_key(Actor("user:9", "local", scoped=frozenset({("admin", ours.pk)})))
    assert (Thread.objects.get().source, LogLine.objects.count()) == (theirs, 1)


def test_entries_from_before_a_source_was_removed_are_erased_too(archive, app):
    start(app)
    source = ingest(app.address)
    add_note(actor=SHELL, thread=thread(ID), text=TEXT)
    remove_source(actor=SHELL, source=source)
    ingest(app.address)
    assert tables_with(ID) >= {"timetravel_auditpayload"}
    erase_thread(ID)
    assert tables_with(ID) == tables_with(TEXT) == set()
    assert_trail_verifies()


@pytest.mark.parametrize("pushed", [False, True])
def test_a_hold_overrides_a_followed_deletion_until_it_is_lifted(archive, app, pushed):
    start(app)
    push("agent", rows_of(app.address)) if pushed else ingest(app.address)
    source = change_source(actor=SHELL, source=Source.objects.get(), follow_deletions=True)
    hold = place_hold(actor=SHELL, thread=thread(ID), reason="case 1")
    app.saver.delete_thread(ID)
    push("agent", deleted=[ID]) if pushed else sync_source(source)
    tasks.follow_overdue_deletions()
    with pytest.raises(Conflict, match="legal hold"):
        remove_source(actor=SHELL, source=source)
    assert thread(ID).deleted_at and len(states(thread(ID))) == 5
    lift_hold(actor=SHELL, hold=hold)
    tasks.follow_overdue_deletions()
    assert tables_with(ID) == set()


def test_only_its_own_store_brings_a_followed_deletion_back(archive, app):
    start(app)
    source, rows = ingest(app.address), rows_of(app.address)
    change_source(actor=SHELL, source=source, follow_deletions=True)
    app.saver.delete_thread(ID)
    sync_source(source)
    assert write_rows(Source.objects.create(name="copy", kind="upload"), rows).checkpoints == 0
    assert write_rows(source, rows).checkpoints == 5


def test_the_checkpointer_deletes_as_thoroughly_and_honours_a_hold(archive):
    with timetravel.Checkpointer() as saver:
        graph = copy.copy(bank.plain)
        graph.checkpointer = saver
        graph.invoke({"note": TEXT}, {"configurable": {"thread_id": ID, "customer_id": KEY}})
        load(lines_for(thread(ID)))
        command("audit", "seal")
        hold = place_hold(actor=SHELL, thread=thread(ID), reason=TEXT)
        for delete in (lambda: saver.delete_thread(ID), lambda: saver.prune([ID])):
            with pytest.raises(Conflict, match="legal hold"):
                delete()
        lift_hold(actor=SHELL, hold=hold)
        saver.delete_thread(ID)
        tasks.compact_when_due()
        assert [text for text in PLANTED if tables_with(text) or text.encode() in files()] == []
    assert_trail_verifies()


@on_both_archives
def test_a_hold_and_an_erasure_never_both_succeed(archive, app):
    for number in range(4):
        start(app, thread_id=f"t-{number}")
    ingest(app.address)
    for found in Thread.objects.select_related("source"):
        barrier, held = threading.Barrier(2), []

        def hold(found=found, barrier=barrier, held=held):
            barrier.wait()
            try:
                held.append(place_hold(actor=SHELL, thread=found, reason="case"))
            except Thread.DoesNotExist:
                pass
            finally:
                connection.close()

        target = target_of(SHELL, Thread.objects.filter(pk=found.pk))
        (other := threading.Thread(target=hold)).start()
        barrier.wait()
        erased = erase(actor=SHELL, target=target)
        other.join()
        assert len(held) + len(erased.threads) == 1
        assert Thread.objects.filter(pk=found.pk).exists() == bool(held)
