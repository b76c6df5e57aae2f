"""Running an experiment. It needs only a graph and some stored rows: no archive, and no store."""

import asyncio
import datetime as dt
import traceback
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any

from langgraph.runtime import Runtime
from langgraph.types import Command

from timetravel.errors import Invalid, TimetravelError, first_line
from timetravel.formats import channels
from timetravel.formats.rows import Encoded

from . import current, patches
from .branch import Branch, load_branch, node_result, start_branch
from .call_mode import Mode, breakpoints, invoke, mode_of
from .checkpoints import bind
from .compat import Graph, with_runtime, without_cache
from .context import Supplies, gather_supplies, open_to_read, open_to_run, require_store
from .event_loops import work_and_close
from .fields import levels
from .guards import Guard, Memory, unclassified_in
from .json_rows import Restoration
from .loader import LoadedGraph
from .protocol.forks import ForkEnding, ForkJob, ForkOutcome
from .protocol.jobs import Gate
from .protocol.setup import ContextRefused
from .resume import field_at_fault
from .savers.scratch import SendRows
from .savers.shields import Shields
from .values import shown

# How long a tool that was called beside a blocked one has to reach its own guard.
_STRAGGLERS = 1.0


async def preview_fork(loaded: LoadedGraph, job: ForkJob) -> ForkOutcome:
    """What the fork changes, and which nodes are next. No node runs."""
    return await _ForkRun(loaded, job, None, None).conclude(run=False)


async def run_fork(
    loaded: LoadedGraph, job: ForkJob, gate: Gate | None = None, send: SendRows | None = None
) -> ForkOutcome:
    """Run until the graph ends, pauses or fails. It has no timeout: kill the process for that."""
    return await _ForkRun(loaded, job, gate, send).conclude(run=True)


class _ForkRun:
    """One stretch of an experiment, or its preview, with the outcome that it fills in."""

    def __init__(
        self, loaded: LoadedGraph, job: ForkJob, gate: Gate | None, send: SendRows | None
    ) -> None:
        self.loaded, self.job, self.gate, self.send = loaded, job, gate, send
        self.outcome = ForkOutcome(code=loaded.code)
        self.stack = AsyncExitStack()
        self.started = False
        self.mode: Mode = "sync"

    async def conclude(self, *, run: bool) -> ForkOutcome:
        job = self.job
        experiment = current.CurrentExperiment(job.name, job.thread_id, job.as_origin().thread_id)
        with current.experiment.using(experiment):
            raised, closing = await work_and_close(self._work(run), self.stack)
        if raised is not None:
            self._note_failure(raised)
        elif closing is not None and not self.outcome.error:
            self.outcome.notes.append(f"Cleaning up failed: {first_line(closing)}")
        return self.outcome

    def _note_failure(self, error: Exception) -> None:
        outcome, explained = self.outcome, isinstance(error, TimetravelError)
        outcome.status = "failed" if self.started else "refused"
        outcome.error = str(error) if explained else first_line(error)
        if not explained:
            outcome.traceback = "".join(traceback.format_exception(error))
        if not (explained or self.started):
            outcome.error = f"Nothing ran, because a check raised {outcome.error}."
        outcome.field = field_at_fault(error)
        if isinstance(error, ContextRefused):
            outcome.unsure_context = error.unsure

    async def _work(self, run: bool) -> None:
        patches.install(*patches.EXPERIMENTS)
        graph, branch, memory, supplies = await self._prepare()
        job, outcome = self.job, self.outcome
        guard = Guard(graph, job, memory, branch.saver.serde)
        self.stack.enter_context(patches.interceptor.using(guard))
        self.stack.enter_context(patches.task_hook.using(guard.node))
        if job.start:
            runtime = Runtime(context=supplies.context, store=supplies.store)
            await start_branch(branch, job, job.start, with_runtime(supplies.config, runtime))
        outcome.changes, outcome.next = branch.changes, branch.next
        outcome.notes += [*branch.notes, *supplies.notes]
        outcome.first_values = _plain_state(await branch.root_values())
        if not run:
            return
        if self.gate:
            await self.gate.start()
        self.started = True
        if self.send:
            branch.saver.send, branch.saver.thread_id = self.send, job.thread_id
            if first := branch.first:
                # Dated now, so that the first step's time leaves out the copying of history.
                first.checkpoint["ts"] = dt.datetime.now(dt.timezone.utc).isoformat()
                await first.write(branch.saver, job.thread_id)
        try:
            await self._invoke(graph, branch, memory, supplies, guard)
        except Exception:
            memory.choices.clear()  # a node that failed may have had its effect
            raise
        finally:
            self._keep(branch, memory, guard)
            outcome.values = _plain_state(await branch.root_values())

    async def _prepare(self) -> tuple[Graph, Branch, Memory, Supplies]:
        loaded, job, stack = self.loaded, self.job, self.stack
        graph = await open_to_read(loaded, job.as_origin(), stack, job.fork)
        restoration = Restoration(graph, job)
        self.job = job = restoration.job()
        self.outcome.notes += restoration.notes
        branch = load_branch(graph, job)
        memory = Memory.load(job.memory, branch.saver.serde)
        memory = memory.for_fork(job.start.checkpoint_id) if job.start else memory
        memory.choices |= job.choices
        # From here on, since a hook or a factory may call a graph too.
        shields = Shields(memory.store)
        stack.enter_context(patches.shielding.using(shields))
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
            graph = await open_to_run(loaded, supplies, stack)
            branch = load_branch(graph, job)
        require_store(graph, supplies)
        self.mode = mode_of(loaded, graph, real_store)
        supplies.store = supplies.store or shields.store(graph.store)
        _require_sense(graph, job)
        return graph, branch, memory, supplies

    async def _invoke(
        self, graph: Graph, branch: Branch, memory: Memory, supplies: Supplies, guard: Guard
    ) -> None:
        job, outcome = self.job, self.outcome
        bound = bind(graph, branch.saver)
        bound.store = supplies.store
        asked = await _questions(branch)
        memory.answers = {k: v for k, v in (memory.answers | job.answers).items() if k in asked}
        given = Command(resume=dict(memory.answers)) if memory.answers else branch.input
        # A cached result would stand in for the replay, and a new one would reach real runs.
        config = without_cache(supplies.config)
        others = asyncio.all_tasks()
        if self.gate:
            self.gate.on_stop(guard.limits.cancel)
        options = {"context": supplies.context, "durability": "sync"}
        options |= breakpoints(graph, job, {})
        try:
            await invoke(bound, self.mode, input=given, config=config, **options)
            if guard.limits.cancelled:
                outcome.status = "stopped"
            else:
                outcome.ending = await _ending(branch, guard)
            if outcome.ending == "step_limit":
                outcome.status = "failed"
                outcome.error = f"It reached its limit of {job.step_limit} steps."
        finally:
            if guard.blocked and (left := asyncio.all_tasks() - others):
                await asyncio.wait(left, timeout=_STRAGGLERS)
            guard.closed = True
            while guard.in_flight:  # a real effect's result must not be lost
                await asyncio.sleep(0.02)

    def _keep(self, branch: Branch, memory: Memory, guard: Guard) -> None:
        """Put into the outcome what the run did, and what its next stretch will need."""
        outcome, serde = self.outcome, branch.saver.serde
        branch.saver.send = None
        outcome.path, outcome.effects = guard.path, guard.effects
        outcome.not_entered = self.job.guards.not_entered(guard.effects)
        outcome.left_running = guard.abandoned
        outcome.blocked, outcome.unclassified = list(guard.blocked.values()), guard.unanswered()
        if outcome.blocked:
            outcome.stored_blocked = Encoded(*serde.dumps_typed(list(map(asdict, outcome.blocked))))
        else:
            memory.answers = {}
        outcome.memory = memory.dump(serde)


def _plain_state(values: Any) -> dict[str, Any]:
    if isinstance(values, dict):
        return {str(name): shown(value) for name, value in values.items()}
    return {channels.ROOT: shown(values)}


def _require_sense(graph: Graph, job: ForkJob) -> None:
    if job.fork.input is not None and (job.fork.as_node or job.fork.goto):
        raise Invalid("New input restarts from START, so it takes no other route.", field="input")
    for choice in job.choices.values():
        if choice.action == "result" and choice.node:
            outer, _, node = choice.node.rpartition("|")
            node_result(levels(graph).get(outer), node, choice.value)
    for outer, level in levels(graph).items():
        for node in level.nodes.keys() - {channels.START}:
            if given := job.fork.given("node", f"{outer}|{node}".removeprefix("|")):
                node_result(level, node, given.value)


async def _questions(branch: Branch) -> set[str]:
    head = await branch.reader.head("")
    return {asked.id for asked in await branch.reader.open_questions(head)} if head else set()


async def _ending(branch: Branch, guard: Guard) -> ForkEnding:
    if guard.blocked:
        return "held"
    if guard.limits.stopped:
        return guard.limits.stopped
    if await _questions(branch):
        return "question"
    head = await branch.reader.head("")
    return "breakpoint" if head and await branch.reader.tasks(head) else "done"
