"""The API's routes for health figures."""

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.permissions import Permission
from timetravel.api import View
from timetravel.conf import WINDOWS
from timetravel.monitoring.health.figures import figures_for
from timetravel.serializers import ErrorSerializer
from timetravel.sources.push import receive_readings

from .serializers import HealthSerializer, MeasuresReceivedSerializer, MeasuresSerializer


class HealthView(View):
    @extend_schema(
        parameters=[OpenApiParameter("source", str), OpenApiParameter("window", str, enum=WINDOWS)],
        responses={200: HealthSerializer, 400: ErrorSerializer, 404: ErrorSerializer},
    )
    def get(self, request: Request) -> Response:
        """The health page's figures, each in the unit of its `[health]` setting."""
        source, window = (request.query_params.get(name, "") for name in ("source", "window"))
        figures = figures_for(self.actor, source=source, window=window)
        return Response(HealthSerializer(figures).data)


class MeasuresView(View):
    needs = Permission.PUSH

    @extend_schema(
        request=MeasuresSerializer,
        responses={200: MeasuresReceivedSerializer, 400: ErrorSerializer},
    )
    def post(self, request: Request) -> Response:
        """Add what a mirror measured of its saver since it last reported.

        `bins` are pairs of a position and a count. Position 10a + b holds durations below
        10^(a - 4) seconds times the b-th, from 0, of 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6 and 8.
        """
        body = self.read(MeasuresSerializer, request.data)
        receive_readings(actor=self.actor, source=body["source"], readings=body["measures"])
        calls = sum(tally.count for tally in body["measures"].values())
        return Response(MeasuresReceivedSerializer({"calls": calls}).data)
