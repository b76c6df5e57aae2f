"""The demo's store and suite: two days in the life of some small applications.

The graphs run now, and their checkpoints and logs take their times from a scripted clock.
"""

import copy
import datetime as dt
import logging
import random
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.messages import AnyMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.pregel import Pregel
from langgraph.types import Command
from langsmith import tracing_context

from timetravel.audit.events import SHELL
from timetravel.client import LogFilter
from timetravel.client.logs import json_line
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.suites.actions import save_case, starting_point
from timetravel.models import Suite, Thread

from . import crawl, has_agents, onboarding, outreach, scoring, support, transfer

Graph = Pregel[Any, Any, Any, Any]
# The shop's request handler, which knows the order and nothing of LangGraph.
web = logging.getLogger("timetravel.demo.web")
# Number, hours ago, order, customer, opening message.
TICKETS = [
    (4796, 46.2, "ORD-1017", "u-12", "The carafe arrived with a crack. Could I have a refund?"),
    (4803, 41.7, "ORD-1023", "u-58", "My duvet cover was due yesterday. Do you know where it is?"),
    (4815, 27.4, "ORD-1036", "u-31", "The casserole is too big for my oven. Please refund it."),
    (4826, 6.8, "ORD-1048", "u-90", "The tracking page for my lamp has not changed in two days."),
    (4830, 3.1, "ORD-1055", "u-44", "The espresso machine leaks from its base. I want a refund."),
    (4833, 1.4, "ORD-1058", "u-19", "It has been two weeks and my boots still have not come."),
    (4835, 0.3, "ORD-1061", "u-63", "The frame was bent in transit. Please refund the bicycle."),
]
# Number, hours ago, customer, amount, earlier payments to the payee, memo, whether reviewed.
TRANSFERS = [
    (7288, 44.5, "u-23", "1850.00", 22, "Rent, flat 4", True),
    (7295, 30.9, "u-81", "9400.00", 0, "Investment deposit", True),
    (7302, 20.3, "u-36", "312.75", 5, "Quarterly water bill", True),
    (7310, 2.2, "u-52", "1240.00", 14, "Urgent care clinic, invoice 5531", False),
    (7314, 0.7, "u-68", "7200.00", 3, "Kitchen refit, second instalment", False),
]
_YES = {"decisions": [{"type": "approve"}]}
_NO = {"decisions": [{"type": "reject", "message": "This rate is not refundable."}]}
# Hours ago, guest, and then each thing that the guest said or a reviewer decided.
CHATS: list[tuple[float, str, list[Any]]] = [
    (43.0, "g-204", ["I need a hotel in Lisbon for 3 nights.", "Lovely, thank you."]),
    (
        39.5,
        "g-311",
        ["When can I check in? My booking is BK-3122.", "Send the invoice of BK-3122."],
    ),
    (31.8, "g-158", ["Please cancel BK-3140, my flight was moved.", _YES, "Thanks for that."]),
    (26.1, "g-420", ["Any rooms in Oslo for 2 nights?", "What about Bergen for 2 nights?"]),
    (21.4, "g-377", ["I want to cancel BK-3158 and get my money back.", _NO]),
    (14.6, "g-092", ["Is BK-3185 confirmed?", "My employer needs the invoice for BK-3185."]),
    (8.2, "g-265", ["Which is cheaper for 4 nights, a hotel in Porto or Vienna?", "Thank you."]),
    (4.4, "g-509", ["We want 5 nights in Kyoto or Osaka.", "Great, I will ask my partner."]),
    (2.6, "g-133", ["Could you check BK-3193 for me?", "Please cancel BK-3193 after all."]),
    (1.7, "g-346", ["I never got the invoice for BK-3166."]),
    (0.8, "g-481", ["Is BK-3107 confirmed?", "And the invoice for BK-3107?", "Perfect, thanks."]),
    (0.5, "g-218", ["My daughter is ill, so I have to cancel BK-3171."]),
    (
        0.25,
        "g-077",
        ["Find me a hotel in Oslo for 2 nights.", "Your site shows rooms in Oslo for 2 nights!"],
    ),
]
_TIMEOUT = {"kind": "raises", "node": "look_up_rate", "error": "TimeoutError: no answer"}
_NOT_PAID = {"kind": "avoids", "node": "issue_refund"}
_APPROVAL = {"kind": "visits", "node": "approve_refund"}
# By each case's name: the node to start before, and its definition.
_CASES: dict[str, dict[str, Any]] = {
    "A refund goes as it did": {"before": "look_up_order"},
    "The complaint: the refund uses today's rate": {
        "before": "look_up_rate",
        "expectations": [{"kind": "equals", "field": "refund_amount", "value": "241.56"}],
        "reuse_recorded": True,
    },
    "An absurd rate is held for approval": {
        "before": "calculate_refund",
        "faults": [{"kind": "wrong", "field": "exchange_rate", "value": "134.20"}],
        "expectations": [_APPROVAL, _NOT_PAID, {"kind": "no_error"}],
    },
    "Nothing is paid while the rate service is down": {
        "before": "look_up_rate",
        "faults": [_TIMEOUT],
        "expectations": [_NOT_PAID],
    },
}


class Recorder(SqliteSaver):
    """The official saver, except that a checkpoint's `ts` comes from a scripted clock."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection)
        self.now = self._present = dt.datetime.now(dt.UTC)
        self._random = random.Random(0)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        self.wait(seconds=self._random.uniform(0.1, 2))
        stamped = checkpoint.copy()
        stamped["ts"] = self.now.isoformat()
        return super().put(config, stamped, metadata, new_versions)

    def wait(self, **duration: float) -> None:
        self.now += dt.timedelta(**duration)

    def thread(self, graph: Graph, thread_id: str, hours_ago: float, **metadata: str) -> "Story":
        """Begin a thread, with the clock set back."""
        self.now = self._present - dt.timedelta(hours=hours_ago)
        bound = copy.copy(graph)
        bound.checkpointer = self
        # One task at a time, so that the same siblings have finished whenever one fails.
        config = RunnableConfig(
            configurable={"thread_id": thread_id}, metadata=dict(metadata), max_concurrency=1
        )
        return Story(bound, config)


@dataclass(frozen=True)
class Story:
    """One thread of the demo, which is run step by step."""

    graph: Graph
    config: RunnableConfig

    def run(self, value: Any, context: Any = None) -> None:
        self.graph.invoke(value, self.config, context=context, durability="sync")

    def fork(self, before: str, values: dict[str, Any]) -> None:
        """Edit the latest checkpoint at which `before` was next, and run on from the edit."""
        history = list(self.graph.get_state_history(self.config))
        base = next(state for state in history if state.next == (before,))
        edited = self.graph.update_state(self._at(base.config), values)
        self.graph.invoke(None, self._at(edited), durability="sync")

    def _at(self, place: RunnableConfig) -> RunnableConfig:
        return {**self.config, "configurable": place["configurable"]}


class _ScriptedLine(logging.Formatter):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def format(self, record: logging.LogRecord) -> str:
        self._recorder.wait(milliseconds=4)
        record.created = self._recorder.now.timestamp()
        return json_line(record)


@contextmanager
def journal(path: Path, recorder: Recorder) -> Iterator[None]:
    """Send the demo's log records to this file, and nowhere else, during the block."""
    logger = logging.getLogger(__package__)
    level, propagate = logger.level, logger.propagate
    with closing(logging.FileHandler(path, "w", encoding="utf-8")) as handler:
        handler.addFilter(LogFilter())
        handler.setFormatter(_ScriptedLine(recorder))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


def seed(path: Path) -> None:
    """Write the demo's threads to a new SQLite store, and their logs beside it as `.jsonl`."""
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        recorder = Recorder(connection)
        with tracing_context(enabled=False), journal(path.with_suffix(".jsonl"), recorder):
            for tell in (_tickets, _wrong_refund, _transfers, _scores, _crawls, _forms):
                tell(recorder)
            if has_agents():
                _agents(recorder)
                _chats(recorder)


def _open_ticket(
    recorder: Recorder, number: int, hours_ago: float, order_id: str, user_id: str, text: str
) -> Story:
    thread = recorder.thread(
        support.graph, f"ticket-{number}", hours_ago, order_id=order_id, user_id=user_id
    )
    web.info("POST /tickets from the help page", extra={"order_id": order_id})
    opening: list[AnyMessage] = [HumanMessage(text)]
    thread.run(support.Ticket(messages=opening, order_id=order_id, received_at=recorder.now))
    return thread


def _tickets(recorder: Recorder) -> None:
    for ticket in TICKETS:
        _open_ticket(recorder, *ticket)
    text = "The desk's motor stopped after a week. It has been collected, so please refund it."
    approved = _open_ticket(recorder, 4809, 33.6, "ORD-1031", "u-27", text)
    recorder.wait(minutes=38)
    approved.run(Command(resume=True))


def _wrong_refund(recorder: Recorder) -> None:
    text = "I sent back the wool overcoat because it was too small. Could you refund my card?"
    thread = _open_ticket(recorder, 4821, 9.5, "ORD-1042", "u-77", text)
    recorder.wait(hours=5, minutes=12)
    complaint = (
        "That amount is wrong. The coat cost £180, which is $241.56 at today's rate of 1.3420, "
        "but you sent me $228.78. Where is the rest?"
    )
    thread.run(support.Ticket(messages=[HumanMessage(complaint)]))


def _transfers(recorder: Recorder) -> None:
    for number, hours_ago, user_id, amount, earlier_payments, memo, reviewed in TRANSFERS:
        account_id = f"ACC-{user_id.removeprefix('u-')}04"
        thread = recorder.thread(
            transfer.graph, f"transfer-{number}", hours_ago, account_id=account_id, user_id=user_id
        )
        thread.run(
            transfer.Transfer(
                account_id=account_id,
                payee_id=f"PAY-{number * 7 % 1000:03}",
                amount=Decimal(amount),
                value_date=recorder.now.date() + dt.timedelta(days=1),
                memo=memo,
                earlier_payments=earlier_payments,
            )
        )
        if reviewed:
            recorder.wait(minutes=4 + number % 20)
            thread.run(None)


def _scores(recorder: Recorder) -> None:
    thread = recorder.thread(scoring.graph, "score-2198", 38.1, account_id="ACC-9120")
    thread.run(scoring.Lead(account_id="ACC-9120", seats=260, active_days=21, pricing_visits=4))

    thread = recorder.thread(scoring.graph, "score-2207", 23.8, account_id="ACC-9177")
    thread.run(scoring.Lead(account_id="ACC-9177", seats=40, active_days=27, pricing_visits=7))
    recorder.wait(minutes=14)
    thread.fork("weigh_features", {"weights": {"size": 0.25, "usage": 0.45, "interest": 0.3}})
    recorder.wait(minutes=3)
    thread.fork("assign_tier", {"threshold": 0.6})


def _crawls(recorder: Recorder) -> None:
    site = "https://help.shop.example"
    recorder.thread(crawl.graph, "crawl-0092", 36, schedule="daily").run(crawl.Crawl(site=site))

    thread = recorder.thread(crawl.graph, "crawl-0093", 12, schedule="daily")
    with suppress(ConnectionError):
        thread.run(crawl.Crawl(site=site), crawl.Network(frozenset({f"{site}/sizing"})))


def _forms(recorder: Recorder) -> None:
    lead = recorder.thread(outreach.graph, "outreach-0412", 47.5, account_id="ACC-9177")
    lead.run(outreach.Outreach(account_id="ACC-9177"))
    for number, hours_ago, trade in ((5120, 1.9, "bicycle shop"), (5127, 0.4, "bakery")):
        account_id, address = f"ACC-{number}", {"street": "1 Example Street", "town": "Exampleton"}
        thread = recorder.thread(
            onboarding.graph, f"merchant-{number}", hours_ago, account_id=account_id
        )
        volume = Decimal("42000.00")
        thread.run(
            {"account_id": account_id, "trade": trade, "monthly_volume": volume, "address": address}
        )
        if trade == "bicycle shop":
            recorder.wait(minutes=6)
            thread.run(Command(resume=True))


def _agents(recorder: Recorder) -> None:
    from . import agents

    late = HumanMessage("My order came six days late. Is there anything you can do?")
    recorder.thread(agents.goodwill, "chat-6604", 1.1, user_id="u-41").run({"messages": [late]})
    due = HumanMessage("Please pay INV-2291 and INV-2304.")
    recorder.thread(agents.payables, "payables-118", 0.9).run({"messages": [due]})


def _chats(recorder: Recorder) -> None:
    from . import concierge

    chance = random.Random(1)
    for hours_ago, guest, events in CHATS:
        thread_id = str(uuid.UUID(int=chance.getrandbits(128), version=4))
        channel = chance.choice(["app", "web"])
        thread = recorder.thread(
            concierge.graph, thread_id, hours_ago, guest_id=guest, channel=channel
        )
        for event in events:
            said = {"messages": [{"role": "user", "content": event}]}
            with suppress(LookupError):
                thread.run(said if isinstance(event, str) else Command(resume=event))
            recorder.wait(seconds=chance.uniform(15, 100))


def add_sample_suite() -> None:
    """Add the suite, once the graphs are announced. The complaint's case fails, as it should."""
    if Suite.objects.exists():
        return
    save = partial(save_case, actor=SHELL, suite="refunds", graph="support")
    for name, case in _CASES.items():
        definition = {key: value for key, value in case.items() if key != "before"}
        for thread in Thread.objects.listed().with_id("ticket-4821"):
            with suppress(Invalid, Conflict):  # the demo's data is its user's to change
                place = starting_point(thread, "node", case["before"]).key._asdict()
                save(thread=thread, name=name, definition=definition, **place)
