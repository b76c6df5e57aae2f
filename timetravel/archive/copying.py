"""Copying a thread, row for row, to a new ID in the same source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from django.db import transaction

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.formats.rows import Row
from timetravel.models import Source, Thread

from .recipes import Rebuilder
from .settling import lock_threads
from .writer import Overtaken, write_rows

# Each rebuilt checkpoint holds a whole state.
_PAGE = 20


@transaction.atomic
def copy_thread(*, actor: Actor, source: Source, thread_id: str, target_id: str) -> None:
    """A target that exists is refused: mixing two histories would move its live head."""
    found = lock_threads(source.threads.filter(digest=Thread.digest_of(thread_id)))
    if not found:
        return
    expected = {target_id: 0}
    try:
        for page in _pages(found[0]):
            copies = [replace(row, thread_id=target_id) for row in page]
            expected |= write_rows(source, copies, whole=(), expected=expected).generations
    except Overtaken:
        raise Conflict(f"Thread {target_id!r} exists already. Copy to a new ID.") from None
    write_rows(source, [], whole=[target_id])
    copy = source.threads.get(digest=Thread.digest_of(target_id))
    record(Event.THREAD_COPIED, actor=actor, thread=copy, details={"from_thread": found[0].pk})


def _pages(thread: Thread) -> Iterator[Sequence[Row]]:
    rebuilder = Rebuilder(thread)
    yield rebuilder.writes(list(thread.write_set.all()))
    stored = list(thread.checkpoint_set.order_by("checkpoint_id"))
    for start in range(0, len(stored), _PAGE):
        yield list(map(rebuilder.checkpoint, stored[start : start + _PAGE]))
