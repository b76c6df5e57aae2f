"""The API's routes for health figures."""

from drf_spectacular.utils import OpenApiParameter
from rest_framework.request import Request

from timetravel.accounts.permissions import Permission
from timetravel.api import View, replies
from timetravel.conf import WINDOWS
from timetravel.sources.push import receive_readings

from .health.figures import figures_for
from .serializers import HealthSerializer, MeasuresReceivedSerializer, MeasuresSerializer


class HealthView(View):
    @replies(
        HealthSerializer,
        errors=[400, 404],
        parameters=[OpenApiParameter("source", str), OpenApiParameter("window", str, enum=WINDOWS)],
    )
    def get(self, request: Request) -> object:
        """The health page's figures, each in the unit of its `[health]` setting."""
        source, window = (request.query_params.get(name, "") for name in ("source", "window"))
        return figures_for(self.actor, source=source, window=window)


class MeasuresView(View):
    needs = Permission.PUSH

    @replies(MeasuresReceivedSerializer, body=MeasuresSerializer)
    def post(self, request: Request) -> object:
        """Add what a mirror measured of its saver since it last reported.

        `bins` are pairs of a position and a count. Position 10a + b holds durations below
        10^(a - 4) seconds times the b-th, from 0, of 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6 and 8.
        """
        body = self.body
        receive_readings(actor=self.actor, source=body["source"], readings=body["measures"])
        calls = sum(tally.count for tally in body["measures"].values())
        return {"calls": calls}
