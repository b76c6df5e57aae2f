"""Tags for every page that follows a run."""

from django import template
from django.utils.html import format_html

from timetravel import conf
from timetravel.archive.claims import ForeignClaim, foreign_claim
from timetravel.archive.history import ArchivedHistory
from timetravel.executor.presence import processes
from timetravel.formats.wording import duration
from timetravel.health.workers import worker_problems
from timetravel.models import Run

register = template.Library()


@register.inclusion_tag("timetravel/runs/_why_queued.html")
def why_queued(run: Run) -> dict[str, list[str]]:
    """What keeps any worker from taking the run. A hand-over waits for its application instead."""
    if run.status != Run.Status.QUEUED or run.kind == Run.Kind.HANDOVER:
        return {"problems": []}
    graphs = [run.graph] if run.graph else []
    return {"problems": list(worker_problems(processes(), graphs, queues=["runs"]))}


@register.inclusion_tag("timetravel/runs/_overdue.html")
def overdue_notice(run: Run) -> dict[str, Run]:
    return {"run": run}


@register.simple_tag
def claim_on(history: ArchivedHistory) -> ForeignClaim | None:
    return foreign_claim(history)


@register.simple_tag
def cancel_hint(run: Run) -> str:
    """What cancelling does to a node that is running. An application's own is never killed."""
    if run.status != Run.Status.RUNNING or not run.started_at or run.kind == Run.Kind.HANDOVER:
        return ""
    return format_html(
        "<small>A cancelled run has {} to finish its node. After that it is killed, and somebody "
        "has to find out whether the node had its effect.</small>",
        duration(conf.current().stop_grace),
    )
