"""The process that imports and runs graph code. It takes one job at a time from its worker."""

import asyncio
import os
import signal
import sys
import threading
import traceback
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from timetravel.errors import TimetravelError, first_line
from timetravel.graphs.deciding import decide, preview
from timetravel.graphs.describing import describe
from timetravel.graphs.experimenting import preview_fork, run_fork
from timetravel.graphs.jobs import GraphSpec
from timetravel.graphs.loading import LoadedGraph, load
from timetravel.graphs.metering import metered
from timetravel.graphs.operating import operate, rehearse_operation
from timetravel.graphs.savers import OpenSaver, open_store

from .fencing import Fence
from .relaying import Relay


class WorkerLink:
    """The line to the worker. It is also the `Gate` of the job in hand."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._sending = threading.Lock()
        self._permits: asyncio.Queue[None] = asyncio.Queue()
        self._stop = asyncio.Event()
        self.code: dict[str, Any] = {}  # the version of the graph in hand
        self.jobs: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            fence = Fence()
            while True:
                if (message := self._connection.recv())[0] == "fence":
                    fence.move(message[1])  # not in the loop, which a node may be blocking
                else:
                    self._loop.call_soon_threadsafe(self._receive, message)
        finally:
            # The worker is gone, so nobody holds the lease. Whatever a node started goes too.
            os.killpg(0, signal.SIGKILL)

    def _receive(self, message: tuple[Any, ...]) -> None:
        if message[0] == "go":
            self._permits.put_nowait(None)
        elif message[0] == "stop":
            self._stop.set()
        else:
            self._stop, self._permits = asyncio.Event(), asyncio.Queue()
            self.jobs.put_nowait(message)

    def send(self, *message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    async def start(self) -> None:
        self.send("start", self.code)
        await self._permits.get()

    async def permit_write(self) -> None:
        self.send("write")
        await self._permits.get()

    async def stop_requested(self) -> None:
        await self._stop.wait()


async def _perform(link: WorkerLink, graph: LoadedGraph, verb: str, *arguments: Any) -> Any:
    link.code = graph.code
    if verb == "describe":
        return await describe(graph)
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
    job, kind, *place = arguments
    opener = open_store(*place) if kind == "store" else _open_archive(*place)
    work = partial(operate if verb == "operate" else decide, graph, job, gate=link)
    # The Checkpointer measures itself.
    return await (metered(work, opener) if kind == "store" else work(opener))


def _open_archive(source: str, lease: str) -> OpenSaver:
    from timetravel.checkpointer.resuming import open_for_run  # only these runs need Django

    return partial(open_for_run, source, lease)


async def _serve(connection: Connection) -> None:
    link = WorkerLink(connection)
    graphs: dict[str, LoadedGraph] = {}
    while True:
        spec: GraphSpec
        verb, spec, *arguments = await link.jobs.get()
        try:
            if spec.name not in graphs:
                # A module may call asyncio.run() as it is imported, which a running loop forbids.
                graphs[spec.name] = await asyncio.to_thread(load, spec)
            link.send("done", await _perform(link, graphs[spec.name], verb, *arguments))
        except (Exception, SystemExit) as error:
            line = str(error) if isinstance(error, TimetravelError) else first_line(error)
            link.send("raised", line, traceback.format_exc())


def main() -> None:
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    asyncio.run(_serve(Connection(descriptor)))
