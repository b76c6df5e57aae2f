"""Carrying out one decision on the application's own graph, with the executor's checks."""

import asyncio
import json
import logging
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.runtime import RunControl
from langgraph.types import Command

from timetravel.errors import Invalid, TimetravelError, first_line
from timetravel.formats.channels import CONTROL_WRITES, RUN_TAG
from timetravel.formats.rows import Key
from timetravel.formats.store_claims import Claimant, token_of
from timetravel.formats.wire import Record
from timetravel.runner import resume
from timetravel.runner.checkpoints import ThreadReader, bind, write_all
from timetravel.runner.context import restored_config
from timetravel.runner.fields import all_context_fields
from timetravel.runner.loader import Graph
from timetravel.runner.parallel_calls import LEDGERS
from timetravel.runner.patches import allow_stateless_subgraphs
from timetravel.runner.protocol.jobs import LiveJob, load_job
from timetravel.runner.recovery import rehearse_decision
from timetravel.runner.resume import STRICT_RESUME, StoreClaim
from timetravel.runner.savers.live import GatedSaver

from .events import Event
from .http import Dashboard, PushError
from .mirrors import Mirror
from .sync_adapter import Awaitable

log = logging.getLogger("timetravel.client")

# MERGED: The dashboard's side of one handed-over decision: asking for it, taking it, and reporting.

_PAUSES = (0.2, 1)
_LONGEST_SILENCE = 2  # which is also how late a cancellation can be noticed


class NotApplied(TimetravelError):
    """This call wrote nothing and ran no node.

    `state` is `gone` if the decision was taken elsewhere or withdrawn, `refused` if it failed a
    check and went back to its reviewer, and `later` if it still waits.
    """

    def __init__(self, message: str, state: str) -> None:
        super().__init__(message)
        self.state = state


class HandOver:
    """Its calls block. Each Hold has a claim of its own, so two in one process also exclude."""

    def __init__(self, endpoint: Dashboard, run: int) -> None:
        self._endpoint, self._run, self._claim = endpoint, int(run), uuid.uuid4().hex
        self._over = threading.Event()
        self.control = RunControl()
        self.claimant = Claimant(token_of(self._claim), f"the application, for run {self._run}")

    def _post(self, verb: str, body: Record, expect: str) -> Record:
        """Each of these requests is harmless to repeat."""
        route, text = f"feed/runs/{self._run}/{verb}", json.dumps(body)
        for pause in _PAUSES:
            try:
                return self._endpoint.post(route, text, expect={expect})
            except PushError as error:
                if 0 < error.status < 500:
                    raise
            time.sleep(pause)
        return self._endpoint.post(route, text, expect={expect})

    def _ask(self, verb: str, body: Record, wanted: str) -> Record:
        reply = self._post(verb, body, "state")
        if reply["state"] != wanted:
            raise NotApplied(reply["detail"], reply["state"])
        return reply

    def job(self) -> Record:
        job: Record = self._ask("offer", {}, "ready")["job"]
        return job

    def refuse(self, error: TimetravelError) -> NoReturn:
        body = {"error": str(error), "field": getattr(error, "field", "")}
        self._ask("refuse", body, "refused")
        raise NotApplied(str(error), "refused")

    def take(self) -> None:
        try:
            reply = self._ask("take", {"claim": self._claim}, "yours")
        except PushError:
            # It may be ours, with only the reply lost. Saying so spares a person the doubt.
            with suppress(PushError):
                error = "The application lost the dashboard's reply, and ran nothing."
                body = {"claim": self._claim, "status": "refused", "error": error}
                self._post("report", body, "status")
            raise
        pause = min(reply["report_within"] / 4, _LONGEST_SILENCE)
        threading.Thread(target=self._beat, args=[pause], daemon=True).start()

    def _beat(self, pause: float) -> None:
        """An outage does not stop the run: its effects are under way, and must be saved."""
        while not self._over.wait(pause):
            with suppress(PushError):
                if self._post("report", {"claim": self._claim}, "stop")["stop"]:
                    self.control.request_drain()

    def let_go(self) -> None:
        self._over.set()

    def report(self, **outcome: Any) -> None:
        try:
            self._post("report", {"claim": self._claim, **outcome}, "status")
        except PushError as error:
            log.warning("Run %s was not reported, so sync alone must show it: %s", self._run, error)


# These would aim the run at another checkpoint, or make LangGraph discard the answer.
_AIMING = ("checkpoint_id", "checkpoint_ns", "checkpoint_map", "run_id")
_OURS = ("durability", "control")


@dataclass(frozen=True, slots=True)
class _OpenGate:
    """The dashboard's grant is for good, so no write has to ask again."""

    claimant: Claimant
    suspending: bool = False

    async def start(self) -> None: ...

    async def permit_write(self) -> None: ...

    def on_stop(self, stop: Callable[[], None]) -> None: ...


class Applying:
    """Call `begin`; run `graph` with `arguments` if `resumes`; then always call `finish`."""

    def __init__(
        self,
        endpoint: Dashboard,
        decision: Event,
        graph: Graph,
        config: RunnableConfig | None,
        options: dict[str, Any],
        *,
        sync: bool,
    ) -> None:
        if not isinstance(graph.checkpointer, BaseCheckpointSaver):
            raise Invalid("The graph has no checkpointer. Pass the one that the application runs.")
        self._own = graph.checkpointer
        self._store = Awaitable(self._own) if sync else self._own
        self._config, self._options = config or {}, options
        self.graph: Any = graph
        self._check_call(decision)
        self._hold, self._patience = HandOver(endpoint, decision.run), endpoint.timeout
        self._thread_id = decision.thread_id
        self._taken = self._started = self.resumes = False

    def _check_call(self, decision: Event) -> None:
        """A mistake in the call leaves the decision waiting for a corrected one."""
        values = self._config.get("configurable", {})
        if decision.type != "decision.handed_over":
            raise Invalid(f"This event is a {decision.type}, and not a decision to carry out.")
        if str(values.get("thread_id", decision.thread_id)) != decision.thread_id:
            raise Invalid("The config names another thread than the decision's.")
        for name in (*filter(values.get, _AIMING), *(self._options.keys() & _OURS)):
            raise Invalid(f"Leave out {name}: it is set so that the decision applies exactly once.")
        needed = [name for name, must in all_context_fields(self.graph).items() if must]
        resumes = (decision.data.get("decision") or {}).get("action") == "resume"
        if resumes and needed and self._options.get("context") is None:
            raise Invalid(f"The graph needs {', '.join(needed)} in its context. Pass context=.")

    def _check_context(self, job: LiveJob) -> None:
        """Whatever the application passes is its own context, so only passing none is in doubt."""
        unsure = [
            name for name in all_context_fields(self.graph) if name not in job.context_defaults
        ]
        if job.action == "resume" and unsure and self._options.get("context") is None:
            raise Invalid(
                f"The graph's context has {', '.join(unsure)}, whose default may be wrong. Pass "
                "context= as the application does, or context={} if the defaults are right."
            )

    async def _flush(self) -> None:
        if isinstance(self._own, Mirror):
            await asyncio.to_thread(self._own.shipper.flush_thread, self._thread_id, self._patience)

    async def begin(self) -> None:
        await self._flush()
        record = await asyncio.to_thread(self._hold.job)
        self._live = ThreadReader(self.graph, self._store, self._thread_id)
        if await self._live.head("") is None:
            raise NotApplied("This graph's saver does not hold the decision's thread.", "later")
        gate = _OpenGate(self._hold.claimant)
        self._saver = saver = GatedSaver(self._store, gate, asyncio.get_running_loop())
        try:
            self._plan = plan = await rehearse_decision(self.graph, load_job(record))
            self._claim = StoreClaim(saver, plan)
            await self._claim.require_free()
            await resume.require_unchanged(self._live, plan)
        except TimetravelError as error:
            await asyncio.to_thread(self._hold.refuse, error)
        self._check_context(plan.paused.job)
        await asyncio.to_thread(self._hold.take)
        self._taken = True
        try:
            await self._claim.take()
            await resume.require_unchanged(self._live, plan)  # taking it took a while
        except TimetravelError as error:
            raise NotApplied(str(error), "refused") from None
        self._started = True
        await write_all(plan.changes, saver, self._thread_id)
        self._amended, self.resumes = len(saver.parents), plan.paused.job.action == "resume"
        if self.resumes:
            allow_stateless_subgraphs()
            saver.begin_run(plan.heads, plan.task_id)
            self.graph = bind(self.graph, saver)

    @property
    def arguments(self) -> dict[str, Any]:
        """For `invoke` or `stream`. The application's config goes over this turn's stored one."""
        plan, job = self._plan, self._plan.paused.job
        stored, given = restored_config(job), self._config
        configurable = {**stored["configurable"], **given.get("configurable", {})}
        # LangGraph stores configurable values as metadata, unless the metadata has the name.
        kept = {
            name: value for name, value in stored["metadata"].items() if name not in configurable
        }
        config = {
            **given,
            "configurable": {**configurable, STRICT_RESUME: True, LEDGERS: plan.ledgers},
            "metadata": {**kept, **given.get("metadata", {}), RUN_TAG: job.run_id},
        }
        gates = {
            "interrupt_before": [*self.graph.interrupt_before_nodes, *job.interrupt_before],
            "interrupt_after": [*self.graph.interrupt_after_nodes, *job.interrupt_after],
        }
        for side, nodes in gates.items():  # the call's own breakpoints never lift a declared one
            nodes.extend(self._options.get(side) or ())
        return {
            **self._options,
            **{side: "*" if "*" in nodes else nodes for side, nodes in gates.items()},
            "input": Command(resume={plan.interrupt_id: job.answer}) if plan.interrupt_id else None,
            "config": cast(RunnableConfig, config),
            "durability": "sync",
            "control": self._hold.control,
        }

    async def finish(self, error: BaseException | None) -> None:
        """Report the outcome. Raises if the run returned normally without having its effect."""
        try:
            if self._taken:
                await self._conclude(error)
        finally:
            self._hold.let_go()

    async def _conclude(self, error: BaseException | None) -> None:
        warnings: list[str] = []
        found: Exception | None = None
        if error is None:
            try:
                warnings += await self._confirm()
            except Exception as problem:
                error = found = problem
        if self._started:
            try:
                warnings += await resume.foreign_branches(self._live, self._saver, self._plan)
            except Exception as problem:
                warnings.append(f"The thread could not be read back: {first_line(problem)}")
        await self._claim.release(error)
        await self._flush()
        outcome = _outcome(error, self._started) | {"warnings": warnings, "written": self._tips()}
        if self._saver.watch.twice:
            outcome["ran_twice"] = True
        await asyncio.to_thread(self._hold.report, **outcome)
        if found:
            raise found

    async def _confirm(self) -> list[str]:
        resume.require_order(self._saver)
        if self.resumes:
            return resume.confirm_resumed(self._saver, self._plan, self._amended)
        await resume.require_heads(self._live, self._plan)
        return []

    def _tips(self) -> list[dict[str, Any]]:
        """The last checkpoint that was touched in each namespace, for sync to find."""
        written = self._saver.written
        last = dict(sorted({*self._saver.parents, *(key for key, _ in written)}))
        return [
            {
                "ns": ns,
                "checkpoint_id": checkpoint_id,
                "writes": [
                    [task, channel]
                    for (key, task), channels in written.items()
                    if key == Key(ns, checkpoint_id)
                    for channel in channels
                    if channel in CONTROL_WRITES
                ],
            }
            for ns, checkpoint_id in last.items()
        ]


def _outcome(error: BaseException | None, started: bool) -> dict[str, str]:
    if error is None:
        return {"status": "succeeded"}
    text = str(error) if isinstance(error, TimetravelError) else first_line(error)
    if not started:
        return {"status": "refused", "error": text}
    if isinstance(error, GraphDrained):
        return {"status": "cancelled", "error": "It was cancelled, and stopped between two steps."}
    if not isinstance(error, Exception):  # cancelled, or its reader left: a node may be half done
        return {"status": "broke_off"}
    trace = "".join(traceback.format_exception(error))[-100_000:]
    field = "answer" if is_invalid_resume(error) else ""
    return {"status": "failed", "error": text, "traceback": trace, "field": field}
