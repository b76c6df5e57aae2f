"""A payment that is approved at one question, and paid only after another."""

from pathlib import Path

from langgraph.types import interrupt

from tests.support.bank import line, pay


def quote(state, config):
    if (Path(config["configurable"]["folder"]) / "no-quote").exists():
        raise ConnectionError("the price list is down")
    return {"log": ["quoted"]}


def approve(state):
    return {"urgent": interrupt({"amount": state["amount"]})}


def address(state):
    return {"log": [f"address {interrupt('Is the address right?')}"]}


graph = line(quote=quote, approve=approve, address=address, send=pay).compile()
