"""A worker's decisions and live actions: previewing one, and carrying it out.

This side opens the graph, its context and its store. `resume.LiveResume` does the rest.
"""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from timetravel.errors import first_line

from . import patches
from .call_mode import Mode, invoke, mode_of
from .compat import Graph
from .context import (
    Supplies,
    gather_supplies,
    open_to_read,
    open_to_run,
    require_store,
    restored_config,
)
from .dry_run import Plan, notes_on, rehearse_decision
from .error_codes import FOR_DECISIONS, FOR_LIVE_ACTIONS
from .event_loops import in_loop, side_loop
from .live_actions import LiveAction
from .loader import LoadedGraph
from .protocol.jobs import Gate, LiveJob, OperateJob, Outcome, Rehearsal
from .resume import LiveResume, failure
from .savers.stores import OpenSaver


async def preview(loaded: LoadedGraph, job: LiveJob | OperateJob) -> Outcome:
    """Make every check that needs no store. The context hook is called; no node runs."""
    run = _LiveRun(loaded, job)
    return await run.outcome_of(run.prepare)


async def carry_out(
    loaded: LoadedGraph, job: LiveJob | OperateJob, open_saver: OpenSaver, gate: Gate
) -> Outcome:
    """Rehearse the job, and then do it on the live store."""
    run = _LiveRun(loaded, job)
    return await run.outcome_of(lambda: run.carry_out(open_saver, gate))


class _LiveRun:
    """One job, with all that it has opened and how far it got."""

    def __init__(self, loaded: LoadedGraph, job: LiveJob | OperateJob) -> None:
        self._loaded = loaded
        self._job = job.live if isinstance(job, OperateJob) else job
        self._action = LiveAction(job) if isinstance(job, OperateJob) else None
        self._wording = FOR_LIVE_ACTIONS if self._action else FOR_DECISIONS
        self._stack = AsyncExitStack()
        self._mode: Mode = "sync"
        self._rehearsal: Rehearsal | None = None
        self._resume: LiveResume | None = None

    async def _rehearse(self, graph: Graph) -> Plan:
        if self._action:
            return await self._action.rehearse(graph)
        return await rehearse_decision(graph, self._job)

    async def prepare(self) -> tuple[Graph, Plan, Supplies]:
        loaded, job, stack = self._loaded, self._job, self._stack
        supplies = Supplies(restored_config(job))
        graph = await open_to_read(loaded, job, stack)
        plan = await self._rehearse(graph)
        if job.action == "resume":
            supplies = await gather_supplies(loaded, graph, job, plan.state, stack)
            if loaded.configurable:
                # The hook needs the state, which takes a graph to read; the factory needs the hook.
                graph = await open_to_run(loaded, supplies, stack)
                plan = await self._rehearse(graph)
            require_store(graph, supplies)
            self._mode = mode_of(loaded, graph, supplies.store)
        notes = notes_on(plan) if plan.edited or not self._action else []
        # A live action's edits stay out of its result: they may hold what was masked in the form.
        edited = {} if self._action else plan.edited
        self._rehearsal = Rehearsal(edited, plan.next, [*notes, *supplies.notes])
        return graph, plan, supplies

    async def carry_out(self, open_saver: OpenSaver, gate: Gate) -> None:
        stack = self._stack
        if self._action and self._action.unused:
            patches.install(*patches.TASK_HOOK)
            stack.enter_context(patches.task_hook.using(self._action.stand_in))
        graph, plan, supplies = await self.prepare()
        # The store has a loop of its own, which goes on while sync nodes have the main thread.
        loop, opened = stack.enter_context(side_loop()), AsyncExitStack()
        stack.push_async_callback(lambda: in_loop(loop, opened.aclose()))
        self._resume = resume = LiveResume(
            graph,
            plan,
            store=await in_loop(loop, opened.enter_async_context(open_saver(plan.serde))),
            loop=loop,
            gate=gate,
            config=supplies.config,
            options={"context": supplies.context},
            wording=self._wording,
        )
        if supplies.store is not None:
            resume.graph.store = supplies.store
        try:
            await resume.begin()
            if resume.resumes:
                await invoke(resume.graph, self._mode, **resume.arguments)
        except BaseException as error:
            await resume.finish(error)
            if not resume.stopped:
                raise
        else:
            await resume.finish(None)

    async def outcome_of(self, work: Callable[[], Awaitable[object]]) -> Outcome:
        """Do the work, close what it opened, and tell how it went."""
        raised: Exception | None = None
        warnings: list[str] = []
        try:
            async with self._stack:
                try:
                    await work()
                except Exception as error:
                    raised = error  # kept here, since a hook's context manager may swallow it
                    raise
        except Exception as error:
            if error is not raised:
                warnings.append(f"Cleaning up after the run failed: {first_line(error)}")
        resume, outcome = self._resume, Outcome("succeeded")
        if raised is not None:
            outcome = failure(
                raised, started=bool(resume and resume.started), wording=self._wording
            )
        elif resume and resume.stopped:
            outcome = Outcome("stopped", stopped_at=resume.saver.last_step)
        if resume and resume.started:
            unused = self._action.unused if self._action else []
            warnings = [*resume.warnings, *warnings]
            warnings += [f"The result for {given.node} was not used." for given in unused]
            outcome = replace(outcome, details=resume.details)
        return replace(outcome, rehearsal=self._rehearsal, warnings=tuple(warnings))
