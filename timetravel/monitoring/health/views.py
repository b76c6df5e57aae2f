"""The health page, and the same figures for Prometheus."""

from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from timetravel import conf
from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission, may_somewhere, why_not
from timetravel.accounts.tokens import actor_for_token
from timetravel.archive.queries import listed_sources
from timetravel.archive.rollups import WINDOWS
from timetravel.models.health import Survey
from timetravel.pages import Request, page, show
from timetravel.runs.cluster import processes

from .alarms import QUEUES, workers_by_queue
from .charts import DEFINITIONS, draw, series_of
from .collector import SILENCE
from .figures import NodeFigures, largest_threads
from .overview import crossings, figures_for
from .prometheus import CONTENT_TYPE, exposition
from .thresholds import check_thresholds, seconds, volume

_HEADLINES, _NODES = 4, 12
# These are the upper edge of a histogram's bin, and would be taken for an exact time.
_ROUNDED_UP = ("time_to_decision", "node_time")


@page()
def health(request: Request) -> HttpResponse:
    config = conf.current().health
    asked = {name: request.GET.get(name, "") for name in ("source", "window", "view", "nodes")}
    figures = figures_for(request.actor, source=asked["source"], window=asked["window"])
    series, nodes = series_of(figures), figures.nodes
    present, survey = processes(), Survey.objects.defer("cursors").first()
    counted_at = survey.ended_at if survey else None

    def link(**changes: str) -> str:
        return "?" + urlencode({name: value for name, value in (asked | changes).items() if value})

    reviews = reverse("timetravel:reviews")
    failed = urlencode({"status": "failed", "source": asked["source"]})
    places = {
        "failing_sources": reverse("timetravel:sources"),
        "sync_lag": reverse("timetravel:sources"),
        "queue_depth": reviews,
        "queue_age": reviews,
        "time_to_decision": f"{reviews}?view=decided",
        "node_errors": f"{reverse('timetravel:threads')}?{failed}",
        "node_time": "#nodes",
        "thread_mb": "#largest",
    }
    cards = [
        {
            "verdict": verdict,
            "definition": DEFINITIONS[verdict.name],
            "url": places.get(verdict.name),
            "rounded_up": verdict.name in _ROUNDED_UP,
            "chart": draw(series[verdict.name], figures.starts, getattr(config, verdict.name)),
        }
        for verdict in check_thresholds(figures)
    ]
    return show(
        request,
        "monitoring/health/overview",
        section="health",
        asked=asked,
        sources=list(listed_sources(request.actor).values_list("name", flat=True)),
        window=figures.window,
        windows=[(window, link(window=name)) for name, window in WINDOWS.items()],
        numbers=asked["view"] == "numbers",
        links={"charts": link(view=""), "numbers": link(view="numbers"), "all": link(nodes="all")},
        crossings=[(*found, link(source=found[0].name)) for found in crossings(figures)],
        paused=[source for source in figures.sources if source.paused],
        headlines=cards[:_HEADLINES],
        signals=cards[_HEADLINES:],
        nodes=list(map(_node_row, nodes if asked["nodes"] else nodes[:_NODES])),
        node_count=len(nodes),
        threads=[(count.thread, volume(count.size)) for count in largest_threads(figures.sources)],
        counted_at=counted_at,
        behind=bool(survey and survey.behind) or not counted_at,
        stale=counted_at and timezone.now() - counted_at > SILENCE,
        processes=present,
        unserved=[(name, QUEUES[name]) for name, n in workers_by_queue(present).items() if not n],
        notifies=bool(config.notify),
    )


def _node_row(node: NodeFigures) -> dict[str, object]:
    name, times = masked_text(node.name), (node.time.quantile(rank) for rank in (50, 95))
    return {
        "name": name,
        "filter": name.rpartition("/")[2] * (name.isprintable() and "(" not in name),
        "steps": node.time.count,
        "errors": node.errors,
        "times": [seconds(time) if time else "–" for time in times],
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
    return HttpResponse(exposition(figures_for(actor)), CONTENT_TYPE)
