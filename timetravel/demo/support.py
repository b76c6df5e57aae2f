"""A support agent that refunds orders and traces parcels. Large refunds wait for approval."""

import datetime as dt
import json
import logging
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import interrupt

from . import model
from .marks import SAFE, add_safe_sequence

logger = logging.getLogger(__name__)
APPROVAL_LIMIT = Decimal("250.00")
RATE_LIFETIME = dt.timedelta(hours=1)
REMEDIES = ["send a replacement", "give store credit", "wait for the carrier"]
Intent = Literal["refund", "delivery", "complaint"]


class Order(TypedDict):
    item: str
    total: Decimal
    currency: str
    parcel: str


class CachedRate(NamedTuple):
    dollars: Decimal
    age: dt.timedelta


def _order(item: str, total: str, currency: str, parcel: str = "delivered") -> Order:
    return Order(item=item, total=Decimal(total), currency=currency, parcel=parcel)


ORDERS = {
    "ORD-1017": _order("ceramic pour-over set", "38.50", "EUR"),
    "ORD-1023": _order("linen duvet cover", "119.00", "EUR", "out for delivery"),
    "ORD-1031": _order("oak standing desk", "640.00", "EUR"),
    "ORD-1036": _order("cast-iron casserole", "89.00", "CAD"),
    "ORD-1042": _order("wool overcoat", "180.00", "GBP"),
    "ORD-1048": _order("reading lamp", "54.00", "EUR", "at the local depot"),
    "ORD-1055": _order("espresso machine", "429.00", "EUR"),
    "ORD-1058": _order("pair of hiking boots", "164.00", "CAD", "lost"),
    "ORD-1061": _order("touring bicycle", "1150.00", "CAD"),
}

# The job that refreshes sterling stopped three days ago. The rate has since risen to 1.3420.
RATE_CACHE = {
    "EUR": CachedRate(Decimal("1.1630"), dt.timedelta(minutes=12)),
    "CAD": CachedRate(Decimal("0.7215"), dt.timedelta(minutes=27)),
    "GBP": CachedRate(Decimal("1.2710"), dt.timedelta(days=3)),
}


class Parcel(TypedDict, total=False):
    order_id: str
    order: Order
    tracking: str
    remedy: str


class Ticket(Parcel, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    received_at: dt.datetime
    intent: Intent
    exchange_rate: Decimal
    rate_source: str
    rate_fetched_at: dt.datetime
    refund_amount: Decimal
    approved: bool
    outcome: Literal["refunded", "declined", "traced", "escalated"]
    reply: str


def read_ticket(state: Ticket) -> Ticket:
    text = state["messages"][-1].text.lower()
    if "wrong" in text:
        return {"intent": "complaint"}
    call = model.call_tool(
        state["messages"], "Let me pull up that order.", "get_order", order_id=state["order_id"]
    )
    return {"intent": "refund" if "refund" in text else "delivery", "messages": [call]}


def look_up_order(state: Ticket) -> Ticket:
    order = ORDERS[state["order_id"]]
    logger.info(
        "Found %s: %s, %s %s", state["order_id"], order["item"], order["total"], order["currency"]
    )
    return {"order": order, "messages": [_result(state["messages"][-1], order)]}


def look_up_rate(state: Ticket) -> Ticket:
    currency = state["order"]["currency"]
    rate, age = RATE_CACHE[currency]
    if age > RATE_LIFETIME:
        logger.warning("Using a %s/USD rate that was cached %d days ago", currency, age.days)
    return {
        "exchange_rate": rate,
        "rate_source": f"cache, {age.days} days old" if age.days else "cache, fresh",
        "rate_fetched_at": state["received_at"] - age,
    }


def calculate_refund(state: Ticket) -> Ticket:
    dollars = state["order"]["total"] * state["exchange_rate"]
    return {"refund_amount": dollars.quantize(Decimal("0.01"))}


def approve_refund(state: Ticket) -> Ticket:
    if state["refund_amount"] <= APPROVAL_LIMIT:
        return {"approved": True}
    answer = interrupt(
        {
            "question": f"Refund ${state['refund_amount']} for the {state['order']['item']}?",
            "order_id": state["order_id"],
            "amount": state["refund_amount"],
        }
    )
    return {"approved": answer is True}


def issue_refund(state: Ticket) -> Ticket:
    if not state["approved"]:
        return {"outcome": "declined"}
    payment = {"order_id": state["order_id"], "amount_usd": str(state["refund_amount"])}
    logger.info("Paid a refund of $%s", payment["amount_usd"], extra=payment)
    call = model.call_tool(state["messages"], "I am issuing the refund.", "pay_refund", **payment)
    return {"outcome": "refunded", "messages": [call, _result(call, payment | {"status": "paid"})]}


def track_parcel(state: Parcel) -> Parcel:
    logger.info("The carrier reports the parcel as %s", state["order"]["parcel"])
    return {"tracking": state["order"]["parcel"]}


def choose_remedy(state: Parcel) -> Parcel:
    if state["tracking"] != "lost":
        return {"remedy": "wait for the carrier"}
    question = f"The carrier has lost the {state['order']['item']}. What should we offer?"
    answer = interrupt({"question": question, "order_id": state["order_id"], "options": REMEDIES})
    return {"remedy": str(answer)}


def escalate(state: Ticket) -> Ticket:
    logger.info("Passed the complaint to the billing team")
    return {"outcome": "escalated"}


def draft_reply(state: Ticket) -> Ticket:
    item = state["order"]["item"]
    if state["intent"] == "delivery":
        news = f"Your {item} is {state['tracking']}, so we will {state['remedy']}."
        return {"outcome": "traced", "reply": f"Your request has been processed. {news}"}
    if state["outcome"] == "refunded":
        news = f"We have sent ${state['refund_amount']} for the {item} to your card."
        news += " Allow 5 business days."
    elif state["outcome"] == "declined":
        news = f"We are unable to refund the {item}."
    else:
        news = f"The billing team will check the ${state['refund_amount']} that we refunded."
    return {"reply": f"Your request has been processed. {news}"}


def revise_reply(state: Ticket) -> Ticket:
    reply = state["reply"].replace("Your request has been processed.", "Thanks for writing to us.")
    reply = reply.replace("Allow 5 business days", "It should arrive within 5 business days")
    return {"reply": reply.replace("We are unable to", "We are sorry that we cannot")}


def send_reply(state: Ticket) -> Ticket:
    return {"messages": [model.say(state["messages"], state["reply"])]}


def _result(request: AnyMessage, result: Any) -> ToolMessage:
    assert isinstance(request, AIMessage)
    call = request.tool_calls[0]
    return ToolMessage(json.dumps(result, default=str), name=call["name"], tool_call_id=call["id"])


def _after_reading(state: Ticket) -> Literal["escalate", "look_up_order"]:
    return "escalate" if state["intent"] == "complaint" else "look_up_order"


def _after_order(state: Ticket) -> Literal["look_up_rate", "trace_delivery"]:
    return "look_up_rate" if state["intent"] == "refund" else "trace_delivery"


delivery = StateGraph(Parcel)
add_safe_sequence(delivery, track_parcel, choose_remedy)
delivery.add_edge(START, "track_parcel")

builder = StateGraph(Ticket)
for node in (read_ticket, look_up_order, escalate):
    builder.add_node(node, metadata=SAFE)
builder.add_node("trace_delivery", delivery.compile())
add_safe_sequence(builder, look_up_rate, calculate_refund, approve_refund)
# An experiment does not pay again: it takes the recorded result, or asks first.
builder.add_node(issue_refund, metadata={"timetravel_guarded": True})
builder.add_edge("approve_refund", "issue_refund")
add_safe_sequence(builder, draft_reply, revise_reply, send_reply)
builder.add_edge(START, "read_ticket")
builder.add_conditional_edges("read_ticket", _after_reading)
builder.add_conditional_edges("look_up_order", _after_order)
for last in ("issue_refund", "trace_delivery", "escalate"):
    builder.add_edge(last, "draft_reply")
builder.add_edge("send_reply", END)
graph = builder.compile(name="support")
