"""A copy of a store never takes its original's place, and a source moves only when told to."""

import dataclasses
import io
import os
from contextlib import ExitStack

import pytest
from django.core.management import CommandError, call_command
from langgraph.types import Command

from tests.archive.reading import ingest, open_reviews, thread
from tests.support.apps import Application
from tests.support.reviews import signed_in
from tests.support.servers import run_postgres
from timetravel.audit.events import SHELL, Actor
from timetravel.audit.log import details_of
from timetravel.conf import SourceConfig
from timetravel.errors import Conflict, Forbidden, Invalid, SourceError
from timetravel.models import AuditEntry, Source
from timetravel.sources.actions import attach_configured, change_source, move_source
from timetravel.sources.backends import open_source
from timetravel.sources.sync import Sync, sync_source


@dataclasses.dataclass
class Stores:
    production: str
    staging: str


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    """Two servers with one identifier. Each has gone on with thread `both` in its own way."""
    folder = tmp_path_factory.mktemp("cloned")
    with ExitStack() as stack:
        first = stack.enter_context(run_postgres())
        production = stack.enter_context(Application(first.url(), folder))
        production.start("form", "both")
        second = stack.enter_context(run_postgres(copy_of=first))
        with Application(second.url(), folder) as staging:
            staging.invoke("form", "both", Command(resume="Ada"))
        production.start("plain", "production only")
        yield Stores(first.url(), second.url())


def threads_of(source):
    found = source.threads.filter(deleted_at=None)
    return sorted(found.values_list("thread_id", flat=True))


@pytest.mark.parametrize("name", ["", "app"])
def test_a_copy_does_not_repoint_its_original(archive, cloned, name):
    source = ingest(cloned.production, name="app")
    with pytest.raises(Conflict, match=r"is a copy of the store of app .* --name app --move"):
        ingest(cloned.staging, name=name)
    assert Source.objects.get().address == cloned.production
    assert threads_of(source) == ["both", "production only"]


def test_a_copy_is_attached_read_only_under_its_own_name_and_only_once(archive, cloned):
    original = ingest(cloned.production, name="app")
    output = {"stdout": io.StringIO(), "stderr": io.StringIO()}
    call_command("ingest", cloned.staging, "--name", "staging", **output)
    assert "It is read-only" in output["stderr"].getvalue()
    copy = Source.objects.get(name="staging")
    assert (copy.read_only, original.read_only, threads_of(copy)) == (True, False, ["both"])
    for source, address in ((original, cloned.production), (copy, cloned.staging)):
        assert ingest(address) == ingest(address.replace("127.0.0.1", "localhost")) == source
    with pytest.raises(Conflict, match="already attached, as 'staging'"):
        move_source(actor=SHELL, source=original, address=cloned.staging)


def test_only_the_page_lets_a_configured_copy_be_written_to(archive, cloned, monkeypatch):
    def restart():
        attach_configured("staging", SourceConfig(url_env="STAGING_URL"))
        return Source.objects.get(name="staging")

    ingest(cloned.production, name="app")
    monkeypatch.setenv("STAGING_URL", cloned.staging)
    assert (restart().read_only, restart().read_only) == (True, True)
    form = {"action": "settings", "was_read_only": "True"}
    signed_in("admin").post(f"/sources/{restart().pk}/", form)
    assert not restart().read_only


def test_a_variable_that_comes_to_name_a_copy_is_not_followed_until_the_move(
    archive, cloned, configure, monkeypatch
):
    monkeypatch.setenv("APP_URL", cloned.production)
    attach_configured("app", table := SourceConfig(url_env="APP_URL"))
    sync_source(source := Source.objects.get())
    monkeypatch.setenv("APP_URL", cloned.staging)
    with pytest.raises(Conflict, match="is a copy"):
        attach_configured("app", table)
    with pytest.raises(SourceError, match="APP_URL now leads to"):
        sync_source(source)
    configure(sources={"app": table})
    with pytest.raises(CommandError):
        call_command("doctor", stdout=(printed := io.StringIO()))
    assert "FIX   source app: APP_URL now leads to" in printed.getvalue()
    assert threads_of(source) == ["both", "production only"]
    moved = move_source(actor=SHELL, source=source, address=cloned.staging)
    assert (moved.url_env, moved.secret) == ("APP_URL", "")
    attach_configured("app", table)
    assert Source.objects.get().address == cloned.staging


def test_a_move_is_audited_reads_all_again_and_erases_nothing(archive, cloned):
    source = ingest(cloned.production, name="app")
    change_source(actor=SHELL, source=source, follow_deletions=True)
    call_command("ingest", cloned.staging, "--name", "app", "--move", stdout=io.StringIO())
    assert (Source.objects.get().address, open_reviews()) == (cloned.staging, ["Age?"])
    assert thread("production only").deleted_at
    details = details_of(AuditEntry.objects.filter(event="source.changed").order_by("pk").last())
    assert (details["moved_from"], details["address"]) == (cloned.production, cloned.staging)


def test_a_sync_that_outlasts_a_move_leaves_no_cursor_of_the_old_store(archive, cloned):
    source = ingest(cloned.production, name="app")
    with open_source(source) as store:
        (late := Sync(source, store)).run()
        move_source(actor=SHELL, source=source, address=cloned.staging)
        late.save(source.synced_at)
    assert Source.objects.get().cursor == {}


@pytest.mark.parametrize("app", ["postgres"], indirect=True)
def test_new_credentials_need_no_move_even_once_the_old_ones_have_lapsed(archive, app):
    role = f"old_{app.address[-12:]}"
    app.execute(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'secret'")
    source = ingest(app.address.replace("postgres@", f"{role}:secret@"))
    app.execute(f"DROP ROLE {role}")
    assert (ingest(app.address), Source.objects.get().address) == (source, app.address)


def test_a_file_is_moved_on_the_sources_page(archive, app, tmp_path):
    app.start("form")
    app.close()
    source, moved = ingest(app.address), str(tmp_path / "new" / "store.sqlite")
    os.renames(app.address, moved)
    with pytest.raises(Conflict, match="If the store of store has moved"):
        ingest(moved)
    form = {"action": "move", "address": moved}
    page = signed_in("admin").post(f"/sources/{source.pk}/", form, follow=True)
    assert f"store now reads from {moved}." in page.text
    sync_source(source)
    assert (source.address, thread().deleted_at, open_reviews()) == (moved, None, ["Name?"])


def test_a_move_is_refused_where_it_would_do_harm(reviews, app, tmp_path):
    def move(address, actor=SHELL, source=reviews.source):
        move_source(actor=actor, source=source, address=address)

    review = reviews.pause("approval")
    with Application(str(tmp_path / "other.sqlite"), tmp_path) as other:
        other.start("plain", "unrelated")
    with pytest.raises(Conflict, match="has none of the threads of bank"):
        move(other.address)
    with pytest.raises(Forbidden):
        move(other.address, actor=Actor("user:1", "ann", frozenset({"operator"})))
    with pytest.raises(Invalid, match="is of the kind Pushed"):
        move(other.address, source=Source.objects.create(name="sent", kind=Source.Kind.PUSH))
    with pytest.raises(CommandError, match="Say with --name"):
        call_command("ingest", other.address, "--move")
    reviews.decide(review, answer=True)
    with pytest.raises(Conflict, match="has a run that is not finished"):
        move(other.address)
    assert Source.objects.get(name="bank").address == app.address
