"""Carrying out a rehearsed plan on a live thread, at most once.

This is the only way by which a decision or a live action reaches a store, in a worker's child
(`live_jobs`) as in the application (`client.handover`). The two differ only in their `Gate`.
"""

import asyncio
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Command

from timetravel.errors import Conflict, Invalid, TimetravelError, first_line
from timetravel.formats import store_claims
from timetravel.formats.channels import CLAIM, CONTROL_WRITES, INTERRUPT, NULL_TASK, RESUME
from timetravel.formats.rows import Encoded, Key
from timetravel.formats.tasks import read_interrupts, task_ns

from . import patches
from .backports import BACKPORTS, Backports, has_one_id
from .call_mode import breakpoints
from .checkpoints import Saver, ThreadReader, address, bind, open_questions, write_all
from .compat import (
    Graph,
    GraphDrained,
    RunControl,
    control_option,
    is_invalid_resume,
    with_strict_resume,
    with_values,
)
from .dry_run import Plan
from .error_codes import FOR_DECISIONS, Wording, conflict, worded
from .parallel_calls import LEDGERS
from .protocol.jobs import Gate, Outcome
from .savers.live import GatedSaver
from .values import shown


class LiveResume:
    """One plan's way into a live store.

    Call `begin`. If `resumes`, invoke or stream `graph` with `arguments`. Then call `finish`,
    whatever was raised on the way. Until `started`, nothing but a store claim has been written.

    `loop` is the event loop that `store` belongs to. `config` and `options` are for LangGraph.
    """

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        *,
        store: Saver,
        loop: asyncio.AbstractEventLoop,
        gate: Gate,
        config: RunnableConfig,
        options: dict[str, Any],
        wording: Wording = FOR_DECISIONS,
    ) -> None:
        self._plan, self._job, self._gate, self._wording = plan, plan.paused.job, gate, wording
        self.saver = GatedSaver(store, gate, loop)
        self._live = ThreadReader(graph, self.saver, self._job.thread_id)
        self._claim = _StoreClaim(self.saver, plan)
        self._control = RunControl()
        self._backports = Backports(self._control, plan.interrupt_id, has_one_id(plan.paused))
        self._planned_checkpoints = 0
        self.resumes = self._job.action == "resume"
        self.graph: Any = bind(graph, self.saver)
        self.arguments = self._arguments(config, options) if self.resumes else {}
        self.started = False
        self.stopped = False  # between two steps, because it was asked to
        self.warnings: list[str] = []

    def _arguments(self, config: RunnableConfig, options: dict[str, Any]) -> dict[str, Any]:
        plan, job = self._plan, self._job
        answers = {plan.interrupt_id: job.answer}
        own = {
            LEDGERS: plan.ledgers,
            BACKPORTS: self._backports if self._backports.needed else None,
        }
        return {
            **options,
            **breakpoints(self.graph, job, options),
            "input": Command(resume=answers) if plan.paused.question else None,
            "config": with_strict_resume(with_values(config, own)),
            "durability": "sync",
            **control_option(self._control),
        }

    async def begin(self) -> None:
        """Check the thread, pass the gate, take the store claim, check again, and write."""
        plan, saver = self._plan, self.saver
        standing, history = plan.paused.standing, plan.paused.history
        if self.resumes:
            patches.install(*patches.SYNC_DURABILITY)
            if self._backports.needed:
                patches.install(*patches.BACKPORTS)
            if plan.ledgers:
                patches.install(*patches.PARALLEL_CALLS)
            self._gate.on_stop(self._control.request_drain)
        await self._require_unchanged()
        await self._claim.require_free()
        await self._gate.start()
        await self._claim.take()
        await self._require_unchanged()  # the gate may have taken a while
        self.started = True
        await write_all(plan.changes, saver, self._job.thread_id)
        if self.resumes:
            self._planned_checkpoints = len(saver.parents)
            saver.begin_run(plan.heads, plan.task_id)
            saver.watch.between_steps = self._suspend_on_request
            saver.watch.still_waits = self._still_waits
            if self._backports.one_id:
                tasks = [task for key in standing.heads for task in history.tasks(key)]
                failed = [task.id for task in tasks if task.id and task.error is not None]
                saver.watch.outdated_errors = {plan.renamed.get(one, one) for one in failed}

    async def finish(self, error: BaseException | None) -> None:
        """Confirm the effect, look for a second party, and release the store claim.

        `error` is what `begin` or the graph raised. Raises if neither failed, and yet the plan had
        no effect.
        """
        self.stopped = self.started and isinstance(error, GraphDrained)
        try:
            if self.started and (error is None or self.stopped):
                await self._confirm()
        except BaseException as problem:
            error, self.stopped = problem, False
            raise
        finally:
            if self.started:
                try:
                    self.warnings += await self._foreign_branches()
                except Exception as problem:
                    self.warnings.append(
                        f"The thread could not be read back: {first_line(problem)}"
                    )
            await self._claim.release(error)

    @property
    def details(self) -> dict[str, Any]:
        """What the run's result says beside its warnings."""
        return {"ran_twice": True} if self.saver.watch.twice else {}

    def _suspend_on_request(self) -> None:
        """Stop after a step of the root graph. Within a subgraph, its node would later repeat."""
        if self._gate.suspending:
            self._control.request_drain()

    def _still_waits(self, ns: str, saved: CheckpointTuple) -> bool:
        """Whether nobody has answered the question since the last check.

        LangGraph looks only in new versions, and cannot tell two questions that have one ID.
        """
        plan, question = self._plan, self._plan.paused.question
        if question is None:
            return True
        writes = saved.pending_writes or []
        bare = any(write[:2] == (NULL_TASK, RESUME) and write[2] is not None for write in writes)
        if not ns and (bare or all(q.id != plan.interrupt_id for q in open_questions(writes))):
            return False
        # An `@task` and its caller both have the question, and a store may not tell them apart.
        asked = question.interrupt.id
        askers = [t for t in plan.paused.tasks if any(q.id == asked for q in t.interrupts)]
        known = {t.id: len(t.answers) for t in askers} | {plan.task_id: question.number}
        return ns != plan.key.ns or not any(
            name not in CONTROL_WRITES or (name == RESUME and len(value) > known[by])
            for by, name, value in writes
            if by in known
        )

    async def _require_unchanged(self) -> None:
        """Raise Conflict unless the store holds the reviewed heads, with the reviewed writes.

        Every write counts: an edit made from stale rows would lose a sibling's finished work.
        """
        plan, live = self._plan, self._live
        paused, load = plan.paused, plan.serde.loads_typed
        for ns, checkpoint_id in self._job.heads.items():
            saved = await self.saver.aget_tuple(address(live.thread_id, ns))
            if saved is None and not ns:
                raise Conflict(
                    "The thread is not in the store: check the source's address and schema."
                )
            if saved is None or saved.checkpoint["id"] != checkpoint_id:
                raise conflict("moved")
            reviewed = Counter(
                self._fingerprint(row.task_id, row.channel, load(row.value))
                for row in paused.history.writes(Key(ns, checkpoint_id))
                if row.channel != CLAIM
            )
            stored = [write for write in saved.pending_writes or () if write[1] != CLAIM]
            if reviewed != Counter(self._fingerprint(*write) for write in stored):
                raise conflict("moved")
        # A subgraph that has started leaves no write at its caller.
        for task in () if paused.question or plan.abandons else await live.tasks(paused.key):
            inner = f"{task_ns(paused.key.ns, task.name)}:{task.id}"
            known = any(other.id == task.id and other.finished for other in paused.tasks)
            if not known and inner not in self._job.heads and await live.head(inner):
                raise conflict("moved")

    def _fingerprint(self, task_id: str, channel: str, value: Any) -> tuple[str, str, str]:
        """A write in a form to compare. Only control rows are ever replaced, so have a value."""
        if channel == INTERRUPT:
            asked = read_interrupts(Encoded(*self._plan.serde.dumps_typed(value)))
            return task_id, channel, repr([(question.id, question.digest) for question in asked])
        return task_id, channel, repr(shown(value)) if channel in CONTROL_WRITES else ""

    async def _confirm(self) -> None:
        # First, since with a wrong clock the other checks would advise trying again.
        if any(key.checkpoint_id <= parent for key, parent in self.saver.parents.items()):
            raise conflict("out_of_order")
        if self.stopped:
            if not self.saver.written:
                self.warnings.append(self._wording["stopped_early"])
        elif self.resumes:
            self._confirm_resumed()
        else:  # an edit or a rejection that is not the head has no effect
            for ns, checkpoint_id in self._plan.heads.items():
                if await self._live.head(ns) != Key(ns, checkpoint_id):
                    raise conflict("overtaken")

    def _confirm_resumed(self) -> None:
        """Raise unless the pause was passed. LangGraph returns normally though it did nothing."""
        plan, saver, question = self._plan, self.saver, self._plan.paused.question
        if question is None:
            stepped = len(saver.parents) > self._planned_checkpoints
            if not (stepped or any(key == plan.key for key, _ in saver.written)):
                raise conflict("idle")
            return
        task_id, number = self._backports.receiver or (plan.task_id, question.number)
        task = (plan.key, task_id)
        written = saver.written.get(task, set())
        if RESUME in written and saver.answers.get(task, 0) > number:
            self.warnings += [text for ledger in plan.ledgers.values() for text in ledger.warnings]
        elif written - CONTROL_WRITES:
            self.warnings.append(
                f"{question.task.name or ''} finished without asking the question again, so the "
                "answer may not have been used."
            )
        else:
            raise Conflict(
                "The answer was not consumed: reload the thread to see what it is waiting for."
            )

    async def _foreign_branches(self) -> list[str]:
        """Warnings of checkpoints that others wrote meanwhile. No lock binds the application."""
        if self.saver.watch.twice:
            return []  # the run says more than this
        warnings = []
        for ns, head in self._job.heads.items():
            ours = {key.checkpoint_id for key in self.saver.parents if key.ns == ns}
            newest = self.saver.alist(address(self._job.thread_id, ns), limit=len(ours) + 1)
            ids = [saved.checkpoint["id"] async for saved in newest]
            if foreign := [found for found in ids if found > head and found not in ours]:
                warnings.append(
                    f"Something else wrote checkpoint {foreign[0]} to this thread during the run. "
                    "If it resumed the same pause, nodes ran twice: check their effects."
                )
        return warnings


def failure(error: BaseException, *, started: bool, wording: Wording = FOR_DECISIONS) -> Outcome:
    """The outcome of a live job that raised: `refused` before it had started, else `failed`."""
    explained = isinstance(error, TimetravelError)
    text = worded(error, wording) if isinstance(error, TimetravelError) else first_line(error)
    if not (started or explained):
        text = f"Nothing ran, because a check raised {text} (see the traceback)."
    trace = "".join(traceback.format_exception(error)) if started or not explained else ""
    return Outcome("failed" if started else "refused", text, trace, field_at_fault(error))


def field_at_fault(error: BaseException) -> str:
    if is_invalid_resume(error):
        return "answer"
    return error.field if isinstance(error, Invalid) else ""


class _StoreClaim:
    """A run's claim on the root head. `formats.store_claims` describes the rows.

    It is the next claim after those that were reviewed, so any that came since is in its way.
    """

    def __init__(self, saver: GatedSaver, plan: Plan) -> None:
        job = plan.paused.job
        self._saver, self._thread_id, self._head = saver, job.thread_id, job.heads[""]
        self._number = (
            store_claims.stored_claim(plan.paused.history, Key("", self._head)).number + 1
        )
        self._taken = False

    async def require_free(self) -> bool:
        """Raise Conflict if somebody else has this claim. Returns whether this run has it."""
        saved = await self._saver.aget_tuple(address(self._thread_id, "", self._head))
        if saved is None:
            return False  # the check of the thread's heads says what is wrong
        found = store_claims.latest_claim(self._head, saved.metadata, saved.pending_writes or ())
        ours = found.number == self._number and found.token == self._saver.claimant.token
        if found.number >= self._number and not ours:
            raise Conflict(f"This step was taken first by {found.by}, so nothing ran from here.")
        return ours

    async def take(self) -> None:
        await self._write(self._head, store_claims.claim_id(self._head, self._number))
        self._taken = await self.require_free()
        if not self._taken:
            raise Conflict("The store did not keep this run's claim on the step, so nothing ran.")

    async def release(self, error: BaseException | None) -> None:
        """Release it at the head that the run leaves, unless the store may lack some of the run."""
        if not self._taken or self._saver.watch.lost_a_save or not store_claims.has_ended(error):
            return
        made = self._saver.last_step
        head, number = (made, 0) if made else (self._head, self._number)
        with suppress(Exception):  # left open, it only makes the next party ask a person
            await self._write(head, store_claims.release_id(head, number))

    async def _write(self, checkpoint_id: str, task_id: str) -> None:
        await self._saver.put_claim(address(self._thread_id, "", checkpoint_id), task_id)
