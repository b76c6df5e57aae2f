"""A live thread in an application's own store, and an operator who acts on it."""

import copy
from contextlib import suppress
from decimal import Decimal

import pytest

from tests.runs.live_actions import graphs
from tests.support import bank
from tests.support.apps import REPOSITORY
from tests.support.reviews import SPECS
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import Actor
from timetravel.models import Run
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.live_actions.actions import operate
from timetravel.runs.live_actions.definitions import ActionRequest

OPERATOR = Actor("user:2", "operator-1", frozenset({"operator"}))
TRANSFER = {"amount": Decimal("250.00"), "risk_score": 0.1}


class Live:
    def __init__(self, reviews, saver):
        self.reviews, self.app, self.saver = reviews, reviews.app, saver

    def use(self, name):
        ours = hasattr(graphs, name)
        self.graph = copy.copy(getattr(graphs if ours else bank, name))
        self.graph.checkpointer = self.saver
        target = f"tests.runs.live_actions.graphs:{name}"
        self.reviews.load(spec_from_target(target, REPOSITORY) if ours else SPECS[name])

    def start(self, name, value=TRANSFER, *, fail=False, thread_id="t-1", **options):
        """The application runs the graph. With `fail`, the bank is down until it has."""
        self.use(name)
        return self.invoke(value, fail=fail, thread_id=thread_id, **options)

    def invoke(self, value, *, fail=False, thread_id="t-1", **options):
        if fail:
            (self.app.folder / "fail").touch()
        with suppress(*[ConnectionError] * fail):
            config = self.app.config(thread_id, order_id="ORD-7")
            self.graph.invoke(value, config, durability="sync", **options)
        (self.app.folder / "fail").unlink(missing_ok=True)
        self.reviews.sync()
        return self.reviews.thread(thread_id)

    @property
    def thread(self):
        return self.reviews.thread()

    @property
    def state(self):
        """As the application itself reads it."""
        return self.graph.get_state(self.app.config("t-1"))

    @property
    def ran(self):
        file = self.app.folder / "ran"
        return file.read_text().split() if file.exists() else []

    def before(self, node):
        """The first checkpoint at which the node was next."""
        steps = self.thread.checkpoint_set.order_by("checkpoint_id")
        return next(step.checkpoint_id for step in steps if node in step.summary.get("next", ()))

    def stored(self):
        """Each checkpoint as its saver reads it."""
        saved = self.saver.list({"configurable": {"thread_id": "t-1"}})
        return {s.checkpoint["id"]: (s.checkpoint, s.metadata, s.parent_config) for s in saved}

    def archived(self):
        thread = self.thread
        return ArchivedHistory(thread).state(thread.head).values

    def ask(self, action, checkpoint_id=None, *, edits=None, experiment=None, **options):
        intent = ActionRequest(action, checkpoint_id, edits=edits or {}, experiment=experiment)
        options = {"actor": OPERATOR, "reason": "the bank is back"} | options
        return operate(thread=self.thread, intent=intent, **options)

    def finish(self, run):
        self.reviews.drain()
        return Run.objects.get(pk=run.pk)

    def do(self, *arguments, expect="succeeded", **options):
        run = self.finish(self.ask(*arguments, **options))
        assert run.status == expect, run.error + run.traceback
        return run


@pytest.fixture
def live(reviews):
    return Live(reviews, reviews.app.saver)
