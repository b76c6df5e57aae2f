"""What the support agent looks up: orders, parcels and cached exchange rates."""

import datetime as dt
from decimal import Decimal
from typing import NamedTuple, TypedDict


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
