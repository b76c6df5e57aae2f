"""An application for any LangGraph version. As a program, it acts on each line of its input."""

import json
import operator
import sys
from typing import Annotated, TypedDict

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt


class Order(TypedDict, total=False):
    amount: int
    log: Annotated[list, operator.add]


def asking(name):
    return lambda state: {"log": [f"{name} {interrupt(name)} {state['amount']}"]}


nodes = [(name, asking(name)) for name in ("pay", "ship")]
graph = StateGraph(Order).add_sequence(nodes).add_edge(START, "pay").compile()


def act(bound, config, verb, value):
    if verb == "input":
        bound.invoke(value, config)
    elif verb == "answer":
        bound.invoke(Command(resume=value), config, durability="exit")
    elif verb == "update":
        bound.update_state(config, value)
    elif verb == "write":
        task_id, channel, claim = value
        bound.checkpointer.put_writes(bound.get_state(config).config, [(channel, claim)], task_id)
    state = bound.get_state(config)
    return {
        "values": state.values,
        "tasks": [[task.name, [asked.value for asked in task.interrupts]] for task in state.tasks],
        "history": [past.values for past in bound.get_state_history(config)],
    }


if __name__ == "__main__":
    address, thread_id = sys.argv[1:]
    kind = PostgresSaver if address.startswith("postgresql") else SqliteSaver
    with kind.from_conn_string(address) as saver:
        saver.setup()
        bound, config = (
            graph.copy({"checkpointer": saver}),
            {"configurable": {"thread_id": thread_id}},
        )
        for line in sys.stdin:
            print(json.dumps(act(bound, config, *json.loads(line))), flush=True)
