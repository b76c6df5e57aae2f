"""The list of threads, which is also where a search leads."""

import datetime as dt
from collections.abc import Iterable
from typing import Any

from django import forms
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from timetravel.archive.queries import threads_with_id
from timetravel.models import Graph, Source, Tag, Thread
from timetravel.pages import PAGE_SIZE, Request, page, page_number, paged, show, step_url
from timetravel.threads.filters import ThreadPageFilter
from timetravel.threads.search import Hit

_COUNTED = 10_000


def _opening(thread: Thread, hit: Hit | None, q: str) -> str:
    """Where a row leads. A phrase is looked for again there, to list each place that has it."""
    if hit is None or hit.key is None:
        return thread.get_absolute_url()
    return thread.get_absolute_url() + step_url(hit.key, find=q.strip() if hit.phrase else "")


@page()
def thread_list(request: Request) -> HttpResponse:
    filters, q = ThreadPageFilter(request.GET, request.actor), request.GET.get("q", "")
    search, from_box = filters.search, request.GET.keys() == {"q"}
    if search and from_box and len(named := threads_with_id(q, request.actor)) == 1:
        return redirect(named[0])
    leading = filters.leading(page_number(request) * PAGE_SIZE + 1)
    found = filters.qs if leading is None else leading
    threads = paged(request, found.select_related("complaint"), _COUNTED if leading is None else 0)
    hits = search.hits(list(threads)) if search else {}
    rows = [(t, hits.get(t.pk), _opening(t, hits.get(t.pk), q)) for t in threads]
    if search and from_box and len(rows) == 1:
        return redirect(rows[0][2])
    error = filters.form.cleaned_data.get("error")
    return show(
        request,
        "threads/list",
        200 if filters.is_valid() else 400,
        section="threads",
        q=q,
        filters=filters,
        error=Tag.objects.filter(digest=error, thread__in=found).first() if error else None,
        reindexing=search and search.outdated,
        threads=threads,
        rows=rows,
        sources=filters.sources,
    )


@page()
def home(request: Request) -> HttpResponse:
    return redirect("timetravel:threads")


_PERIODS = {
    "1h": "Last hour",
    "24h": "Last 24 hours",
    "168h": "Last 7 days",
    "720h": "Last 30 days",
}


def _choice(anything: str, options: Any) -> forms.ChoiceField:
    return forms.ChoiceField(required=False, choices=lambda: [("", anything), *options()])


def _text(placeholder: str) -> forms.CharField:
    return forms.CharField(required=False, widget=forms.TextInput({"placeholder": placeholder}))


class Filters(forms.Form):
    """Use `filters.ThreadPageFilter(request.GET, actor)`."""

    status = _choice("Any status", lambda: [(name, name.title()) for name in Thread.STATUSES])
    source = forms.ChoiceField(required=False)
    graph = _choice("Any graph", lambda: Graph.objects.values_list("name", "name"))
    period = _choice("Any time", _PERIODS.items)
    complaint = _choice("Any or none", lambda: [("open", "Open"), ("resolved", "Resolved")])
    node = _text("any node")
    key = _text("user_id=u-77")
    since = forms.DateField(required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(required=False, widget=forms.DateInput({"type": "date"}))
    error = forms.IntegerField(required=False, widget=forms.HiddenInput)

    def __init__(self, data: Any, sources: Iterable[Source] = ()) -> None:
        super().__init__(data)
        names = [("", "Any source"), *((source.name, source.name) for source in sources)]
        self.fields["source"] = forms.ChoiceField(required=False, choices=names)

    @property
    def uses_more(self) -> bool:
        return bool({"complaint", "node", "key", "since", "until"} & {*self.changed_data})

    def criteria(self) -> dict[str, Any]:
        """Both dates are included."""
        data = dict(self.cleaned_data)
        starts = [_on(data["since"], dt.time.min)] if data["since"] else []
        if period := data.pop("period"):
            starts.append(timezone.now() - dt.timedelta(hours=int(period[:-1])))
        until = data["until"] and _on(data["until"], dt.time.max)
        return data | {"since": max(starts, default=None), "until": until}


def _on(day: dt.date, time: dt.time) -> dt.datetime:
    day = min(max(day, dt.date(1970, 1, 1)), dt.date(9000, 1, 1))
    return dt.datetime.combine(day, time, timezone.get_current_timezone())
