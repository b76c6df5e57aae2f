"""Views of no one feature: error pages, the liveness check, and the API's document and docs."""

from typing import cast

from django.contrib import messages
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, JsonResponse
from django.http.response import HttpResponseBase
from django.urls import URLPattern, reverse
from django.views.decorators.http import require_safe
from drf_spectacular.generators import SchemaGenerator

from timetravel.accounts.permissions import actor_for
from timetravel.accounts.tokens import actor_for_token
from timetravel.models import AuditHead
from timetravel.pages import (
    Request,
    is_fragment,
    page,
    referring_page,
    renewing_forms,
    show,
    show_in_form,
    show_problem,
)


def _problem(request: HttpRequest, title: str, message: str, status: int) -> HttpResponse:
    if "/api/v1/" in request.path:
        return JsonResponse({"detail": message}, status=status)
    return show_problem(request, title, message, status)


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    message = (
        "The request is too large, or names a host that is not in TIMETRAVEL_ALLOWED_HOSTS. "
        "Nothing was changed."
    )
    return _problem(request, "Bad request", message, 400)


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if (user := getattr(request, "user", None)) and user.is_authenticated:
        request.__dict__.setdefault("actor", actor_for(user))  # so that the navigation is there
    return _problem(request, "Not found", "There is nothing at this address.", 404)


def server_error(request: HttpRequest) -> HttpResponse:
    request.__dict__.pop("actor", None)  # the navigation reads the archive, which may be the fault
    return _problem(request, "Something broke", "The server's log has the details.", 500)


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponseBase:
    """Lead back to the form, with a current token. The person decides whether to send it again."""
    message = "The form was out of date, so nothing was changed. Check it, and send it again."
    if (user := getattr(request, "user", None)) and user.is_authenticated:
        vars(request)["actor"] = actor_for(user)
        if is_fragment(request):
            refused = HttpResponse(status=403, headers={"HX-Trigger": "not-sent"})
            return renewing_forms(cast(Request, request), refused)
        if response := show_in_form(request, message, 403):
            return response
    if (address := referring_page(request)) and not is_fragment(request):
        messages.warning(request, message)
        return HttpResponseRedirect(address)
    return _problem(request, "That did not work", message, 403)


@require_safe
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        AuditHead.objects.exists()
    except DatabaseError:
        return JsonResponse({"status": "the archive cannot be reached"}, status=503)
    return JsonResponse({"status": "ok"})


@require_safe
def schema(request: HttpRequest, routes: list[URLPattern]) -> HttpResponse:
    """The OpenAPI document. Client generators send a token, and the docs page its session."""
    token = request.headers.get("Authorization", "").partition(" ")[2].strip()
    if not (request.user.is_authenticated or actor_for_token(token)):
        detail = {"detail": "Sign in, or send a token as: Authorization: Bearer TOKEN"}
        return JsonResponse(detail, status=401, headers={"WWW-Authenticate": "Bearer"})
    generator = SchemaGenerator(patterns=routes)  # type: ignore[no-untyped-call]
    document = generator.get_schema(public=True)  # type: ignore[no-untyped-call]
    document["servers"] = [{"url": reverse("timetravel:api-schema").removesuffix("/schema/")}]
    return JsonResponse(document)


@page(needs=None)
def api_docs(request: Request) -> HttpResponse:
    return show(request, "api_docs")
