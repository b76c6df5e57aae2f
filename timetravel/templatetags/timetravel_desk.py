"""Tags for the review desk."""

import datetime as dt

from django import template
from django.utils import timezone

from timetravel.formats.wording import duration
from timetravel.models import Run

register = template.Library()


@register.filter
def from_now(time: dt.datetime) -> str:
    seconds = (time - timezone.now()).total_seconds()
    return f"in {duration(seconds, rough=True)}" if seconds >= 10 else "any moment now"


@register.filter
def any_active(runs: list[Run]) -> bool:
    return any(run.active for run in runs)
