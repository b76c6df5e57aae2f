"""An ordinary `create_agent` assistant for hotel guests. It needs `langchain`.

Its tools fail in both ways. The model is told when a supplier is down, and goes on. A booking with
no price raises, which ends the run.
"""

import logging
import re
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolErrorMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool

from .model import Scripted

logger = logging.getLogger(__name__)
HOTELS = {
    "Lisbon": ("Casa Azul", 112),
    "Kyoto": ("Garden Inn", 164),
    "Vienna": ("Pension Ring", 98),
    "Porto": ("River House", 87),
    "Bergen": ("Harbour Lodge", 141),
}
# The city, and the dollars paid. One was imported without its price.
BOOKINGS = {
    "BK-3107": ("Lisbon", 336),
    "BK-3122": ("Kyoto", 820),
    "BK-3140": ("Vienna", 196),
    "BK-3158": ("Porto", 174),
    "BK-3166": ("Bergen", None),
    "BK-3171": ("Lisbon", 448),
    "BK-3185": ("Kyoto", None),
    "BK-3193": ("Vienna", 294),
}


@tool
def find_hotel(city: str, nights: int) -> str:
    """Find the best offer for a stay."""
    if city not in HOTELS:
        logger.warning("The supplier pool for %s is exhausted", city)
        raise TimeoutError(f"The supplier for {city} did not answer in time")
    name, price = HOTELS[city]
    logger.info("Found %s in %s", name, city)
    return f"{name} has a room for ${price * nights} in all"


@tool
def get_booking(booking_id: str) -> str:
    """Look up a booking."""
    city, _ = BOOKINGS[booking_id]
    return f"{booking_id} is confirmed at {HOTELS[city][0]}, {city}, with check-in from 15:00"


@tool
def send_invoice(booking_id: str) -> str:
    """Send the guest a booking's invoice."""
    if (paid := BOOKINGS[booking_id][1]) is None:
        raise LookupError(f"booking {booking_id} has no price")
    logger.info("Sent the invoice of %s", booking_id)
    return f"The invoice for ${paid} is on its way"


@tool
def refund_booking(booking_id: str, dollars: int) -> str:
    """Cancel a booking, and pay the guest back."""
    logger.info("Refunded $%d for %s", dollars, booking_id)
    return f"{booking_id} is cancelled, and ${dollars} goes back to your card"


def _plan(text: str) -> list[tuple[str, dict[str, Any]]]:
    if booking := re.search(r"BK-\d+", text):
        arguments = {"booking_id": booking[0]}
        if "cancel" in text.lower():
            return [("refund_booking", arguments | {"dollars": BOOKINGS[booking[0]][1]})]
        return [("send_invoice" if "invoice" in text else "get_booking", arguments)]
    nights = int(found[1]) if (found := re.search(r"(\d+) nights", text)) else 1
    cities = re.findall(r"\b(?:in|or|about) ([A-Z]\w+)", text)
    return [("find_hotel", {"city": city, "nights": nights}) for city in cities]


def _report(results: list[ToolMessage]) -> str:
    if found := [result.text for result in results if result.status == "success"]:
        return f"{'. '.join(found)}."
    if not results:
        return "You are welcome. Have a good trip!"
    if results[0].name == "find_hotel":
        return "Sorry, there are no rooms there on those dates."
    return "Sorry, that booking cannot be refunded."


def _tell_the_model(error: Exception, request: Any) -> str | None:
    return str(error) if isinstance(error, TimeoutError) else None


graph = create_agent(
    Scripted(plan=_plan, opening="", report=_report),
    [find_hotel, get_booking, send_invoice, refund_booking],
    system_prompt="You help hotel guests to find rooms and to manage their bookings.",
    middleware=[
        HumanInTheLoopMiddleware({"refund_booking": True}),
        ToolErrorMiddleware(_tell_the_model),
    ],
    name="concierge",
)
