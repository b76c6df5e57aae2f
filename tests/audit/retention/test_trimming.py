import pytest
from langgraph.types import Command

from tests.archive.reading import head, ingest, picture, thread
from tests.audit.retention.support import apply, assert_trail_verifies, in_store, states
from tests.corpus import graphs
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from tests.support.reviews import signed_in
from timetravel.audit import tasks
from timetravel.audit.events import SHELL
from timetravel.audit.retention import trimming
from timetravel.audit.retention.holds import place_hold
from timetravel.audit.retention.rounds import apply_retention
from timetravel.errors import TimetravelError
from timetravel.models import AuditEntry, Item, Revision, Source, Thread
from timetravel.models.audit import Trim
from timetravel.runs.live_actions.actions import operate
from timetravel.runs.live_actions.definitions import ActionRequest
from timetravel.runs.store_jobs import Trimmer
from timetravel.sources.actions import change_source
from timetravel.sources.sync import sync_source

on_postgres = pytest.mark.parametrize("app", ["postgres"], indirect=True)


def follow(address):
    source = ingest(address, name="bank")
    return change_source(actor=SHELL, source=source, follow_deletions=True)


def in_the_store(app):
    return len(app.execute("SELECT 1 FROM checkpoints"))


def events():
    found = AuditEntry.objects.filter(event__startswith="store.").order_by("seq")
    return list(found.values_list("event", flat=True))


@on_both_archives
@on_postgres
def test_the_application_continues_a_trimmed_thread_and_the_history_stays(reviews, configure):
    configure(retention=in_store("trim"))
    app = reviews.app
    change_source(actor=SHELL, source=reviews.source, follow_deletions=True)
    for thread_id in ("t-1", "untrimmed"):
        app.start("nested", thread_id)
        app.invoke("nested", thread_id, Command(resume=True))
    reviews.sync()
    place_hold(actor=SHELL, thread=thread("untrimmed"), reason="to compare with")
    before, parents = states(), list(thread().checkpoint_set.values_list("pk", "parent_id"))
    rows, foreseen = app.rows(), apply(dry_run=True)
    assert (app.rows(), events(), Trim.objects.count()) == (rows, [], 0)

    assert apply() == foreseen
    assert (foreseen.threads, foreseen.checkpoints) == (1, len(before) - 1)
    assert in_the_store(app) == len(before) + 1
    sync_source(reviews.source, full=True)
    assert states() == before
    assert sorted(thread().checkpoint_set.values_list("pk", "parent_id")) == sorted(parents)
    assert not Revision.objects.exists()
    assert events() == ["store.trim_planned", "store.trimmed"]
    assert apply().threads == 0

    assert reviews.carry_out(reviews.pause("nested"), answer=True).status == "succeeded"
    app.start("nested", "untrimmed")
    expected = app.invoke("nested", "untrimmed", Command(resume=True))
    assert app.state("nested").values == expected
    assert (head()["values"]["log"], len(app.payments())) == (expected["log"], 4)
    assert apply().threads == 1
    assert app.state("nested").values == expected
    assert thread().checkpoint_set.filter(ns="", parent_id="").count() == 1
    assert "can still continue" in signed_in("viewer").get(thread().get_absolute_url()).text
    assert_trail_verifies()


@on_postgres
def test_a_trimmed_thread_is_edited_and_never_rolled_back_onto_what_is_gone(reviews, configure):
    configure(retention=in_store("trim"))
    reviews.app.start("plain", tags=["a"])
    reviews.sync()
    apply()
    early = thread().checkpoint_set.get(step=1).checkpoint_id
    with pytest.raises(TimetravelError, match="no longer"):
        operate(
            actor=SHELL, thread=thread(), intent=ActionRequest("rollback", early), reason="undo"
        )
    edit = ActionRequest("edit", edits={"note": "edited"})
    run = operate(actor=SHELL, thread=thread(), intent=edit, reason="fix")
    reviews.drain()
    run.refresh_from_db()
    assert run.status == "succeeded", run.error
    values = reviews.app.state("plain").values
    assert (values["note"], values["tags"], len(values["log"])) == ("edited", ["a"], 3)


@pytest.mark.slow
@on_both_stores
def test_a_deletion_of_ours_is_not_followed_but_the_applications_next_is(archive, app, configure):
    configure(retention=in_store("delete"))
    app.start("plain")
    app.start("approval", "waiting")
    source = follow(app.address)
    before = states()
    assert apply().checkpoints == 5
    sync_source(source)
    tasks.follow_overdue_deletions()
    assert (in_the_store(app), states()) == (3, before)
    assert "ended the conversation" in signed_in("viewer").get(thread().get_absolute_url()).text
    assert_trail_verifies()

    app.start("plain")
    sync_source(source)
    assert (head()["values"]["log"], len(states())) == (["first", "second", "third"], 10)
    app.saver.delete_thread("t-1")
    sync_source(source)
    assert [found.thread_id for found in Thread.objects.all()] == ["waiting"]


@on_both_stores
@pytest.mark.slow
def test_a_crash_after_the_store_committed_loses_no_history(archive, app, configure, monkeypatch):
    configure(retention=in_store("delete"))
    app.start("plain")
    source, remove = follow(app.address), Trimmer.remove

    def remove_and_die(*arguments, **options):
        remove(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trimmer, "remove", remove_and_die)
        apply()
    assert apply().threads == 0
    sync_source(source)
    assert (in_the_store(app), len(states()), events()) == (0, 5, ["store.trim_planned"])


@pytest.mark.parametrize(
    ("app", "action"),
    [("sqlite", "delete"), ("postgres", "delete"), ("postgres", "trim")],
    indirect=["app"],
)
def test_a_turn_that_comes_after_the_proof_is_not_lost(
    archive, app, configure, action, monkeypatch
):
    configure(retention=in_store(action))
    app.start("plain")
    source, remove = follow(app.address), Trimmer.remove

    def continue_first(*arguments, **options):
        app.start("plain")
        remove(*arguments, **options)

    monkeypatch.setattr(Trimmer, "remove", continue_first)
    assert apply().spared == {trimming.NOT_ARCHIVED: 1}
    assert (in_the_store(app), Trim.objects.get().state) == (10, "failed")
    app.saver.delete_thread("t-1")
    sync_source(source)
    assert not Thread.objects.exists()


@pytest.mark.parametrize("fault", ["unsynced", "changed", "lost", "corrupt"])
def test_a_store_is_left_alone_unless_the_archive_rebuilds_it(archive, app, configure, fault):
    configure(retention=in_store("delete"))
    app.start("plain", note="long enough to be an item of its own " * 4)
    follow(app.address)
    if fault == "unsynced":
        app.start("plain")
    elif fault == "changed":
        app.execute("UPDATE writes SET value = x'c0' WHERE channel = 'log'")
    elif fault == "lost":
        Item.objects.all().delete()
    else:
        Item.objects.update(data=b"\x00\xc0")
    rows = app.rows()
    assert apply().spared == {trimming.NOT_ARCHIVED: 1}
    assert (app.rows(), events()) == (rows, [])


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        ("mode", "timetravel is read-only"),
        ("read_only", "bank is read-only"),
        ("paused", "bank is paused"),
        ("trim", "can only delete, which ends the conversation"),
    ],
)
def test_a_store_that_must_not_be_touched_says_why(
    archive, app, configure, monkeypatch, obstacle, message
):
    configure(retention=in_store("trim" if obstacle == "trim" else "delete"))
    app.start("plain")
    follow(app.address)
    if obstacle == "mode":
        monkeypatch.setenv("TIMETRAVEL_READ_ONLY", "1")
    elif obstacle != "trim":
        Source.objects.update(**{obstacle: True})
    assert message in apply().error
    assert (in_the_store(app), events()) == (5, [])


@on_postgres
def test_a_delta_thread_is_not_trimmed(archive, app, configure):
    configure(retention=in_store("trim"))
    values = app.invoke(graphs.delta, "t-1", graphs.GO)
    follow(app.address)
    assert apply().spared == {trimming.USES_DELTAS: 1}
    assert (app.state(graphs.delta).values, events()) == (values, [])


@on_postgres
def test_a_role_that_may_not_delete_is_told_what_to_grant(archive, app, configure):
    configure(retention=in_store("trim"))
    app.start("plain")
    app.execute("CREATE ROLE no_deleter LOGIN PASSWORD 'pw'")
    app.execute("GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO no_deleter")
    source = follow(app.address.replace("postgres@", "no_deleter:pw@"))
    before = picture(source)
    assert "grant it DELETE" in apply().error
    assert (in_the_store(app), picture(source)) == (5, before)


@on_postgres
def test_a_thread_that_was_thinned_first_is_still_trimmed(archive, app, configure):
    periods = {"preset": "standard", "thin_after_days": 0, "final_after_days": 0}
    app.start("plain")
    source = follow(app.address)
    configure(retention=type(in_store("trim"))(**periods))
    apply()
    configure(retention=in_store("trim", **periods))
    trimmed, thinned = apply_retention(actor=SHELL, dry_run=False).tallies
    assert (trimmed.checkpoints, thinned.checkpoints, in_the_store(app)) == (4, 0, 1)
    sync_source(source, full=True)
    assert (len(states()), thread().thinning.withheld, thread().deleted_at) == (1, 0, None)
    assert_trail_verifies()
