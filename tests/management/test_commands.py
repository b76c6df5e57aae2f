"""The `timetravel` script, as a shell runs it."""

import json
import socket
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.management import CommandError, call_command

from tests.support import archives
from tests.support.apps import REPOSITORY
from tests.support.dashboards import Dashboard, wait_for
from timetravel import conf
from timetravel.errors import Invalid
from timetravel.models import Source


@pytest.mark.slow
def test_ingest_history_token_and_audit_work_from_an_empty_folder(app, tmp_path):
    app.start("approval", "t\x1b[2J")
    shell = Dashboard(None, tmp_path)
    with ThreadPoolExecutor(2) as pool:  # both find no tables, and only one may make them
        tokens = list(
            pool.map(lambda _: shell.run("token", "create", "ci", "--role", "viewer"), "ab")
        )
    assert [(len(done.stdout.split()), done.stderr) for done in tokens] == [(1, "")] * 2
    first, again = shell.run("ingest", "store.sqlite"), shell.run("ingest", app.address)
    assert first.stdout == "store: 1 thread, 3 checkpoints (3 new)\n"
    assert "3/3" in first.stderr and "(0 new)" in again.stdout

    text = shell.run("history").stdout
    assert "t\\x1b[2J  interrupted" in text and "waiting at confirm" in text
    assert json.loads(shell.run("history", "t\x1b[2J", "--json").stdout)["status"] == "interrupted"
    assert shell.run("user", "add", "ops", "--role", "reviewer").stdout.startswith(
        "http://127.0.0.1"
    )
    assert shell.run("audit", "export", "trail.jsonl").returncode == 0
    assert "intact: 6 entries" in shell.run("audit", "verify", "trail.jsonl").stdout
    assert stat.S_IMODE((tmp_path / "home").stat().st_mode) == 0o700

    manage = [sys.executable, REPOSITORY / "manage.py", "history"]
    assert subprocess.run(manage, env=shell.env, capture_output=True, text=True).stdout == text


@pytest.mark.slow
def test_djangos_own_commands_make_the_data_folder_but_not_for_help(tmp_path):
    shell = Dashboard(None, tmp_path)
    assert shell.run("migrate", "--help").returncode == 0
    assert not (tmp_path / "home").exists()
    done = shell.run("migrate", "contenttypes")
    assert (done.returncode, done.stderr) == (0, "")
    assert stat.S_IMODE((tmp_path / "home").stat().st_mode) == 0o700

    done = Dashboard(f"sqlite:///{tmp_path}/nowhere/a.sqlite3", tmp_path).run("showmigrations")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "The archive database cannot be used" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ingest", "missing.sqlite"], "missing.sqlite does not exist"),
        (["ingest", "notes.txt"], "is not a SQLite database"),
        (
            ["serve", "store.sqlite", "shop.sqlite", "--port", "0"],
            "not a LangGraph checkpoint store",
        ),
        (["serve", "store.sqlite", "--graphs", "notes.txt"], "notes.txt"),
        (["ingest", "mysql://root:hunter2@127.0.0.1/x"], "Only a SQLite path or a postgresql://"),
        (["ingest"], "required: STORE"),
        (["history", "nope"], "No thread has the ID 'nope'"),
        (["history", "--source", "nope"], "No source is named 'nope'"),
        (["token", "create", "x", "--role", "boss"], "'boss' is not a role"),
        (["audit", "verify", "notes.txt"], "Line 1 of notes.txt is not JSON"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(dashboard, app, tmp_path, arguments, cause):
    (tmp_path / "notes.txt").write_text("These are notes, and no kind of database at all.")
    sqlite3.connect(tmp_path / "shop.sqlite").execute("CREATE TABLE checkpoints (lap, time)")
    done = dashboard.run(*arguments)
    assert (done.returncode != 0, done.stdout, done.stderr.count("\n")) == (True, "", 1)
    assert cause in done.stderr and "hunter2" not in done.stderr
    assert not Source.objects.exists() and not (tmp_path / "missing.sqlite").exists()
    assert arguments[0] not in ("ingest", "serve") or not (tmp_path / "home").exists()


def test_an_archive_that_cannot_be_used_gets_one_line(postgres, tmp_path):
    (tmp_path / "notes.txt").write_text("These are notes, and no kind of database at all.")
    postgres.execute("CREATE ROLE guest LOGIN PASSWORD 'hunter2'")
    with postgres.database() as url:
        postgres.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC", url.rpartition("/")[2])
        guest = url.replace("postgres@", "guest:hunter2@")
        for wrong, cause in {
            guest: "permission denied for schema public",
            guest.rpartition("/")[0]: "must name a database",
            f"{guest}?sslmod=require": 'invalid connection option "sslmod"',
            f"sqlite:///{tmp_path}/notes.txt": "file is not a database",
        }.items():
            with archives.using(wrong), pytest.raises(CommandError, match=cause) as refusal:
                call_command("history")
            assert "hunter2" not in str(refusal.value) and "\n" not in str(refusal.value)
    postgres.execute("DROP ROLE guest")


def test_a_port_in_use_is_reported(dashboard):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = dashboard.run("serve", "--port", taken.getsockname()[1])
    assert (done.returncode, "Try another --port" in done.stderr) == (1, True)


def test_sources_and_graphs_can_come_from_the_configuration_file(dashboard, app, tmp_path):
    app.start("transfer")
    app.langgraph_json()
    (tmp_path / "timetravel.toml").write_text(
        'langgraph_json = "langgraph.json"\n[sources.bank]\npath = "store.sqlite"\nread_only = true'
    )
    (review,) = wait_for(dashboard.serve().open_reviews)
    status, body = dashboard.api(f"reviews/{review['id']}/decision/", {})
    assert (review["source"], status) == ("bank", 400)
    assert "The source bank is read-only" in body["detail"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("run_timout = 5", "Did you mean run_timeout"),
        ('workers = "2"', "workers must be a positive number"),
        ("[sources.a]\nread_only = 'yes'", "sources.a.read_only must be true or false"),
        ("[sources.a]\ninterrupt_before = 'pay'", "must be a list of names"),
        ("sources = 3", "sources must be a table"),
        ("workers = ", "timetravel.toml: Invalid value"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tmp_path, text, cause):
    (tmp_path / "timetravel.toml").write_text(text)
    with pytest.raises(Invalid, match=cause):
        conf.read_config(tmp_path / "timetravel.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows_reads_like_any_other(tmp_path, encoding):
    (tmp_path / "t.toml").write_bytes('[sources."茶"]\r\npath = "a"\r\n'.encode(encoding))
    assert conf.read_config(tmp_path / "t.toml").sources["茶"].path == "a"


def test_no_command_imports_drf_to_start(tmp_path):
    script = """
import pkgutil, sys, django
django.setup()
from timetravel.management import commands
for found in pkgutil.iter_modules(commands.__path__):
    __import__(f"{commands.__name__}.{found.name}")
    assert "rest_framework.fields" not in sys.modules, found.name
"""
    env = {"DJANGO_SETTINGS_MODULE": "timetravel.settings", "TIMETRAVEL_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=env, cwd=tmp_path, check=True)
