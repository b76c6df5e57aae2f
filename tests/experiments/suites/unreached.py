"""A graph whose guarded node and tool run only if there is something to pay."""

from langchain_core.messages import AIMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from tests.experiments.graphs import effect, refund


class State(MessagesState):
    amount: int
    paid: int


def pay(state):
    effect("paid")
    return {"paid": state["amount"]}


def ask(state):
    call = {"name": "refund", "args": {"amount": state["paid"]}, "id": "c1"}
    return {"messages": [AIMessage("", tool_calls=[call])]}


SAFE = {"timetravel_safe": True}
builder = StateGraph(State).add_node("check", lambda state: {}, metadata=SAFE)
builder.add_node(pay, metadata={"timetravel_guarded": True}).add_node(ask, metadata=SAFE)
builder.add_node("tools", ToolNode([refund])).add_edge(START, "check")
builder.add_conditional_edges("check", lambda state: "pay" if state["amount"] else END)
graph = builder.add_edge("pay", "ask").add_edge("ask", "tools").compile()
