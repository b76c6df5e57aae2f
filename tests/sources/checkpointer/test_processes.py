import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.apps import REPOSITORY
from tests.support.archives import on_both_archives
from timetravel.models import Thread

pytestmark = pytest.mark.slow

RUN = """
import timetravel
from tests.support.bank import plain
def run(saver, thread_id):
    graph = plain.copy({"checkpointer": saver})
    return graph.invoke({}, {"configurable": {"thread_id": thread_id}})["log"]
"""
PROJECT = """
SECRET_KEY = "test"
USE_TZ = True
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", *{apps}]
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.sqlite3"}}}}
"""


def script(folder, code, **variables):
    ours = ("DJANGO_SETTINGS_MODULE", "TIMETRAVEL_HOME")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    env |= {"PYTHONPATH": str(REPOSITORY), **variables}
    command = [sys.executable, "-c", RUN + code]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=90)


def threads_in(path):
    with closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT thread_id, standing FROM timetravel_thread"))


def test_a_plain_script_gets_an_archive_keeps_its_logging_and_can_fork(tmp_path):
    code = """
import logging, os, signal
logging.basicConfig(level=logging.INFO, format="mine %(message)s")
before = dict(os.environ), list(logging.root.handlers), logging.root.level
saver = timetravel.Checkpointer()
assert before == (dict(os.environ), logging.root.handlers, logging.root.level)
run(saver, "before")
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(run(saver, "child") != ["first", "second", "third"])
run(saver, "parent")
assert os.waitpid(child, 0)[1] == 0
logging.info("line")
"""
    done = script(tmp_path, code, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (done.returncode, done.stderr) == (0, "mine line\n")
    found = threads_in(tmp_path / ".timetravel" / "timetravel.sqlite3")
    assert found == dict.fromkeys(["before", "child", "parent"], "done")


def test_inside_a_django_project_it_uses_that_database_once_it_is_migrated(tmp_path):
    (tmp_path / "shop.py").write_text(PROJECT.format(apps=["timetravel"]))
    code = """
from django.core.management import call_command
saver = timetravel.Checkpointer()
try:
    run(saver, "early")
except Exception as error:
    print(error)
call_command("migrate", verbosity=0, skip_checks=True)
run(saver, "order")
"""
    done = script(tmp_path, code, DJANGO_SETTINGS_MODULE="shop")
    assert "Run your project's migrate" in done.stdout, done.stderr
    assert threads_in(tmp_path / "shop.sqlite3") == {"order": "done"}
    assert not (tmp_path / ".timetravel").exists()


def test_a_django_project_without_the_app_is_told_so(tmp_path):
    (tmp_path / "shop.py").write_text(PROJECT.format(apps=[]))
    done = script(tmp_path, "timetravel.Checkpointer()", DJANGO_SETTINGS_MODULE="shop")
    assert 'does not have "timetravel" in INSTALLED_APPS' in done.stderr.splitlines()[-1]


def serve(dashboard):
    graphs = {"nested": "tests.support.bank:nested"}
    path = dashboard.folder / "langgraph.json"
    path.write_text(json.dumps({"dependencies": [str(REPOSITORY)], "graphs": graphs}))
    dashboard.serve("--graphs", path)


@on_both_archives
def test_the_dashboard_edits_and_resumes_its_thread_once(dashboard, bind, config, transfer):
    bind("nested").invoke(transfer, config())
    serve(dashboard)
    (review,) = dashboard.open_reviews()
    path, decision = f"reviews/{review['id']}/decision/", {"answer": True, "edits": {"amount": "9"}}
    status, reply = dashboard.api(path, decision)
    assert status == 202, reply
    run = dashboard.outcome(reply["run"]["id"])
    assert (run["status"], run["error"], [*run["result"]]) == ("succeeded", None, ["code"])
    assert dashboard.api(path, decision)[0] == 409
    assert (dashboard.folder / "ledger").read_text() == "Decimal('9')\n"
    assert bind("nested").get_state(config()).values["log"][-1] == "closed"
    assert (Thread.objects.get().standing, dashboard.open_reviews()) == ("done", [])


def test_a_graph_process_that_reaches_a_copy_of_the_archive_resumes_nothing(
    dashboard, archive, bind, config, transfer
):
    bind("nested").invoke(transfer, config())
    copy = dashboard.folder / "copy.sqlite3"
    with closing(sqlite3.connect(archive.removeprefix("sqlite:///"))) as database:
        database.execute("VACUUM INTO ?", [str(copy)])
    settings = PROJECT.format(apps=["timetravel"]).replace("shop.sqlite3", str(copy))
    (dashboard.folder / "shop.py").write_text(settings)
    dashboard.env |= {"DJANGO_SETTINGS_MODULE": "shop", "PYTHONPATH": str(dashboard.folder)}
    serve(dashboard)
    (review,) = dashboard.open_reviews()
    reply = dashboard.api(f"reviews/{review['id']}/decision/", {"answer": True})[1]
    run = dashboard.outcome(reply["run"]["id"])
    assert (run["status"], "another archive" in run["error"]) == ("refused", True), run
    assert not (dashboard.folder / "ledger").exists()
