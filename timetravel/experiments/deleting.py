"""Deleting experiments. A run that is under way is killed when it finds its row gone."""

from contextlib import suppress

from django.db import transaction
from django.db.models import Q

from timetravel.access.permissions import Permission, require
from timetravel.archive.erasing import delete_rows, family_of, require_erasable
from timetravel.archive.settling import lock_thread, lock_threads
from timetravel.audit.actors import Actor
from timetravel.audit.chain import EXPERIMENT_THREADS
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.models import Run, Thread
from timetravel.models.experiments import Experiment

from .starting import audit


@transaction.atomic
def delete_experiment(*, actor: Actor, experiment: Experiment) -> int:
    """The experiments that were forked from it go too. Returns how many were deleted in all.

    Cases that were saved from them stay, and with them the steps that they start from.
    """
    require(actor, Permission.EXPERIMENT, experiment.thread.source)
    real = lock_thread(experiment.real_thread.pk)
    listed = Thread.objects.filter(pk=experiment.thread_id, experiment__deleted=False)
    if not (threads := lock_threads(listed)):
        raise Conflict("This experiment has already been deleted.")
    family = family_of(threads[0], lock=True)
    require_erasable(family)
    going = Experiment.objects.filter(thread__in=family, deleted=False)
    count = going.update(deleted=True, batch="", idempotency_key="")
    Run.objects.filter(thread__in=family, status__in=Run.ACTIVE).delete()
    drop_unneeded(real)
    details = {"forks": count - 1, EXPERIMENT_THREADS: [member.pk for member in family]}
    audit(Event.EXPERIMENT_DELETED, actor, experiment, details)
    return count


def drop_unneeded(real: Thread) -> None:
    """Remove the deleted experiments from which no case and no fork starts. Hold its lock."""
    deleted = Experiment.objects.filter(Q(root=real) | Q(origin=real), deleted=True)
    # A fork is younger than its origin, so it has gone by the time that its origin is looked at.
    for key in list(deleted.order_by("-pk").values_list("thread", flat=True)):
        thread = lock_thread(key)
        if not (thread.cases.exists() or thread.experiments.exists()):
            with suppress(Conflict):  # a legal hold keeps it
                delete_rows(thread)
