"""Tags for the review desk."""

import datetime as dt

from django import template
from django.template.context import Context
from django.utils import timezone

from timetravel.formats.rows import Key
from timetravel.formats.wording import duration
from timetravel.models import Decision, Review, Run
from timetravel.web.timeline import Row, Timeline

register = template.Library()


@register.filter
def from_now(time: dt.datetime) -> str:
    seconds = (time - timezone.now()).total_seconds()
    return f"in {duration(seconds, rough=True)}" if seconds >= 10 else "any moment now"


@register.filter
def any_active(runs: list[Run]) -> bool:
    return any(run.active for run in runs)


@register.filter
def done_to(action: str, review: Review) -> str:
    if action == Decision.Action.RESUME:
        return "approved" if review.kind == Review.Kind.BREAKPOINT else "answered"
    return "rejected" if action == Decision.Action.REJECT else "edited"


# For templates that a project overrides. Ours read the row's own fields.


@register.simple_tag(takes_context=True)
def decisions_at(context: Context, key: Key) -> list[Decision]:
    return next((row.decisions for row in context["timeline"].rows if row.point.key == key), [])


@register.simple_tag
def lanes_below(row: Row, timeline: Timeline) -> str:
    return timeline.lanes_below(row)
