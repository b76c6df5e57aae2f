"""Feeds the timeline's flags on actions that were made outside the dashboard."""

from collections import defaultdict
from typing import Any

from django import template
from django.template.context import Context

from timetravel.models import Thread
from timetravel.models.evidence import OutsideAction
from timetravel.web.lanes import Track
from timetravel.web.timeline import Row

register = template.Library()


@register.simple_tag(takes_context=True)
def outside_actions(context: Context, row: Row) -> list[tuple[str, str]]:
    """Each label, with the lanes that pass by it. One query serves all the rows of a page."""
    kept: Any = context.render_context.dicts[0]
    if "outside_actions" not in kept:
        kept["outside_actions"] = _labels(context["thread"])
    if not (labels := kept["outside_actions"].get(row.point.key)):
        return []
    lanes = max(other.track.lanes for other in context["timeline"].rows)
    return [(label, Track(row.track.below, row.track.below).svg(lanes, "")) for label in labels]


def _labels(thread: Thread) -> dict[tuple[str, str], list[str]]:
    labels = defaultdict(list)
    actions = thread.outside_actions.order_by("kind").values_list("kind", "ns", "checkpoint_id")
    for kind, ns, checkpoint_id in actions.distinct():
        labels[ns, checkpoint_id].append(str(OutsideAction.Kind(kind).label))
    return labels
