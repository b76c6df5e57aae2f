"""The archive remembers its policies, and no process goes on without them."""

import io
import json
import os
import tomllib
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.management import CommandError, call_command
from django.db import connection

import timetravel
from tests.accounts.people import client_of, entries, person, trail_text
from tests.support import bank
from tests.support.archives import on_both_archives
from timetravel import conf
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.safeguards import PoliciesMissing, losses, pin_file, tables_of
from timetravel.accounts.users import issue_link
from timetravel.archive.mask_versions import outdated_stamps
from timetravel.conf import read_section
from timetravel.management.commands.demo import DEMO_CONFIG
from timetravel.models import Review, SignInLink
from timetravel.models.accounts import Policies
from timetravel.scheduler import all_tasks, catch_up_with_settings

FILE = """
[queues.big]
nodes = ["transfer_funds", "wire"]
reviewers = ["ann", "bo"]
editable = ["note"]
require_reason = true
two_approvals_when = "state.amount > 500"

[masking]
fields = ["ssn", "note"]
patterns = ["Jane Roe"]
reveal_roles = ["auditor"]

[masking.sources.wallet]
fields = ["seed"]

[experiments]
guarded_nodes = ["transfer_funds"]

[audit]
heads_folder = "heads"

[retention]
preset = "standard"
final_after_days = 400
sources = ["chat"]

[sources.bank]
read_only = true
interrupt_before = ["wire"]
"""


def lost(old, new, *, edited=True):
    assert old in FILE
    before, after = (
        tables_of(read_section(conf.Config, tomllib.loads(text)))
        for text in (FILE, FILE.replace(old, new, 1))
    )
    return losses(before, after, edited=edited)


@pytest.mark.parametrize(
    ("old", "new", "loss"),
    [
        ("[queues.big]", "[queues.other]", "queues.big"),
        ("two_approvals_when", "#", "queues.big.two_approvals_when"),
        ("reviewers", "#", "queues.big.reviewers"),
        ("editable", "#", "queues.big.editable"),
        ("require_reason", "#", "queues.big.require_reason"),
        (', "wire"]', "]", "queues.big.nodes (it names fewer)"),
        ('"ssn", ', "", "'ssn' in masking.fields"),
        ("patterns", "#", "pattern 1 of masking.patterns"),
        ("reveal_roles", "#", "masking.reveal_roles"),
        ("sources.wallet", "sources.purse", "'seed' in masking.sources.wallet.fields"),
        ("guarded_nodes", "#", "'transfer_funds' in experiments.guarded_nodes"),
        ("heads_folder", "#", "audit.heads_folder"),
        ("preset", "#", "retention.preset"),
        ("final_after_days", "#", "retention.final_after_days"),
        ('sources = ["chat"]', "", "retention.sources"),
        ("read_only", "#", "sources.bank.read_only"),
        ("interrupt_before", "#", "'wire' in sources.bank.interrupt_before"),
    ],
)
def test_a_safeguard_that_is_taken_out_is_a_loss(old, new, loss):
    assert lost(old, new) == [loss]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("> 500", "> 900"),
        ('"ann", "bo"', '"cy"'),
        ('["note"]', '["note", "amount"]'),
        ('nodes = ["transfer_funds", "wire"]', ""),
        ('"ssn"', '"iban", "ssn"'),
        ("400", "200"),
        ("[masking]", "deadline = 60\n[queues.more]\n[masking]"),
    ],
)
def test_an_addition_or_another_value_is_an_ordinary_change(old, new):
    assert lost(old, new) == []


def test_another_threshold_in_another_file_is_a_loss():
    assert lost("> 500", "> 900", edited=False) == ["queues.big.two_approvals_when (it differs)"]


@pytest.fixture
def start_in(archive, tmp_path, monkeypatch):
    """Makes this process one that started in a folder, with this text as its timetravel.toml."""

    def start(folder, text=None):
        (path := tmp_path / folder).mkdir(exist_ok=True)
        if text is not None:
            (path / "timetravel.toml").write_text(text)
        monkeypatch.chdir(path)
        os.environ.pop("TIMETRAVEL_CONFIG", None)
        conf.current.cache_clear()
        return path / "timetravel.toml"

    yield start
    start("nowhere")


@pytest.fixture
def served(start_in):
    """The file with which a server has started on the archive."""
    path = start_in("app", FILE)
    catch_up_with_settings()
    return path


def run(*arguments):
    call_command(*arguments, stdout=(printed := io.StringIO()))
    return printed.getvalue()


def test_a_command_in_another_folder_takes_the_archives_own_file(served, start_in):
    start_in("elsewhere")
    run("history")
    assert conf.current().masking.fields == ["ssn", "note"]
    assert len(entries("policies.changed")) == 1


def test_a_command_on_the_demo_works_in_a_folder_with_a_file_of_its_own(
    start_in, tmp_path, monkeypatch
):
    monkeypatch.setattr(conf, "home", lambda: tmp_path)
    pin_file(DEMO_CONFIG)
    start_in("demo", DEMO_CONFIG.read_text())
    catch_up_with_settings()
    start_in("app", FILE)
    run("history")
    assert "transfers" in conf.current().queues
    assert "big" not in conf.current().queues


@pytest.mark.parametrize(
    "command", ["history", "doctor", "user list", "token list", "audit verify", "serve --port 0"]
)
def test_no_command_runs_once_the_file_is_gone(served, start_in, command):
    served.unlink()
    start_in("elsewhere")
    with pytest.raises(CommandError, match=f"queues.big, 'ssn' in .*last seen at {served}"):
        run(*command.split())


@on_both_archives
def test_dropping_a_safeguard_takes_a_reason_and_is_recorded(served, start_in):
    start_in("app", FILE.replace("two_approvals_when", "#").replace("patterns", "#"))
    for refused in (["history"], ["policies"], ["policies", "accept"]):
        with pytest.raises(CommandError, match="--reason") as error:
            run(*refused)
        assert "Jane" not in str(error.value)
    with pytest.raises(PoliciesMissing):
        catch_up_with_settings()

    said = run("policies", "accept", "--reason", "The bank checks it now")
    assert "Dropped: queues.big.two_approvals_when" in said
    catch_up_with_settings()
    assert "Changed: nothing" in run("policies")
    _, change = entries("policies.changed")
    assert (change["reason"], change["changed"], change["dropped"]) == (
        "The bank checks it now",
        ["queues", "masking"],
        ["queues.big.two_approvals_when", "pattern 1 of masking.patterns"],
    )
    assert "Jane" not in trail_text()


def test_an_ordinary_change_takes_only_a_restart_and_is_recorded_then(served, start_in):
    start_in("app", FILE.replace("> 500", "> 900"))
    run("history")
    assert "Changed: queues" in run("policies") and len(entries("policies.changed")) == 1
    catch_up_with_settings()
    queue = entries("policies.changed")[1]["policies"]["queues"]["big"]
    assert queue["two_approvals_when"] == "state.amount > 900"

    start_in("old-copy", FILE)
    with pytest.raises(CommandError, match="it differs"):
        run("history")


def test_an_archive_that_only_commands_use_remembers_too(start_in):
    path = start_in("app", FILE)
    run("history")
    path.unlink()
    start_in("app")
    with pytest.raises(CommandError, match=r"masking\.fields"):
        run("history")


def test_a_command_with_a_new_file_does_not_stop_the_server_that_is_running(start_in):
    start_in("empty")
    catch_up_with_settings()
    start_in("app", FILE)
    run("user", "add", "ann", "--role", "reviewer")
    start_in("empty")
    assert client_of(person("bo", "viewer")).get("/threads/").status_code == 200


def test_a_running_process_without_them_shows_nothing_and_does_no_tasks(reviews, served, start_in):
    review, client = reviews.pause("transfer", note="SSN123456"), client_of(person("ann", "admin"))
    token = {"Authorization": f"Bearer {run('token', 'create', 't', '--role', 'admin').strip()}"}
    start_in("django-project")
    for reply in (
        client.get(f"/threads/{review.thread_id}/"),
        client.post(f"/reviews/{review.pk}/"),
        client.get(f"/api/v1/threads/{review.thread_id}/state/", headers=token),
    ):
        assert (reply.status_code, "SSN123456" in reply.text) == (503, False)
        assert "Restart it with the current timetravel.toml" in reply.text
    for _, task in all_tasks():
        task()
    start_in("app")
    assert (Review.objects.get().queue, outdated_stamps().count()) == ("big", 0)
    assert client.get(f"/threads/{review.thread_id}/").status_code == 200


def test_a_checkpointer_without_the_file_masks_and_routes_by_the_archives_policies(start_in):
    start_in("app", '[queues.asked]\nfor_end_user = true\n[masking]\nfields = ["amount"]')
    catch_up_with_settings()
    start_in("application")
    with timetravel.Checkpointer() as saver:
        graph = bank.approval.copy({"checkpointer": saver})
        graph.invoke({"amount": "250.00"}, {"configurable": {"thread_id": "t-1"}})
    start_in("app")
    review = Review.objects.get()
    assert (review.queue, review.for_end_user, outdated_stamps().count()) == ("asked", True, 0)


def test_an_upgrade_reads_the_policies_and_the_issuers_of_links_from_the_trail(served, start_in):
    ada = actor_for(person("ada", "admin"))
    issue_link(actor=ada, user=person("bo", "viewer"))
    SignInLink.objects.update(issued_by="shell")
    Policies.objects.all().delete()
    migration = import_module("timetravel.migrations.0013_remembered_policies")
    migration.read_the_trail(apps, SimpleNamespace(connection=connection))
    assert SignInLink.objects.get().issued_by == ada.key

    start_in("app", FILE.replace('"ssn", ', ""))
    with pytest.raises(CommandError, match="masking"):
        run("history")
    start_in("app", FILE)
    catch_up_with_settings()
    assert len(entries("policies.changed")) == 1
    assert "ssn" in json.dumps(Policies.objects.get().tables)
