"""Periodic work: index again the threads and logs that were masked by other rules.

Only the server does this, since a command may have rules that the server has not yet taken up.
"""

from django.db import transaction

from timetravel.archive.mask_versions import outdated_stamps
from timetravel.archive.status import derive_whole, lock_threads
from timetravel.models import Thread

from .logs.storage import index_lines_again


def mask_threads_again(limit: int = 2000) -> None:
    stamps = outdated_stamps().exclude(thread=None)
    for key in list(stamps.order_by("-thread_id").values_list("thread", flat=True)[:limit]):
        with transaction.atomic():
            for thread in lock_threads(Thread.objects.filter(pk=key)):
                if stamps.filter(thread=thread).exists():
                    derive_whole(thread)


def mask_logs_again() -> None:
    if outdated_stamps().filter(thread=None).exists():
        index_lines_again()


TASKS = [(10, mask_threads_again), (30, mask_logs_again)]
