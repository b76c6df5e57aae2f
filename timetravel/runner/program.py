"""The runner program: it imports and runs graph code, one job at a time, for its worker."""

import asyncio
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from timetravel.errors import Invalid, TimetravelError, first_line

from .abilities import examine
from .cases import run_case
from .description import describe
from .event_loops import drive
from .fork import preview_fork, run_fork
from .link import WorkerLink
from .live_jobs import carry_out, preview
from .loader import LoadedGraph, load
from .protocol import messages
from .protocol.forks import ForkJob, ForkOutcome
from .protocol.jobs import GraphSpec, Outcome
from .protocol.specs import Ability, Interpreter, Snapshot
from .savers.stores import OpenedStore, metered, open_store
from .source_files import Importer


class Program:
    """What the process keeps between jobs, and what each verb does."""

    graph: LoadedGraph  # of the job in hand

    def __init__(self, link: WorkerLink, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.link, self.importer, self.store = link, Importer(), OpenedStore()
        self._graphs: dict[tuple[str, str], LoadedGraph] = {}

    def serve(self) -> None:
        self.link.send(self.interpreter)
        self.importer.install()
        while True:
            # The loop runs meanwhile, for whatever a graph's context manager keeps alive in it.
            request = drive(asyncio.to_thread(self.link.jobs.get))
            if isinstance(request, messages.PinRequest):
                self.importer.snapshot = request.snapshot
                continue
            try:
                if request.verb in NEEDS:
                    self._require(NEEDS[request.verb])
                if request.spec:
                    self._load(request.spec)
                self.link.send(messages.JobDone(drive(VERBS[request.verb](self, request))))
            except TimetravelError as error:
                self.link.send(messages.JobRaised(type(error).__name__, str(error)))
            except (Exception, SystemExit) as error:
                kind, why = type(error).__name__, _explain(error, request.spec)
                self.link.send(messages.JobRaised(kind, why, traceback.format_exc()))

    def _require(self, ability: Ability) -> None:
        if refusal := self.interpreter.refusals.get(ability):
            raise Invalid(refusal)

    def _load(self, spec: GraphSpec) -> None:
        """Import a graph, once. This is done on the main thread, while no loop is running."""
        if (loaded := self._graphs.get((spec.name, spec.target))) is None:
            with self.importer.loading(spec):
                loaded = self._graphs[spec.name, spec.target] = load(spec)
            loaded.code = self.importer.snapshot.codes.setdefault(spec.name, loaded.code)
        self.graph, self.link.code = loaded, loaded.code

    async def snapshot(self) -> Snapshot:
        return self.importer.snapshot

    async def fork(self, job: ForkJob) -> ForkOutcome:
        outcome = await run_fork(self.graph, job, self.link, self.link.send_rows)
        return replace(outcome, values={}, first_values={}, blocked=[])  # the archive has them

    async def live(self, request: messages.JobRequest) -> Outcome:
        """Make a change to a live thread, in the store that the request gives."""
        store, claimant = request.store, request.claimant
        assert store is not None and claimant is not None
        self.link.claimant = claimant
        work = partial(carry_out, self.graph, request.arguments[0], gate=self.link)
        if isinstance(store, messages.StoreAccess):
            return await metered(work, open_store(store.address, store.schema))
        # Only these runs need Django. The Checkpointer measures itself.
        from timetravel.sources.checkpointer.saver import open_for_run

        return await work(partial(open_for_run, store.source, store.lease))


VERBS: dict[messages.Verb, Callable[[Program, messages.JobRequest], Coroutine[Any, Any, Any]]] = {
    "snapshot": lambda self, job: self.snapshot(),
    "describe": lambda self, job: describe(self.graph, *job.arguments),
    "preview": lambda self, job: preview(self.graph, *job.arguments),
    "live": lambda self, job: self.live(job),
    "preview_fork": lambda self, job: preview_fork(self.graph, *job.arguments),
    "fork": lambda self, job: self.fork(*job.arguments),
    "case": lambda self, job: run_case(self.graph, self.link, *job.arguments),
    "open_store": lambda self, job: self.store.open(job),
    "trim": lambda self, job: self.store.trim(job, self.link.permit_write),
    "close_store": lambda self, job: self.store.close(),
}
NEEDS: dict[messages.Verb, Ability] = {
    "preview": "live",
    "live": "live",
    "preview_fork": "experiments",
    "fork": "experiments",
    "case": "experiments",
}


def _explain(error: BaseException, spec: GraphSpec | None) -> str:
    """The error's first line. A missing package most often means the wrong interpreter."""
    if not isinstance(error, ModuleNotFoundError):
        return first_line(error)
    if spec and not spec.python:
        return (
            f"{first_line(error)} in {sys.executable}, which is timetravel's own. If your "
            "application has another interpreter, give that, as in --python .venv/bin/python."
        )
    return (
        f"{first_line(error)} in {sys.executable}. Install it there, or give the interpreter that "
        "runs your application with --python."
    )


def serve(descriptor: int) -> None:
    """Take jobs from the pipe with this descriptor, until the worker closes it."""
    # A service manager may signal every process. The worker says when this one is to stop.
    signal.signal(signal.SIGTERM, lambda *_: None)
    interpreter = examine()
    Program(WorkerLink(messages.MessagePipe(Connection(descriptor))), interpreter).serve()
