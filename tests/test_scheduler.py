import threading

from timetravel import scheduler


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
