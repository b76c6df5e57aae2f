from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked
from timetravel.access.permissions import Permission, visible
from timetravel.audit.actors import Actor
from timetravel.executor.ending import cancel_run, require_say, settle_run
from timetravel.models import Run

from . import shapes
from .base import Strict, View


class Settlement(Strict):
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
