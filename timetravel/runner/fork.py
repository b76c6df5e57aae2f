"""Running an experiment. It needs only a graph and some stored rows: no archive, and no store."""

import asyncio
import datetime as dt
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_CACHE, CONFIG_KEY_RUNTIME
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.pregel._task_status import read_task_statuses
from langgraph.runtime import RunControl, Runtime
from langgraph.types import Command

from timetravel.errors import Invalid, TimetravelError, first_line
from timetravel.formats import channels
from timetravel.formats.rows import Encoded
from timetravel.runner.protocol.forks import Ending, ForkJob, ForkOutcome
from timetravel.runner.protocol.jobs import Gate
from timetravel.runner.protocol.setup import ContextRefused
from timetravel.runner.savers.scratch import Copier
from timetravel.runner.savers.shields import Shields

from . import current as presence
from . import patches
from .branch import Branch, load_branch, node_result, start_branch
from .call_mode import Mode, invoke, mode_of
from .checkpoints import bind
from .context import Supplies, gather_supplies, open_to_read, require_store
from .fields import levels
from .guards import Guard, Memory, unclassified_in
from .loader import Graph, LoadedGraph
from .patches import allow_stateless_subgraphs
from .values import shown

# How long a tool that was called beside a held one has to reach its own guard.
_STRAGGLERS = 1.0
MakeCopier = Callable[[SerializerProtocol], Copier]


async def preview_fork(loaded: LoadedGraph, job: ForkJob) -> ForkOutcome:
    """What the fork changes, and which nodes are next. No node runs."""
    return await _Trial(loaded, job).conclude(run=False)


async def run_fork(
    loaded: LoadedGraph,
    job: ForkJob,
    gate: Gate | None = None,
    copier: MakeCopier | None = None,
) -> ForkOutcome:
    """Run until the graph ends, pauses or fails. It has no timeout: kill the process for that.

    `copier` makes, from the thread's serializer, the `Copier` that is told of each save.
    """
    return await _Trial(loaded, job, gate, copier).conclude(run=True)


class _Trial:
    def __init__(
        self,
        loaded: LoadedGraph,
        job: ForkJob,
        gate: Gate | None = None,
        copier: MakeCopier | None = None,
    ) -> None:
        self.loaded, self.job, self.gate, self.copier = loaded, job, gate, copier
        self.outcome = ForkOutcome(code=loaded.code)
        self.stack = AsyncExitStack()
        self.started = False
        self.mode: Mode = "sync"

    async def conclude(self, *, run: bool) -> ForkOutcome:
        job = self.job
        patches.install()
        allow_stateless_subgraphs()
        current = presence.CurrentExperiment(job.name, job.thread_id, job.as_origin().thread_id)
        with presence.experiment.holding(current):
            try:
                async with self.stack:
                    try:
                        await self._work(run)
                    except Exception as error:
                        self._blame(error)  # here, since a hook's context manager may swallow it
                        raise
            except Exception as error:
                if not self.outcome.error:
                    self.outcome.notes.append(f"Cleaning up failed: {first_line(error)}")
        return self.outcome

    def _blame(self, error: Exception) -> None:
        outcome, explained = self.outcome, isinstance(error, TimetravelError)
        outcome.status = "failed" if self.started else "refused"
        outcome.error = str(error) if explained else first_line(error)
        if not explained:
            outcome.traceback = "".join(traceback.format_exception(error))
        if not (explained or self.started):
            outcome.error = f"Nothing ran, because a check raised {outcome.error}."
        outcome.field = error.field if isinstance(error, Invalid) else ""
        outcome.field = "answer" if is_invalid_resume(error) else outcome.field
        if isinstance(error, ContextRefused):
            outcome.unsure_context = error.unsure

    async def _work(self, run: bool) -> None:
        job, outcome = self.job, self.outcome
        graph, branch, memory, supplies = await self._prepare()
        warden = Guard(graph, job, memory, branch.bench.serde)
        self.stack.enter_context(patches.interceptor.holding(warden))
        if job.start:
            runtime = {CONFIG_KEY_RUNTIME: Runtime(context=supplies.context, store=supplies.store)}
            await start_branch(branch, job, job.start, _adding(supplies.config, runtime))
        outcome.changes, outcome.next = branch.changes, branch.next
        outcome.notes += [*branch.notes, *supplies.notes]
        outcome.first_values = _plain_state(await branch.root_values())
        if not run:
            return
        if self.gate:
            await self.gate.start()
        self.started = True
        if self.copier:
            branch.bench.copy_to = self.copier(branch.bench.serde)
            if first := branch.first:
                # Dated now, so that the first step's time leaves out the copying of history.
                first.checkpoint["ts"] = dt.datetime.now(dt.UTC).isoformat()
                await first.write(branch.bench, job.thread_id)
        try:
            await self._invoke(graph, branch, memory, supplies, warden)
        except Exception:
            memory.verdicts.clear()  # a node that failed may have had its effect
            raise
        finally:
            self._keep(branch, memory, warden)
            outcome.values = _plain_state(await branch.root_values())

    async def _prepare(self) -> tuple[Graph, Branch, Memory, Supplies]:
        loaded, job, stack = self.loaded, self.job, self.stack
        graph = await open_to_read(loaded, job.as_origin(), stack, job.fork)
        branch = load_branch(graph, job)
        memory = Memory.load(job.memory, branch.bench.serde)
        memory = memory.for_fork(job.start.checkpoint_id) if job.start else memory
        memory.verdicts |= job.verdicts
        # From here on, since a hook or a factory may call a graph too.
        shields = Shields(memory.store)
        stack.enter_context(patches.shielding.holding(shields))
        state = await branch.root_values()
        try:
            supplies = await gather_supplies(loaded, graph, job.as_origin(), state, stack, job.fork)
        except ContextRefused as refusal:
            if refusal.unsure:  # so that one round of set-up answers for the nodes as well
                self.outcome.unclassified = unclassified_in(graph, job.guards)
            raise
        supplies.config["configurable"]["thread_id"] = job.thread_id
        real_store, supplies.store = supplies.store, shields.store(supplies.store)
        if loaded.configurable:
            opening = loaded.open(
                supplies.config, to_run=True, context=supplies.context, store=supplies.store
            )
            graph = await stack.enter_async_context(opening)
            branch = load_branch(graph, job)
        require_store(graph, supplies)
        self.mode = mode_of(loaded, graph, real_store)
        supplies.store = supplies.store or shields.store(graph.store)
        _require_sense(graph, job)
        return graph, branch, memory, supplies

    async def _invoke(
        self, graph: Graph, branch: Branch, memory: Memory, supplies: Supplies, warden: Guard
    ) -> None:
        job, outcome, control = self.job, self.outcome, RunControl()
        bound = bind(graph, branch.bench)
        bound.store = supplies.store
        for side in ("before", "after"):
            nodes = [*getattr(graph, f"interrupt_{side}_nodes"), *getattr(job, f"interrupt_{side}")]
            setattr(bound, f"interrupt_{side}_nodes", "*" if "*" in nodes else nodes)
        asked = await _questions(branch)
        memory.answers = {k: v for k, v in (memory.answers | job.answers).items() if k in asked}
        given = Command(resume=memory.answers) if memory.answers else branch.input
        # A cached result would stand in for the replay, and a new one would reach real runs.
        config = _adding(supplies.config, {CONFIG_KEY_CACHE: None})
        others = asyncio.all_tasks()
        if self.gate:
            self.gate.on_stop(control.request_drain)
        options = {"context": supplies.context, "durability": "sync", "control": control}
        try:
            await invoke(bound, self.mode, given, config, **options)
        except GraphDrained:
            outcome.status = "stopped"
        else:
            outcome.ending = await _ending(branch, warden)
            if outcome.ending == "step_limit":
                outcome.status = "failed"
                outcome.error = f"It reached its limit of {job.step_limit} steps."
        finally:
            if warden.holds and (left := asyncio.all_tasks() - others):
                await asyncio.wait(left, timeout=_STRAGGLERS)
            warden.closed = True
            while warden.in_flight:  # a real effect's result must not be lost
                await asyncio.sleep(0.02)

    def _keep(self, branch: Branch, memory: Memory, warden: Guard) -> None:
        outcome, serde = self.outcome, branch.bench.serde
        branch.bench.copy_to = None
        outcome.path, outcome.effects = warden.path, warden.effects
        outcome.not_entered = self.job.guards.not_entered(warden.effects)
        outcome.left_running = warden.abandoned
        outcome.holds, outcome.unclassified = list(warden.holds.values()), warden.unanswered()
        if outcome.holds:
            outcome.stored_holds = Encoded(*serde.dumps_typed(list(map(asdict, outcome.holds))))
        else:
            memory.answers = {}
        outcome.memory = memory.dump(serde)


def _adding(config: RunnableConfig, values: dict[str, Any]) -> RunnableConfig:
    return {**config, "configurable": {**config["configurable"], **values}}


def _plain_state(values: Any) -> dict[str, Any]:
    if isinstance(values, dict):
        return {str(name): shown(value) for name, value in values.items()}
    return {channels.ROOT: shown(values)}


def _require_sense(graph: Graph, job: ForkJob) -> None:
    if job.fork.input is not None and (job.fork.as_node or job.fork.goto):
        raise Invalid("New input restarts from START, so it takes no other route.", field="input")
    for verdict in job.verdicts.values():
        if verdict.action == "result" and verdict.node:
            outer, _, node = verdict.node.rpartition("|")
            node_result(levels(graph).get(outer), node, verdict.value)
    for outer, level in levels(graph).items():
        for node in level.nodes.keys() - {channels.START}:
            if given := job.fork.given("node", f"{outer}|{node}".removeprefix("|")):
                node_result(level, node, given.value)


async def _questions(branch: Branch) -> set[str]:
    head = await branch.reader.head("")
    statuses = read_task_statuses(await branch.reader.writes(head) if head else []).values()
    return {question.id for status in statuses for question in status.pending_interrupts}


async def _ending(branch: Branch, warden: Guard) -> Ending:
    if warden.holds:
        return "held"
    if warden.pace.stopped:
        return warden.pace.stopped
    if await _questions(branch):
        return "question"
    head = await branch.reader.head("")
    return "breakpoint" if head and await branch.reader.tasks(head) else "done"
