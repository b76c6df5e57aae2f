"""Scripted reviewers. Each starts a payment, decides it over the API, and sees it to its end."""

import copy
import itertools
import random
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver

from . import graphs
from .cluster import Cluster
from .servers import Broken, wait_for

# On a full disk, either of the two may be saved without the other.
OUTCOMES = """
SELECT (SELECT count(*) FROM checkpoint_writes WHERE thread_id = %s AND channel = 'outcome')
    + count(*) FROM checkpoints WHERE thread_id = %s AND checkpoint -> 'channel_values' ? 'outcome'
"""


@dataclass
class Case:
    """One thread. `owed` is what its decision pays, which for a refusal is nothing."""

    thread_id: str
    body: dict[str, Any]
    owed: int | None
    runs: list[int] = field(default_factory=list)  # one for each decision that got a 202
    unknown: int = 0
    ending: str = ""


class Load:
    def __init__(self, cluster: Cluster, seed: int, reviewers: int, prefix: str = "pay") -> None:
        self.cluster, self.seed, self.prefix = cluster, seed, prefix
        self.cases: list[Case] = []
        self.problems: list[str] = []
        self._numbers, self._enough = itertools.count(), threading.Event()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(reviewers)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        self._enough.set()
        for thread in self._threads:
            thread.join()

    @property
    def decided(self) -> int:
        if self.problems:
            raise Broken(self.problems[0])
        return sum(bool(case.runs) for case in self.cases)

    def _work(self) -> None:
        try:
            while not self._enough.is_set():
                if case := self.open_case():
                    self.see_through(case)
        except Exception as error:
            self.problems.append(str(error) if isinstance(error, Broken) else repr(error))

    def open_case(self, seconds: float | None = None, *, paying: bool = False) -> Case | None:
        number = next(self._numbers)
        chance, name = random.Random(f"{self.seed}/{number}"), f"{self.prefix}-{number}"
        amount = chance.randrange(10, 1000)
        kinds = [
            (graphs.asking, Case(name, {"answer": True}, amount)),
            (graphs.asking, Case(name, {"answer": True}, amount)),
            (graphs.asking, Case(name, {"answer": False}, None)),
            (graphs.pausing, Case(name, {}, amount)),
            (graphs.pausing, Case(name, {"edits": {"amount": amount + 1}}, amount + 1)),
        ]
        graph, case = chance.choice([kind for kind in kinds if kind[1].owed or not paying])
        state = {"amount": amount, "seconds": seconds or chance.uniform(0, 0.1)}
        try:
            with PostgresSaver.from_conn_string(self.cluster.store.url) as saver:
                graph = copy.copy(graph)
                graph.checkpointer = saver
                graph.invoke(state, {"configurable": {"thread_id": name}}, durability="sync")
        except psycopg.Error:  # the application suffers the store's faults too
            time.sleep(0.1)
            return None
        self.cases.append(case)
        return case

    def _ask(self, path: str, body: Any = None, key: str = "") -> tuple[int, Any]:
        """As a careful client does: the same request again, until the server has answered it."""

        def answered() -> tuple[int, Any] | None:
            status, reply = self.cluster.api(path, body, key)
            return (status, reply) if 0 < status < 500 else None

        return wait_for(answered, f"an answer to {path}")

    def decide(self, case: Case) -> int:
        def waiting() -> list[Any]:
            found = self._ask(f"reviews/?thread_id={case.thread_id}")[1]["results"]
            return [review for review in found if review["status"] in ("open", "failed")]

        time.sleep(0.2)
        review = wait_for(waiting, f"a review of {case.thread_id}, after runs {case.runs}")[0]
        body = case.body | {"confirm_repeat": bool(case.runs)}
        key = f"{case.thread_id}/{len(case.runs)}"
        status, reply = self._ask(f"reviews/{review['id']}/decision/", body, key)
        if status != 202:
            raise Broken(f"The decision on {case.thread_id} got {status}: {reply}")
        case.runs.append(reply["run"]["id"])
        return case.runs[-1]

    def outcome(self, run: int) -> str:
        def ended() -> str:
            status, reply = self._ask(f"runs/{run}/")
            if status != 200:
                raise Broken(f"Run {run} was accepted, and now gets {status}.")
            return "" if reply["status"] in ("queued", "running") else str(reply["status"])

        time.sleep(0.2)
        return wait_for(ended, f"run {run} to end")

    def see_through(self, case: Case) -> None:
        """Where a run's end leaves doubt, look in the ledger at once, as a person would."""
        while not case.ending:
            status = self.outcome(run := self.decide(case))
            paid = case.thread_id in dict(self.cluster.payments())
            if status == "unknown":
                case.unknown += 1
                self._ask(f"runs/{run}/settle/", {"took_effect": paid, "reason": "the ledger"})
            if status == "succeeded":
                case.ending = "succeeded"
            elif paid:
                case.ending = f"paid, then {status}"
            elif status != "refused" and self._is_past_its_gate(case):
                case.ending = f"declined, then {status}"
            elif len(case.runs) > 100:
                raise Broken(f"{case.thread_id} was decided 100 times in vain.")

    def _is_past_its_gate(self, case: Case) -> bool:
        """A refusal leaves no line in the ledger, so the store has to tell."""
        if case.owed:
            return False

        def count() -> list[Any]:
            try:
                return self.cluster.store.query(OUTCOMES, case.thread_id, case.thread_id)
            except psycopg.OperationalError:
                return []

        return bool(wait_for(count, "the store")[0][0])
