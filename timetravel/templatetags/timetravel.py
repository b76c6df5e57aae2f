"""Filters and tags for timetravel's templates."""

import datetime as dt
from dataclasses import replace
from typing import Any

from django import template
from django.template import defaultfilters
from django.template.context import Context
from django.utils import timezone
from django.utils.safestring import SafeString
from django.utils.text import Truncator

from timetravel.access.masking import masks_for
from timetravel.formats.diffing import Change
from timetravel.formats.labels import labels_in
from timetravel.formats.masks import Masks
from timetravel.formats.values import MASK
from timetravel.formats.wording import duration, tally
from timetravel.logs.linking import Link, level_name
from timetravel.models import Thread
from timetravel.web.markup import Markup, visible
from timetravel.web.times import EXACT, time_tag

_AGENT_NAME = "lc_agent_name"  # LangChain's own, which is kept to tell the graph

register = template.Library()
register.filter(tally)
register.filter(level_name)
register.filter("visible", lambda text: visible(str(text)))


def _markup(context: Context, field_url: str) -> Markup:
    request = context["request"]
    query = request.GET.copy()
    query["all"] = "1"
    return Markup(
        everything=bool(request.GET.get("all")),
        more_url=f"?{query.urlencode()}",
        field_url=field_url,
    )


def _fit_to_show(context: Context, value: Any, name: str = "") -> Any:
    """Masked by the rules of the page's thread, or of every source if the page has no thread."""
    thread, masks = context.get("thread"), context.get("masks")
    if not isinstance(masks, Masks):
        masks = masks_for(thread.source if isinstance(thread, Thread) else None)
    return masks.value(value, (name,) if name else ())


@register.simple_tag(takes_context=True)
def show_value(context: Context, value: Any, field_url: str = "", name: str = "") -> SafeString:
    """Give `name` with the value of a single field, which its name alone may hide."""
    return _markup(context, field_url).value(_fit_to_show(context, value, name))


@register.simple_tag(takes_context=True)
def show_changes(
    context: Context, changes: list[Change], field_url: str = "", name: str = ""
) -> SafeString:
    shown = _fit_to_show(context, list(map(_abridged, changes)), name)
    return _markup(context, field_url).changes(shown)


def _abridged(change: Change) -> Change:
    """Only the parts of a changed list are shown, so only its labels need the rest."""
    if not change.parts:
        return change
    sides = change.before, change.after
    before, after = (s[:1] if isinstance(s, list) and not labels_in(s) else s for s in sides)
    return replace(change, before=before, after=after, parts=list(map(_abridged, change.parts)))


@register.simple_tag(takes_context=True)
def show_text(context: Context, text: Any, length: int = 0) -> str:
    """Stored text, such as an error. It is cut after masking, as half a secret would not match."""
    shown = visible(_fit_to_show(context, str(text)))
    return Truncator(shown).chars(length) if length else shown


@register.filter
def business_keys(thread: Thread) -> list[tuple[str, Any]]:
    """A masked one is nothing to know a thread by."""
    keys = masks_for(thread.source).value(thread.keys)
    return [(name, value) for name, value in keys.items() if value != MASK and name != _AGENT_NAME]


@register.filter
def ago(time: dt.datetime | None) -> str:
    if time is None:
        return "never"
    seconds = (timezone.now() - time).total_seconds()
    return time_tag(time, "just now" if seconds < 10 else f"{duration(seconds, rough=True)} ago")


@register.filter
def moment(time: dt.datetime | None, form: str = EXACT) -> str:
    return time_tag(time, form=form) if time else "time unknown"


@register.filter(is_safe=True)
@defaultfilters.stringfilter
def truncatechars(text: str, length: int) -> str:
    """As Django's own, which is slow to find that a text is short enough."""
    return text if len(text) <= int(length) else defaultfilters.truncatechars(text, length)


@register.filter
def thousands(number: int) -> str:
    return f"{number:,}"


@register.filter
def entries(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """In a template, `mapping.items` would find a key named "items" first."""
    return list(mapping.items())


@register.filter
def gravest(links: list[Link], count: int) -> list[Link]:
    """The most serious of these log lines, still in order of time."""
    kept = {link.line.pk for link in sorted(links, key=lambda link: -link.line.level)[:count]}
    return [link for link in links if link.line.pk in kept]
