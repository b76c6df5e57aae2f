import datetime as dt

import pytest
from django.db.models import F

from tests.reviews import shapes
from timetravel.accounts.permissions import actor_for
from timetravel.accounts.users import set_roles
from timetravel.audit.events import SHELL
from timetravel.conf import QueueConfig
from timetravel.models import Review


@pytest.fixture
def people(archive):
    """Three reviewers."""
    users = [set_roles(actor=SHELL, name=f"reviewer-{n}", roles=["reviewer"]) for n in (1, 2, 3)]
    return list(map(actor_for, users))


@pytest.fixture
def queue(configure):
    """Sets up the one queue "q", which takes every review unless it is told otherwise."""
    return lambda **settings: configure(queues={"q": QueueConfig(**settings)})


@pytest.fixture
def let_pass():
    return lambda seconds: Review.objects.update(
        queued_at=F("queued_at") - dt.timedelta(seconds=seconds),
        held_until=F("held_until") - dt.timedelta(seconds=seconds),
    )


@pytest.fixture
def ask(reviews):
    """Has an agent propose tool calls, and gives the reviews that this opens."""

    def run(graph, *calls, thread_id="t-1"):
        reviews.load(shapes.SPECS[graph])
        reviews.app.invoke(getattr(shapes, graph), thread_id, shapes.asking(*calls))
        reviews.sync()
        return sorted(reviews.waiting(thread_id), key=lambda review: review.task_path)

    return run
