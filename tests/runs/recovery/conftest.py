"""An application whose approved step goes wrong, and the reviewer who has to deal with that."""

import asyncio
import copy
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from tests.runs.recovery import agents
from tests.support.apps import REPOSITORY
from tests.support.dashboards import wait_for
from tests.support.reviews import REVIEWER
from timetravel.models import Review, Run
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.policies import proposal_for
from timetravel.runner.protocol.messages import StopRequest
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.runs.finish import cancel_run, settle_run
from timetravel.runs.live_actions.recovery import Recovery, recover

WIRE = ("wire", {"to": "ACME", "amount": 150})
MAIL = ("mail", {"text": "On its way"})
DELEGATE = ("task", {"subagent_type": "payer", "description": json.dumps([WIRE])})
AGENTS = ("batched", "per_call", "batched_async", "per_call_async")
GRAPHS = ("question", "later", "gated")


def opening(name):
    """The input with which the application starts each graph."""
    if name == "deep":
        return {"messages": [("user", json.dumps([DELEGATE, MAIL]))]}
    if name in (*AGENTS, "tool_node", "deep_alone"):
        return {"messages": [("user", json.dumps([WIRE, MAIL]))]}
    return {"amount": 150}


class Owner:
    """The application, which calls each graph as it was written to be called."""

    def __init__(self, app, name):
        self.app, self.name = app, name
        found = getattr(agents, name)
        self.graph = app.graph(found() if name.startswith("deep") else found)
        self.config = app.config("t-1")

    def invoke(self, value):
        if not self.name.endswith("_async"):
            return self.graph.invoke(value, self.config, durability="sync")
        with ThreadPoolExecutor() as pool:  # Playwright keeps a loop running in this thread
            return pool.submit(asyncio.run, self._ainvoke(value)).result()

    async def _ainvoke(self, value):
        async with AsyncSqliteSaver.from_conn_string(self.app.address) as saver:
            graph = copy.copy(self.graph)
            graph.checkpointer = saver
            return await graph.ainvoke(value, self.config, durability="sync")

    @property
    def state(self):
        return self.graph.get_state(self.config)

    def wait_for_siblings(self):
        """Until the store has the result of the quick task that runs beside the payment."""
        if self.name == "beside" or MAIL[1]["text"] in str(self.state.values):
            wait_for(lambda: any(task.result for task in self.state.tasks))

    @property
    def wired(self):
        return [line for line in self.app.payments() if line.startswith("wired")]


class Mishap:
    def __init__(self, reviews):
        self.reviews, self.folder = reviews, reviews.app.folder

    def start(self, name, value=None):
        self.owner = Owner(self.reviews.app, name)
        self.reviews.load(spec_from_target(f"tests.runs.recovery.agents:{name}", REPOSITORY))
        self.owner.invoke(value or opening(name))
        self.reviews.sync()
        self.key = self.reviews.waiting()[0].pk
        return self

    @property
    def review(self):
        return Review.objects.get(pk=self.key)

    @property
    def ledger(self):
        return sorted(self.reviews.app.payments())

    def approve(self, **options):
        proposal = proposal_for(ReviewContext(self.review), "approve")
        return self.reviews.decide(self.review, **{"answer": proposal.answer} | options)

    def finish(self, run):
        self.reviews.drain()
        return Run.objects.get(pk=run.pk)

    @property
    def work(self):
        return Recovery(self.reviews.thread()).position.work

    def ask(self, action, results=None, **options):
        options = {"actor": REVIEWER, "reason": "the bank says so"} | options
        return recover(thread=self.reviews.thread(), action=action, results=results, **options)

    def recover(self, *arguments, expect="succeeded", **options):
        run = self.finish(self.ask(*arguments, **options))
        assert run.status == expect, run.error + run.traceback
        return run

    def receipt(self):
        """The result of the payment, in the form that its tool or node would have given."""
        (work,) = self.work
        return {work.id: {"result": "Ref 77" if work.tool else {"reference": "Ref 77"}}}

    def raises(self, begin=None):
        (self.folder / "fail").touch()
        run = self.finish((begin or self.approve)())
        (self.folder / "fail").unlink()
        assert run.status == "failed", run.error
        return run

    def _hanging(self, begin):
        pid = self.folder / "pid"
        pid.unlink(missing_ok=True)
        (self.folder / "hang").touch()
        run = (begin or self.approve)()
        finished = self.reviews.drain_in_background()
        return run, finished, int(wait_for(lambda: pid.exists() and pid.read_text()))

    def is_killed(self, begin=None, *, took_effect=None):
        """The process dies after the payment went out."""
        run, finished, pid = self._hanging(begin)
        self.owner.wait_for_siblings()
        os.kill(pid, signal.SIGKILL)
        (self.folder / "hang").unlink()
        finished()
        run.refresh_from_db()
        assert run.status == "unknown", run.error
        if took_effect is not None:
            self.settle(took_effect=took_effect)
        return run

    def settle(self, *, took_effect):
        run = Run.objects.get(status="unknown")
        settle_run(actor=REVIEWER, run=run, took_effect=took_effect, reason="the statement")

    def is_cancelled(self, begin=None):
        """The payment finishes, and the run stops before its next step."""
        sent, child = [], self.reviews.host.child()
        send = child.send
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(child, "send", lambda message: (send(message), sent.append(message)))
            run, finished, _ = self._hanging(begin)
            cancel_run(actor=REVIEWER, run=run)
            wait_for(lambda: StopRequest() in sent)
            (self.folder / "hang").unlink()
            finished()
        run.refresh_from_db()
        assert run.status == "cancelled", run.error
        return run


@pytest.fixture
def mishap(reviews):
    return Mishap(reviews)
