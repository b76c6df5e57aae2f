import threading

from django.db import transaction

from timetravel import scheduler


class Clock:
    now = 1.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_a_task_waits_for_a_request_but_not_for_ever_nor_in_a_transaction(archive, monkeypatch):
    monkeypatch.setattr(scheduler, "time", clock := Clock())
    monkeypatch.setattr(scheduler, "_busy_until", 0.0)
    query = scheduler.GivingWay(patience=0.1)
    assert query(clock.monotonic) == 1
    scheduler._started()
    with transaction.atomic():
        assert query(clock.monotonic) == 1
    assert 1.09 < (waited := query(clock.monotonic)) < 1.13
    assert query(clock.monotonic) == waited


def test_a_task_keeps_its_own_time_unless_messages_drive_it():
    ran, driven = threading.Event(), threading.Event()
    driven.set()
    tasks = scheduler.Scheduler([(0.01, ran.set)], threading.Event(), driven.is_set)
    tasks.start()
    try:
        assert not ran.wait(0.1)
        tasks.wake(ran.set)
        assert ran.wait(60)
        ran.clear()
        driven.clear()
        assert ran.wait(60)
    finally:
        tasks.finish()
