"""The runner's end of the pipe: its requests to the worker, and the fence that ends it."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from timetravel.errors import Conflict
from timetravel.formats.rows import Row
from timetravel.formats.store_claims import Claimant

from .protocol import messages
from .protocol.messages import JobRequest, MessagePipe, PinRequest

# The whole process group is normally ended first, and the kernel's timer only backs that up.
_KERNEL_DELAY = 0.05
_ABSOLUTE_TIME = 1


class WorkerLink:
    """The line to the worker. It is also the `Gate` of the job in hand, for any thread or loop."""

    def __init__(self, pipe: MessagePipe) -> None:
        self._pipe = pipe
        self._permits: deque[Future[None]] = deque()  # those asked for, oldest first
        self._stop: Future[None] = Future()
        self.code: dict[str, Any] = {}  # the version of the graph in hand
        self.claimant = Claimant("", "")  # of the live run in hand
        self.suspending = False
        self.jobs: SimpleQueue[JobRequest | PinRequest] = SimpleQueue()
        self.send(messages.Hello(messages.VERSION))
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        self._pipe.send(message)

    def send_rows(self, offers: list[tuple[Row, bool]]) -> None:
        self.send(messages.SavedRows(offers))

    async def start(self) -> None:
        await self._ask(messages.StartRequest(self.code))

    async def permit_write(self) -> None:
        await self._ask(messages.WriteRequest())

    def on_stop(self, stop: Callable[[], None]) -> None:
        self._stop.add_done_callback(lambda _: stop())

    async def _ask(self, request: object) -> None:
        self._permits.append(permit := Future[None]())
        self.send(request)
        await asyncio.wrap_future(permit)

    def _listen(self) -> None:
        try:
            fence = Fence()
            while True:
                match self._pipe.receive():
                    case messages.FenceRequest(deadline):
                        fence.move(deadline)
                    case messages.Permit():
                        _grant(self._permits.popleft())
                    case messages.Denial():
                        self._permits.popleft().set_exception(Conflict("The write was denied."))
                    case messages.StopRequest():
                        _grant(self._stop)
                    case messages.SuspendRequest():
                        self.suspending = True
                    case JobRequest() | PinRequest() as request:
                        self._stop, self.suspending = Future(), False
                        self._permits.clear()
                        self.jobs.put(request)
        finally:
            _kill_group()  # the worker is gone, and its lease with it


def _grant(request: Future[None]) -> None:
    with suppress(InvalidStateError):  # whoever asked has been cancelled
        request.set_result(None)


class Fence:
    """Ends this process when its run's lease runs out, whether or not its worker can act.

    Another worker may then declare the run unknown, and a person may find no effect and decide
    again. A node that went on after that, or a frozen one that thawed, would pay a second time.
    """

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None
        self._kernel: _KernelTimer | None = None
        with suppress(OSError):
            self._kernel = _KernelTimer()

    def move(self, deadline: float | None) -> None:
        """`deadline` is by `time.monotonic`, which a machine's processes share. None lifts it."""
        if deadline is not None and deadline <= time.monotonic():
            _kill_group()
        if self._kernel:
            self._kernel.set(0 if deadline is None else deadline + _KERNEL_DELAY)
        if self._timer:
            self._timer.cancel()
        if deadline is not None:
            self._timer = threading.Timer(deadline - time.monotonic(), _kill_group)
            self._timer.daemon = True
            self._timer.start()


class _KernelTimer:
    """A Linux timer that sends SIGKILL at the time set, even to a process that is frozen."""

    def __init__(self) -> None:
        self._library, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = (ctypes.c_int * 16)()  # a sigevent: a pointer, then the signal's number
        event[ctypes.sizeof(ctypes.c_void_p) // ctypes.sizeof(ctypes.c_int)] = signal.SIGKILL
        if self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError("no timer")

    def set(self, moment: float) -> None:
        times = (ctypes.c_long * 4)(0, 0, int(moment), int(moment % 1 * 1e9))
        self._library.timer_settime(self._timer, _ABSOLUTE_TIME, times, None)


def _kill_group() -> None:
    """End this process, and whatever a node has started."""
    os.killpg(0, signal.SIGKILL)
