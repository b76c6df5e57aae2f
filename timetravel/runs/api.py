from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from timetravel import conf, shapes
from timetravel.accounts.masking import masked
from timetravel.accounts.permissions import Permission, visible
from timetravel.api import View
from timetravel.audit.events import Actor
from timetravel.errors import SourceError
from timetravel.models import Role, Run, Source
from timetravel.models.notifications import FeedEntry
from timetravel.monitoring.notifications import feed
from timetravel.runner.protocol.jobs import dump_job
from timetravel.serializers import BodySerializer
from timetravel.shapes import ERROR, FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record

from . import handover
from .finish import cancel_run, require_say, settle_run
from .handover import REPORTED, pending_on


class Settlement(BodySerializer):
    took_effect = serializers.BooleanField(help_text="False lets the review be answered again.")
    reason = serializers.CharField(max_length=5000)


class RunFilter(serializers.Serializer[Any]):
    status = serializers.ChoiceField(Run.Status.values, required=False)


def _show(run: Run) -> dict[str, Any]:
    names = ("id", "kind", "status", "graph", "result", "created_at", "started_at", "finished_at")
    body = {name: getattr(run, name) for name in names}
    said = {"error": run.error or None, "traceback": run.traceback or None, "result": run.result}
    body |= {name: masked(value, run.thread.source) for name, value in said.items()}
    if edited := run.result.get("rehearsal", {}).get("edited"):  # masked by its fields' own paths
        body["result"]["rehearsal"] = body["result"]["rehearsal"] | {
            "edited": masked(edited, run.thread.source)
        }
    return body | {"thread": run.thread_id, "review": run.review_id, "overdue": run.overdue}


def _runs(actor: Actor) -> QuerySet[Run]:
    return visible(actor, Run.objects.select_related("thread__source"), "thread__source")


def _reply(actor: Actor, key: int, status: int = 200) -> Response:
    return Response(_show(_runs(actor).get(pk=key)), status)


class Runs(View):
    @extend_schema(
        operation_id="runs_list",
        parameters=[RunFilter, *shapes.PAGING],
        responses={200: shapes.page_of(shapes.RUN)},
    )
    def get(self, request: Request) -> Response:
        """Live runs, newest first. Those with `status=unknown` wait for a person."""
        found = _runs(self.actor).filter(live=True, **self.read(RunFilter, request.query_params))
        return self.page(found, _show, "-id")


class OneRun(View):
    @extend_schema(responses={200: shapes.RUN})
    def get(self, request: Request, id: int) -> Response:
        """A run's status. Ask until it is no longer `queued` or `running`."""
        return _reply(self.actor, id)


class Cancel(View):
    needs = Permission.PREVIEW

    @extend_schema(request=None, responses={202: shapes.RUN, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """End a queued run, or ask a running one to stop at its next step."""
        cancel_run(actor=self.actor, run=_runs(self.actor).get(pk=id))
        return _reply(self.actor, id, 202)


class Settle(View):
    needs = Permission.PREVIEW  # what else it takes depends on the kind of run

    @extend_schema(request=Settlement, responses={200: shapes.RUN, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Say whether an `unknown` run had its effect, which unlocks its thread."""
        run = _runs(self.actor).get(pk=id)
        require_say(self.actor, run)
        settle_run(actor=self.actor, run=run, **self.read(Settlement, request.data))
        return _reply(self.actor, id)


# MERGED: What an owning application calls: the feed, pending reviews, and decisions handed over.

_EVENT = record(id=TEXT, type=one_of(FeedEntry.Kind.values), timestamp=TIME, data=MAP, cursor=WHOLE)
_FEED = record(results=many(_EVENT), next=maybe(TEXT), cursor=WHOLE, expired=FLAG)
_PENDING = record(
    pending=FLAG,
    reviews=many(record(id=WHOLE, status=TEXT, kind=TEXT, node=TEXT, asked_at=TIME)),
    runs=many(record(id=WHOLE, status=one_of(Run.UNSETTLED))),
)
_OFFER = record(
    state=one_of(("ready", "yours", "later", "gone", "refused")),
    detail=TEXT,
    job=maybe(MAP),
    report_within={"type": "number"},
)
_HEARD = record(status=one_of(Run.Status.values), stop=FLAG)


class _Text(serializers.CharField):
    """Any text, as a thread's ID or an error may be."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_blank=True, trim_whitespace=False, **options)
        self.validators = []


class FeedFilter(BodySerializer):
    source = serializers.CharField(required=False)  # type: ignore[assignment]
    after = serializers.IntegerField(default=0, min_value=0, help_text="The last reply's cursor.")
    limit = serializers.IntegerField(default=100, min_value=1, max_value=1000)
    waiting = serializers.BooleanField(default=False, help_text="Only decisions not yet taken.")


class ThreadName(BodySerializer):
    source = serializers.CharField()  # type: ignore[assignment]
    thread_id = _Text()


class Claim(BodySerializer):
    claim = serializers.RegexField(r"\A[0-9a-f]{32}\Z", help_text="Random, and new for each try.")


class Refusal(BodySerializer):
    error = _Text()
    field = _Text(default="")


class Written(BodySerializer):
    ns = _Text()
    checkpoint_id = _Text()
    writes = serializers.ListField(
        child=serializers.ListField(child=_Text(), min_length=2, max_length=2),
        help_text="Pairs of a task's ID and a channel.",
    )


class Progress(Claim):
    status = serializers.ChoiceField(REPORTED, required=False, help_text="Absent while it runs.")
    error = _Text(required=False)
    traceback = _Text(required=False)
    field = _Text(required=False)
    warnings = serializers.ListField(child=_Text(), required=False)
    written = serializers.ListField(child=Written(), required=False)
    ran_twice = serializers.BooleanField(required=False, help_text="Another party ran the step.")


class _ForApplications(View):
    needs = Permission.FEED

    def sources(self, name: str | None) -> QuerySet[Source]:
        """A misspelt name must not read as "nothing is waiting"."""
        found = visible(self.actor, Source.objects.filter(origin=None), "pk", Permission.FEED)
        if name is not None and not (found := found.filter(name=name)):
            raise NotFound(f"This token has no source named {name!r}.")
        return found

    def run(self, key: int) -> Run:
        return handover.handed_over(self.actor).get(pk=key)


class Feed(_ForApplications):
    @extend_schema(parameters=[FeedFilter], responses={200: _FEED, 400: ERROR, 404: ERROR})
    def get(self, request: Request) -> Response:
        """Outcomes and handed-over decisions, oldest first. Send `cursor` back as `after`."""
        asked = self.read(FeedFilter, request.query_params.dict())
        page = feed.read(list(self.sources(asked.pop("source", None))), **asked)
        following = replace_query_param(request.build_absolute_uri(), "after", page.cursor)
        events = [self._event(entry) | {"cursor": entry.position} for entry in page.entries]
        body = {"results": events, "next": following if page.more else None}
        return Response(body | {"cursor": page.cursor, "expired": page.expired})

    def _event(self, entry: FeedEntry) -> dict[str, Any]:
        """Only the application reads its own values. Others reveal them, which is audited."""
        event, source = feed.event_of(entry), entry.thread.source
        if (
            Role.APPLICATION in self.actor.roles
            or (Role.APPLICATION, source.pk) in self.actor.scoped
        ):
            return event
        real, shown = event["data"], masked(event["data"], source)
        if entry.kind == FeedEntry.Kind.DECISION and real.get("decision"):
            carried_out = ("answer", "edits", "argument_edits")
            shown["decision"] |= {name: real["decision"][name] for name in carried_out}
        return event | {"data": shown | {"thread_id": real["thread_id"]}}


class PendingReviews(_ForApplications):
    @extend_schema(parameters=[ThreadName], responses={200: _PENDING, 404: ERROR, 503: ERROR})
    def get(self, request: Request) -> Response:
        """Whether a thread waits for a reviewer, or for a decision to be carried out."""
        asked = self.read(ThreadName, request.query_params.dict())
        source = self.sources(asked["source"]).get()
        try:
            found = pending_on(actor=self.actor, source=source, thread_id=asked["thread_id"])
        except SourceError:
            return Response({"detail": "The store cannot be read. See the Sources page."}, 503)
        names = ("id", "status", "kind", "node", "asked_at")
        reviews = [{name: getattr(review, name) for name in names} for review in found.reviews]
        runs = [{"id": run.pk, "status": run.status} for run in found.runs]
        return Response({"pending": bool(reviews or runs), "reviews": reviews, "runs": runs})


def _feed_reply(offer: handover.Offer) -> Response:
    body = {"state": offer.state, "detail": offer.detail, "job": offer.job and dump_job(offer.job)}
    return Response(body | {"report_within": conf.current().delivery.hand_over_timeout})


class Rehearse(_ForApplications):
    @extend_schema(request=None, responses={200: _OFFER})
    def post(self, request: Request, id: int) -> Response:
        """The decision with the rows that were reviewed, to check the application's store by."""
        return _feed_reply(handover.offer(actor=self.actor, run=self.run(id)))


class Take(_ForApplications):
    @extend_schema(request=Claim, responses={200: _OFFER})
    def post(self, request: Request, id: int) -> Response:
        """Act only if `state` is `yours`. No other claim is ever told so."""
        run = self.run(id)
        return _feed_reply(
            handover.take(actor=self.actor, run=run, **self.read(Claim, request.data))
        )


class Refuse(_ForApplications):
    @extend_schema(request=Refusal, responses={200: _OFFER})
    def post(self, request: Request, id: int) -> Response:
        """Turn down a decision that nobody has taken. Its review opens again."""
        run = self.run(id)
        return _feed_reply(
            handover.refuse(actor=self.actor, run=run, **self.read(Refusal, request.data))
        )


class Report(_ForApplications):
    @extend_schema(request=Progress, responses={200: _HEARD, 409: ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Say that the run goes on, or how it ended. `stop` asks it to stop at its next step."""
        run, said = self.run(id), self.read(Progress, request.data)
        claim, report = said.pop("claim"), said if "status" in said else {}
        run = handover.hear(actor=self.actor, run=run, claim=claim, report=report)
        stop = run.cancel_requested or run.status not in Run.LOCKING
        return Response({"status": run.status, "stop": stop})
