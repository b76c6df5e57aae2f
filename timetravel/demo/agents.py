"""Two `create_agent` agents behind the real HumanInTheLoopMiddleware. They need `langchain`."""

import logging
from typing import Any, Literal

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, InterruptOnConfig
from langchain_core.tools import tool

from .model import Scripted

logger = logging.getLogger(__name__)


@tool
def issue_credit(account_id: str, amount: float, expires: bool = True) -> str:
    """Add store credit to an account, in dollars."""
    logger.info("Credited $%.2f to %s", amount, account_id)
    return f"Credited ${amount:.2f} to {account_id}"


@tool
def send_email(to: list[str], subject: str, body: str) -> str:
    """Write to a customer."""
    return f"Sent “{subject}” to {', '.join(to)}"


@tool
def pay_invoice(
    invoice: str, amount: float, speed: Literal["standard", "same_day"] = "standard"
) -> str:
    """Pay a supplier's invoice, in dollars."""
    logger.info("Paid $%.2f for %s", amount, invoice)
    return f"Paid ${amount:.2f} for {invoice} ({speed})"


_APOLOGY = {
    "to": ["customer@shop.example"],
    "subject": "Sorry about the late delivery",
    "body": "Your order came six days late, so we have added store credit to your account.",
}
_INVOICES = {"INV-2291": 1480.5, "INV-2304": 312.0}


def _make_amends(text: str) -> list[tuple[str, dict[str, Any]]]:
    credit = {"account_id": "ACC-4104", "amount": 150, "expires": True}
    return [("issue_credit", credit), ("send_email", _APOLOGY)]


def _pay_those_named(text: str) -> list[tuple[str, dict[str, Any]]]:
    named = [(name, amount) for name, amount in _INVOICES.items() if name in text]
    return [("pay_invoice", {"invoice": name, "amount": amount}) for name, amount in named]


_CREDIT = InterruptOnConfig(
    allowed_decisions=["approve", "edit", "reject"],
    description="The usual credit for a late delivery is **$15**.",
)
goodwill = create_agent(
    Scripted(plan=_make_amends),
    [issue_credit, send_email],
    middleware=[HumanInTheLoopMiddleware({"issue_credit": _CREDIT, "send_email": True})],
    name="goodwill",
)
payables = create_agent(
    Scripted(plan=_pay_those_named),
    [pay_invoice],
    middleware=[HumanInTheLoopMiddleware({"pay_invoice": True}, interrupt_mode="per_call")],
    name="payables",
)
