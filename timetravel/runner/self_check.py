"""Trying a LangGraph version that the tests have not seen, on scratch graphs in memory.

Each check goes through the code of real runs, and raises if the result is not the right one.
"""

import operator
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, Any

from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt
from typing_extensions import TypedDict

from timetravel.formats.history import RowHistory
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.formats.status import read_standing
from timetravel.formats.store_claims import Claimant

from .call_mode import Mode
from .checkpoints import address, bind
from .compat import Graph
from .event_loops import drive
from .fork import run_fork
from .live_jobs import carry_out
from .loader import LoadedGraph
from .protocol.forks import ForkJob, Guards
from .protocol.jobs import GraphSpec, LiveJob, Pause
from .savers.scratch import ExperimentSaver

_THREAD = "timetravel-self-check"
_CONFIG: Any = {"configurable": {"thread_id": _THREAD}}
# On Python 3.10, a node of an async run can use neither `interrupt()`, an `@task` nor the store.
_MODES: tuple[Mode, ...] = ("sync", "async") if sys.version_info >= (3, 11) else ("sync",)


class Mismatch(Exception):
    """LangGraph did something else than the tested versions do."""


class _Order(TypedDict):
    amount: int
    log: Annotated[list[str], operator.add]


def check_live_runs() -> None:
    """An edit and two answers, beside a finished sibling, with a stale answer and a stop."""
    for mode in _MODES:
        _check_live_run(mode)


def _check_live_run(mode: Mode) -> None:
    effects: list[str] = []
    gate = _Gate()

    def act(effect: str) -> dict[str, Any]:
        effects.append(effect)
        return {"log": [effect]}

    def ask(state: _Order) -> dict[str, Any]:
        answers = f"{interrupt('Pay?')} {interrupt('When?')}"
        gate.stop.set_result(None)
        return act(answers)

    builder = StateGraph(_Order).add_node("note", lambda state: act("note")).add_node("ask", ask)
    builder.add_node("pay", lambda state: act(f"pay {state['amount']}"))
    builder.add_edge(START, "note").add_edge(START, "ask").add_edge("ask", "pay")
    thread = _Thread(builder.compile(), mode)
    thread.graph.invoke({"amount": 10, "log": ["old"]}, _CONFIG)

    first = thread.job(answer="yes", edits={"amount": 5})
    _expect("an answer with an edit", thread.decide(first, gate), "succeeded")
    _expect("a stale answer", thread.decide(replace(first, edits={}), _Gate()), "refused")
    gate = _Gate()
    _expect("a stop between steps", thread.decide(thread.job(answer="now"), gate), "stopped")
    _expect("the nodes before the stop", effects, ["note", "yes now"])
    final = thread.graph.invoke(None, _CONFIG)
    _expect("the nodes that ran", effects, ["note", "yes now", "pay 5"])
    _expect("the final state", sorted(final["log"]), sorted(["old", *effects]))


def check_experiments() -> None:
    """A node, a tool and an `@task` are each held, and a nested graph saves nothing for real."""
    effects: list[str] = []
    saver, store = InMemorySaver(), InMemoryStore()

    @tool
    def charge() -> None:
        """Has an effect."""
        effects.append("tool")

    @task
    def ship() -> None:
        effects.append("task")

    def call_nested() -> None:
        inner = _one_node(lambda: get_store().put(("orders",), "last", {}))
        inner.compile(checkpointer=saver, store=store).invoke(
            {"amount": 1, "log": []}, {"configurable": {"thread_id": "other"}}
        )

    trials: dict[str, tuple[Callable[[], Any], list[str], str]] = {
        "an unclassified node": (lambda: effects.append("node"), [], "held"),
        "a tool": (lambda: charge.invoke({}), ["work"], "held"),
        "an @task": (lambda: ship().result(), ["work"], "held"),
        "a nested graph": (call_nested, ["*"], "done"),
    }
    for mode in _MODES:
        for what, (work, safe_nodes, ending) in trials.items():
            thread = _Thread(_one_node(work).compile(), mode)
            thread.graph.invoke({"amount": 10, "log": []}, _CONFIG, interrupt_before=["work"])
            guards = Guards(safe_nodes=safe_nodes)
            job = ForkJob("experiment", thread.head, *thread.rows(), guards=guards)
            outcome = drive(run_fork(thread.loaded, job))
            real = [*effects, *saver.list(None), *store.list_namespaces()]
            _expect(f"the real effects of {what}", real, [])
            _expect(what, outcome.error or outcome.ending, ending)


def _one_node(work: Callable[[], Any]) -> StateGraph[_Order]:
    def node(state: _Order) -> None:
        work()

    return StateGraph(_Order).add_node("work", node).add_edge(START, "work")


def _expect(what: str, found: Any, right: Any) -> None:
    if found != right:
        raise Mismatch(f"for {what}, {found!r} came in place of {right!r}")


class _Gate:
    """Permits everything."""

    suspending = False

    def __init__(self) -> None:
        self.stop: Future[None] = Future()
        self.claimant = Claimant(f"{id(self):x}", "the self-check")

    async def start(self) -> None:
        pass

    async def permit_write(self) -> None:
        pass

    def on_stop(self, stop: Callable[[], None]) -> None:
        self.stop.add_done_callback(lambda _: stop())


class _Thread:
    """A thread in memory, with its rows as an archive would have them."""

    def __init__(self, graph: Graph, mode: Mode) -> None:
        self._saver = ExperimentSaver()
        self._saver.send, self._saver.thread_id = self._take, _THREAD
        self._checkpoints: list[CheckpointRow] = []
        self._writes: dict[tuple[Key, str, int], WriteRow] = {}
        self.graph: Any = bind(graph, self._saver)
        self.loaded = LoadedGraph(GraphSpec("self-check", "", "", invoke=mode), graph)

    def _take(self, offers: list[tuple[Row, bool]]) -> None:
        for row, replaces in offers:
            if isinstance(row, CheckpointRow):
                self._checkpoints.append(row)
            elif replaces or (row.key, row.task_id, row.idx) not in self._writes:
                self._writes[row.key, row.task_id, row.idx] = row

    @property
    def head(self) -> Key:
        saved = self._saver.get_tuple(address(_THREAD, ""))
        assert saved is not None
        return Key("", saved.checkpoint["id"])

    def rows(self) -> tuple[list[CheckpointRow], list[WriteRow]]:
        return [*self._checkpoints], [*self._writes.values()]

    def job(self, **decision: Any) -> LiveJob:
        questions = read_standing(RowHistory(*self.rows()), self.head).questions
        _expect("who asks", [question.task.name for question in questions], ["ask"])
        pause = Pause.at_question(questions[0], "ask")
        return LiveJob(0, _THREAD, pause, dict([self.head]), *self.rows(), {}, **decision)

    def decide(self, job: LiveJob, gate: _Gate) -> str:
        outcome = drive(carry_out(self.loaded, job, lambda _: nullcontext(self._saver), gate))
        return outcome.error if outcome.traceback else outcome.status
