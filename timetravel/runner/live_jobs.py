"""A worker's decisions and live actions: previewing one, and carrying it out.

This side opens the graph, its context and its store. `resume.LiveResume` does the rest.
"""

from collections.abc import Awaitable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from typing import Any

from langgraph.graph.state import CompiledStateGraph
from langgraph.types import PregelExecutableTask

from timetravel.errors import Conflict, Invalid, first_line
from timetravel.formats.channels import NULL_TASK, ROOT
from timetravel.formats.rows import Key

from . import context, dry_run, patches
from .call_mode import Mode, invoke, mode_of
from .checkpoints import ThreadReader, require_stored_tasks
from .compat import ERROR_HANDLER, Graph, blank_channel, task_path_text
from .context import Supplies
from .dry_run import Plan
from .edit import amend, is_keyed_root, require_delta_history, require_valid_model, standalone_copy
from .error_codes import FOR_DECISIONS, FOR_LIVE_ACTIONS
from .event_loops import in_loop, side_loop, work_and_close
from .fields import StateChannel, editable_fields, levels
from .loader import LoadedGraph
from .older_stores import require_readable_later, require_stored_config
from .parallel_calls import noted_replies
from .patches import Around, InterceptedCall
from .pauses import find_head, find_pause
from .protocol.jobs import Gate, LiveJob, OperateJob, Outcome, Pause, Rehearsal, StandIn
from .recordings import raising, returning
from .resume import LiveResume, failure
from .savers.scratch import scratch_reader, serializer_for
from .savers.stores import OpenSaver
from .values import Misfit, coerce


async def preview(loaded: LoadedGraph, job: LiveJob | OperateJob) -> Outcome:
    """Make every check that needs no store. The context hook is called; no node runs."""
    run = _LiveRun(loaded, job)
    return await run.outcome_of(run.prepare())


async def carry_out(
    loaded: LoadedGraph, job: LiveJob | OperateJob, open_saver: OpenSaver, gate: Gate
) -> Outcome:
    """Rehearse the job, and then do it on the live store."""
    run = _LiveRun(loaded, job)
    return await run.outcome_of(run.carry_out(open_saver, gate))


class _LiveRun:
    """One job, with all that it has opened and how far it got."""

    def __init__(self, loaded: LoadedGraph, job: LiveJob | OperateJob) -> None:
        self._loaded = loaded
        self._job = job.live if isinstance(job, OperateJob) else job
        self._action = _LiveAction(job) if isinstance(job, OperateJob) else None
        self._wording = FOR_LIVE_ACTIONS if self._action else FOR_DECISIONS
        self._stack = AsyncExitStack()
        self._mode: Mode = "sync"
        self._rehearsal: Rehearsal | None = None
        self._resume: LiveResume | None = None

    async def _rehearse(self, graph: Graph) -> Plan:
        if self._action:
            return await self._action.rehearse(graph)
        return await dry_run.rehearse_decision(graph, self._job)

    async def prepare(self) -> tuple[Graph, Plan, Supplies]:
        loaded, job, stack = self._loaded, self._job, self._stack
        supplies = Supplies(context.restored_config(job))
        graph = await context.open_to_read(loaded, job, stack)
        plan = await self._rehearse(graph)
        if not loaded.spec.python:
            require_readable_later(graph, plan.paused)
        if job.action == "resume":
            if loaded.hook is None:
                require_stored_config(plan.paused)
            supplies = await context.gather_supplies(loaded, graph, job, plan.state, stack)
            if loaded.configurable:
                # The hook needs the state, which takes a graph to read; the factory needs the hook.
                graph = await context.open_to_run(loaded, supplies, stack)
                plan = await self._rehearse(graph)
            context.require_store(graph, supplies)
            self._mode = mode_of(loaded, graph, supplies.store)
        notes = dry_run.notes_on(plan) if plan.edited or not self._action else []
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

    async def outcome_of(self, work: Awaitable[object]) -> Outcome:
        """Do the work, close what it opened, and tell how it went."""
        raised, closing = await work_and_close(work, self._stack)
        warnings = [f"Cleaning up after the run failed: {first_line(closing)}"] if closing else []
        resume, outcome = self._resume, Outcome("succeeded")
        if raised is not None:
            started = bool(resume and resume.started)
            outcome = failure(raised, started=started, wording=self._wording)
        elif resume and resume.stopped:
            outcome = Outcome("stopped", stopped_at=resume.saver.last_step)
        if resume and resume.started:
            unused = self._action.unused if self._action else []
            warnings = [*resume.warnings, *warnings]
            warnings += [f"The result for {given.node} was not used." for given in unused]
            outcome = replace(outcome, details=resume.details)
        return replace(outcome, rehearsal=self._rehearsal, warnings=tuple(warnings))


class _LiveAction:
    """Rehearses a live action, and puts its stand-ins in place of their tasks as it runs.

    Stand-ins are put in as LangGraph starts each task, and not written to the store beforehand. So
    the node's own edges are followed with the run's real context, and a subgraph that a tool calls
    is reached though it cannot be found from its graph.
    """

    def __init__(self, job: OperateJob) -> None:
        self.unused = list(job.stand_ins)
        self._job, self._run_id = job, job.live.run_id
        self._updates: dict[tuple[Key, str], dict[str, Any]] = {}

    async def rehearse(self, graph: Graph) -> Plan:
        job, live = self._job, self._job.live
        if job.ending:
            return await dry_run.rehearse_ending(graph, live, ending=job.ending)
        if job.becomes:
            return await _rehearse_replacement(graph, live, becomes=job.becomes, adopts=job.adopts)
        # It names a pause when it tries again with the answer that a review was given.
        paused = find_pause(live) if isinstance(live.at, Pause) else find_head(live)
        plan = await dry_run.rehearse_at(graph, serializer_for(graph, live), paused)
        if self.unused:
            await self._check_stand_ins(graph, plan)
        return plan

    def stand_in(self, task: PregelExecutableTask) -> Around:
        """The hook for `patches.task_hook`."""
        return nullcontext(InterceptedCall(self._task_to_run(task)))

    async def _check_stand_ins(self, graph: Graph, plan: Plan) -> None:
        """Refuse a result that the state cannot take, which LangGraph would store for good."""
        job = plan.paused.job
        scratch = scratch_reader(graph, job, plan.serde)
        for given in self.unused:
            if given.partial:
                self._note_replies(plan, given)
                continue
            if given.replies:
                replies = await noted_replies(scratch, given.key, given.path)
                replies += [dry_run.given_message(reply, self._run_id) for reply in given.replies]
                self._updates[given.key, given.path] = {given.field: replies}
                continue
            try:
                self._updates[given.key, given.path] = await self._node_update(scratch, given)
            except (Misfit, Invalid) as error:
                cause = error.params.get("cause", error) if isinstance(error, Invalid) else error
                message = f"The result for {given.node} is refused: {str(cause).rstrip('.')}."
                raise Invalid(message, field="results") from None

    def _note_replies(self, plan: Plan, given: StandIn) -> None:
        """Put replies into the task's ledger, which gives them in place of making their calls."""
        for ledger in plan.ledgers.values():
            ns = ledger.place["configurable"]["checkpoint_ns"]
            if (ns, ledger.path) == (given.key.ns, given.path):
                ledger.by_hand = {
                    r.call_id: dry_run.given_message(r, self._run_id) for r in given.replies
                }
                return
        raise Conflict(f"The calls of {given.node} cannot be told apart. End the run instead.")

    async def _node_update(self, scratch: ThreadReader, given: StandIn) -> dict[str, Any]:
        graph = scratch.graph_at(given.key.ns)
        if not isinstance(graph, CompiledStateGraph):
            raise Misfit("its state is not declared in a StateGraph that can be found from here")
        _require_way_on(graph, given)
        values, fields = await scratch.values(given.key), editable_fields(graph)
        if is_keyed_root(fields, values):
            typed = {
                name: coerce(name, data, None, StateChannel())
                for name, data in given.update.items()
            }
            return {ROOT: values[ROOT] | typed} if typed else {}
        if unknown := given.update.keys() - fields.keys():
            raise Misfit(f"the state has no field {min(unknown)!r}. It has {', '.join(fields)}")
        update = {
            name: coerce(name, data, None, fields[name]) for name, data in given.update.items()
        }
        beside = [write[1:] for write in await scratch.writes(given.key) if write[0] != NULL_TASK]
        for (key, path), other in self._updates.items():
            if key == given.key and path != given.path:
                beside += other.items()
        after = {
            name: _reduced(graph, name, values, [v for to, v in beside if to == name] + [value])
            for name, value in update.items()
        }
        require_valid_model(graph.builder.state_schema, values, after)
        return update

    def _task_to_run(self, task: PregelExecutableTask) -> PregelExecutableTask:
        """The task to run: this one, or its stand-in."""
        started_at = Key(*next(reversed(task.config["configurable"]["checkpoint_map"].items())))
        for given in list(self.unused):
            if (given.key.ns, given.node) != (started_at.ns, task.name):
                continue
            if given.key != started_at:
                raise Conflict(f"{task.name} began anew, so it was stopped before it could act.")
            if task_path_text(task.path[:2]) == f"~{given.path}":
                self.unused.remove(given)
                if given.partial:
                    return task
                if given.error:
                    return raising(task, given.error)
                update = self._updates[given.key, given.path]
                return returning(task, list(update.items()), goto=given.goto)
        return task


def _require_way_on(graph: CompiledStateGraph[Any], given: StandIn) -> None:
    """Raise unless the run has a way on from the node. One that routes itself has no edge."""
    if given.error:
        if f"{ERROR_HANDLER}{given.node}" not in graph.nodes:
            raise Misfit("it has no error handler, so an error would only fail the run again")
        return
    node = graph.builder.nodes.get(given.node)
    ends = list(node.ends or ()) if node else []
    if ends and given.goto not in ends:
        raise Misfit(f"it chooses the next node itself, so choose one of {', '.join(ends)}")
    if given.goto and not ends:
        raise Misfit("its own edges say which node is next, so do not choose one")


def _reduced(graph: Graph, name: str, values: dict[str, Any], updates: list[Any]) -> Any:
    spec: Any = graph.channels[name]
    channel = spec.from_checkpoint(values[name]) if name in values else blank_channel(spec)
    try:
        channel.update(updates)
        return channel.get()
    except Exception as error:
        raise Misfit(f"writing it to {name} raised {first_line(error)}") from None


async def _rehearse_replacement(
    graph: Graph, job: LiveJob, *, becomes: LiveJob, adopts: bool
) -> Plan:
    """Plan a new head that is a copy of another checkpoint: a rollback, or an adopted result.

    One checkpoint is all that is written, so a crash leaves the old head or the new one.

    A rollback's copy is the child of its target. LangGraph's own `__copy__` makes a sibling, which
    hides the node that ran last, and with it a breakpoint that is declared after that node.
    """
    _require_one_namespace(graph)
    both = replace(job, checkpoints=[*job.checkpoints, *becomes.checkpoints])
    live, other, serde = find_head(job), find_head(becomes), serializer_for(graph, both)
    dry_run.require_later_clock(job)
    scratch = scratch_reader(graph, becomes, serde)
    await require_stored_tasks(scratch, other)
    require_delta_history(graph, await scratch.load(other.key), other)
    if adopts and await scratch.tasks(other.key):
        raise Invalid("The thread's own graph would run more nodes from the experiment's result.")
    plan, key = Plan(live, serde, {}, abandons=True), other.key
    if becomes.edits:
        amendment = await amend(scratch, other)
        key, plan.edited, plan.added = amendment.checkpoint.key, amendment.edited, amendment.added
    head = await standalone_copy(
        scratch, key, live if adopts else other, "update" if adopts else "fork"
    )
    plan.changes, plan.heads = [head], {"": head.key.checkpoint_id}
    plan.next = sorted(task.name for task in await scratch.tasks(key))
    return plan


def _require_one_namespace(graph: Graph) -> None:
    for path, level in levels(graph).items():
        if path and level.checkpointer is True:
            raise Invalid(
                f"The subgraph {path} keeps its own state (checkpointer=True), which would stay as "
                "it is now. Try the change in a fork, or edit the state instead."
            )
