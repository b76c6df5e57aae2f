"""The API's routes for listing sources, and for pushing checkpoints to one."""

import json
from typing import IO, Any

from django.core.exceptions import RequestDataTooBig
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.permissions import Permission
from timetravel.api import JsonBody, View, ViewSet, read_limited, replies
from timetravel.archive.queries import listed_sources
from timetravel.errors import Invalid
from timetravel.formats import wire
from timetravel.formats.json_input import unique_keys
from timetravel.models import Source
from timetravel.serializers import ErrorSerializer

from .actions import attach
from .push import receive
from .serializers import AttachSerializer, PushSerializer, ReceivedSerializer, SourceSerializer

_MAX_ELEMENTS = 1_000_000


class SourceViewSet(ListModelMixin, ViewSet):
    """The sources that the token may see, by name."""

    queryset = Source.objects.none()
    serializer_class = SourceSerializer
    ordering = ["name"]

    def get_queryset(self) -> QuerySet[Source]:
        return listed_sources(self.actor)


class AttachView(View):
    needs = Permission.ADMINISTER

    @replies(SourceSerializer, body=AttachSerializer, errors=[409])
    def post(self, request: Request) -> object:
        """Attach a store once it proves readable. A repeat gives the same source."""
        return attach(actor=self.actor, **self.body)


class _LargeJsonBody(JsonBody):
    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Any = None) -> Any:
        data = read_limited(stream, parser_context, wire.MAX_REQUEST_BYTES)
        # Parsed, a body of nothing but small elements would take many times its size.
        if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_ELEMENTS:
            raise RequestDataTooBig(f"The body has more than {_MAX_ELEMENTS:,} elements.")
        try:
            return json.loads(data, object_pairs_hook=unique_keys)
        except RecursionError:
            raise Invalid("The body is nested too deeply.") from None
        except ValueError as error:
            raise Invalid(f"The body is not valid JSON: {error}") from None


class PushView(View):
    needs = Permission.PUSH
    parser_classes = [_LargeJsonBody]

    @extend_schema(
        request=PushSerializer,
        responses={200: ReceivedSerializer} | dict.fromkeys([400, 409, 413, 503], ErrorSerializer),
    )
    def post(self, request: Request) -> Response:
        """Archive checkpoints from any saver, in a body of at most 128 MiB. A repeat is harmless.

        A checkpoint that is held already is kept. For a write, `if_held` decides: `compare`
        replaces it, unless it is encrypted. Then nothing is archived, and the reply's `held` has
        the stored values, so that the sender can choose `keep` or `replace` for each.
        """
        received = receive(actor=self.actor, **self.read(PushSerializer, request.data))
        return Response(ReceivedSerializer(received).data)
