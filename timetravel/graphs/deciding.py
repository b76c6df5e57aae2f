"""Previewing a decision, and carrying it out on a live thread."""

import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.runtime import RunControl
from langgraph.types import Command

from timetravel.errors import Invalid, TimetravelError, first_line

from .call_mode import Mode, invoke, mode_of
from .changes import Saver, write_all
from .claims import StoreClaim
from .confirming import (
    confirm_resumed,
    foreign_branches,
    require_heads,
    require_order,
    require_unchanged,
)
from .context import Supplies, gather_supplies, open_to_read, require_store, restored_config
from .durability import allow_stateless_subgraphs
from .gating import GatedSaver
from .jobs import DecideJob, Gate, Outcome, Rehearsal
from .loading import Graph, LoadedGraph
from .loops import in_loop, side_loop
from .notes import notes_on
from .parallel_calls import LEDGERS
from .reading import Reader, bind
from .recovery import rehearse_decision
from .rehearsing import Plan
from .savers import OpenSaver

STRICT_RESUME = "__pregel_strict_resume"


@dataclass(frozen=True, slots=True)
class Procedure:
    """How a job is worked out on a scratch copy, and what a person is told about the result."""

    rehearse: Callable[[Graph, DecideJob], Awaitable[Plan]]
    notes: Callable[[Plan], list[str]]


DECIDING = Procedure(rehearse_decision, notes_on)


@dataclass(slots=True)
class _Attempt:
    """How far a job got, which is what tells a refusal from a failure."""

    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    mode: Mode = "sync"
    started: bool = False
    stopped: bool = False
    stopped_at: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    rehearsal: Rehearsal | None = None
    warnings: list[str] = field(default_factory=list)


async def preview(loaded: LoadedGraph, job: DecideJob, how: Procedure = DECIDING) -> Outcome:
    """Every check that needs no store. The context hook is called; no node runs."""
    return await _conclude(lambda attempt: _prepare(loaded, job, how, attempt))


async def decide(
    loaded: LoadedGraph,
    job: DecideJob,
    open_saver: OpenSaver,
    gate: Gate,
    how: Procedure = DECIDING,
) -> Outcome:
    async def work(attempt: _Attempt) -> None:
        graph, plan, supplies = await _prepare(loaded, job, how, attempt)
        saver = await attempt.stack.enter_async_context(_opened(open_saver(plan.serde), gate))
        live = Reader(graph, saver, job.thread_id)
        claim = StoreClaim(saver, plan)
        await require_unchanged(live, plan)
        await claim.require_free()
        await gate.start()
        attempt.stack.push_async_exit(lambda kind, error, trace: claim.release(error))
        await claim.take()
        await require_unchanged(live, plan)  # the gate may have taken a while
        attempt.started = True
        try:
            await write_all(plan.changes, saver, job.thread_id)
            if job.action == "resume":
                await _resume(graph, saver, plan, supplies, gate, attempt)
            else:
                await require_heads(live, plan)
            require_order(saver)
        finally:
            if saver.watch.twice:
                attempt.details["ran_twice"] = True
            try:
                attempt.warnings += await foreign_branches(live, saver, plan)
            except Exception as error:
                attempt.warnings.append(f"The thread could not be read back: {first_line(error)}")

    return await _conclude(work)


@asynccontextmanager
async def _opened(
    opening: AbstractAsyncContextManager[Saver], gate: Gate
) -> AsyncIterator[GatedSaver]:
    """The store, in a loop that goes on while sync nodes have the main thread."""
    with side_loop() as loop:
        stack = AsyncExitStack()
        try:
            yield GatedSaver(await in_loop(loop, stack.enter_async_context(opening)), gate, loop)
        finally:
            await in_loop(loop, stack.aclose())


async def _prepare(
    loaded: LoadedGraph, job: DecideJob, how: Procedure, attempt: _Attempt
) -> tuple[Graph, Plan, Supplies]:
    supplies = Supplies(restored_config(job))
    graph = await open_to_read(loaded, job, attempt.stack)
    plan = await how.rehearse(graph, job)
    if job.action == "resume":
        supplies = await gather_supplies(loaded, graph, job, plan.state, attempt.stack)
        if loaded.configurable:
            # The hook needs the state, which takes a graph to read; the factory needs the hook.
            graph = await attempt.stack.enter_async_context(
                loaded.open(
                    supplies.config, to_run=True, context=supplies.context, store=supplies.store
                )
            )
            plan = await how.rehearse(graph, job)
        require_store(graph, supplies)
        attempt.mode = mode_of(loaded, graph, supplies.store)
    attempt.rehearsal = Rehearsal(plan.edited, plan.next, [*how.notes(plan), *supplies.notes])
    return graph, plan, supplies


async def _resume(
    graph: Graph, saver: GatedSaver, plan: Plan, supplies: Supplies, gate: Gate, attempt: _Attempt
) -> None:
    allow_stateless_subgraphs()
    bound, control = bind(graph, saver), RunControl()
    if supplies.store is not None:
        bound.store = supplies.store
    job = plan.paused.job
    bound.interrupt_before_nodes = _with(graph.interrupt_before_nodes, job.interrupt_before)
    bound.interrupt_after_nodes = _with(graph.interrupt_after_nodes, job.interrupt_after)
    configurable = {**supplies.config["configurable"], STRICT_RESUME: True, LEDGERS: plan.ledgers}
    config: RunnableConfig = {**supplies.config, "configurable": configurable}
    command: Command[Any] | None = None
    if plan.paused.question:
        command = Command(resume={plan.interrupt_id: job.answer})
    amended = len(saver.parents)
    saver.begin_run(plan.heads, plan.task_id)
    gate.on_stop(control.request_drain)

    def suspend_on_request() -> None:
        """Not inside a subgraph: going on from there would repeat the code of its node."""
        if gate.suspending:
            control.request_drain()

    saver.watch.between_steps = suspend_on_request
    options = {"context": supplies.context, "durability": "sync", "control": control}
    try:
        await invoke(bound, attempt.mode, command, config, **options)
    except GraphDrained:
        attempt.stopped, attempt.stopped_at = True, saver.last_step
        if not saver.written:
            attempt.warnings.append("The run stopped before any node ran: the pause still stands.")
    else:
        attempt.warnings += confirm_resumed(saver, plan, amended)


def _with(declared: Sequence[str], more: list[str]) -> Literal["*"] | list[str]:
    return "*" if "*" in [*declared, *more] else [*declared, *more]


async def _conclude(work: Callable[[_Attempt], Awaitable[object]]) -> Outcome:
    attempt = _Attempt()
    failure: BaseException | None = None
    try:
        async with attempt.stack:
            try:
                await work(attempt)
            except Exception as error:
                failure = error  # kept here, since a hook's context manager may swallow it
                raise
    except Exception as error:
        if error is not failure:
            attempt.warnings.append(f"Cleaning up after the run failed: {first_line(error)}")
    warnings = tuple(attempt.warnings)
    status: Literal["succeeded", "failed", "refused", "stopped"]
    if failure is None:
        status = "stopped" if attempt.stopped else "succeeded"
        return Outcome(
            status, rehearsal=attempt.rehearsal, warnings=warnings, stopped_at=attempt.stopped_at
        )
    status = "failed" if attempt.started else "refused"
    explained = isinstance(failure, TimetravelError)
    error_text = str(failure) if explained else first_line(failure)
    trace = "".join(traceback.format_exception(failure)) if attempt.started or not explained else ""
    if not attempt.started and not explained:
        error_text = f"Nothing ran, because a check raised {error_text} (see the traceback)."
    at_fault = failure.field if isinstance(failure, Invalid) else ""
    at_fault = "answer" if is_invalid_resume(failure) else at_fault
    return Outcome(
        status, error_text, trace, at_fault, attempt.rehearsal, warnings, attempt.details
    )
