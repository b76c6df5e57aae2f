"""Tags for the review desk."""

import datetime as dt

from django import template
from django.template.context import Context
from django.utils import timezone
from django.utils.safestring import SafeString

from timetravel.formats.rows import Key
from timetravel.formats.wording import duration
from timetravel.models import Decision, Run
from timetravel.reviews.receipts import decisions_of
from timetravel.web.lanes import Track
from timetravel.web.timeline import Row, Timeline

register = template.Library()


@register.filter
def from_now(time: dt.datetime) -> str:
    seconds = (time - timezone.now()).total_seconds()
    return f"in {duration(seconds, rough=True)}" if seconds >= 10 else "any moment now"


@register.filter
def any_active(runs: list[Run]) -> bool:
    return any(run.active for run in runs)


@register.simple_tag(takes_context=True)
def decisions_at(context: Context, key: Key) -> list[Decision]:
    """The decisions made at one checkpoint. A whole timeline takes one query."""
    request = context["request"]
    if not hasattr(request, "timetravel_decisions"):
        request.timetravel_decisions = {}
        for decision in decisions_of(context["thread"]).defer("draft", "review__payload"):
            place = Key(decision.review.ns, decision.checkpoint_id)
            request.timetravel_decisions.setdefault(place, []).append(decision)
    return list(request.timetravel_decisions.get(key, ()))


@register.simple_tag
def lanes_below(row: Row, timeline: Timeline) -> SafeString:
    lanes = max(other.track.lanes for other in timeline.rows)
    return Track(row.track.below, row.track.below).svg(lanes, "")
