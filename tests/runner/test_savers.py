import asyncio
import sqlite3
import uuid
from contextlib import closing

import psycopg
import pytest

from tests.runner.harness import Gate, Postgres, Thread, runs
from tests.runner.payments import TEN, gated, pay
from tests.support.servers import free_port, run_pgbouncer
from timetravel.errors import SourceError
from timetravel.runner.live_jobs import carry_out
from timetravel.runner.savers.stores import open_store


def outcome_on(thread, address, schema="", job=None):
    gate = Gate()
    job = job or thread.job(edits={"amount": 5})
    outcome = asyncio.run(carry_out(thread.loaded, job, open_store(address, schema), gate))
    assert gate.starts == (outcome.status != "refused")
    return outcome


@pytest.fixture
def paused(sqlite_store):
    return Thread(sqlite_store, gated()).invoke(TEN)


@pytest.fixture
def execute(postgres, postgres_store):
    database = postgres_store.address.rpartition("/")[2]
    return lambda statement: postgres.execute(statement, database)


@pytest.fixture
def in_schema(postgres_store, execute):
    schema = f"App_{uuid.uuid4().hex[:8]}"
    execute(f'CREATE SCHEMA "{schema}"')
    store = Postgres(f"{postgres_store.address}?options=-csearch_path%3D%22{schema}%22").setup()
    return schema, Thread(store, gated()).invoke(TEN)


def test_a_missing_sqlite_file_is_not_created(paused, tmp_path):
    assert "no SQLite file" in outcome_on(paused, str(tmp_path / "absent.db")).error
    assert not (tmp_path / "absent.db").exists()


def test_a_file_of_another_kind_is_left_alone(paused, tmp_path):
    other = tmp_path / "other #1?.db"
    with closing(sqlite3.connect(other)) as db:
        db.execute("CREATE TABLE checkpoints (name)")
    before = other.read_bytes()
    assert "lacks the tables" in outcome_on(paused, str(other)).error
    assert other.read_bytes() == before


def test_a_locked_sqlite_file_is_refused(paused, monkeypatch):
    monkeypatch.setattr("timetravel.runner.savers.sqlite.BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(paused.store.address)) as db:
        db.execute("BEGIN IMMEDIATE")
        assert "locked" in outcome_on(paused, paused.store.address).error


def test_a_store_in_another_schema_is_reached_by_its_name(postgres_store, in_schema):
    schema, thread = in_schema
    assert "not in the store" in outcome_on(thread, postgres_store.address).error
    assert "no checkpoint tables" in outcome_on(thread, postgres_store.address, "typo").error
    assert outcome_on(thread, postgres_store.address, schema).status == "succeeded"
    assert thread.values["log"] == ["draft", "paid 5"]


@pytest.fixture
def pooled(postgres, postgres_store):
    with run_pgbouncer(postgres) as pooler:
        yield postgres_store.address.replace(f":{postgres.port}/", f":{pooler.port}/")


def test_a_pooled_session_is_left_as_it_was_found(in_schema, pooled):
    schema, thread = in_schema
    assert outcome_on(thread, pooled, schema).status == "succeeded"
    assert thread.values["log"] == ["draft", "paid 5"]
    with psycopg.connect(pooled) as db:
        assert schema not in db.execute("SHOW search_path").fetchone()[0]
        assert db.execute("SELECT * FROM pg_prepared_statements").fetchall() == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("checkpoint_writes DROP task_path", "no task_path column"),
        ("checkpoints DROP checkpoint_id", "ShallowPostgresSaver"),
    ],
)
def test_tables_of_another_layout_are_refused(postgres_store, execute, in_schema, change, reason):
    schema, thread = in_schema
    job = thread.job()
    execute(f'ALTER TABLE "{schema}".{change}')
    assert reason in outcome_on(thread, postgres_store.address, schema, job).error


def test_a_role_that_cannot_write_is_refused(postgres_store, execute):
    role = f"reader_{uuid.uuid4().hex[:8]}"
    execute(f"CREATE ROLE {role} LOGIN PASSWORD 'pw'")
    execute(f"GRANT SELECT, INSERT ON ALL TABLES IN SCHEMA public TO {role}")
    thread = Thread(postgres_store, gated()).invoke(TEN)
    address = postgres_store.address.replace("postgres@", f"{role}:pw@")
    assert "lacks UPDATE on checkpoints" in outcome_on(thread, address).error


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz"])
@pytest.mark.parametrize("listening", [True, False])
def test_a_password_never_appears_in_an_error(paused, postgres, password, listening):
    port = postgres.port if listening else free_port()
    outcome = outcome_on(paused, f"postgresql://ada:{password}@127.0.0.1:{port}/shop")
    assert (outcome.status, "Postgres" in outcome.error) == ("refused", True)
    assert "hunter2" not in repr(outcome)


def test_a_connection_that_drops_during_a_node_loses_no_write(postgres_store, execute):
    def drop(state):
        execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = "
            "current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
        )
        return pay(state)

    thread = Thread(postgres_store, gated(drop)).invoke(TEN)
    thread.decide()
    assert (thread.values["log"], runs["pay"]) == (["draft", "paid 10"], 1)


def test_a_store_of_an_unknown_kind_is_refused_without_its_password():
    with pytest.raises(SourceError, match="no saver") as refusal:
        open_store("mysql://app:hunter2@db/app")
    assert "hunter2" not in str(refusal.value)
