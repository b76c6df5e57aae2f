"""A graph that keeps a secret in every place that one can be. Each of them says HUSH."""

import json
from typing import Annotated, Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import interrupt
from pydantic import SecretStr
from typing_extensions import TypedDict

FIELDS, PATTERNS = ["customer.ssn", "pin"], [r"HUSHCARD-\d+"]


class Account(TypedDict, total=False):
    messages: Annotated[list[Any], add_messages]
    owner: str
    amount: int
    api_key: str
    vault: SecretStr
    pin: str
    customer: dict[str, Any]
    payees: list[dict[str, Any]]
    memo: str
    request: dict[str, Any]
    argv: list[str]
    broken: bool
    outcome: str


def labelled(when):
    env = [{"name": "API_KEY", "value": f"HUSHenv{when}"}]
    headers = [("Accept", "*/*"), ("Cookie", f"sid=HUSHcookie{when}")]
    return {
        "request": {"env": env, "headers": headers},
        "argv": ["psql", "--password", f"HUSHoption{when}"],
    }


def look_up(state):
    call = {"name": "charge", "id": "call-1", "args": {"password": "HUSHargument", "cents": 5}}
    usage = {"input_tokens": 40, "output_tokens": 12, "total_tokens": 52}
    result = json.dumps({"access_token": "HUSHresult", "customer": {"ssn": "HUSHjson"}})
    return {
        "messages": [
            AIMessage("From HUSHCARD-1 to HUSHCARD-2", tool_calls=[call], usage_metadata=usage),
            ToolMessage(result, tool_call_id="call-1"),
        ],
        "api_key": "HUSHrotated",
        "vault": SecretStr("HUSHvault2"),
        "pin": "HUSHpin2",
        **labelled("later"),
        "customer": state["customer"] | {"ssn": "HUSHssn2"},
        "memo": "Please charge the card HUSHCARD-4 for the lamp tomorrow",
    }


def approve(state):
    if state["broken"]:
        raise ConnectionError("Lost postgres://app:HUSHurl@db for HUSHCARD-5")
    question = f"Charge HUSHCARD-6 for {state['owner']}?"
    answer = interrupt(
        {"question": question, "api_key": "HUSHasked", "customer": state["customer"]}
    )
    if answer == "crash":
        raise ValueError(f"{state['owner']} was refused api_key={state['api_key']}")
    return {"outcome": f"{state['owner']} paid {state['amount']} with HUSHCARD-7"}


vault = StateGraph(Account).add_sequence([look_up, approve]).add_edge(START, "look_up").compile()


def start(app, thread_id, owner="Ann", *, broken=False):
    values = {
        "messages": [HumanMessage(f"I am {owner} and my card is HUSHCARD-0")],
        "owner": owner,
        "amount": 5,
        "api_key": "HUSHkey",
        "vault": SecretStr("HUSHvault"),
        "pin": "HUSHpin",
        **labelled("first"),
        "customer": {"name": owner, "ssn": "HUSHssn"},
        "payees": [{"name": name, "secret": f"HUSH{name}"} for name in ("gas", "rent")],
        "memo": "Please charge the card HUSHCARD-3 for the lamp today",
        "broken": broken,
    }
    config = app.config(thread_id, order_id=f"ORD-{owner}", card="HUSHCARD-8")
    config["configurable"]["api_key"] = "HUSHconfig"
    try:
        app.graph(vault).invoke(values, config, durability="sync")
    except ConnectionError:
        assert broken


def log_line(thread_id, owner="Ann"):
    return {
        "thread_id": thread_id,
        "level": "ERROR",
        "message": f"{owner} was declined on HUSHCARD-9 with token=HUSHlogged",
        "traceback": "ValueError: HUSHCARD-10",
        "customer": {"ssn": "HUSHfield"},
    }
