"""One ToolNode task whose calls each ask: every answer reaches its own call, which acts once."""

import asyncio
import threading
import uuid
from collections import Counter

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from tests.runner.harness import Thread

CITIES = ("Oslo", "Rome", "Lima")


class Trip(MessagesState):
    note: str


class Agency:
    """Its calls reach their questions in the order of `queue`, which a test changes."""

    def __init__(self, store, is_async, question="Book {}?".format, before=lambda node: node):
        self.acted, self.queue, self.question = [], list(CITIES), question
        self.started = Counter()
        self._arrived = threading.Condition()
        self._passed = set()
        function = {"coroutine": self._abook} if is_async else {"func": self._book}
        tool = StructuredTool.from_function(**function, name="book", description="Book a trip.")
        calls = [{"name": "book", "args": {"city": city}, "id": city} for city in CITIES]
        builder = StateGraph(Trip).add_node("tools", before(ToolNode([tool])))
        graph = builder.add_edge(START, "tools").compile()
        self.thread = Thread(store, graph)
        self._first = {"messages": [AIMessage("", tool_calls=calls)]}

    def start(self):
        self.thread.invoke(self._first)
        self.reorder(CITIES[::-1])
        return self

    def reorder(self, queue):
        self.queue, self._passed = list(queue), set()

    def _is_next(self, city):
        done = self._passed | {city for city, _ in self.acted}
        return city not in self.queue or done >= set(self.queue[: self.queue.index(city)])

    def _book(self, city: str) -> str:
        with self._arrived:
            self._arrived.wait_for(lambda: self._is_next(city), 5)
            try:
                return self.act(city)
            finally:
                self._passed.add(city)
                self._arrived.notify_all()

    async def _abook(self, city: str) -> str:
        for _ in range(500):
            if self._is_next(city):
                break
            await asyncio.sleep(0.01)
        self._passed.add(city)
        return self.act(city)

    def act(self, city):
        self.started[city] += 1
        answer = interrupt(self.question(city))
        self.acted.append((city, answer))
        return f"{city}: {answer}"

    @property
    def asked(self):
        return next((question.value for question in self.thread.state.interrupts), None)

    def answer(self, **more):
        """Answers with the question itself, so that a tool shows which one it was given."""
        self.reorder(self.queue)
        return self.thread.run(self.thread.job(answer=self.asked, **more))

    def finish(self):
        outcomes = []
        while self.asked and len(outcomes) < 12:
            outcomes.append(self.answer())
            assert outcomes[-1].status == "succeeded", outcomes[-1].traceback or outcomes[-1].error
        assert self.thread.state.next == ()
        return outcomes

    @property
    def results(self):
        return [message.text for message in self.thread.values["messages"][1:]]


either_way = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
RIGHT = [(city, f"Book {city}?") for city in CITIES]


@either_way
def test_each_answer_reaches_the_call_that_asked_and_each_call_acts_once(store, is_async):
    agency = Agency(store, is_async).start()
    shown = agency.asked
    assert agency.answer().status == "succeeded"
    assert agency.acted == [(shown[5:-1], shown)]
    assert [outcome.warnings for outcome in agency.finish()] == [(), ()]
    assert sorted(agency.acted) == sorted(RIGHT)
    assert agency.results == [f"{city}: {answer}" for city, answer in RIGHT]


def test_the_first_question_need_not_be_the_first_calls(sqlite_store):
    agency = Agency(sqlite_store, is_async=True)
    agency.reorder(["Rome", "Lima", "Oslo"])
    assert agency.start().asked == "Book Rome?"
    agency.finish()
    assert agency.acted == [RIGHT[1], RIGHT[0], RIGHT[2]]


@either_way
def test_an_edit_between_two_answers_repeats_no_call(store, is_async):
    agency = Agency(store, is_async).start()
    assert agency.answer(edits={"note": "one"}).status == "succeeded"
    agency.thread.decide(action="save", edits={"note": "two"})
    agency.finish()
    assert sorted(agency.acted) == sorted(RIGHT)


@either_way
def test_calls_that_ask_the_very_same_are_answered_in_their_order(sqlite_store, is_async):
    agency = Agency(sqlite_store, is_async, lambda city: "Book it?").start()
    for number in range(3):
        agency.reorder(agency.queue)
        agency.thread.decide(answer=number)
    assert agency.acted == [("Oslo", 0), ("Rome", 1), ("Lima", 2)]


@either_way
def test_a_question_that_changes_each_time_is_asked_again_and_the_thread_ends(
    sqlite_store, is_async
):
    agency = Agency(sqlite_store, is_async, lambda city: f"{city} {uuid.uuid4()}").start()
    assert "none was given the answer" in agency.answer().warnings[0]
    assert agency.acted == []
    assert len(agency.finish()) == 3
    assert [(city, answer[:4]) for city, answer in agency.acted] == list(
        zip(CITIES, CITIES, strict=True)
    )


def test_an_answer_of_the_applications_goes_to_no_other_call(sqlite_store):
    agency = Agency(sqlite_store, is_async=True).start()
    agency.reorder(CITIES)
    agency.thread.invoke(Command(resume=agency.asked))
    agency.acted.clear()
    agency.reorder(CITIES[::-1])
    agency.finish()
    assert sorted(agency.acted) == sorted(RIGHT)


def test_a_call_may_ask_twice_beside_one_that_asks_nothing(sqlite_store):
    agency = Agency(sqlite_store, is_async=False)

    def act(city):
        answers = [] if city == "Rome" else [interrupt(f"{city} {n}?") for n in (1, 2)]
        agency.acted.append((city, answers))
        return city

    agency.act = act
    agency.start().acted.clear()
    assert len(agency.finish()) == 4
    both = [(city, [f"{city} 1?", f"{city} 2?"]) for city in ("Oslo", "Lima")]
    assert agency.acted == [("Rome", []), *both]


def test_a_node_may_ask_before_and_after_its_tool_node(sqlite_store):
    def around(tools):
        def node(state):
            first = interrupt("Start?")
            return {**tools.invoke(state), "note": f"{first} {interrupt('Done?')}"}

        return node

    agency = Agency(sqlite_store, is_async=False, before=around).start()
    assert len(agency.finish()) == 5
    assert (agency.acted, agency.thread.values["note"]) == (RIGHT, "Start? Done?")


def test_a_call_that_fails_does_not_repeat_those_that_finished(sqlite_store):
    agency, failures = Agency(sqlite_store, is_async=False), [ConnectionError("down")]
    act = agency.act

    def act_or_fail(city):
        if city == "Rome" and agency.acted and failures:
            interrupt("Book Rome?")
            raise failures.pop()
        return act(city)

    agency.act = act_or_fail
    assert [agency.start().answer().status, agency.answer().status] == ["succeeded", "failed"]
    agency.finish()
    assert agency.acted == RIGHT


def test_each_call_keeps_the_results_of_its_own_tasks(sqlite_store):
    agency = Agency(sqlite_store, is_async=False)
    quote = task(name="quote")(lambda city: f"price of {city}")

    def act(city):
        answer = interrupt(f"Book {city}?")
        price = quote(city).result()
        interrupt(f"Pay for {city}?")
        agency.acted.append((city, answer))
        return price

    agency.act = act
    agency.start().finish()
    assert agency.results == [f"price of {city}" for city in CITIES]
