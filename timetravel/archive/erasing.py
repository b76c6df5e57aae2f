"""Removing threads from the archive for good."""

from django.db import transaction

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.models import LogLine, Passage, Run, Thread

from . import fulltext
from .indexing import forget
from .recipes import items_of
from .settling import lock_thread


def require_settled(thread: Thread) -> None:
    if thread.runs.filter(live=True, status__in=Run.UNSETTLED).exists():
        raise Conflict(f"Thread {thread.thread_id!r} has a run that is not finished or settled.")


def delete_rows(thread: Thread) -> None:
    """Hold the thread's lock. Its reviews, decisions and runs go too; its audit entries stay."""
    require_settled(thread)
    forget(thread)
    items_of(thread).delete()
    Thread.objects.filter(pk=thread.pk).delete()


@transaction.atomic
def erase_thread(*, actor: Actor, thread: Thread, reason: str) -> None:
    """The log lines that name it go too, unless another source has a thread of the same ID."""
    delete_rows(lock_thread(thread.pk))
    if not Thread.objects.filter(digest=thread.digest).exists():
        lines = LogLine.objects.filter(thread_digest=thread.digest)
        fulltext.remove(Passage.objects.filter(line__in=lines))
        lines.delete()
    record(Event.THREAD_ERASED, actor=actor, thread=thread, details={"reason": reason})
