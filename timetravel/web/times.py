"""A time as HTML, which tells the exact moment to whoever points at it."""

import datetime as dt
from html import escape

from django.utils import timezone
from django.utils.safestring import SafeString

EXACT = "%Y-%m-%d %H:%M:%S %Z"


def time_tag(time: dt.datetime, text: str = "", form: str = EXACT) -> SafeString:
    """Without a text, it shows the local time in this form."""
    local = timezone.localtime(time)
    exact, shown = escape(local.strftime(EXACT)), escape(text or local.strftime(form))
    return SafeString(f'<time datetime="{time.isoformat()}" title="{exact}">{shown}</time>')
