"""Removing threads from the archive for good."""

from django.db import transaction

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.models import Run, Thread

from .indexing import forget
from .recipes import items_of
from .settling import lock_thread


def delete_rows(thread: Thread) -> None:
    """Hold the thread's lock. Its reviews, decisions and runs go too; its audit entries stay."""
    if thread.runs.filter(live=True, status__in=(*Run.ACTIVE, Run.Status.UNKNOWN)).exists():
        raise Conflict(f"Thread {thread.thread_id!r} has a run that is not finished or settled.")
    forget(thread)
    items_of(thread).delete()
    Thread.objects.filter(pk=thread.pk).delete()


@transaction.atomic
def erase_thread(*, actor: Actor, thread: Thread, reason: str) -> None:
    delete_rows(lock_thread(thread.pk))
    record(Event.THREAD_ERASED, actor=actor, thread=thread, details={"reason": reason})
