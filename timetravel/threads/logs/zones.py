"""Noticing local times that are read in the wrong zone, by how far they miss their threads."""

import datetime as dt
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from django.db.models import QuerySet

from timetravel.accounts.permissions import Permission, visible
from timetravel.archive.erasure import MAX_THREADS_PER_KEY
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.models import Checkpoint, Tag, Thread
from timetravel.models.kinds import experiment_kinds

from .entries import LogEntry
from .storage import key_digests
from .times import OFFSETS

# How near a checkpoint a line counts as beside it, and how many lines it takes to tell. A thread
# that is busy all day has a checkpoint within a minute at any offset, but not within seconds.
_TESTS = ((dt.timedelta(seconds=90), 1), (dt.timedelta(seconds=2), 10))
_MAX_NAMES = 100_000
_LINES_PER_NAME = 20
_MAX_THREADS = 200
_PAGE = 500

Times = list[dt.datetime]
Name = TypeVar("Name", str, int)


class ZoneCheck:
    """Gathers a sample of the lines that name no zone, to compare with their threads' steps."""

    def __init__(self, actor: Actor, source_name: str = "") -> None:
        threads = Thread.objects.exclude(source__kind__in=experiment_kinds())
        threads = threads.filter(source__name=source_name) if source_name else threads
        self._threads = visible(actor, threads, "source", Permission.PUSH)
        self._by_thread: dict[str, Times] = defaultdict(list)
        self._by_checkpoint: dict[str, Times] = defaultdict(list)
        self._by_key: dict[int, Times] = defaultdict(list)
        self.unzoned = 0  # how many lines named no zone
        self.compared = 0  # how many of them `missed_by` could compare with a thread

    def note(self, entry: LogEntry) -> None:
        if entry.shown_time is None:
            return
        self.unzoned += 1
        if entry.thread_id:
            _sample(self._by_thread, Thread.digest_of(entry.thread_id), entry.time)
        elif entry.checkpoint_id:
            _sample(self._by_checkpoint, entry.checkpoint_id, entry.time)
        else:
            for digest in key_digests(entry.fields):
                _sample(self._by_key, digest, entry.time)

    def missed_by(self) -> dt.timedelta | None:
        """The zone's offset by which the lines are later than their threads, if there is one."""
        pairs = [pair for pair in islice(self._pairs(), _MAX_THREADS) if pair[1]]
        self.compared = sum(len(lines) for lines, _ in pairs)
        for within, least in _TESTS:
            beside = {
                offset: sum(_beside(lines, steps, offset, within) for lines, steps in pairs)
                for offset in sorted(OFFSETS, key=abs)
            }
            best = max(beside, key=beside.__getitem__)
            as_read = beside[dt.timedelta()]
            if beside[best] >= max(least, self.compared / 3) and beside[best] > 2 * as_read:
                return best
        return None

    def refuse_if_missed(self) -> None:
        """Raise `Invalid` if lines that were assumed to be in UTC miss their threads."""
        if offset := self.missed_by():
            zone = dt.timezone(offset)  # as in UTC-08:00, which a command takes for no option
            raise Invalid(
                f"The times name no zone. Read as UTC, the lines are {describe_miss(offset)}, so "
                f"they seem to be in {zone}. Nothing was stored. Set the time zone to its "
                f"name, to {zone}, or to UTC if they really are.",
                field="timezone",
            )

    def _pairs(self) -> Iterator[tuple[Times, Times]]:
        """The times of some lines, and those of the checkpoints that they should be beside."""
        checkpoints = Checkpoint.objects.filter(thread__in=self._threads)
        tags = Tag.objects.filter(kind=Tag.Kind.KEY, thread__in=self._threads)
        for rows, column, thread, sample in (
            (self._threads, "digest", "pk", self._by_thread),
            (checkpoints, "checkpoint_id", "thread", self._by_checkpoint),
            (tags, "digest", "thread", self._by_key),
        ):
            names = iter(sample)
            while page := list(islice(names, _PAGE)):
                owners = defaultdict(list)
                for name, key in rows.filter(**{f"{column}__in": page}).values_list(column, thread):
                    owners[name].append(key)
                for name, keys in owners.items():
                    if len(keys) <= MAX_THREADS_PER_KEY:
                        yield sample[name], _times(Checkpoint.objects.filter(thread__in=keys))


def describe_miss(offset: dt.timedelta) -> str:
    hours, minutes = divmod(abs(offset) // dt.timedelta(minutes=1), 60)
    amount = f"{hours} h {minutes} min" if minutes else f"{hours} h"
    return f"{amount} {'after' if offset > dt.timedelta() else 'before'} their threads' steps"


def _sample(sample: dict[Name, Times], name: Name, time: dt.datetime) -> None:
    if (name in sample or len(sample) < _MAX_NAMES) and len(sample[name]) < _LINES_PER_NAME:
        sample[name].append(time)


def _times(checkpoints: QuerySet[Checkpoint]) -> Times:
    return sorted(filter(None, checkpoints.values_list("time", flat=True)))


def _beside(lines: Times, steps: Times, offset: dt.timedelta, within: dt.timedelta) -> int:
    """How many of the lines, moved back by the offset, are this near a checkpoint."""
    count = 0
    for time in lines:
        place = bisect_left(steps, time - offset - within)
        if place < len(steps) and steps[place] <= time - offset + within:
            count += 1
    return count
