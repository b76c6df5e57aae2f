"""Deleting experiments. A run that is under way is killed when it finds its row gone."""

from django.db import transaction

from timetravel.access.permissions import Permission, require
from timetravel.archive.erasing import delete_rows, family_of
from timetravel.archive.settling import lock_thread, lock_threads
from timetravel.audit.actors import Actor
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.models import Thread
from timetravel.models.experiments import Experiment

from .starting import audit


@transaction.atomic
def delete_experiment(*, actor: Actor, experiment: Experiment) -> int:
    """The experiments that were forked from it go too. Returns how many were deleted in all."""
    require(actor, Permission.EXPERIMENT, experiment.thread.source)
    lock_thread(experiment.real_thread.pk)
    if not (threads := lock_threads(Thread.objects.filter(pk=experiment.thread_id))):
        raise Conflict("This experiment has already been deleted.")
    forks = len(family_of(threads[0])) - 1
    delete_rows(threads[0])
    audit(Event.EXPERIMENT_DELETED, actor, experiment, {"forks": forks})
    return forks + 1
