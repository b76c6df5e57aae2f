import uuid

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver, ShallowPostgresSaver
from langgraph.types import Command, interrupt
from psycopg.rows import dict_row

from tests.archive import reading
from tests.archive.reading import fresh_picture, head, ingest, open_reviews, picture, report
from tests.support import bank
from tests.support.apps import Application
from tests.support.dashboards import wait_for
from tests.support.servers import run_pgbouncer
from timetravel.errors import Conflict, Invalid, SourceError
from timetravel.models import Source, Thread
from timetravel.sources.sync import sync_source

pytestmark = pytest.mark.parametrize("app", ["postgres"], indirect=True)
PASSWORD = "hunter2-planted"


@pytest.fixture
def reader(app, postgres):
    """The store's URL for a role with only the grants that the docs give."""
    role = f"reader_{uuid.uuid4().hex[:8]}"
    app.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    app.execute(f"GRANT SELECT ON checkpoints, checkpoint_blobs, checkpoint_writes TO {role}")
    return app.address.replace("postgres@", f"{role}:{PASSWORD}@")


def test_a_transaction_that_commits_after_later_ones_is_not_missed(following, app):
    app.start("form", "slow")
    sync = following(app.address)
    with psycopg.connect(app.address, row_factory=dict_row) as slow:
        graph = bank.form.builder.compile(PostgresSaver(slow))
        graph.invoke(Command(resume="Ada"), app.config("slow"))
        app.start("plain", "quick")
        sync.run(census=False)
        assert (Thread.objects.count(), open_reviews()) == (2, ["Name?"])
    sync.run(census=False)
    assert open_reviews() == ["Age?"]


def test_tables_that_were_rewritten_are_read_again(following, app):
    app.start("form")
    sync = following(app.address)
    app.invoke("form", "t-1", Command(resume="Ada"))
    app.execute("VACUUM (FULL, FREEZE) checkpoints, checkpoint_writes")
    sync.run(census=False)
    assert open_reviews() == ["Age?"]


def test_a_glance_finds_new_threads_and_follows_running_ones(following, app):
    app.start("plain", "first")
    sync = following(app.address)
    cursor = sync.cursor
    asks = bank.line(work=bank.note("worked"), confirm=lambda state: interrupt("Pay?")).compile()
    app.invoke(asks, "t-1", {}, interrupt_before=["confirm"])
    sync.glance()
    assert reading.thread().status == "running"
    sync.store.tails = dict.fromkeys(sync.store.tails, 10**6)  # as if the write filled a gap
    app.invoke(asks, "t-1", None)
    sync.glance()
    assert (open_reviews(), sync.cursor) == (["Pay?"], cursor)
    assert picture(sync.source) == fresh_picture(app.address)


def test_the_watcher_outlives_a_dropped_connection(watcher, app):
    ingest(app.address)
    watcher.start()
    ours = "application_name = 'timetravel' AND datname = current_database()"
    app.start("form")
    wait_for(open_reviews)
    assert app.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {ours}")
    app.invoke("form", "t-1", Command(resume="Ada"))
    wait_for(lambda: open_reviews() == ["Age?"] and not Source.objects.get().error)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_shallow_saver_shows_its_one_checkpoint_and_those_seen_before(following, app):
    app.execute("DROP SCHEMA public CASCADE")
    app.execute("CREATE SCHEMA public")
    with ShallowPostgresSaver.from_conn_string(app.address) as app.saver:
        app.saver.setup()
        app.start("approval")
        sync = following(app.address)
        assert (len(report()["checkpoints"]), len(open_reviews())) == (1, 1)
        assert (head()["values"]["log"], head()["next"]) == (["assessed"], ["confirm"])
        app.invoke("approval", "t-1", Command(resume=True))
    sync.run(census=False)
    assert (report()["status"], open_reviews()) == ("done", [])
    assert head()["values"]["log"] == ["assessed", "paid", "receipt"]
    assert [found["deleted"] for found in report()["checkpoints"]] == [True, False]


def test_another_schema_is_found_or_asked_for(archive, app, tmp_path):
    app.start("form")
    app.saver.conn.execute('ALTER SCHEMA public RENAME TO "Team {A}%"')
    assert (ingest(app.address).schema, open_reviews()) == ("Team {A}%", ["Name?"])
    app.execute("CREATE SCHEMA b")
    with Application(f"{app.address}?options=-csearch_path%3Db", tmp_path) as other:
        other.start("plain", "t-2")
    with pytest.raises(SourceError, match="several sets"):
        ingest(app.address)
    with pytest.raises(SourceError, match="'typo' has no"):
        ingest(app.address, schema="typo")
    assert ingest(app.address, schema="b", name="b").threads.get().thread_id == "t-2"


def test_a_read_only_role_is_enough_and_its_password_is_not_kept_in_clear(archive, app, reader):
    app.start("form")
    source = ingest(reader)
    assert open_reviews() == ["Name?"]
    assert PASSWORD.encode() not in reading.archive_bytes()
    app.execute(f"ALTER ROLE {source.address[13:].partition('@')[0]} PASSWORD 'changed'")
    with pytest.raises(SourceError, match="authentication failed"):
        sync_source(source)
    assert b"authentication failed" in reading.archive_bytes()
    assert PASSWORD.encode() not in reading.archive_bytes()


@pytest.mark.parametrize("typed", ["wrong-planted", "wrong%40planted", "planted%zz", "pl anted"])
def test_a_wrong_password_is_in_no_message(archive, app, reader, typed):
    with pytest.raises((SourceError, Invalid)) as raised:
        ingest(reader.replace(PASSWORD, typed))
    assert "anted" not in str(raised.value)
    assert not Source.objects.exists()


def test_pgbouncer_may_stand_in_between(following, app, postgres):
    with run_pgbouncer(postgres) as pooler:
        pooled = app.address.replace(f":{postgres.port}/", f":{pooler.port}/")
        sync = following(pooled)
        for number in range(7):  # past the count at which psycopg would prepare a statement
            app.start("form", f"t-{number}")
            sync.glance()
            sync.run()
        assert len(open_reviews()) == 7
        with psycopg.connect(pooled) as db:
            assert db.execute("SHOW transaction_read_only").fetchone() == ("off",)
            assert db.execute("TABLE pg_prepared_statements").fetchall() == []
        with pytest.raises(Conflict, match="already attached"):
            ingest(app.address, name="direct")
