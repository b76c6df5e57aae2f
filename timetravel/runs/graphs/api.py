"""Reading and changing a graph's set-up, and reloading the graphs."""

from drf_spectacular.utils import extend_schema
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.api import View, ViewSet
from timetravel.errors import Forbidden
from timetravel.models import Graph
from timetravel.serializers import REFUSALS

from . import serializers
from .reloads import reload_graphs
from .serializers import GraphSetupSerializer, SetupAnswersSerializer
from .setup import WHO_MAY, Answer, GraphSetup, Kind, may_set_up, set_up_graph


def _setup_of(name: str) -> Response:
    return Response(GraphSetupSerializer(GraphSetup(Graph.objects.get(name=name))).data)


class GraphSetupView(View):
    @extend_schema(responses={200: GraphSetupSerializer})
    def get(self, request: Request, name: str) -> Response:
        """What an experiment does with each node, and which context defaults are accepted."""
        return _setup_of(name)

    @extend_schema(
        request=SetupAnswersSerializer, responses={200: GraphSetupSerializer, **REFUSALS}
    )
    def post(self, request: Request, name: str) -> Response:
        """Answer for some nodes and context fields. The others keep their answers."""
        if not may_set_up(self.actor):
            raise Forbidden(WHO_MAY)
        graph, body = Graph.objects.get(name=name), self.read(SetupAnswersSerializer, request.data)
        answers = [
            Answer(kind, subject, value or "")
            for kind, part in ((Kind.NODE, "nodes"), (Kind.CONTEXT, "context"))
            for subject, value in body[part].items()
        ]
        set_up_graph(actor=self.actor, graph=graph.name, answers=answers)
        return _setup_of(name)


class ReloadView(View):
    @extend_schema(request=None, responses={202: serializers.ReloadingSerializer, **REFUSALS})
    def post(self, request: Request) -> Response:
        """Have live runs use the graphs' files as they are now. `graphs/` tells when it is done."""
        reload_graphs(actor=self.actor)
        return Response({"reloading": True}, status=202)


class GraphViewSet(ListModelMixin, ViewSet):
    """The registered graphs, with the nodes, breakpoints and fields of each level."""

    queryset = Graph.objects.all()
    serializer_class = serializers.GraphSerializer
    ordering = ["name"]
