"""The desk's periodic work."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from django.db import transaction

from timetravel import conf
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.routing import route, rules_digest
from timetravel.audit.actors import SHELL
from timetravel.audit.chain import details_of, find_entries, record
from timetravel.audit.events import Event
from timetravel.models import Review

from .announcing import announce_news
from .claims import locked
from .deadlines import answer_by_default, escalate_overdue
from .worklist import all_reviews

_POLICIES = ("queues", "buttons", "experiments", "retention", "masking", "audit", "sign_in")


def reroute() -> None:
    """For reviews that were edited, or routed under other rules."""
    stale = all_reviews().filter(status__in=Review.WAITING).exclude(routed_by=rules_digest())
    for review in list(stale.defer("payload")):
        with transaction.atomic():
            review = locked(review)
            route(review, ArchivedHistory(review.thread), Catalog())


def tend_queues() -> None:
    reroute()
    announce_news()
    escalate_overdue()
    answer_by_default()


def record_policies() -> None:
    """Put the configured policies on the audit trail, if they are not the last ones there."""
    last = find_entries(event=Event.POLICIES_CHANGED).first()
    known = (details_of(last) or {}).get("policies") if last else _policies(conf.Config())
    if known != (policies := _policies(conf.current())):
        changed = [name for name in _POLICIES if (known or {}).get(name) != policies[name]]
        record(
            Event.POLICIES_CHANGED, actor=SHELL, details={"changed": changed, "policies": policies}
        )


def _policies(config: conf.Config) -> dict[str, Any]:
    tables = json.loads(json.dumps(asdict(config), default=str))
    # A masking pattern may spell out the very thing that it hides.
    tables["masking"] = hashlib.sha256(json.dumps(tables["masking"]).encode()).hexdigest()
    return {name: tables[name] for name in _POLICIES}


CHORES: list[tuple[float, Callable[[], object]]] = [(1.0, tend_queues)]
