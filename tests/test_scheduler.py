from django.db import transaction

from timetravel import scheduler


class Clock:
    now = 1.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_a_chore_waits_for_a_request_but_not_for_ever_nor_in_a_transaction(archive, monkeypatch):
    monkeypatch.setattr(scheduler, "time", clock := Clock())
    monkeypatch.setattr(scheduler, "_busy_until", 0.0)
    query = scheduler.GivingWay(patience=0.1)
    assert query(clock.monotonic) == 1
    scheduler._started()
    with transaction.atomic():
        assert query(clock.monotonic) == 1
    assert 1.09 < (waited := query(clock.monotonic)) < 1.13
    assert query(clock.monotonic) == waited
