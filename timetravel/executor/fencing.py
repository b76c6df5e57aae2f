"""Ending a child when its lease runs out, whether or not its worker can act.

Another worker may then declare the run unknown, and a person may find no effect and decide again.
A node that went on after that, or a frozen one that thawed, would pay a second time.
"""

import ctypes
import os
import signal
import threading
import time
from contextlib import suppress

# So that the whole process group is normally ended first, and the kernel only needs to back that.
_GRACE = 0.05
_ABSOLUTE = 1


class _KernelTimer:
    """Linux sends SIGKILL at the time set, even to a process that is frozen."""

    def __init__(self) -> None:
        self._library, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = (ctypes.c_int * 16)()  # a sigevent: a pointer, then the signal's number
        event[ctypes.sizeof(ctypes.c_void_p) // ctypes.sizeof(ctypes.c_int)] = signal.SIGKILL
        if self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError("no timer")

    def set(self, moment: float) -> None:
        times = (ctypes.c_long * 4)(0, 0, int(moment), int(moment % 1 * 1e9))
        self._library.timer_settime(self._timer, _ABSOLUTE, times, None)


class Fence:
    def __init__(self) -> None:
        self._timer: threading.Timer | None = None
        self._kernel: _KernelTimer | None = None
        with suppress(OSError):
            self._kernel = _KernelTimer()

    def move(self, deadline: float | None) -> None:
        """`deadline` is by `time.monotonic`, which a machine's processes share. None lifts it."""
        if deadline is not None and deadline <= time.monotonic():
            _end()
        if self._kernel:
            self._kernel.set(0 if deadline is None else deadline + _GRACE)
        if self._timer:
            self._timer.cancel()
        if deadline is not None:
            self._timer = threading.Timer(deadline - time.monotonic(), _end)
            self._timer.daemon = True
            self._timer.start()


def _end() -> None:
    os.killpg(0, signal.SIGKILL)
