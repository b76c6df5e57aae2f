from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.permissions import Permission
from timetravel.executor.ending import cancel_run, settle_run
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
    body |= {"error": run.error or None, "traceback": run.traceback or None}
    return body | {"thread": run.thread_id, "review": run.review_id}


def _reply(key: int, status: int = 200) -> Response:
    return Response(_show(Run.objects.get(pk=key)), status)


class Runs(View):
    @extend_schema(
        operation_id="runs_list",
        parameters=[RunFilter, *shapes.PAGING],
        responses={200: shapes.page_of(shapes.RUN)},
    )
    def get(self, request: Request) -> Response:
        """Live runs, newest first. Those with `status=unknown` wait for a person."""
        found = Run.objects.filter(live=True, **self.read(RunFilter, request.query_params))
        return self.page(found, _show, "-id")


class OneRun(View):
    @extend_schema(responses={200: shapes.RUN})
    def get(self, request: Request, id: int) -> Response:
        return _reply(id)


class Cancel(View):
    needs = Permission.PREVIEW

    @extend_schema(request=None, responses={202: shapes.RUN, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """End a queued run, or ask a running one to stop at its next step."""
        cancel_run(actor=self.actor, run=Run.objects.get(pk=id))
        return _reply(id, 202)


class Settle(View):
    needs = Permission.DECIDE

    @extend_schema(request=Settlement, responses={200: shapes.RUN, 409: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Say whether an `unknown` run had its effect, which unlocks its thread."""
        run = Run.objects.get(pk=id)
        settle_run(actor=self.actor, run=run, **self.read(Settlement, request.data))
        return _reply(id)
