"""One of a ToolNode's calls fails after another was approved and finished."""

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from tests.reviews.shapes import received
from tests.support.apps import REPOSITORY
from timetravel.graphs.specs import spec_from_target


@tool
def book(city: str, config: RunnableConfig) -> str:
    """Book a trip."""
    interrupt(f"Book {city}?")
    if city == "Rome":
        raise ConnectionError("the hotel is down")
    received(config, city)
    return f"Booked {city}"


two_trips = StateGraph(MessagesState).add_node(ToolNode([book])).add_edge(START, "tools").compile()


@pytest.mark.parametrize("action", ["result", "end"])
def test_the_finished_call_keeps_its_own_reply(mishap, desk, action):
    desk.load(spec_from_target(f"{__name__}:two_trips", REPOSITORY))
    calls = [{"name": "book", "args": {"city": city}, "id": city} for city in ("Oslo", "Rome")]
    desk.app.invoke(two_trips, "t-1", {"messages": [AIMessage("", tool_calls=calls)]})
    desk.sync()
    runs = [desk.carry_out(desk.waiting()[-1], answer=True) for _ in calls]
    assert [run.status for run in runs] == ["succeeded", "failed"]
    assert [work.id for work in mishap.work] == ["Rome"]
    mishap.recover(action, {"Rome": {"result": "Booked by phone"}})
    replies = [message.text for message in desk.app.state(two_trips).values["messages"][1:]]
    assert (replies, desk.app.payments()) == (["Booked Oslo", "Booked by phone"], ["t-1 'Oslo'"])
