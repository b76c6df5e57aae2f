"""Carrying out a handed-over decision in the application, on its own graph and saver.

`runner.resume.LiveResume` does the work, as it does for a worker. Here its gate is the dashboard's
API, which grants each decision only once.
"""

import asyncio
import json
import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from langchain_core.runnables import RunnableConfig

from timetravel.errors import Invalid, TimetravelError
from timetravel.formats.channels import CONTROL_WRITES, RUN_TAG
from timetravel.formats.rows import Key
from timetravel.formats.store_claims import Claimant, has_ended, token_of
from timetravel.formats.wire import Record
from timetravel.runner.abilities import refusal_of_hand_over
from timetravel.runner.checkpoints import ThreadReader
from timetravel.runner.compat import Graph
from timetravel.runner.context import restored_config
from timetravel.runner.dry_run import rehearse_decision
from timetravel.runner.fields import all_context_fields
from timetravel.runner.protocol.jobs import LiveJob, load_job
from timetravel.runner.resume import LiveResume, failure
from timetravel.runner.savers.live import GatedSaver

from .claims import saver_of
from .events import Event
from .http import Dashboard, PushError
from .mirrors import Mirror
from .sync_adapter import AsyncAdapter

log = logging.getLogger("timetravel.client")

_RETRY_PAUSES = (0.2, 1)
_LONGEST_SILENCE = 2  # which is also how late a cancellation can be noticed
_MAX_TRACEBACK = 100_000
# These would aim the run at another checkpoint, or make LangGraph discard the answer.
_RESERVED_VALUES = ("checkpoint_id", "checkpoint_ns", "checkpoint_map", "run_id")
_RESERVED_OPTIONS = ("durability", "control")


class NotApplied(TimetravelError):
    """This call wrote nothing and ran no node.

    `state` is `gone` if the decision was taken elsewhere or withdrawn, `refused` if it failed a
    check and went back to its reviewer, and `later` if it still waits.
    """

    def __init__(self, message: str, state: str) -> None:
        super().__init__(message)
        self.state = state


class HandedDecision:
    """One try at a decision: fetching it, running it through a LiveResume, and reporting.

    Call `begin`, run the graph of what it returns if that `resumes`, and always call `finish`.
    """

    def __init__(
        self,
        dashboard: Dashboard,
        decision: Event,
        graph: Graph,
        config: RunnableConfig | None,
        options: dict[str, Any],
        *,
        sync: bool,
    ) -> None:
        self._saver = saver_of(graph)
        self._store = AsyncAdapter(self._saver) if sync else self._saver
        self._graph, self._config, self._options = graph, config or {}, options
        self._check_call(decision)
        self._gate = _DashboardGate(dashboard, decision.run, self._check_context)
        self._thread_id, self._timeout = decision.thread_id, dashboard.timeout

    async def begin(self) -> LiveResume:
        """Take the decision and write its edits, or raise NotApplied."""
        gate = self._gate
        if refusal := await asyncio.to_thread(refusal_of_hand_over):
            raise NotApplied(refusal, "later")
        await self._flush()
        record = await asyncio.to_thread(gate.fetch_job)
        if await ThreadReader(self._graph, self._store, self._thread_id).head("") is None:
            raise NotApplied("This graph's saver does not hold the decision's thread.", "later")
        try:
            self._job = load_job(record)
            self._resume = LiveResume(
                self._graph,
                await rehearse_decision(self._graph, self._job),
                store=self._store,
                loop=asyncio.get_running_loop(),
                gate=gate,
                config=_merged_config(self._job, self._config),
                options=self._options,
            )
            await self._resume.begin()
        except TimetravelError as error:
            if not gate.reached:
                await asyncio.to_thread(gate.refuse, error)
            if gate.taken and not self._resume.started:
                raise NotApplied(str(error), "refused") from None
            raise
        return self._resume

    async def finish(self, error: BaseException | None) -> None:
        """Report the outcome. Raises if the run returned normally without having its effect."""
        try:
            if self._gate.taken:
                try:
                    await self._resume.finish(error)
                except Exception as problem:
                    await self._report(problem)
                    raise
                await self._report(error)
        finally:
            self._gate.close()

    def _check_call(self, decision: Event) -> None:
        """Raise on a mistake in the call, which leaves the decision waiting for a corrected one."""
        values = self._config.get("configurable", {})
        if decision.type != "decision.handed_over":
            raise Invalid(f"This event is a {decision.type}, and not a decision to carry out.")
        if str(values.get("thread_id", decision.thread_id)) != decision.thread_id:
            raise Invalid("The config names another thread than the decision's.")
        options = self._options.keys() & _RESERVED_OPTIONS
        for name in (*filter(values.get, _RESERVED_VALUES), *options):
            raise Invalid(f"Leave out {name}: it is set so that the decision applies exactly once.")
        needed = [name for name, must in all_context_fields(self._graph).items() if must]
        resumes = (decision.data.get("decision") or {}).get("action") == "resume"
        if resumes and needed and self._options.get("context") is None:
            raise Invalid(f"The graph needs {', '.join(needed)} in its context. Pass context=.")

    def _check_context(self) -> None:
        """Raise if the call has no context, and the graph's set-up does not accept each default."""
        job, fields = self._job, all_context_fields(self._graph)
        unsure = [name for name in fields if name not in job.context_defaults]
        if job.action == "resume" and unsure and self._options.get("context") is None:
            raise Invalid(
                f"The graph's context has {', '.join(unsure)}, whose default may be wrong. Pass "
                "context= as the application does, or context={} if the defaults are right."
            )

    async def _flush(self) -> None:
        if isinstance(self._saver, Mirror):
            flush = self._saver.shipper.flush_thread
            await asyncio.to_thread(flush, self._thread_id, self._timeout)

    async def _report(self, error: BaseException | None) -> None:
        resume = self._resume
        await self._flush()
        facts = {"warnings": resume.warnings, "written": _last_written(resume.saver)}
        await asyncio.to_thread(self._gate.report, _ending(resume, error) | facts | resume.details)


class _DashboardGate:
    """The `Gate` of a handed-over decision, and its requests to the dashboard, which block.

    Each gate has a token of its own, so two in one process also exclude each other.
    """

    suspending = False

    def __init__(self, dashboard: Dashboard, run: int, last_check: Callable[[], None]) -> None:
        self._dashboard, self._run, self._last_check = dashboard, int(run), last_check
        self._token = uuid.uuid4().hex
        self._closed = threading.Event()
        self._stop: Callable[[], None] = lambda: None
        self.claimant = Claimant(token_of(self._token), f"the application, for run {self._run}")
        self.reached = False  # the decision has passed the checks that come before the gate
        self.taken = False

    async def start(self) -> None:
        self.reached = True
        self._last_check()
        await asyncio.to_thread(self._take)
        self.taken = True

    async def permit_write(self) -> None:
        """The dashboard's grant is for good, so no write has to ask again."""

    def on_stop(self, stop: Callable[[], None]) -> None:
        self._stop = stop

    def fetch_job(self) -> Record:
        job: Record = self._ask("offer", {}, "ready")["job"]
        return job

    def refuse(self, error: TimetravelError) -> NoReturn:
        """Send the decision back to its reviewer."""
        self._ask("refuse", {"error": str(error), "field": getattr(error, "field", "")}, "refused")
        raise NotApplied(str(error), "refused")

    def report(self, outcome: Record) -> None:
        try:
            self._post("report", {"claim": self._token, **outcome}, "status")
        except PushError as error:
            log.warning("Run %s was not reported, so sync alone must show it: %s", self._run, error)

    def close(self) -> None:
        self._closed.set()

    def _take(self) -> None:
        try:
            reply = self._ask("take", {"claim": self._token}, "yours")
        except PushError:
            # It may be ours, with only the reply lost. Saying so spares a person the doubt.
            with suppress(PushError):
                error = "The application lost the dashboard's reply, and ran nothing."
                body = {"claim": self._token, "status": "refused", "error": error}
                self._post("report", body, "status")
            raise
        pause = min(reply["report_within"] / 4, _LONGEST_SILENCE)
        threading.Thread(target=self._send_heartbeats, args=[pause], daemon=True).start()

    def _send_heartbeats(self, pause: float) -> None:
        while not self._closed.wait(pause):
            # An outage does not stop the run: its effects are under way, and must be saved.
            with suppress(PushError):
                if self._post("report", {"claim": self._token}, "stop")["stop"]:
                    self._stop()

    def _ask(self, verb: str, body: Record, wanted: str) -> Record:
        reply = self._post(verb, body, "state")
        if reply["state"] != wanted:
            raise NotApplied(reply["detail"], reply["state"])
        return reply

    def _post(self, verb: str, body: Record, expect: str) -> Record:
        """Send a request, with retries. Each of them is harmless to repeat."""
        route, text = f"feed/runs/{self._run}/{verb}", json.dumps(body)
        for pause in _RETRY_PAUSES:
            try:
                return self._dashboard.post(route, text, expect={expect})
            except PushError as error:
                if 0 < error.status < 500:
                    raise
            time.sleep(pause)
        return self._dashboard.post(route, text, expect={expect})


def _merged_config(job: LiveJob, given: RunnableConfig) -> RunnableConfig:
    """The application's config, over the one that was stored with this turn."""
    stored = restored_config(job)
    configurable = {**stored["configurable"], **given.get("configurable", {})}
    # LangGraph stores configurable values as metadata, unless the metadata has the name.
    kept = {name: value for name, value in stored["metadata"].items() if name not in configurable}
    metadata = {**kept, **given.get("metadata", {}), RUN_TAG: job.run_id}
    return {**given, "configurable": configurable, "metadata": metadata}


def _ending(resume: LiveResume, error: BaseException | None) -> Record:
    """How the run ended, as the dashboard is told."""
    if error is None:
        return {"status": "succeeded"}
    if resume.stopped:
        return {"status": "cancelled", "error": "It was cancelled, and stopped between two steps."}
    if resume.started and not has_ended(error):  # its task was cancelled, or its reader left
        return {"status": "broke_off"}
    outcome = failure(error, started=resume.started)
    return {
        "status": outcome.status,
        "error": outcome.error,
        "traceback": outcome.traceback[-_MAX_TRACEBACK:],
        "field": outcome.field,
    }


def _last_written(saver: GatedSaver) -> list[Record]:
    """The last checkpoint that was touched in each namespace, for sync to find."""
    last = dict(sorted({*saver.parents, *(key for key, _ in saver.written)}))
    return [
        {
            "ns": ns,
            "checkpoint_id": checkpoint_id,
            "writes": [
                [task, channel]
                for (key, task), channels in saver.written.items()
                if key == Key(ns, checkpoint_id)
                for channel in channels
                if channel in CONTROL_WRITES
            ],
        }
        for ns, checkpoint_id in last.items()
    ]
