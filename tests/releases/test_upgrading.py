"""Archives that earlier releases wrote, each named after its last migration.

Each has a thread that was edited and answered, one that waits, a note, a log line, a user and a
token. Its source is a `timetravel.Checkpointer`, so the file is all that there is. From 0008 on,
each also has a chat of four turns, and from 0017 on a thread with a run's claims.
"""

import lzma
from contextlib import ExitStack
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.contrib.sessions.backends.db import SessionStore
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, connections, transaction
from django.db.migrations.loader import MigrationLoader
from django.test import Client

import timetravel
from tests.support import archives, bank
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.users import find_user
from timetravel.archive import fulltext
from timetravel.archive.compressing import expand
from timetravel.archive.schema import migrate_if_needed
from timetravel.archive.status import derive_outdated
from timetravel.audit.seals.digests import RowVersions
from timetravel.audit.verification import export_lines, verify
from timetravel.formats.words import words_of
from timetravel.models import AuditEntry, Passage, Thread
from timetravel.reviews.queries import waiting_count
from timetravel.reviews.tasks import reroute

RELEASES = sorted(Path(__file__).parent.glob("*.sqlite3.xz"))


def index_as_before_0008(passages):
    repeats = b"\x00" + b"0 " * 300 + b"alpha 0 omega"  # more places than a vector keeps
    passages.create(thread_id=1, digest=0, text=repeats)
    for passage in passages:
        words = enumerate(words_of(expand(passage.text).decode()), 1)
        vector = " ".join(f"'{word}':{place}" for place, word in words)
        connection.cursor().execute(
            "INSERT INTO timetravel_words VALUES (%s, %s::tsvector)", [passage.pk, vector]
        )


def copy_to_postgres(path, number):
    """The same rows in that release's Postgres tables."""
    loader = MigrationLoader(None)
    last = loader.get_migration_by_prefix("timetravel", number)
    call_command("migrate", "timetravel", last.name, verbosity=0, skip_checks=True)
    call_command("migrate", "auth", verbosity=0, skip_checks=True)
    then = loader.project_state([("timetravel", last.name), *loader.graph.leaf_nodes("auth")]).apps
    old = {"ENGINE": "django.db.backends.sqlite3", "NAME": path}
    connections.settings["old"] = connections.configure_settings({"default": old})["default"]
    try:
        with transaction.atomic():
            then.get_model("timetravel", "AuditHead").objects.all().delete()
            for model in (
                then.get_model("auth", "User"),
                *then.get_app_config("timetravel").get_models(),
            ):
                model.objects.bulk_create(list(model.objects.using("old")))
                for statement in connection.ops.sequence_reset_sql(no_style(), [model]):
                    connection.cursor().execute(statement)
            passages = then.get_model("timetravel", "Passage").objects.all()
            if number < "0008":
                index_as_before_0008(passages)
            else:
                fulltext.index([(found.pk, expand(found.text).decode()) for found in passages])
    finally:
        connections["old"].close()
        del connections["old"], connections.settings["old"]


@pytest.fixture(params=["sqlite", "postgres"])
def upgraded(request, release, tmp_path):
    (path := tmp_path / "old.sqlite3").write_bytes(lzma.decompress(release.read_bytes()))
    with ExitStack() as stack:
        if request.param == "sqlite":
            stack.enter_context(archives.using(f"sqlite:///{path}"))
        else:
            url = stack.enter_context(request.getfixturevalue("postgres").database())
            stack.enter_context(archives.using(url))
            copy_to_postgres(path, release.name[10:14])
        migrate_if_needed()
        derive_outdated()
        reroute()
        yield request.param


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_an_archive_of_an_earlier_release_opens_whole(upgraded):
    api = Client(headers={"Authorization": "Bearer tt_only-for-this-test"})

    def results(path):
        return api.get(f"/api/v1/{path}").json()["results"]

    assert verify(export_lines())[0] == AuditEntry.objects.count() >= 6
    assert {t["thread_id"]: t["status"] for t in results("threads/?q=ORD-7")} == {
        "declined": "done",
        "waiting": "interrupted",
    }
    for rows in map(RowVersions, Thread.objects.all()):
        assert all(map(rows.rebuild, rows))
    assert len(results("threads/?q=heron")) == 2
    for passage in Passage.objects.all():
        words = words_of(fulltext.text_of(passage))
        assert fulltext.matching(words).contains(passage)
        assert passage.words == (" ".join(words) if upgraded == "postgres" else None)
    assert [
        results(f"threads/1/{part}/")[0][key]
        for part, key in (("notes", "text"), ("logs", "message"))
    ] == [
        "Rang the customer",
        "stale rate",
    ]
    (receipt,) = results("reviews/1/receipts/")
    assert (receipt["stored_answer"], receipt["decided_by"]["reason"]) == ("no", "a duplicate")
    assert receipt["edits"] == {"amount": {"before": "250.00", "after": "9.10"}}

    user, person = find_user("reviewer"), Client()
    person.force_login(user)
    assert waiting_count(actor_for(user)) == 1
    assert [person.get(url).status_code for url in ("/reviews/2/", "/runs/1/", "/threads/1/")] == [
        200
    ] * 3
    with timetravel.Checkpointer() as saver:
        state = bank.approval.copy({"checkpointer": saver}).get_state(
            {"configurable": {"thread_id": "declined"}}
        )
    assert state.values["amount"] == Decimal("9.10")


@pytest.mark.django_db
def test_an_upgrade_clears_what_reviewers_typed_from_sessions_and_keeps_the_rest():
    session = SessionStore()
    session.update({"timetravel_draft": {"run": 1, "typed": {"reason": "private"}}, "cart": [1]})
    session.save()
    migration = import_module("timetravel.migrations.0018_forget_drafts")
    migration.forget_drafts(None, SimpleNamespace(connection=connection))
    assert dict(SessionStore(session.session_key).items()) == {"cart": [1]}
