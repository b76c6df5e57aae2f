"""One of a ToolNode's calls fails while others have finished, or still wait for their answers."""

import os
import signal

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from tests.reviews.shapes import received
from tests.support.apps import REPOSITORY
from timetravel.errors import Invalid
from timetravel.runner.protocol.specs import spec_from_target

pytestmark = pytest.mark.slow


@tool
def book(city: str, config: RunnableConfig) -> str:
    """Book a trip."""
    interrupt(f"Book {city}?")
    if city == "Rome":
        raise ConnectionError("the hotel is down")
    received(config, city)
    if city == "Lima":
        os.kill(os.getpid(), signal.SIGKILL)
    return f"Booked {city}"


two_trips = StateGraph(MessagesState).add_node(ToolNode([book])).add_edge(START, "tools").compile()


def start(reviews, *cities):
    reviews.load(spec_from_target(f"{__name__}:two_trips", REPOSITORY))
    calls = [{"name": "book", "args": {"city": city}, "id": city} for city in cities]
    reviews.app.invoke(two_trips, "t-1", {"messages": [AIMessage("", tool_calls=calls)]})
    reviews.sync()


def approve(reviews):
    return reviews.carry_out(reviews.waiting()[-1], answer=True).status


def replies(reviews):
    return [message.text for message in reviews.app.state(two_trips).values["messages"][1:]]


@pytest.mark.parametrize("action", ["result", "end"])
def test_the_finished_call_keeps_its_own_reply(mishap, reviews, action):
    start(reviews, "Oslo", "Rome")
    assert [approve(reviews), approve(reviews)] == ["succeeded", "failed"]
    assert [work.id for work in mishap.work] == ["Rome"]
    mishap.recover(action, {"Rome": {"result": "Booked by phone"}})
    assert replies(reviews) == ["Booked Oslo", "Booked by phone"]
    assert reviews.app.payments() == ["t-1 'Oslo'"]


@pytest.mark.parametrize(("city", "progress"), [("Rome", "raised"), ("Lima", "cut_off")])
def test_a_call_that_waited_its_turn_is_reviewed_after_a_result_by_hand(
    mishap, reviews, city, progress
):
    start(reviews, "Oslo", city, "Bern")
    assert approve(reviews) == "succeeded"
    if approve(reviews) == "unknown":
        mishap.settle(took_effect=True)
    booked = reviews.app.payments()
    left = [(work.id, work.progress) for work in mishap.work]
    assert left == [(city, progress), ("Bern", "not_started")] and mishap.work[1].error is None
    given = {city: {"result": "Booked by phone"}}
    with pytest.raises(Invalid, match="still waits for its own review"):
        mishap.ask("result", given | {"Bern": {"result": "Booked"}})
    mishap.recover("result", given)
    assert [review.title for review in reviews.waiting()] == ["Book Bern?"]
    assert reviews.app.payments() == booked
    assert approve(reviews) == "succeeded"
    assert replies(reviews) == ["Booked Oslo", "Booked by phone", "Booked Bern"]
    assert reviews.app.payments() == [*booked, "t-1 'Bern'"]


def test_ending_tells_the_agent_that_a_call_which_waited_was_not_made(mishap, reviews):
    start(reviews, "Oslo", "Lima", "Bern")
    assert [approve(reviews), approve(reviews)] == ["succeeded", "unknown"]
    mishap.settle(took_effect=True)
    mishap.recover("end")
    _, lima, bern = replies(reviews)
    assert "This call took effect" in lima and "This call was not made" in bern
