import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from timetravel.models import Run
from timetravel.models.monitoring import FeedEntry
from timetravel.runs.finish import sweep


def test_a_run_does_not_end_without_its_outcome_while_the_disk_is_full(reviews):
    def full(execute, sql, *rest):
        if sql.startswith('INSERT INTO "timetravel_feedentry"'):
            raise OperationalError("database or disk is full")
        return execute(sql, *rest)

    run = reviews.decide(reviews.pause("transfer"))
    with connection.execute_wrapper(full), pytest.raises(OperationalError):
        reviews.drain()
    Run.objects.update(lease_until=timezone.now())
    sweep()
    run.refresh_from_db()
    assert (run.status, FeedEntry.objects.filter(run=run).count()) == ("succeeded", 1)
