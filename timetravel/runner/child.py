"""The process that imports and runs graph code. It takes one job at a time from its worker."""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.base import SerializerProtocol

from timetravel.errors import TimetravelError, first_line
from timetravel.formats.store_claims import Claimant
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runner.savers.meter import metered
from timetravel.runner.savers.stores import OpenSaver, open_store

from .description import describe
from .event_loops import drive
from .fork import preview_fork, run_fork
from .loader import LoadedGraph, load
from .resume import decide, operate, preview, rehearse_operation
from .rows import checkpoint_row, only_control, place_of, write_rows
from .source_files import Importer

# MERGED: Ending a child when its lease runs out, whether or not its worker can act.
#
# Another worker may then declare the run unknown, and a person may find no effect and decide again.
# A node that went on after that, or a frozen one that thawed, would pay a second time.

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


# MERGED: The child's side of an experiment: each save goes to the worker, as rows for the archive.


@dataclass(frozen=True, slots=True)
class Relay:
    send: Callable[..., None]
    thread_id: str
    serde: SerializerProtocol

    def _place(self, config: RunnableConfig) -> tuple[str, str, str]:
        """A node may call a subgraph under another thread ID, which must not become a thread."""
        return self.thread_id, *place_of(config)[1:]

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        row = checkpoint_row(self.serde, self._place(config), checkpoint, metadata)
        self.send("rows", [(row, True)])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> None:
        rows = write_rows(self.serde, self._place(config), writes, task_id, path, ranked=False)
        self.send("rows", [(row, only_control(writes)) for row in rows])


class WorkerLink:
    """The line to the worker. It is also the `Gate` of the job in hand, for any thread or loop."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._permits: deque[Future[None]] = deque()  # those asked for, oldest first
        self._stop: Future[None] = Future()
        self.code: dict[str, Any] = {}  # the version of the graph in hand
        self.claimant = Claimant("", "")  # of the live run in hand
        self.suspending = False
        self.jobs: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            fence = Fence()
            while True:
                message = self._connection.recv()
                if message[0] == "fence":
                    fence.move(message[1])
                elif message[0] == "go":
                    _grant(self._permits.popleft())
                elif message[0] == "stop":
                    _grant(self._stop)
                elif message[0] == "suspend":
                    self.suspending = True
                else:
                    self._stop, self.suspending = Future(), False
                    self._permits.clear()
                    self.jobs.put(message)
        finally:
            # The worker is gone, so nobody holds the lease. Whatever a node started goes too.
            os.killpg(0, signal.SIGKILL)

    def send(self, *message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    async def _ask(self, *message: Any) -> None:
        self._permits.append(permit := Future[None]())
        self.send(*message)
        await asyncio.wrap_future(permit)

    async def start(self) -> None:
        await self._ask("start", self.code)

    async def permit_write(self) -> None:
        await self._ask("write")

    def on_stop(self, stop: Callable[[], None]) -> None:
        self._stop.add_done_callback(lambda _: stop())


def _grant(request: Future[None]) -> None:
    with suppress(InvalidStateError):  # whoever asked has been cancelled
        request.set_result(None)


async def _perform(link: WorkerLink, graph: LoadedGraph, verb: str, *arguments: Any) -> Any:
    if verb == "describe":
        return await describe(graph, *arguments)
    if verb == "preview":
        return await preview(graph, *arguments)
    if verb == "rehearse":
        return await rehearse_operation(graph, *arguments)
    if verb == "preview_fork":
        return await preview_fork(graph, *arguments)
    if verb == "fork":
        outcome = await run_fork(
            graph, arguments[0], link, partial(Relay, link.send, arguments[0].thread_id)
        )
        return replace(outcome, values={}, first_values={}, holds=[])  # the archive has them
    job, kind, *place, link.claimant = arguments
    opener = open_store(*place) if kind == "store" else _open_archive(*place)
    work = partial(operate if verb == "operate" else decide, graph, job, gate=link)
    # The Checkpointer measures itself.
    return await (metered(work, opener) if kind == "store" else work(opener))


def _open_archive(source: str, lease: str) -> OpenSaver:
    from timetravel.sources.checkpointer.saver import open_for_run  # only these runs need Django

    return partial(open_for_run, source, lease)


def serve(perform: Callable[..., Coroutine[Any, Any, Any]]) -> None:
    """Do jobs for ever. Graphs are imported on the main thread, while no loop is running."""
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    # A service manager may signal every process. The worker says when this one is to stop.
    signal.signal(signal.SIGTERM, lambda *_: None)
    link = WorkerLink(Connection(descriptor))
    graphs: dict[tuple[str, str], LoadedGraph] = {}
    importer = Importer()
    importer.install()
    while True:
        spec: GraphSpec
        # The loop runs meanwhile, for whatever a graph's context manager keeps alive in it.
        verb, spec, *arguments = drive(asyncio.to_thread(link.jobs.get))
        if verb == "pin":
            importer.snapshot = arguments[0]
            continue
        if verb == "snapshot":
            link.send("done", importer.snapshot)
            continue
        try:
            if (loaded := graphs.get((spec.name, spec.target))) is None:
                with importer.loading(spec):
                    loaded = graphs[spec.name, spec.target] = load(spec)
                loaded.code = importer.snapshot.codes.setdefault(spec.name, loaded.code)
            link.code = loaded.code
            link.send("done", drive(perform(link, loaded, verb, *arguments)))
        except TimetravelError as error:
            link.send("raised", str(error), "")
        except (Exception, SystemExit) as error:
            link.send("raised", first_line(error), traceback.format_exc())


def main() -> None:
    serve(_perform)
