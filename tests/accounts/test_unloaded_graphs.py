"""A graph that has not loaded, for whatever reason, breaks no page, API route or command."""

import io
import threading
from contextlib import ExitStack, suppress

import pytest
from django.core.management import CommandError, call_command

from tests.accounts.callers import Caller
from tests.accounts.sides import Side
from tests.accounts.test_routes import requests
from tests.support.apps import Application
from tests.support.archives import sqlite_archive
from timetravel.models import Graph, Thread

pytestmark = pytest.mark.slow

OTHERS = ("loading", "waiting", "absent", "unknown")


@pytest.fixture(scope="module")
def side(sqlite_template, tmp_path_factory, host):
    with ExitStack() as stack:
        stack.enter_context(sqlite_archive(sqlite_template, tmp_path_factory.mktemp("archive")))
        folder = tmp_path_factory.mktemp("alpha")
        app = stack.enter_context(Application(str(folder / "store.sqlite"), folder))
        made = Side("alpha", "Annika", app, host, threading.Event())
        # So that threads still have a graph when nothing is known of its nodes.
        for thread in Thread.objects.filter(graph=""):
            run = thread.runs.exclude(graph="").first()
            Thread.objects.filter(pk=thread.pk).update(
                graph=run.graph if run else Graph.objects.first().name
            )
        yield made


@pytest.fixture(
    scope="module",
    params=["broken", *(pytest.param(state, marks=pytest.mark.slow) for state in OTHERS)],
)
def unloaded(request, side):
    if request.param == "unknown":
        Graph.objects.all().delete()
    Graph.objects.update(state=request.param, info={}, error="KeyError: 'API_KEY'")
    return side


def test_no_route_fails(unloaded):
    admin, broken = Caller.holding("admin"), []
    for _, method, path, data in requests(unloaded):
        if "sign-out" in path:
            continue
        try:
            status = admin.call(method, path, data).status
        except Exception as error:
            status = repr(error)
        if not isinstance(status, int) or status >= 500:
            broken.append((method, path, status))
    assert broken == []


def test_no_command_fails_without_a_plain_message(unloaded):
    thread = Thread.objects.filter(source=unloaded.source).order_by("pk").first().thread_id
    commands = [["history", thread], ["doctor"], ["suite", "list"], ["audit", "verify"]]
    for command in commands:
        output = io.StringIO()
        with suppress(SystemExit):
            try:
                call_command(*command, stdout=output, stderr=output)
            except CommandError as error:
                output.write(str(error))
        assert output.getvalue() and "usage:" not in output.getvalue(), command
