"""Graphs that run on every version. A side effect is a line in the file `ledger`."""

import operator
import os
import time
from pathlib import Path
from typing import Annotated

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict


class Order(TypedDict, total=False):
    amount: int
    log: Annotated[list[str], operator.add]


def act(config, line):
    """Files in the application's folder make it fail before it acts, or hang after."""
    folder = Path(config["configurable"]["folder"])
    if (folder / "fail").exists():
        raise ConnectionError("the bank is down")
    with (folder / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")
    (folder / "pid").write_text(str(os.getpid()))
    while (folder / "hang").exists():
        time.sleep(0.02)
    return line


def acting(name):
    return lambda state, config: {"log": [act(config, f"{name} {state['amount']}")]}


def asking(name):
    return lambda state, config: {
        "log": [act(config, f"{name} {interrupt(name)} {state['amount']}")]
    }


def line(**nodes):
    return StateGraph(Order).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def noting(name):
    return lambda state: {"log": [f"{name} {interrupt(name)} {state['amount']}"]}


order = line(pay=noting("pay"), ship=noting("ship")).compile()
approval = line(pay=asking("pay"), receipt=acting("receipt")).compile()
