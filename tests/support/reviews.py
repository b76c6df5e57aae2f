"""Deciding reviews in the test's own process, with a real runner process for the graphs."""

import threading
from contextlib import ExitStack
from pathlib import Path
from weakref import WeakKeyDictionary

import pytest
from django.contrib.auth import get_user_model
from django.db import connection
from django.test import Client

from tests.support import bank
from tests.support.apps import REPOSITORY
from tests.support.dashboards import wait_for
from timetravel.accounts.users import set_roles
from timetravel.archive.status import refresh_all_statuses, unfinished_threads
from timetravel.audit.events import SHELL, Actor
from timetravel.models import Graph, Review, Run, SetupAnswer, Thread
from timetravel.reviews.actions import decide
from timetravel.reviews.validation import Proposal
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs import queue
from timetravel.runs.graphs import registry
from timetravel.runs.kinds import perform
from timetravel.runs.process import RunnerProcess
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

REVIEWER = Actor("user:1", "reviewer-1", frozenset({"reviewer"}))
SPECS = {
    name: spec_from_target(f"tests.support.bank:{name}", Path(REPOSITORY)) for name in bank.GRAPHS
}
# By child, so that a new child still loads the bank's graphs before a test's clock starts.
_described = WeakKeyDictionary()


@pytest.fixture(scope="session")
def host():
    """One runner for all the tests."""
    shared = RunnerProcess()
    yield shared
    shared.close()


@pytest.fixture
def reviews(archive, app, host):
    with Reviews(app, host) as found:
        yield found


def signed_in(*roles):
    name = "-".join(roles) or "nobody"
    set_roles(actor=SHELL, name=name, roles=roles)
    client = Client()
    client.force_login(get_user_model().objects.get(username=name))
    return client


def classify_as_safe(*names):
    """As an engineer who says of each node that it may run. A guard in the settings still wins."""
    answers = [
        SetupAnswer(graph=graph.name, kind="node", name=path, answer="safe", actor_name="engineer")
        for graph in Graph.objects.filter(name__in=names)
        for path, node in graph.info.get("nodes", {}).items()
        if node["marked"] == "unclassified"
    ]
    SetupAnswer.objects.bulk_create(answers, ignore_conflicts=True)


class Reviews(ExitStack):
    """An application attached as the source "bank": pause its graphs, decide, and run the queue."""

    classifies = True  # whether the graphs that it loads come with their nodes classified
    preloaded = tuple(SPECS.values())

    def __init__(self, app, host):
        super().__init__()
        self.app, self.host, self.stopping = app, host, threading.Event()
        self.source = attach(actor=SHELL, address=app.address, name="bank")
        self.load(*self.preloaded)

    def load(self, *specs):
        self.specs = {spec.name: spec for spec in specs}
        registry.announce(specs)
        for spec in specs:
            registry.publish(spec, self._describe(spec))
        if self.classifies:
            classify_as_safe(*self.specs)
        refresh_all_statuses(unfinished_threads())

    def _describe(self, spec):
        if spec is not SPECS.get(spec.name):
            _described.get(self.host.child(), {}).pop(spec.name, None)
            return self.host.describe(spec)
        known = _described.setdefault(self.host.child(), {})
        if spec.name not in known:
            known[spec.name] = self.host.describe(spec)
        return known[spec.name]

    def sync(self):
        sync_source(self.source)

    def pause(self, graph, thread_id="t-1", **values):
        """Runs the application until it pauses, and gives the first review that this opens."""
        self.app.start(graph, thread_id, **values)
        self.sync()
        return self.waiting(thread_id)[0]

    def waiting(self, thread_id="t-1"):
        found = Review.objects.filter(thread__thread_id=thread_id, status__in=Review.WAITING)
        return list(found.order_by("node"))

    def thread(self, thread_id="t-1"):
        return Thread.objects.get(thread_id=thread_id)

    def decide(self, review, *, confirm_repeat=False, reason="", **proposal):
        return decide(
            actor=REVIEWER,
            review=review,
            proposal=Proposal(**proposal),
            confirm_repeat=confirm_repeat,
            reason=reason,
        )

    def drain(self):
        while run := queue.take_next_run(self.specs):
            perform(run, self.specs[run.graph], self.host, self.stopping)

    def carry_out(self, review, **proposal):
        run = self.decide(review, **proposal)
        self.drain()
        review.refresh_from_db()
        return Run.objects.get(pk=run.pk)

    def drain_in_background(self):
        """Returns a function that waits until the queue is empty."""

        def work():
            try:
                self.drain()
            finally:
                connection.close()

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        self.callback(worker.join, 60)
        self.callback((self.app.folder / "hang").unlink, missing_ok=True)
        return lambda: wait_for(lambda: not worker.is_alive())
