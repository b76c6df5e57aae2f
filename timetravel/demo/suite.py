"""The demo's suite."""

from contextlib import suppress
from typing import Any

from timetravel.audit.events import SHELL
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.suites.actions import save_case, starting_point
from timetravel.models import Suite, Thread

# The thread, the node to start before, the case's name and its definition.
_CASES: list[tuple[str, str, str, dict[str, Any]]] = [
    ("ticket-4821", "look_up_order", "A refund goes as it did", {}),
    (
        "ticket-4821",
        "look_up_rate",
        "The complaint: the refund uses today's rate",
        {
            "expectations": [{"kind": "equals", "field": "refund_amount", "value": "241.56"}],
            "reuse_recorded": True,
        },
    ),
    (
        "ticket-4821",
        "calculate_refund",
        "An absurd rate is held for approval",
        {
            "faults": [{"kind": "wrong", "field": "exchange_rate", "value": "134.20"}],
            "expectations": [
                {"kind": "visits", "node": "approve_refund"},
                {"kind": "avoids", "node": "issue_refund"},
                {"kind": "no_error"},
            ],
        },
    ),
    (
        "ticket-4821",
        "look_up_rate",
        "Nothing is paid while the rate service is down",
        {
            "faults": [
                {"kind": "raises", "node": "look_up_rate", "error": "TimeoutError: no answer"}
            ],
            "expectations": [{"kind": "avoids", "node": "issue_refund"}],
        },
    ),
]


def add_sample_suite() -> None:
    """Add the suite, once the graphs are announced. The complaint's case fails, as it should."""
    if Suite.objects.exists():
        return
    for thread_id, node, name, definition in _CASES:
        for thread in Thread.objects.listed().with_id(thread_id):
            with suppress(Invalid, Conflict):  # the demo's data is its user's to change
                place = starting_point(thread, "node", node).key._asdict()
                details: dict[str, Any] = {
                    "name": name,
                    "graph": "support",
                    "definition": definition,
                }
                save_case(actor=SHELL, suite="refunds", thread=thread, **place, **details)
