"""The demo's suite."""

from contextlib import suppress
from functools import partial
from typing import Any

from timetravel.audit.events import SHELL
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.suites.actions import save_case, starting_point
from timetravel.models import Suite, Thread

_TIMEOUT = {"kind": "raises", "node": "look_up_rate", "error": "TimeoutError: no answer"}
_NOT_PAID = {"kind": "avoids", "node": "issue_refund"}
_APPROVAL = {"kind": "visits", "node": "approve_refund"}
# By each case's name: the node to start before, and its definition.
_CASES: dict[str, dict[str, Any]] = {
    "A refund goes as it did": {"before": "look_up_order"},
    "The complaint: the refund uses today's rate": {
        "before": "look_up_rate",
        "expectations": [{"kind": "equals", "field": "refund_amount", "value": "241.56"}],
        "reuse_recorded": True,
    },
    "An absurd rate is held for approval": {
        "before": "calculate_refund",
        "faults": [{"kind": "wrong", "field": "exchange_rate", "value": "134.20"}],
        "expectations": [_APPROVAL, _NOT_PAID, {"kind": "no_error"}],
    },
    "Nothing is paid while the rate service is down": {
        "before": "look_up_rate",
        "faults": [_TIMEOUT],
        "expectations": [_NOT_PAID],
    },
}


def add_sample_suite() -> None:
    """Add the suite, once the graphs are announced. The complaint's case fails, as it should."""
    if Suite.objects.exists():
        return
    save = partial(save_case, actor=SHELL, suite="refunds", graph="support")
    for name, case in _CASES.items():
        definition = {key: value for key, value in case.items() if key != "before"}
        for thread in Thread.objects.listed().with_id("ticket-4821"):
            with suppress(Invalid, Conflict):  # the demo's data is its user's to change
                place = starting_point(thread, "node", case["before"]).key._asdict()
                save(thread=thread, name=name, definition=definition, **place)
