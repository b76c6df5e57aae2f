"""Tags for every page that follows a run."""

from django import template

from timetravel.executor.presence import processes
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
