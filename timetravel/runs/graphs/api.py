"""Reading and changing a graph's set-up, and reloading the graphs."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import shapes
from timetravel.api import View, ViewSet
from timetravel.errors import Forbidden
from timetravel.models import Graph, SetupAnswer
from timetravel.serializers import BodySerializer
from timetravel.shapes import FLAG, TEXT, TIME, many, maybe, one_of, record

from .reloads import reload_graphs
from .serializers import GraphSerializer
from .setup import DEFAULT, WHO_MAY, Answer, GraphSetup, Kind, may_set_up, set_up_graph

_SAID = {"answer": maybe(TEXT), "answered_by": maybe(TEXT), "answered_at": maybe(TIME)}
_STANDING = one_of(["safe", "guarded", "builtin", "unclassified"])
SETUP = record(
    graph=TEXT,
    has_hook=FLAG,
    nodes=many(record(path=TEXT, standing=_STANDING, **_SAID)),
    context=many(record(name=TEXT, required=FLAG, default_accepted=FLAG, **_SAID)),
)


def _answers(choices: list[str], help_text: str) -> serializers.DictField:
    child = serializers.ChoiceField(choices, allow_null=True)
    return serializers.DictField(child=child, default=dict, help_text=help_text)


class SetupBody(BodySerializer):
    nodes = _answers(["safe", "guarded"], "By path. Null takes an answer back.")

    def get_fields(self) -> dict[str, Any]:
        """`context` cannot be declared like `nodes`, since a serializer has one of its own."""
        meaning = 'By field: "default" says that its default is right. Null takes that back.'
        return super().get_fields() | {"context": _answers([DEFAULT], meaning)}


def _show_said(said: SetupAnswer | None) -> dict[str, Any]:
    if said is None or not said.answer:
        return dict.fromkeys(_SAID)
    return {"answer": said.answer, "answered_by": said.actor_name, "answered_at": said.answered_at}


def _show_setup(name: str) -> dict[str, Any]:
    setup = GraphSetup(Graph.objects.get(name=name))
    return {
        "graph": name,
        "has_hook": setup.has_hook,
        "nodes": [
            {"path": node.path, "standing": node.standing, **_show_said(node.said)}
            for node in setup.nodes.values()
        ],
        "context": [
            {"name": field.name, "required": field.required, "default_accepted": field.accepted}
            | _show_said(field.said)
            for field in setup.fields.values()
        ],
    }


class Setup(View):
    @extend_schema(responses={200: SETUP})
    def get(self, request: Request, name: str) -> Response:
        """What an experiment does with each node, and which context defaults are accepted."""
        return Response(_show_setup(name))

    @extend_schema(request=SetupBody, responses={200: SETUP, **shapes.REFUSALS})
    def post(self, request: Request, name: str) -> Response:
        """Answer for some nodes and context fields. The others keep their answers."""
        if not may_set_up(self.actor):
            raise Forbidden(WHO_MAY)
        graph, body = Graph.objects.get(name=name), self.read(SetupBody, request.data)
        answers = [
            Answer(kind, subject, value or "")
            for kind, part in ((Kind.NODE, "nodes"), (Kind.CONTEXT, "context"))
            for subject, value in body[part].items()
        ]
        set_up_graph(actor=self.actor, graph=graph.name, answers=answers)
        return Response(_show_setup(name))


class Reload(View):
    @extend_schema(request=None, responses={202: record(reloading=FLAG), **shapes.REFUSALS})
    def post(self, request: Request) -> Response:
        """Have live runs use the graphs' files as they are now. `graphs/` tells when it is done."""
        reload_graphs(actor=self.actor)
        return Response({"reloading": True}, status=202)


class GraphViewSet(ListModelMixin, ViewSet):
    """The registered graphs, with the nodes, breakpoints and fields of each level."""

    queryset = Graph.objects.all()
    serializer_class = GraphSerializer
    ordering = ["name"]
