"""The Deliveries page, where an admin sees what was sent and sends it again."""

from django.contrib import messages
from django.db.models import Count, Max, Q
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from timetravel.accounts.permissions import Permission, may
from timetravel.formats.english import counted
from timetravel.models import Delivery, Source
from timetravel.pages import Request, page, paged, show

from .actions import deliveries_of, send_again, send_test
from .channels import endpoints
from .filters import VIEWS, DeliveryFilter
from .forms import DeliveryButtonForm
from .messages import Notification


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
        views=VIEWS,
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
    return redirect(f"{url}?view={view}" if view in VIEWS else url)
