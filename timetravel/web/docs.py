"""The API's OpenAPI document, and a page that shows it without the network."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import reverse
from django.views.decorators.http import require_safe
from drf_spectacular.generators import SchemaGenerator

from timetravel.access.tokens import actor_for_token

from .pages import Request, page, show


@require_safe
def schema(request: HttpRequest) -> HttpResponse:
    """Client generators send a token, and the docs page sends its session."""
    token = request.headers.get("Authorization", "").partition(" ")[2].strip()
    if not (request.user.is_authenticated or actor_for_token(token)):
        detail = {"detail": "Sign in, or send a token as: Authorization: Bearer TOKEN"}
        return JsonResponse(detail, status=401, headers={"WWW-Authenticate": "Bearer"})
    generator = SchemaGenerator(urlconf="timetravel.api.urls")  # type: ignore[no-untyped-call]
    document = generator.get_schema(public=True)  # type: ignore[no-untyped-call]
    document["servers"] = [{"url": reverse("timetravel:api-schema").removesuffix("/schema/")}]
    return JsonResponse(document)


@page(needs=None)
def api_docs(request: Request) -> HttpResponse:
    return show(request, "api_docs")
