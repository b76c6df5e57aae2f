"""Row-level security hides rows without an error, which must never pass for their deletion."""

import uuid

import psycopg
import pytest
from django.core.management import CommandError, call_command

from tests.archive.reading import ingest, open_reviews, thread
from timetravel.audit.events import SHELL
from timetravel.errors import SourceError
from timetravel.formats.row_security import TABLES
from timetravel.models import Source
from timetravel.runs.store_jobs import open_trimmer
from timetravel.sources.actions import attach, change_source
from timetravel.sources.sync import sync_source

pytestmark = pytest.mark.parametrize("app", ["postgres"], indirect=True)


class Role:
    """A role with every grant on the store, which does not own its tables."""

    def __init__(self, app):
        self.app, self.name = app, f"role_{uuid.uuid4().hex[:8]}"
        app.execute(f"CREATE ROLE {self.name} LOGIN PASSWORD 'secret'")
        app.execute(f"GRANT ALL ON {', '.join(TABLES)} TO {self.name}")
        self.url = app.address.replace("postgres@", f"{self.name}:secret@")

    def restrict(self, *policies, tables=TABLES):
        for table in tables:
            self.app.execute(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
            for number, policy in enumerate(policies):
                text = policy.format(role=self.name)
                self.app.execute(f"CREATE POLICY policy_{number} ON {table} {text}")


@pytest.fixture
def role(app):
    return Role(app)


@pytest.mark.parametrize("table", TABLES)
def test_turning_it_on_is_an_error_and_loses_nothing(following, app, role, table):
    app.start("form")
    sync = following(role.url)
    change_source(actor=SHELL, source=sync.source, follow_deletions=True)
    role.restrict(tables=[table])
    for attempt in (sync.run, lambda: sync.thread("t-1", full=True), lambda: ingest(role.url)):
        with pytest.raises(SourceError, match=f"Row-level security on {table} .* BYPASSRLS"):
            attempt()
    assert (thread().deleted_at, open_reviews()) == (None, ["Name?"])


def test_sources_and_doctor_name_it_until_the_role_may_bypass_it(archive, app, role, capsys):
    source = ingest(role.url)
    role.restrict()
    app.start("form")
    with pytest.raises(SourceError):
        sync_source(source)
    assert "Row-level security" in Source.objects.get().error
    with pytest.raises(CommandError):
        call_command("doctor")
    assert f"FIX   source {source}: Row-level security" in capsys.readouterr().out
    app.execute(f"ALTER ROLE {role.name} BYPASSRLS")
    sync_source(source)
    assert (Source.objects.get().error, open_reviews()) == ("", ["Name?"])


@pytest.mark.parametrize(
    "policies",
    [
        ["USING (thread_id = 'mine')"],
        ["TO postgres USING (true)"],
        ["FOR UPDATE USING (true)"],
        ["WITH CHECK (true)"],
        ["USING (true)", "AS RESTRICTIVE USING (thread_id = 'mine')"],
    ],
)
def test_a_policy_that_may_hide_a_row_is_refused(archive, role, policies):
    role.restrict(*policies)
    with pytest.raises(SourceError, match="Row-level security"):
        ingest(role.url)


@pytest.mark.parametrize(
    "policies",
    [["USING (true)"], ["USING (thread_id = 'mine')", "FOR SELECT TO {role} USING (true)"]],
)
def test_a_policy_that_admits_every_row_is_enough(archive, app, role, policies):
    app.start("form")
    role.restrict(*policies)
    ingest(role.url)
    assert open_reviews() == ["Name?"]


def test_a_run_that_could_not_be_saved_is_not_started(reviews, app, role):
    review = reviews.pause("approval")
    role.restrict("FOR SELECT USING (true)")
    attach(actor=SHELL, address=role.url)
    run = reviews.carry_out(review, answer=True)
    assert (run.status, app.payments()) == ("refused", [])
    assert "does not let the database role INSERT every row" in run.error


def test_a_deletion_that_would_miss_the_rows_does_not_pass_for_done(app, role):
    app.start("plain")
    allowed = ("SELECT USING", "INSERT WITH CHECK", "UPDATE USING")
    role.restrict(*(f"FOR {command} (true)" for command in allowed))
    with psycopg.connect(role.url) as connection:
        assert connection.execute("DELETE FROM checkpoints").rowcount == 0
    with open_trimmer(role.url, "public") as trimmer, pytest.raises(SourceError, match="DELETE"):
        trimmer.remove("t-1", whole=True, confirm=bool)
