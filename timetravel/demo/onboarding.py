"""A new merchant confirms its address, and an underwriter then fills in a typed form."""

import datetime as dt
from decimal import Decimal
from typing import Literal, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, Field

from .marks import add_safe_sequence


class Deposit(BaseModel):
    kind: Literal["deposit"]
    amount: Decimal = Field(description="In dollars, held for six months.")


class Guarantee(BaseModel):
    kind: Literal["guarantee"]
    guarantor: str


class Terms(BaseModel):
    tier: Literal["starter", "standard", "premium"]
    monthly_limit: int = Field(gt=0, description="In whole dollars.")
    instant_payouts: bool = False
    review_on: dt.date | None = None
    security: Deposit | Guarantee = Field(discriminator="kind")
    conditions: list[str] = Field(default_factory=list)


class Merchant(TypedDict, total=False):
    account_id: str
    trade: str
    monthly_volume: Decimal
    address: dict[str, str]
    address_confirmed: bool
    terms: dict[str, object]


def confirm_address(state: Merchant) -> Merchant:
    answer = interrupt({"question": "Is this your business address?", **state["address"]})
    return {"address_confirmed": answer is True}


def underwrite(state: Merchant) -> Merchant:
    question = {
        "question": f"On what terms do we take on this {state['trade']}?",
        "monthly_volume": state["monthly_volume"],
    }
    return {"terms": interrupt(question, response_schema=Terms).model_dump()}


builder = StateGraph(Merchant)
add_safe_sequence(builder, confirm_address, underwrite)
graph = builder.add_edge(START, "confirm_address").compile(name="onboarding")
