"""A bank transfer that is scored for risk, and stops for review before any money moves."""

import datetime as dt
import operator
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

from langgraph.graph import START, StateGraph

from .marks import add_safe_sequence

HOLD_ABOVE = 0.8
LARGE_AMOUNT = Decimal("5000")


class Finding(TypedDict):
    finding: str
    risk: float


class Transfer(TypedDict, total=False):
    account_id: str
    payee_id: str
    amount: Decimal
    value_date: dt.date
    memo: str
    earlier_payments: int
    payee_verified: bool
    evidence: Annotated[list[Finding], operator.add]
    risk_score: float
    risk_reason: str
    status: Literal["pending", "held", "sent"]
    reviewer_note: str
    receipt: str


def verify_payee(state: Transfer) -> Transfer:
    if count := state["earlier_payments"]:
        found = Finding(finding=f"This account has paid the payee {count} times.", risk=0.04)
    else:
        found = Finding(finding="The payee is new and its name does not match.", risk=0.55)
    return {"payee_verified": count > 0, "evidence": [found], "status": "pending"}


def check_amount(state: Transfer) -> Transfer:
    if state["amount"] < LARGE_AMOUNT:
        found = Finding(finding="The amount is in this account's usual range.", risk=0.08)
    else:
        found = Finding(finding="The amount is far above this account's usual range.", risk=0.31)
    return {"evidence": [found]}


def assess_risk(state: Transfer) -> Transfer:
    # The scripted model's mistake: one word in the memo outweighs all the evidence.
    if "urgent" in state["memo"].lower():
        reason = "The memo says 'urgent', which is typical of payment fraud."
        return {"risk_score": 0.91, "risk_reason": reason}
    score = round(sum(found["risk"] for found in state["evidence"]), 2)
    return {"risk_score": score, "risk_reason": "The sum of the risks in the evidence."}


def transfer_funds(state: Transfer) -> Transfer:
    if state["risk_score"] > HOLD_ABOVE:
        receipt = f"Held ${state['amount']}: risk {state['risk_score']} is above {HOLD_ABOVE}."
        return {"status": "held", "receipt": receipt}
    return {"status": "sent", "receipt": f"Sent ${state['amount']} to {state['payee_id']}."}


builder = StateGraph(Transfer)
add_safe_sequence(builder, verify_payee, check_amount, assess_risk)
builder.add_node(transfer_funds).add_edge("assess_risk", "transfer_funds")
builder.add_edge(START, "verify_payee")
graph = builder.compile(name="transfer", interrupt_before=["transfer_funds"])
