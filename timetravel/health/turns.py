"""One process counts at a time, and a count commits with the cursor that covers it."""

import datetime as dt
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import transaction
from django.utils import timezone

from timetravel.models.health import Survey

WORK_SECONDS = 2
# After so long without a turn, nobody can say what a figure did meanwhile.
SILENCE = dt.timedelta(minutes=10)
_LEASE = dt.timedelta(minutes=2)
_LEAST_REST, _LONGEST_REST, _REST_FACTOR = 8, 120, 9


class Superseded(Exception):
    """The turn took so long that another process has begun the next."""


class Turn:
    def __init__(self, survey: Survey) -> None:
        self.cursors, self.behind = survey.cursors, False
        self.unbroken = bool(survey.ended_at and timezone.now() - survey.ended_at < SILENCE)
        self._ours = Survey.objects.filter(pk=survey.pk, turn=survey.turn + 1)
        self._began = time.monotonic()

    @classmethod
    def take(cls) -> "Turn | None":
        survey, now = Survey.objects.get_or_create(pk=1)[0], timezone.now()
        due = Survey.objects.filter(pk=1, turn=survey.turn, due_at__lte=now)
        if survey.due_at > now or not due.update(turn=survey.turn + 1, due_at=now + _LEASE):
            return None
        survey.refresh_from_db(fields=["cursors"])
        return cls(survey)

    @property
    def spent(self) -> bool:
        return time.monotonic() - self._began > WORK_SECONDS

    @contextmanager
    def committing(self, **cursors: object) -> Iterator[None]:
        moved = self.cursors | cursors
        with transaction.atomic():
            if not self._ours.update(cursors=moved):
                raise Superseded
            yield
        self.cursors = moved

    @contextmanager
    def held(self) -> Iterator[None]:
        """The rest that follows keeps counting to a tenth of the time."""
        try:
            with suppress(Superseded):
                yield
        finally:
            rest = (time.monotonic() - self._began) * _REST_FACTOR
            rest, now = min(max(rest, _LEAST_REST), _LONGEST_REST), timezone.now()
            due_at = now + dt.timedelta(seconds=rest)
            self._ours.update(due_at=due_at, ended_at=now, behind=self.behind)
