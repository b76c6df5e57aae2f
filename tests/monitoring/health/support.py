import copy
import time

from django.test import Client
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from timetravel.accounts.tokens import create_token
from timetravel.archive.rollups import Entries
from timetravel.audit.events import SHELL
from timetravel.formats.measures import Tally
from timetravel.models import Source
from timetravel.models.monitoring import Survey
from timetravel.monitoring.health.figures import figures_for
from timetravel.monitoring.health.thresholds import check_thresholds
from timetravel.monitoring.tasks import take_stock


def stock():
    Survey.objects.update(due_at=timezone.now())
    take_stock()


def figures(**which):
    return figures_for(SHELL, **which)


def checked(name, **which):
    return next(found for found in check_thresholds(figures(**which)) if found.name == name)


def counts(*measures):
    found = figures()
    return tuple(found.tally(measure).count for measure in measures)


def source(name="app"):
    return Source.objects.get_or_create(name=name, kind=Source.Kind.PUSH)[0]


def enter(measure, count=1, seconds=0.002, label="", name="app", ago=0):
    one, entries = Tally(), Entries(source(name).pk)
    one.time(seconds)
    one.bins[min(one.bins)] = count
    entries.at(time.time() - ago, measure, label).add(Tally(count, seconds * count, one.bins))
    entries.save()


def on(saver, graph):
    graph = copy.copy(graph)
    graph.checkpointer = saver
    return graph


def program(role="viewer", **scope):
    token = create_token(actor=SHELL, name=f"{role}-{time.monotonic_ns()}", role=role, **scope)
    return Client(headers={"Authorization": f"Bearer {token}"})


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").content.decode())
    return {
        (name.removeprefix("timetravel_"), *(v for _, v in sorted(labels.items()))): value
        for family in families
        for name, labels, value, *_ in family.samples
    }
