"""The API's routes for runs and graphs, and those that an owning application calls."""

from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.exceptions import NotFound
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from timetravel.accounts.masking import masked
from timetravel.accounts.permissions import Permission, visible
from timetravel.api import View, ViewSet, replies
from timetravel.errors import Forbidden, SourceError
from timetravel.models import FeedEntry, Graph, Role, Run, Source
from timetravel.monitoring.notifications import feed

from . import handover, serializers
from .finish import cancel_run, require_say, settle_run
from .graphs.reloads import reload_graphs
from .graphs.setup import WHO_MAY, Answer, GraphSetup, Kind, may_set_up, set_up_graph


@extend_schema_view(
    list=extend_schema(
        operation_id="runs_list",
        description="Live runs, newest first. Those with `status=unknown` wait for a person.",
    ),
    retrieve=extend_schema(
        description="A run's status. Ask until it is no longer `queued` or `running`."
    ),
)
class RunViewSet(ListModelMixin, RetrieveModelMixin, ViewSet):
    queryset = Run.objects.none()
    serializer_class = serializers.RunSerializer
    filterset_fields = ["status"]
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Run]:
        runs = visible(self.actor, Run.objects.select_related("thread__source"), "thread__source")
        return runs.filter(live=True) if self.action == "list" else runs

    @replies(serializers.RunSerializer, 202, errors=[409])
    def cancel(self, request: Request, id: int) -> object:
        """End a queued run, or ask a running one to stop at its next step."""
        cancel_run(actor=self.actor, run=self.get_queryset().get(pk=id))
        return self.get_queryset().get(pk=id)

    @replies(serializers.RunSerializer, body=serializers.SettleSerializer, errors=[409])
    def settle(self, request: Request, id: int) -> object:
        """Say whether an `unknown` run had its effect, which unlocks its thread."""
        run = self.get_queryset().get(pk=id)
        require_say(self.actor, run)
        settle_run(actor=self.actor, run=run, **self.body)
        return self.get_queryset().get(pk=id)


class _ApplicationView(View):
    needs = Permission.FEED

    def sources(self, name: str | None) -> QuerySet[Source]:
        """The token's sources. A misspelt name is refused, or it would read as "nothing waits"."""
        found = visible(self.actor, Source.objects.filter(origin=None), "pk", Permission.FEED)
        if name is not None and not (found := found.filter(name=name)):
            raise NotFound(f"This token has no source named {name!r}.")
        return found

    def run(self, key: int) -> Run:
        return handover.handed_over(self.actor).get(pk=key)


class FeedView(_ApplicationView):
    @replies(
        serializers.FeedSerializer, errors=[400, 404], parameters=[serializers.FeedQuerySerializer]
    )
    def get(self, request: Request) -> object:
        """Outcomes and handed-over decisions, oldest first. Send `cursor` back as `after`."""
        asked = self.read(serializers.FeedQuerySerializer, request.query_params.dict())
        page = feed.read(list(self.sources(asked.pop("source", None))), **asked)
        following = replace_query_param(request.build_absolute_uri(), "after", page.cursor)
        events = [self._event(entry) | {"cursor": entry.position} for entry in page.entries]
        place = {"cursor": page.cursor, "expired": page.expired}
        return {"results": events, "next": following if page.more else None, **place}

    def _event(self, entry: FeedEntry) -> dict[str, Any]:
        """An entry as the caller may see it. Only the application reads its values unmasked."""
        event, source = feed.event_of(entry), entry.thread.source
        actor = self.actor
        if Role.APPLICATION in actor.roles or (Role.APPLICATION, source.pk) in actor.scoped:
            return event
        real, shown = event["data"], masked(event["data"], source)
        if entry.kind == FeedEntry.Kind.DECISION and real.get("decision"):
            carried_out = ("answer", "edits", "argument_edits")
            shown["decision"] |= {name: real["decision"][name] for name in carried_out}
        return event | {"data": shown | {"thread_id": real["thread_id"]}}


class PendingView(_ApplicationView):
    @replies(
        serializers.PendingSerializer,
        errors=[404, 503],
        parameters=[serializers.PendingQuerySerializer],
    )
    def get(self, request: Request) -> object:
        """Whether a thread waits for a reviewer, or for a decision to be carried out."""
        asked = self.read(serializers.PendingQuerySerializer, request.query_params.dict())
        source = self.sources(asked["source"]).get()
        try:
            return handover.pending_on(
                actor=self.actor, source=source, thread_id=asked["thread_id"]
            )
        except SourceError:
            return Response({"detail": "The store cannot be read. See the Sources page."}, 503)


class OfferView(_ApplicationView):
    @replies(serializers.OfferSerializer)
    def post(self, request: Request, id: int) -> object:
        """The decision with the rows that were reviewed, to check the application's store by."""
        return handover.offer(actor=self.actor, run=self.run(id))


class TakeView(_ApplicationView):
    @replies(serializers.OfferSerializer, body=serializers.TakeSerializer)
    def post(self, request: Request, id: int) -> object:
        """Act only if `state` is `yours`. No other claim is ever told so."""
        return handover.take(actor=self.actor, run=self.run(id), **self.body)


class RefuseView(_ApplicationView):
    @replies(serializers.OfferSerializer, body=serializers.RefusalSerializer)
    def post(self, request: Request, id: int) -> object:
        """Turn down a decision that nobody has taken. Its review opens again."""
        return handover.refuse(actor=self.actor, run=self.run(id), **self.body)


class RunReportView(_ApplicationView):
    @replies(serializers.HeardSerializer, body=serializers.RunReportSerializer, errors=[409])
    def post(self, request: Request, id: int) -> object:
        """Say that the run goes on, or how it ended. `stop` asks it to stop at its next step."""
        run, said = self.run(id), self.body
        claim, report = said.pop("claim"), said if "status" in said else {}
        return handover.hear(actor=self.actor, run=run, claim=claim, report=report)


class GraphSetupView(View):
    @replies(serializers.GraphSetupSerializer)
    def get(self, request: Request, name: str) -> object:
        """What an experiment does with each node, and which context defaults are accepted."""
        return GraphSetup(Graph.objects.get(name=name))

    @replies(
        serializers.GraphSetupSerializer, body=serializers.SetupAnswersSerializer, errors=[409]
    )
    def post(self, request: Request, name: str) -> object:
        """Answer for some nodes and context fields. The others keep their answers."""
        if not may_set_up(self.actor):
            raise Forbidden(WHO_MAY)
        graph, body = Graph.objects.get(name=name), self.body
        answers = [
            Answer(kind, subject, value or "")
            for kind, part in ((Kind.NODE, "nodes"), (Kind.CONTEXT, "context"))
            for subject, value in body[part].items()
        ]
        set_up_graph(actor=self.actor, graph=graph.name, answers=answers)
        return GraphSetup(Graph.objects.get(name=name))


class ReloadView(View):
    @replies(serializers.ReloadingSerializer, 202, errors=[400, 409])
    def post(self, request: Request) -> object:
        """Have live runs use the graphs' files as they are now. `graphs/` tells when it is done."""
        reload_graphs(actor=self.actor)
        return {"reloading": True}


class GraphViewSet(ListModelMixin, ViewSet):
    """The registered graphs, with the nodes, breakpoints and fields of each level."""

    queryset = Graph.objects.all()
    serializer_class = serializers.GraphSerializer
    ordering = ["name"]
