"""For admins: what was sent, what was not, and sending it again."""

from django.contrib import messages
from django.db.models import Count, Max, Q
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from timetravel.accounts.permissions import Permission, may
from timetravel.formats.english import counted
from timetravel.models import Source
from timetravel.models.notifications import Delivery
from timetravel.pages import Request, page, paged, show

from .actions import deliveries_of, send_again, send_test
from .channels import HEADINGS
from .endpoints import endpoints

_FAILING = ~Q(error="")
_VIEWS = {"all": Q(), "failing": _FAILING, "sent": Q(status=Delivery.Status.SENT)}


@page(Permission.ADMINISTER)
def deliveries(request: Request) -> HttpResponse:
    view = request.GET.get("view", "")
    view, rows = view if view in _VIEWS else "all", deliveries_of(request.actor)
    totals = rows.values("endpoint").annotate(
        failing=Count("pk", filter=_FAILING), last=Max("sent_at")
    )
    figures = {total["endpoint"]: total for total in totals}
    sources = {f"applications.{name}" for name in Source.objects.values_list("name", flat=True)}
    configured = endpoints() if may(request.actor, Permission.ADMINISTER) else {}
    found = rows.filter(_VIEWS[view]).select_related("thread", "entry").defer("entry__data")
    listed = paged(request, found.order_by("-pk"))
    return show(
        request,
        "monitoring/notifications/list",
        section="admin",
        tab="deliveries",
        view=view,
        views=_VIEWS,
        endpoints=[
            (endpoint, figures.get(name), name.startswith("applications.") and name not in sources)
            for name, endpoint in configured.items()
        ],
        failing=sum(total["failing"] for total in figures.values()),
        listed=listed,
        rows=[(delivery, HEADINGS.get(delivery.kind, delivery.kind)) for delivery in listed],
    )


def _back(request: Request) -> HttpResponse:
    view = request.POST.get("view", "")
    return redirect(reverse("timetravel:deliveries") + f"?view={view}" * (view in _VIEWS))


@page(Permission.ADMINISTER, methods="POST")
def again(request: Request, key: int | None = None) -> HttpResponse:
    rows = deliveries_of(request.actor)
    chosen = rows.filter(_FAILING) if key is None else rows.filter(pk=rows.get(pk=key).pk)
    count = send_again(actor=request.actor, deliveries=chosen)
    messages.success(request, f"Sending {counted(count, 'message')} again.")
    return _back(request)


@page(Permission.ADMINISTER, methods="POST")
def test(request: Request) -> HttpResponse:
    name = request.POST.get("endpoint", "")
    send_test(actor=request.actor, endpoint=name)
    messages.success(request, f"Sending a test message to {name}. Its result appears below.")
    return _back(request)
