"""Running experiments in the test's own process, with a real child behind the executor."""

from dataclasses import fields
from decimal import Decimal
from pathlib import Path

from tests.experiments import agents, graphs
from tests.support.apps import REPOSITORY
from tests.support.reviews import Reviews
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import Actor
from timetravel.experiments.actions import continue_experiment, start_experiment
from timetravel.experiments.queries import blocked_calls_of, questions_of
from timetravel.formats.values import plain
from timetravel.models import Thread
from timetravel.models.experiments import Experiment
from timetravel.runner.protocol.forks import BlockedCallChoice, Fork
from timetravel.runner.protocol.specs import spec_from_target

ENGINEER = Actor("user:2", "engineer-1", frozenset({"engineer"}))


def module_of(name):
    return graphs if hasattr(graphs, name) else agents


def spec(name):
    return spec_from_target(f"forked_{name}={module_of(name).__name__}:{name}", Path(REPOSITORY))


def values(experiment):
    thread = Thread.objects.get(pk=experiment.thread_id)
    return plain(ArchivedHistory(thread).state(thread.head).values)


def before(thread, node, nth=-1):
    """A checkpoint from which this node is next."""
    stored = thread.checkpoint_set.order_by("checkpoint_id")
    return [point for point in stored if node in point.summary.get("next", [])][nth]


class Experiments(Reviews):
    stored = None

    def load(self, *specs):
        super().load(*(found for found in specs if not found.target.startswith("tests.support")))

    def store_bytes(self):
        if self.app.is_postgres:
            return self.app.rows()
        return [Path(self.app.address + end).read_bytes() for end in ("", "-wal")]

    def record(self, name, *inputs, also=(), **given):
        """Runs the application, and forgets the effects that it had."""
        self.load(*map(spec, (name, *also)))
        for value in inputs or [{"amount": Decimal("50")} | given]:
            self.app.invoke(getattr(module_of(name), name), "t-1", value)
        self.sync()
        Thread.objects.filter(thread_id="t-1").update(graph=f"forked_{name}")
        (self.app.folder / "ledger").unlink(missing_ok=True)
        self.stored = self.store_bytes()
        return self.thread()

    def start(self, node, *, thread=None, nth=-1, name="what if", **options):
        thread = Thread.objects.get(pk=(thread or self.thread()).pk)
        parts = {f.name: options.pop(f.name) for f in fields(Fork) if f.name in options}
        point = before(thread, node, nth) if node else ArchivedHistory(thread).find(None, None)
        return start_experiment(
            actor=ENGINEER,
            thread=thread,
            checkpoint_id=point.checkpoint_id,
            ns=point.ns,
            name=name,
            fork=Fork(**parts),
            **options,
        )

    def fork(self, node, **options):
        return self.finish(self.start(node, **options))

    def finish(self, experiment):
        self.drain()
        return Experiment.objects.get(pk=experiment.pk)

    def go_on(self, experiment, **options):
        continue_experiment(actor=ENGINEER, experiment=experiment, **options)
        return self.finish(experiment)

    def answer(self, experiment, answer):
        return self.go_on(experiment, answers=dict.fromkeys(questions_of(experiment), answer))

    def choose(self, experiment, action, value=None, only=slice(None)):
        choices = {
            call.key: BlockedCallChoice(action, value)
            for call in blocked_calls_of(experiment)[only]
        }
        return self.go_on(experiment, choices=choices)
