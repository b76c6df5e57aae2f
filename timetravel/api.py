"""What every route shares. It is set here, not in settings, so it holds in any Django project."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, wraps
from typing import IO, Any

from django.core.exceptions import ObjectDoesNotExist, RequestDataTooBig
from django.http import Http404
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import exceptions
from rest_framework.authentication import BaseAuthentication
from rest_framework.generics import GenericAPIView
from rest_framework.metadata import SimpleMetadata
from rest_framework.pagination import CursorPagination
from rest_framework.parsers import BaseParser
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ViewSetMixin

from timetravel.accounts.permissions import Permission, require_somewhere
from timetravel.accounts.safeguards import PoliciesMissing, require_latest_policies
from timetravel.accounts.tokens import actor_for_token
from timetravel.archive.queries import thread_for
from timetravel.archive.sql import is_outage
from timetravel.audit.events import Actor
from timetravel.audit.visits import record_view
from timetravel.errors import Invalid, TimetravelError, Unconfirmed, first_line
from timetravel.formats.json_input import exact_float, unique_keys
from timetravel.models import Thread
from timetravel.pages import status_of
from timetravel.serializers import AcceptedSerializer, ErrorSerializer, ModelSerializer, Serializer

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 2**20
# Short, since an OpenTelemetry exporter gives up a batch after ten seconds.
_RETRY_SECONDS = 2
IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key", str, "header", description="A repeat gets the first reply."
)


class BearerToken(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, Actor]:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise exceptions.NotAuthenticated("Send a token as: Authorization: Bearer TOKEN")
        if (actor := actor_for_token(secret.strip())) is None:
            raise exceptions.AuthenticationFailed("The token is wrong or was revoked.")
        return None, actor

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class _BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = BearerToken
    name = "token"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


def read_limited(stream: IO[bytes], context: Mapping[str, Any] | None, limit: int) -> bytes:
    declared = context["request"].META.get("CONTENT_LENGTH") if context else None
    data = b"" if int(declared or 0) > limit else stream.read(limit + 1)
    if max(len(data), int(declared or 0)) > limit:
        raise RequestDataTooBig(f"The body is larger than the limit of {limit >> 20} MiB.")
    return data


class JsonBody(BaseParser):
    media_type = "application/json"

    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Any = None) -> Any:
        try:
            data = read_limited(stream, parser_context, MAX_BODY_BYTES)
            return json.loads(data, object_pairs_hook=unique_keys, parse_float=exact_float)
        except RecursionError:
            raise Invalid("The body is nested too deeply.") from None
        except ValueError as error:
            raise Invalid(f"The body is not valid JSON: {error}") from None


class _AsciiJson(JSONRenderer):
    ensure_ascii = True  # stored text may hold half a surrogate pair, which UTF-8 cannot


class Pagination(CursorPagination):
    """Pages of `results`, in the order of the view's `ordering`."""

    page_size = 100
    page_size_query_param = "limit"
    page_size_query_description = "Up to 1,000; 100 by default."
    cursor_query_description = "Follow `next` rather than set this."
    max_page_size = 1000

    def get_ordering(self, request: Request, queryset: Any, view: Any) -> tuple[str, ...]:
        return tuple(view.ordering)

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self.get_next_link()})

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        parts = {"results": schema, "next": {"type": "string", "nullable": True}}
        return {"type": "object", "properties": parts, "required": list(parts)}


def _invalid(errors: Any) -> Invalid:
    """The first of a serializer's or a filter's errors, as the API's one line."""
    name, problems = next(iter(errors.items()))
    if name == "non_field_errors":
        return Invalid("The body must be a JSON object.")
    problem = problems[0] if isinstance(problems, list) else problems
    return Invalid(f"{name}: {problem}", field=name)


def replies(
    reply: type[Serializer] | type[ModelSerializer[Any]] | None,
    status: int = 200,
    *,
    body: type[Serializer] | None = None,
    query: type[Serializer] | None = None,
    errors: Sequence[int] = (),
    **schema: Any,
) -> Callable[[Callable[..., object]], Callable[..., Response]]:
    """Document a handler, and send what it returns through `reply`, unless that is a `Response`.

    `body` and `query` read `View.body` and `View.query`. `errors` are the statuses of refusals,
    besides the 400 of bad input, and `schema` is for `extend_schema`.
    """
    refusals = dict.fromkeys([400, *errors] if body or query else errors, ErrorSerializer)
    if query:
        schema["parameters"] = [query]

    def decorate(handler: Callable[..., object]) -> Callable[..., Response]:
        @extend_schema(request=body, responses={status: reply, **refusals}, **schema)
        @wraps(handler)
        def respond(view: View, request: Request, **arguments: Any) -> Response:
            view.body_class, view.query_class = body, query
            if isinstance(result := handler(view, request, **arguments), Response):
                return result
            return Response(reply and reply(result, context={"actor": view.actor}).data, status)

        return respond

    return decorate


# For a handler that returns `{"run": run}`, the run that will do what was asked.
starts_run = partial(replies, AcceptedSerializer, 202, errors=[409])


class _Metadata(SimpleMetadata):
    def determine_actions(self, request: Request, view: Any) -> dict[str, Any]:
        """OPTIONS describes no body: a view's `serializer_class`, if it has one, is its reply's."""
        return {}


class _Schema(AutoSchema):
    def get_operation_id(self) -> str:
        """From the path and the method alone: generated clients name their functions by it."""
        words = [*self._tokenize_path(), self.method_mapping[self.method.lower()]]
        return "_".join(words).replace("-", "_")


class View(GenericAPIView[Any]):
    # No docstring: the OpenAPI document would give it to every operation that lacks its own.
    authentication_classes = [BearerToken]
    permission_classes: list[Any] = []
    parser_classes: list[Any] = [JsonBody]
    metadata_class = _Metadata
    renderer_classes = [_AsciiJson]
    pagination_class: Any = Pagination
    filter_backends: Any = [DjangoFilterBackend]
    lookup_url_kwarg = "id"
    schema = _Schema()
    ordering: Sequence[str] = ["pk"]
    needs = Permission.VIEW
    actor: Actor
    body_class: type[Serializer] | None = None
    query_class: type[Serializer] | None = None

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        assert isinstance(request.auth, Actor)
        self.actor = request.auth
        require_latest_policies()
        require_somewhere(self.actor, self.needs)

    def thread(self, key: int) -> Thread:
        """The thread, if the route's permission holds on its source. A GET is a view of it."""
        thread = thread_for(self.actor, key, self.needs)
        if self.request.method in ("GET", "HEAD"):
            record_view(actor=self.actor, thread=thread, via="api")
        return thread

    def read(self, kind: type[Serializer], data: Any) -> dict[str, Any]:
        serializer = kind(data=data)
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)

    @cached_property
    def body(self) -> dict[str, Any]:
        """The validated body. It is read at first use, so that a 403 or a 404 can come first."""
        assert self.body_class
        return self.read(self.body_class, self.request.data)

    @cached_property
    def query(self) -> dict[str, Any]:
        assert self.query_class
        return self.read(self.query_class, self.request.query_params)

    @property
    def idempotency_key(self) -> str:
        return self.request.headers.get("Idempotency-Key", "")

    @property
    def page_size(self) -> int:
        return Pagination().get_page_size(self.request) or Pagination.page_size

    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, exceptions.ValidationError):
            exc = _invalid(exc.detail)
        if isinstance(exc, ObjectDoesNotExist | Http404):
            return Response({"detail": "Nothing has that ID."}, 404)
        if isinstance(exc, RequestDataTooBig):
            return Response({"detail": str(exc)}, 413)
        if isinstance(exc, PoliciesMissing):
            return Response({"detail": str(exc)}, 503, headers={"Retry-After": str(_RETRY_SECONDS)})
        if isinstance(exc, TimetravelError):
            named = isinstance(exc, Invalid | Unconfirmed) and exc.field
            detail = exc.with_key if isinstance(exc, Unconfirmed) else str(exc)
            return Response(
                {"detail": detail, **({"field": named} if named else {})}, status_of(exc)
            )
        if is_outage(exc):
            return self._unavailable(exc)
        return super().handle_exception(exc)

    def _unavailable(self, error: Exception) -> Response:
        """The reply when the archive is down. Only a harmless repeat is invited."""
        log.warning("The archive cannot be reached. %s", first_line(error))
        detail = "The archive cannot be reached."
        if self.request.method in ("GET", "HEAD") or self.needs is Permission.PUSH:
            headers = {"Retry-After": str(_RETRY_SECONDS)}
            return Response({"detail": f"{detail} Try again."}, 503, headers=headers)
        return Response({"detail": f"{detail} Check whether the request took effect."}, 503)


class ViewSet(ViewSetMixin, View):
    # Add DRF's `ListModelMixin` or `RetrieveModelMixin`, and route with `as_view({"get": "list"})`.
    pass
