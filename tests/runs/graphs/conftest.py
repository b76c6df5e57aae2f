from decimal import Decimal

import pytest
from django.test import Client

from tests.experiments.support import ENGINEER, Experiments
from tests.runs.graphs import graphs
from tests.support.apps import REPOSITORY
from tests.support.dashboards import Dashboard
from timetravel.accounts.tokens import create_token
from timetravel.audit.events import SHELL
from timetravel.experiments.queries import blocked_calls_of
from timetravel.models import Thread
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.graphs.setup import Answer, Kind, set_up_graph


def held(experiment):
    return sorted((hold.name, hold.reason) for hold in blocked_calls_of(experiment))


def api(role="engineer", **scope):
    token = create_token(actor=SHELL, name=role, role=role, **scope)
    return Client(headers={"Authorization": f"Bearer {token}"})


def ci_in(folder):
    """The command line, in a folder with no archive."""
    shell = Dashboard("", folder)
    shell.env["PYTHONPATH"] = str(REPOSITORY)
    return shell


class Unset(Experiments):
    """Experiments on a graph that has not been set up."""

    classifies = False

    def change_to(self, attribute):
        """Loads another graph under this one's name, as after a change to its code."""
        self.host.close()  # a child keeps what it has loaded, by name
        self.callback(self.host.close)
        self.load(spec_from_target(f"{self.name}=tests.runs.graphs.graphs:{attribute}", REPOSITORY))

    def record(self, name, value=None, **options):
        graph = getattr(graphs, name)
        graph = graph() if callable(graph) else graph
        self.app.invoke(graph, "t-1", value or {"amount": Decimal(50)}, **options)
        return self.take(name)

    def take(self, name):
        """Loads the graph, syncs its thread, and forgets the effects that the application had."""
        self.name = f"new_{name}"  # the child is shared, and other tests have graphs too
        self.load(spec_from_target(f"{self.name}=tests.runs.graphs.graphs:{name}", REPOSITORY))
        self.sync()
        Thread.objects.filter(thread_id="t-1").update(graph=self.name)
        (self.app.folder / "ledger").unlink(missing_ok=True)
        return self.thread()

    def say(self, nodes=None, *, defaults=(), actor=ENGINEER):
        answers = [Answer(Kind.NODE, path, value) for path, value in (nodes or {}).items()]
        answers += [Answer(Kind.CONTEXT, name, "default") for name in defaults]
        return set_up_graph(actor=actor, graph=self.name, answers=answers)

    def classify(self, experiment, value):
        return self.go_on(
            experiment, classes={hold.key: value for hold in blocked_calls_of(experiment)}
        )


@pytest.fixture
def experiments(archive, app, host):
    with Unset(app, host) as found:
        yield found
