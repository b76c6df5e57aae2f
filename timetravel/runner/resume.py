"""Previewing a decision, and carrying it out on a live thread."""

import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.runtime import RunControl
from langgraph.types import Command

from timetravel.errors import Conflict, Invalid, TimetravelError, first_line
from timetravel.formats.channels import CLAIM, CONTROL_WRITES, INTERRUPT, RESUME
from timetravel.formats.rows import Encoded, Key
from timetravel.formats.store_claims import (
    claim_id,
    has_ended,
    latest_claim,
    release_id,
    stored_claim,
)
from timetravel.formats.tasks import read_interrupts, task_ns
from timetravel.runner.protocol.jobs import Gate, LiveJob, OperateJob, Outcome, Pause, Rehearsal
from timetravel.runner.savers.live import GatedSaver
from timetravel.runner.savers.scratch import serializer_for
from timetravel.runner.savers.stores import OpenSaver

from .call_mode import Mode, invoke, mode_of
from .checkpoints import Saver, ThreadReader, address, bind, write_all
from .context import Supplies, gather_supplies, open_to_read, require_store, restored_config
from .dry_run import Plan, notes_on, rehearse_at
from .event_loops import in_loop, side_loop
from .loader import Graph, LoadedGraph
from .parallel_calls import LEDGERS
from .patches import allow_stateless_subgraphs
from .pauses import MOVED, find_head, find_pause
from .recovery import StandIns, rehearse_decision, rehearse_ending
from .rollback import rehearse_replacement
from .values import shown

# MERGED: Checking the live store: that it is as reviewed, and afterwards that the decision took.


async def require_unchanged(live: ThreadReader, plan: Plan) -> None:
    """Every write counts: an edit made from stale rows would lose a sibling's finished work."""
    paused, load = plan.paused, plan.serde.loads_typed
    for ns, checkpoint_id in paused.job.heads.items():
        key = Key(ns, checkpoint_id)
        saved = await live.saver.aget_tuple(address(live.thread_id, ns))
        if saved is None and not ns:
            raise Conflict("The thread is not in the store: check the source's address and schema.")
        if saved is None or saved.checkpoint["id"] != checkpoint_id:
            raise Conflict(MOVED)
        reviewed = Counter(
            _mark(plan, row.task_id, row.channel, load(row.value))
            for row in paused.history.writes(key)
            if row.channel != CLAIM
        )
        stored = [write for write in saved.pending_writes or () if write[1] != CLAIM]
        if reviewed != Counter(_mark(plan, *write) for write in stored):
            raise Conflict(MOVED)
    # A subgraph that has started leaves no write at its caller.
    for task in () if paused.question or plan.abandons else await live.tasks(paused.key):
        inner = f"{task_ns(paused.key.ns, task.name)}:{task.id}"
        known = any(other.id == task.id and other.finished for other in paused.tasks)
        if not known and inner not in paused.job.heads and await live.head(inner):
            raise Conflict(MOVED)


def _mark(plan: Plan, task_id: str, channel: str, value: Any) -> tuple[str, str, str]:
    """Only control rows are ever replaced, so only their values need comparing."""
    if channel == INTERRUPT:
        asked = read_interrupts(Encoded(*plan.serde.dumps_typed(value)))
        return task_id, channel, repr([(question.id, question.digest) for question in asked])
    return task_id, channel, repr(shown(value)) if channel in CONTROL_WRITES else ""


async def require_heads(live: ThreadReader, plan: Plan) -> None:
    """An edit or a rejection that is not the head has no effect."""
    for ns, checkpoint_id in plan.heads.items():
        if await live.head(ns) != Key(ns, checkpoint_id):
            raise Conflict("The application moved the thread first, so the decision had no effect.")


def require_order(saver: GatedSaver) -> None:
    if any(key.checkpoint_id <= parent for key, parent in saver.parents.items()):
        raise Conflict(
            "A new checkpoint sorts before its parent, so the thread still looks paused. Do not "
            "decide again: correct this machine's clock, and check what the run did."
        )


def confirm_resumed(saver: GatedSaver, plan: Plan, amended: int) -> list[str]:
    """LangGraph returns normally from a resume that did nothing. The result is warnings."""
    question = plan.paused.question
    if question is None:
        if len(saver.parents) > amended or any(key == plan.key for key, _ in saver.written):
            return []
        raise Conflict("The run did not pass the breakpoint, and no node ran.")
    task = (plan.key, plan.task_id)
    written = saver.written.get(task, set())
    if RESUME in written and saver.answers.get(task, 0) > question.number:
        return [warning for ledger in plan.ledgers.values() for warning in ledger.warnings]
    if written - CONTROL_WRITES:
        return [_unasked(question.task.name)]
    raise Conflict("The answer was not consumed: reload the thread to see what it is waiting for.")


def _unasked(node: str | None) -> str:
    return (
        f"{node} finished without asking the question again, so the answer may not have been used."
    )


async def foreign_branches(live: ThreadReader, saver: GatedSaver, plan: Plan) -> list[str]:
    """The thread's lock does not bind the application, which may have resumed it too."""
    if saver.watch.twice:
        return []  # the run says more than this
    warnings = []
    for ns, head in plan.paused.job.heads.items():
        ours = {key.checkpoint_id for key in saver.parents if key.ns == ns}
        newest = live.saver.alist(address(live.thread_id, ns), limit=len(ours) + 1)
        ids = [saved.checkpoint["id"] async for saved in newest]
        if foreign := [found for found in ids if found > head and found not in ours]:
            warnings.append(
                f"Something else wrote checkpoint {foreign[0]} to this thread during the run. If "
                "it resumed the same pause, nodes ran twice: check their effects."
            )
    return warnings


# MERGED: Taking and releasing a live run's claim in the store. `formats.claims` describes the rows.


class StoreClaim:
    """The next claim after those that were reviewed, so any that came since is in its way."""

    def __init__(self, saver: GatedSaver, plan: Plan) -> None:
        job = plan.paused.job
        self._saver, self._thread_id, self._head = saver, job.thread_id, job.heads[""]
        self._number = stored_claim(plan.paused.history, Key("", self._head)).number + 1
        self._taken = False

    async def require_free(self) -> None:
        """Raises Conflict if somebody else has this claim."""
        saved = await self._saver.aget_tuple(address(self._thread_id, "", self._head))
        if saved is None:
            return  # the check of the thread's heads says what is wrong
        found = latest_claim(self._head, saved.metadata, saved.pending_writes or ())
        if found.number == self._number and found.token == self._saver.claimant.token:
            self._taken = True
        elif found.number >= self._number:
            raise Conflict(f"This step was taken first by {found.by}, so nothing ran from here.")

    async def take(self) -> None:
        await self._write(self._head, claim_id(self._head, self._number))
        await self.require_free()
        if not self._taken:
            raise Conflict("The store did not keep this run's claim on the step, so nothing ran.")

    async def release(self, error: BaseException | None) -> None:
        """At the head that the run leaves. It stays open if the store may lack some of what ran."""
        if not self._taken or self._saver.watch.lost_a_save or not has_ended(error):
            return
        made = self._saver.last_step
        head, number = (made, 0) if made else (self._head, self._number)
        with suppress(Exception):  # left open, it only makes the next party ask a person
            await self._write(head, release_id(head, number))

    async def _write(self, checkpoint_id: str, task_id: str) -> None:
        await self._saver.put_claim(address(self._thread_id, "", checkpoint_id), task_id)


STRICT_RESUME = "__pregel_strict_resume"


@dataclass(frozen=True, slots=True)
class Procedure:
    """How a job is worked out on a scratch copy, and what a person is told about the result."""

    rehearse: Callable[[Graph, LiveJob], Awaitable[Plan]]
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


async def preview(loaded: LoadedGraph, job: LiveJob, how: Procedure = DECIDING) -> Outcome:
    """Every check that needs no store. The context hook is called; no node runs."""
    return await _conclude(lambda attempt: _prepare(loaded, job, how, attempt))


async def decide(
    loaded: LoadedGraph,
    job: LiveJob,
    open_saver: OpenSaver,
    gate: Gate,
    how: Procedure = DECIDING,
) -> Outcome:
    async def work(attempt: _Attempt) -> None:
        graph, plan, supplies = await _prepare(loaded, job, how, attempt)
        saver = await attempt.stack.enter_async_context(_opened(open_saver(plan.serde), gate))
        live = ThreadReader(graph, saver, job.thread_id)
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
    loaded: LoadedGraph, job: LiveJob, how: Procedure, attempt: _Attempt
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


# MERGED: Acting on a live thread where no review is decided. It takes the same care as a decision.

# The checks are shared with decisions, whose advice is for a reviewer.
_ADVICE = {
    MOVED: "The thread has moved on since it was previewed: look at it again.",
    "decide without edits": "roll back to an earlier step, and edit the state there",
    "Edit it at a later pause": "Roll back to this step with the edit instead",
    "the decision had no effect": "this had no effect",
    "did not pass the breakpoint, and no node ran": "ended, though no node ran",
    "the pause still stands": "the thread is as it was",
    "Do not decide again": "Do not try again",
}


async def rehearse_operation(loaded: LoadedGraph, job: OperateJob) -> Outcome:
    stand_ins = StandIns(job.stand_ins, job.live.run_id)
    return _reported(await preview(loaded, job.live, _procedure(job, stand_ins)))


async def operate(
    loaded: LoadedGraph, job: OperateJob, open_saver: OpenSaver, gate: Gate
) -> Outcome:
    stand_ins = StandIns(job.stand_ins, job.live.run_id)
    with stand_ins.in_place() if job.stand_ins else nullcontext():
        outcome = await decide(loaded, job.live, open_saver, gate, _procedure(job, stand_ins))
    if outcome.status != "refused":
        unused = [f"The result for {given.node} was not used." for given in stand_ins.unused]
        outcome = replace(outcome, warnings=(*outcome.warnings, *unused))
    return _reported(outcome)


def _procedure(job: OperateJob, stand_ins: StandIns) -> Procedure:
    if job.ending:
        return Procedure(partial(rehearse_ending, ending=job.ending), _notes)
    if job.becomes is None:
        return Procedure(partial(_rehearse_in_place, stand_ins=stand_ins), _notes)
    return Procedure(partial(rehearse_replacement, becomes=job.becomes, adopts=job.adopts), _notes)


async def _rehearse_in_place(graph: Graph, job: LiveJob, *, stand_ins: StandIns) -> Plan:
    """A job names a question when it tries again with the answer that a review was given."""
    paused = find_pause(job) if isinstance(job.at, Pause) else find_head(job)
    plan = await rehearse_at(graph, serializer_for(graph, job), paused)
    if stand_ins.unused:
        await stand_ins.check(graph, plan)
    return plan


def _notes(plan: Plan) -> list[str]:
    return notes_on(plan) if plan.edited else []


def _reported(outcome: Outcome) -> Outcome:
    """Edited values stay out of the run's result: they may hold what was masked in the form."""
    return replace(
        outcome,
        error=_reworded(outcome.error),
        warnings=tuple(map(_reworded, outcome.warnings)),
        rehearsal=outcome.rehearsal and replace(outcome.rehearsal, edited={}),
    )


def _reworded(text: str) -> str:
    for said, meant in _ADVICE.items():
        text = text.replace(said, meant)
    return text
