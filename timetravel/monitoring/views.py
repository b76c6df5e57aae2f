"""The Health page, its figures for Prometheus, and the Deliveries page."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.db.models import Count, Max, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from django_filters import ChoiceFilter, FilterSet
from prometheus_client import generate_latest

from timetravel import conf
from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission, may, may_somewhere, why_not
from timetravel.accounts.tokens import actor_for_token
from timetravel.archive.queries import listed_sources
from timetravel.archive.rollups import WINDOWS
from timetravel.formats.english import counted
from timetravel.forms import Form
from timetravel.models import Delivery, Source, Survey
from timetravel.models.monitoring import DeliveryQuerySet
from timetravel.monitoring.health.charts import DEFINITIONS, draw, series_of
from timetravel.monitoring.health.collector import SILENCE
from timetravel.monitoring.health.figures import NodeFigures, figures_for, largest_threads
from timetravel.monitoring.health.prometheus import CONTENT_TYPE, ArchiveMetrics
from timetravel.monitoring.health.thresholds import QUEUES, workers_by_queue
from timetravel.monitoring.notifications.actions import deliveries_of, send_again, send_test
from timetravel.monitoring.notifications.channels import endpoints
from timetravel.monitoring.notifications.messages import Notification
from timetravel.pages import Request, page, paged, show
from timetravel.runs.cluster import Process, processes

from .health import thresholds

_HEADLINES, _NODES = 4, 12
_DELIVERY_VIEWS = ("all", "failing", "sent")


class HealthForm(Form):
    """The choices of the Health page, as its query string has them."""

    source = forms.CharField(required=False, strip=False, widget=forms.Select)
    window = forms.CharField(required=False, widget=forms.HiddenInput)
    view = forms.CharField(required=False, widget=forms.HiddenInput)  # "numbers", or else charts
    nodes = forms.CharField(required=False)  # "all", or else the first few

    def __init__(self, data: Any, sources: Iterable[str]) -> None:
        super().__init__(data)
        choices = [("", "All sources"), *((name, name) for name in sources)]
        self.fields["source"].widget.choices = choices


class DeliveryButtonForm(Form):
    view = forms.CharField(required=False)  # the list to go back to
    endpoint = forms.CharField(required=False, strip=False)


class DeliveryFilter(FilterSet):
    view = ChoiceFilter(choices=[(name, name) for name in _DELIVERY_VIEWS], method="by_view")

    def by_view(self, rows: DeliveryQuerySet, name: str, view: str) -> DeliveryQuerySet:
        if view == "sent":
            return rows.filter(status=Delivery.Status.SENT)
        return rows.failing() if view == "failing" else rows


@page()
def health(request: Request) -> HttpResponse:
    sources = list(listed_sources(request.actor).values_list("name", flat=True))
    form = HealthForm(request.GET, sources)
    asked = form.require_valid()
    figures = figures_for(request.actor, source=asked["source"], window=asked["window"])
    series, nodes = series_of(figures), figures.nodes
    listed = nodes if asked["nodes"] else nodes[:_NODES]
    present, survey = processes(), Survey.objects.defer("cursors").first()
    counted_at = survey.ended_at if survey else None

    def link(**changes: str) -> str:
        return "?" + urlencode({name: value for name, value in (asked | changes).items() if value})

    reviews = reverse("timetravel:reviews")
    failed = urlencode({"status": "failed", "source": asked["source"]})
    places = {
        **dict.fromkeys(("failing_sources", "sync_lag"), reverse("timetravel:sources")),
        **dict.fromkeys(("queue_depth", "queue_age"), reviews),
        "time_to_decision": f"{reviews}?view=decided",
        "node_errors": f"{reverse('timetravel:threads')}?{failed}",
        "node_time": "#nodes",
        "thread_mb": "#largest",
    }
    cards: list[dict[str, Any]] = [
        {
            "result": result,
            "definition": DEFINITIONS[result.name],
            "url": places.get(result.name),
            "rounded_up": result.name in thresholds.ROUNDED_UP,
            "chart": draw(series[result.name], figures.starts, result.threshold),
        }
        for result in thresholds.check_thresholds(figures)
    ]
    unmeasured = [card for card in cards if card["result"].is_blank]
    measured = [card for card in cards if sources and not card["result"].is_blank]
    return show(
        request,
        "monitoring/health/overview",
        section="health",
        asked=asked,
        form=form,
        sources=sources,
        window=figures.window,
        windows=[(window, link(window=name)) for name, window in WINDOWS.items()],
        numbers=asked["view"] == "numbers",
        links={"charts": link(view=""), "numbers": link(view="numbers"), "all": link(nodes="all")},
        crossings=[(*found, link(source=found[0].name)) for found in thresholds.crossings(figures)],
        paused=[source for source in figures.sources if source.paused],
        headlines=measured[:_HEADLINES],
        others=measured[_HEADLINES:],
        unmeasured=unmeasured if sources else cards[:_HEADLINES],
        nodes=[_node_row(node, asked["source"]) for node in listed],
        node_count=len(nodes),
        threads=[
            (count.thread, thresholds.volume(count.size))
            for count in largest_threads(figures.sources)
        ],
        counted_at=counted_at,
        behind=bool(survey and survey.behind) or not counted_at,
        stale=counted_at and timezone.now() - counted_at > SILENCE,
        processes=[(process, *_badge(process)) for process in present],
        unserved=[(name, QUEUES[name]) for name, n in workers_by_queue(present).items() if not n],
        notifies=bool(conf.current().health.notify),
    )


def _badge(process: Process) -> tuple[str, str]:
    """The CSS classes and the words of a process's state."""
    if process.stopped:
        return "status", "stopped"
    if not process.alive:
        return "status failed", "silent"
    return ("status done", "alive") if process.hears_broker else ("status paused", "no broker")


def _node_row(node: NodeFigures, source: str) -> dict[str, object]:
    name = masked_text(node.name)
    own_name = name.rpartition("/")[2]
    searchable = own_name and name.isprintable() and "(" not in name
    return {
        "name": name,
        "filter": urlencode({"node": own_name, "source": source}) if searchable else "",
        "steps": node.time.count,
        "errors": node.errors,
        "times": [thresholds.seconds(time) if time else "–" for time in (node.p50, node.p95)],
    }


def _refusal(status: int, text: str) -> HttpResponse:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return HttpResponse(f"{text}\n", "text/plain; charset=utf-8", status, headers=headers)


@never_cache
@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or (actor := actor_for_token(secret.strip())) is None:
        return _refusal(401, "Send a token that is in use, as: Authorization: Bearer TOKEN")
    if not may_somewhere(actor, Permission.VIEW):
        return _refusal(403, why_not(Permission.VIEW))
    return HttpResponse(generate_latest(ArchiveMetrics(figures_for(actor))), CONTENT_TYPE)


@page(Permission.ADMINISTER)
def deliveries(request: Request) -> HttpResponse:
    rows = deliveries_of(request.actor)
    filters = DeliveryFilter(request.GET, rows)
    totals = rows.values("endpoint").annotate(
        failing=Count("pk", filter=~Q(error="")), last=Max("sent_at")
    )
    figures = {total["endpoint"]: total for total in totals}
    sources = {f"applications.{name}" for name in Source.objects.values_list("name", flat=True)}
    configured = endpoints() if may(request.actor, Permission.ADMINISTER) else {}
    sourceless = {name for name in configured if name.startswith("applications.")} - sources
    found = filters.qs.select_related("thread", "entry").defer("entry__data")
    listed = paged(request, found.order_by("-pk"))
    return show(
        request,
        "monitoring/notifications/list",
        section="admin",
        tab="deliveries",
        view=filters.form.cleaned_data.get("view") or "all",
        views=_DELIVERY_VIEWS,
        endpoints=[
            (name, channel, figures.get(name), name in sourceless)
            for name, channel in configured.items()
        ],
        failing=sum(total["failing"] for total in figures.values()),
        listed=listed,
        rows=[(delivery, Notification(delivery).heading) for delivery in listed],
    )


@page(Permission.ADMINISTER, methods="POST")
def again(request: Request, key: int | None = None) -> HttpResponse:
    """Send one message again or, with no key, all that are failing."""
    asked, rows = DeliveryButtonForm(request.POST).require_valid(), deliveries_of(request.actor)
    chosen = Delivery.objects.failing() if key is None else rows.filter(pk=rows.get(pk=key).pk)
    count = send_again(actor=request.actor, deliveries=chosen)
    messages.success(request, f"Sending {counted(count, 'message')} again.")
    return _back_to(asked["view"])


@page(Permission.ADMINISTER, methods="POST")
def test(request: Request) -> HttpResponse:
    asked = DeliveryButtonForm(request.POST).require_valid()
    name = asked["endpoint"]
    send_test(actor=request.actor, endpoint=name)
    messages.success(request, f"Sending a test message to {name}. Its result appears below.")
    return _back_to(asked["view"])


def _back_to(view: str) -> HttpResponse:
    url = reverse("timetravel:deliveries")
    return redirect(f"{url}?view={view}" if view in _DELIVERY_VIEWS else url)
