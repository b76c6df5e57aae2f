"""Running an experiment for the commands `fork` and `replay`: in this process, or on a server."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from django.db import transaction
from django.utils import timezone

from timetravel.audit.events import SHELL
from timetravel.errors import Invalid
from timetravel.experiments.actions import delete_experiment, start_experiment
from timetravel.models import Graph, Run
from timetravel.models.experiments import Experiment
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec
from timetravel.runs import queue
from timetravel.runs.graphs import registry
from timetravel.runs.kinds import perform
from timetravel.runs.process import GraphFailed, RunnerProcess

# An idle server looks at the queue four times a second.
SERVER_WAIT = 10.0


def run_here(
    specs: Sequence[GraphSpec], asked: dict[str, Any], started: Callable[[], None]
) -> Experiment:
    """Run an experiment with these graphs. It is taken as it is queued, so no server gets it."""
    with closing(RunnerProcess(storeless=True)) as host:
        loaded = [(spec, _describe(host, spec)) for spec in specs]
        with transaction.atomic(), _published(loaded):
            experiment = start_experiment(actor=SHELL, **asked)
            taken = Run.objects.filter(pk=experiment.run_id or 0)
            taken.update(status=Run.Status.RUNNING, lease=uuid.uuid4().hex)
            queue.renew(run := taken.get())
        started()
        perform(
            run, next(spec for spec in specs if spec.name == run.graph), host, threading.Event()
        )
    return Experiment.objects.get(pk=experiment.pk)


def _describe(host: RunnerProcess, spec: GraphSpec) -> GraphInfo:
    try:
        return registry.describe(host, spec)
    except GraphFailed as error:
        raise Invalid(f"The graph {spec.name!r} did not load: {error}") from None


@contextmanager
def _published(loaded: list[tuple[GraphSpec, GraphInfo]]) -> Iterator[None]:
    """Register these graphs for a block, inside a transaction so that no server sees them."""
    before = list(Graph.objects.all())
    registry.announce([spec for spec, _ in loaded])
    for spec, info in loaded:
        registry.publish(spec, info)
    yield
    Graph.objects.exclude(pk__in=[graph.pk for graph in before]).delete()
    for graph in before:
        graph.save()


def run_on_server(asked: dict[str, Any], started: Callable[[], None]) -> Experiment:
    """Queue an experiment and wait for it. If no server takes it, it is deleted."""
    if not Graph.objects.exclude(state=Graph.State.ABSENT).exists():
        raise Invalid("No graph is known. Add --graphs langgraph.json, or --graph module:attr.")
    key = start_experiment(actor=SHELL, **asked).pk
    started()
    busy = Run.objects.filter(kind__in=Run.EXPERIMENT_KINDS, status=Run.Status.RUNNING)
    heard = time.monotonic()
    while (experiment := Experiment.objects.filter(pk=key).first()) and experiment.active:
        if busy.filter(lease_until__gt=timezone.now()).exists():
            heard = time.monotonic()
        elif time.monotonic() - heard > SERVER_WAIT:
            delete_experiment(actor=SHELL, experiment=experiment)
            raise Invalid(
                "No server took the experiment. Start timetravel serve, or add --graphs "
                "langgraph.json to run it here."
            )
        time.sleep(0.1)
    if experiment is None:
        raise Invalid("The experiment was deleted while it ran.")
    return experiment
