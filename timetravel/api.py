"""What every route shares. It is set here, not in settings, so it holds in any Django project."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import IO, Any

from django.core.exceptions import ObjectDoesNotExist, RequestDataTooBig
from django.db.models import QuerySet
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from rest_framework import exceptions, serializers
from rest_framework.authentication import BaseAuthentication
from rest_framework.pagination import CursorPagination
from rest_framework.parsers import BaseParser
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from timetravel.accounts.permissions import Permission, require, require_somewhere
from timetravel.accounts.safeguards import PoliciesMissing, require_latest_policies
from timetravel.accounts.tokens import actor_for_token
from timetravel.archive.queries import thread_for
from timetravel.archive.sql import is_outage
from timetravel.audit.events import Actor
from timetravel.audit.visits import record_view
from timetravel.errors import Conflict, Forbidden, Invalid, TimetravelError, first_line
from timetravel.formats.json_input import exact_float, unique_keys
from timetravel.models import Thread

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 2**20
# Short, since an OpenTelemetry exporter gives up a batch after ten seconds.
_RETRY_SECONDS = 2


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


class _Pages(CursorPagination):
    page_size = 100
    page_size_query_param = "limit"
    max_page_size = 1000


class Strict(serializers.Serializer[Any]):
    """A misspelt key is refused: ignoring "edit" would approve a payment without its correction."""

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, dict) and (unknown := data.keys() - self.fields.keys()):
            known = ", ".join(self.fields)
            raise Invalid(f"{min(unknown)!r} is not a key of this body. Known: {known}.")
        return super().to_internal_value(data)


class View(APIView):
    # No docstring: the OpenAPI document would give it to every operation that lacks its own.
    authentication_classes = [BearerToken]
    permission_classes: list[Any] = []
    parser_classes: list[Any] = [JsonBody]
    renderer_classes = [_AsciiJson]
    schema = AutoSchema()
    needs = Permission.VIEW
    actor: Actor

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        assert isinstance(request.auth, Actor)
        self.actor = request.auth
        require_latest_policies()
        require_somewhere(self.actor, self.needs)

    def thread(self, key: int) -> Thread:
        """The thread, if the route's permission holds on its source. A GET is a view of it."""
        thread = thread_for(self.actor, key)
        require(self.actor, self.needs, thread.source)
        if self.request.method in ("GET", "HEAD"):
            record_view(actor=self.actor, thread=thread, via="api")
        return thread

    def read(self, kind: type[serializers.Serializer[Any]], data: Any) -> dict[str, Any]:
        serializer = kind(data=data)
        if not serializer.is_valid():
            name, problems = next(iter(serializer.errors.items()))
            if name == "non_field_errors":
                raise Invalid("The body must be a JSON object.")
            problem = problems[0] if isinstance(problems, list) else problems
            raise Invalid(f"{name}: {problem}", field=name)
        return dict(serializer.validated_data)

    @property
    def page_size(self) -> int:
        return _Pages().get_page_size(self.request) or _Pages.page_size

    def page(self, rows: QuerySet[Any], show: Callable[[Any], Any], *order: str) -> Response:
        pages = _Pages()
        pages.ordering = order
        found = pages.paginate_queryset(rows, self.request, self) or []
        return Response({"results": list(map(show, found)), "next": pages.get_next_link()})

    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, ObjectDoesNotExist):
            return Response({"detail": "Nothing has that ID."}, 404)
        if isinstance(exc, RequestDataTooBig):
            return Response({"detail": str(exc)}, 413)
        if isinstance(exc, PoliciesMissing):
            return Response({"detail": str(exc)}, 503, headers={"Retry-After": str(_RETRY_SECONDS)})
        if isinstance(exc, TimetravelError):
            field = {"field": exc.field} if isinstance(exc, Invalid) and exc.field else {}
            status = (
                403 if isinstance(exc, Forbidden) else 409 if isinstance(exc, Conflict) else 400
            )
            return Response({"detail": str(exc), **field}, status)
        if is_outage(exc):
            return self._unavailable(exc)
        return super().handle_exception(exc)

    def _unavailable(self, error: Exception) -> Response:
        """Only a request that is harmless to repeat is invited to come again."""
        log.warning("The archive cannot be reached. %s", first_line(error))
        detail = "The archive cannot be reached."
        if self.request.method in ("GET", "HEAD") or self.needs is Permission.PUSH:
            headers = {"Retry-After": str(_RETRY_SECONDS)}
            return Response({"detail": f"{detail} Try again."}, 503, headers=headers)
        return Response({"detail": f"{detail} Check whether the request took effect."}, 503)
