"""The process that imports and runs graph code. It takes one job at a time from its worker."""

import asyncio
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from timetravel.errors import TimetravelError, first_line
from timetravel.formats.claims import Claimant
from timetravel.graphs.deciding import decide, preview
from timetravel.graphs.describing import describe
from timetravel.graphs.experimenting import preview_fork, run_fork
from timetravel.graphs.jobs import GraphSpec
from timetravel.graphs.loading import LoadedGraph, load
from timetravel.graphs.loops import drive
from timetravel.graphs.metering import metered
from timetravel.graphs.operating import operate, rehearse_operation
from timetravel.graphs.savers import OpenSaver, open_store
from timetravel.graphs.snapshots import Importer

from .fencing import Fence
from .relaying import Relay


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
    from timetravel.checkpointer.resuming import open_for_run  # only these runs need Django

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
