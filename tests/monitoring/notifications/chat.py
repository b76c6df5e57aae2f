"""A conversation that pauses twice."""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


def refund(state):
    return {"messages": [AIMessage(f"Refunded to {interrupt('Which account?')}", id="reply")]}


def survey(state):
    return {"messages": [AIMessage(interrupt("Happy?"), id="thanks")]}


graph = StateGraph(MessagesState).add_sequence([refund, survey]).add_edge(START, "refund").compile()
