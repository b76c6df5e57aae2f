"""The list of threads, and looking one up."""

import datetime as dt
from typing import Any

from django import forms
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from timetravel.archive import queries
from timetravel.models import Source, Thread

from .pages import Request, page, paged, show
from .steps import step_url

_PERIODS = {
    "1h": "Last hour",
    "24h": "Last 24 hours",
    "168h": "Last 7 days",
    "720h": "Last 30 days",
}


class Filters(forms.Form):
    status = forms.ChoiceField(
        required=False, choices=[("", "Any status"), *((s, s.title()) for s in Thread.STATUSES)]
    )
    source = forms.ChoiceField(
        required=False,
        choices=lambda: [("", "Any source"), *((s.name, s.name) for s in Source.objects.all())],
    )
    period = forms.ChoiceField(required=False, choices=[("", "Any time"), *_PERIODS.items()])
    since = forms.DateField(required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(required=False, widget=forms.DateInput({"type": "date"}))

    def criteria(self) -> dict[str, Any]:
        """Both dates are included."""
        data = self.cleaned_data
        zone = timezone.get_current_timezone()
        days = {name: data[name] for name in ("since", "until") if data[name]}
        days = {
            name: min(max(day, dt.date(1970, 1, 1)), dt.date(9000, 1, 1))
            for name, day in days.items()
        }
        starts = [dt.datetime.combine(days["since"], dt.time.min, zone)] if "since" in days else []
        if data["period"]:
            starts.append(timezone.now() - dt.timedelta(hours=int(data["period"][:-1])))
        return {
            "status": data["status"],
            "source": data["source"],
            "since": max(starts, default=None),
            "until": dt.datetime.combine(days["until"], dt.time.max, zone)
            if "until" in days
            else None,
        }


def _only_match(pasted: str) -> str | None:
    if threads := queries.threads_with_id(pasted):
        return threads[0].get_absolute_url() if len(threads) == 1 else None
    found = list(queries.checkpoints_with_id(pasted).select_related("thread").order_by("ns")[:5])
    if len({checkpoint.thread_id for checkpoint in found}) == 1:
        return found[0].thread.get_absolute_url() + step_url(found[0].key)
    return None


@page()
def thread_list(request: Request) -> HttpResponse:
    q, filters = request.GET.get("q", ""), Filters(request.GET)
    if q.strip() and request.GET.keys() == {"q"} and (url := _only_match(q)):
        return redirect(url)
    valid = filters.is_valid()
    threads = queries.find_threads(q=q, **filters.criteria()) if valid else Thread.objects.none()
    return show(
        request,
        "threads/list",
        200 if valid else 400,
        section="threads",
        q=q,
        filters=filters,
        filtered=bool(q.strip()) or filters.has_changed(),
        threads=paged(request, threads),
        sources=list(Source.objects.all()),
    )


@page()
def home(request: Request) -> HttpResponse:
    return redirect("timetravel:threads")
