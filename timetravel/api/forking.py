"""Starting replays and forks."""

from dataclasses import fields
from typing import Any

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.permissions import Permission
from timetravel.experiments.starting import Variant, request_preview, start_variants
from timetravel.graphs.forks import Fork
from timetravel.models.experiments import Experiment

from . import shapes
from .base import Strict, View
from .shapes import WHOLE, many, record

KEY = record(id=WHOLE)
_STARTED = record(run=KEY, thread=KEY, experiment=KEY)
STARTED = record(**_STARTED["properties"], experiments=many(_STARTED))
REFUSALS = shapes.REFUSALS
ONCE = OpenApiParameter(
    "Idempotency-Key", str, "header", description="A repeat gets the first reply."
)


def values_field(help_text: str) -> serializers.DictField:
    value = serializers.JSONField(allow_null=True)
    return serializers.DictField(child=value, required=False, allow_null=True, help_text=help_text)


def _names(help_text: str) -> serializers.ListField:
    name = serializers.CharField(trim_whitespace=False)
    return serializers.ListField(child=name, required=False, allow_null=True, help_text=help_text)


def _text(help_text: str) -> serializers.CharField:
    options: dict[str, Any] = {"allow_blank": True, "allow_null": True, "trim_whitespace": False}
    return serializers.CharField(required=False, help_text=help_text, **options)


class ForkBody(Strict):
    name = _text("Required, except in a preview.")
    graph = _text("Another registered graph to run, such as a newer version.")
    edits = values_field(
        "State fields, each with its whole new value. With none, this is a replay."
    )
    updates = values_field("Values to pass through their fields' reducers.")
    unset = _names("Fields to remove, as if they were never written.")
    as_node = _text("Route on as if this node had written the values.")
    goto = _names("The nodes to run in place of the next ones, or __end__.")
    input = serializers.JSONField(
        required=False, allow_null=True, help_text="Restart from START with this; state is kept."
    )
    context = values_field("Values of the run's context to change.")  # type: ignore[assignment]
    configurable = values_field("Values of the config's `configurable` to change.")
    stop_before = _names("Nodes to stop before.")
    stepwise = serializers.BooleanField(required=False, help_text="Stop after the first step.")
    reuse_recorded = serializers.BooleanField(
        required=False,
        help_text="Guarded calls take their recorded result, whatever the arguments.",
    )
    faults = serializers.DictField(
        child=serializers.CharField(allow_blank=True),
        required=False,
        allow_null=True,
        help_text='Nodes that raise in place of running, as in "TimeoutError: late".',
    )


class PreviewBody(ForkBody):
    checkpoint_id = serializers.CharField(trim_whitespace=False)
    ns = _text("By default, the outermost namespace that has the checkpoint.")


class StartBody(PreviewBody):
    reason = _text("For the audit trail.")
    timeout = serializers.FloatField(required=False, allow_null=True, help_text="In seconds.")
    step_limit = serializers.IntegerField(required=False, allow_null=True)
    repeat = serializers.IntegerField(default=1, help_text="Run it this many times.")
    variants = serializers.ListField(
        child=serializers.DictField(),
        required=False,
        max_length=100,
        help_text="Forks to run in parallel. Each has a name, and overrides the body's keys.",
    )


def _variant(body: dict[str, Any]) -> Variant:
    parts = {f.name: body[f.name] for f in fields(Fork) if body.get(f.name) is not None}
    return Variant(body.get("name") or "", Fork(**parts), body.get("graph") or "")


def keys_of(experiment: Experiment) -> dict[str, Any]:
    run = {"id": experiment.run_id} if experiment.run_id else None
    return {"run": run, "thread": {"id": experiment.thread_id}}


class Forks(View):
    needs = Permission.EXPERIMENT

    @extend_schema(request=StartBody, parameters=[ONCE], responses={202: STARTED, **REFUSALS})
    def post(self, request: Request, id: int) -> Response:
        """Replay or fork a checkpoint in a new thread. The thread itself is left as it is."""
        thread, body = self.thread(id), self.read(StartBody, request.data)
        variants = [body | self.read(ForkBody, variant) for variant in body.get("variants", [{}])]
        started = start_variants(
            actor=self.actor,
            thread=thread,
            variants=list(map(_variant, variants)),
            reason=body.get("reason") or "",
            checkpoint_id=body["checkpoint_id"],
            **{key: body[key] for key in ("ns", "timeout", "step_limit") if key in body},
            repeat=body["repeat"],
            idempotency_key=request.headers.get("Idempotency-Key", ""),
        )
        replies = [keys_of(one) | {"experiment": {"id": one.pk}} for one in started]
        return Response(replies[0] | {"experiments": replies}, 202)


class ForkPreview(View):
    needs = Permission.EXPERIMENT

    @extend_schema(request=PreviewBody, responses={202: shapes.ACCEPTED, 400: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Try a fork without running a node. The run's `result` has `changes` and `next`."""
        thread, body = self.thread(id), self.read(PreviewBody, request.data)
        run = request_preview(
            actor=self.actor,
            thread=thread,
            checkpoint_id=body["checkpoint_id"],
            ns=body.get("ns"),
            variant=_variant(body),
        )
        return Response({"run": {"id": run.pk}}, 202)
