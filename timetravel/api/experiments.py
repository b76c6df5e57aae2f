"""Replays and forks."""

from dataclasses import fields
from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked, masked_text
from timetravel.access.permissions import Permission
from timetravel.errors import Invalid
from timetravel.experiments.continuing import continue_experiment, questions_of
from timetravel.experiments.deleting import delete_experiment
from timetravel.experiments.queries import experiments_for, holds_of, masked_fork
from timetravel.experiments.starting import Variant, request_preview, start_variants
from timetravel.formats.values import plain
from timetravel.graphs.forks import Fork, Verdict
from timetravel.models.experiments import Experiment

from . import shapes
from .base import Strict, View
from .comparing import Compare
from .shapes import ANY, FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record

_KEY = record(id=WHOLE)
_STARTED = record(run=_KEY, thread=_KEY, experiment=_KEY)
STARTED = record(**_STARTED["properties"], experiments=many(_STARTED))
EXPERIMENT = record(
    id=WHOLE,
    name=TEXT,
    reason=TEXT,
    author=TEXT,
    created_at=TIME,
    status=one_of(Experiment.Status.values),
    error=maybe(TEXT),
    thread=_KEY,
    origin=_KEY,
    run=maybe(_KEY),
    checkpoint_id=TEXT,
    ns=TEXT,
    graph=TEXT,
    code=MAP,
    fork=MAP,
    batch=maybe(TEXT),
    timeout={"type": "number"},
    step_limit=WHOLE,
    next=many(TEXT),
    resumable=FLAG,
)
QUESTION = record(id=TEXT, node=maybe(TEXT), value=ANY, response_schema=ANY)
HELD = record(id=TEXT, kind=TEXT, name=TEXT, arguments=ANY, has_recording=FLAG, recorded=ANY)
DETAILED = record(**EXPERIMENT["properties"], questions=many(QUESTION), held=many(HELD))
_REFUSALS = {400: shapes.ERROR, 409: shapes.ERROR}


def _values(help_text: str) -> serializers.DictField:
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
    edits = _values("State fields, each with its whole new value. With none, this is a replay.")
    updates = _values("Values to pass through their fields' reducers.")
    unset = _names("Fields to remove, as if they were never written.")
    as_node = _text("Route on as if this node had written the values.")
    goto = _names("The nodes to run in place of the next ones, or __end__.")
    input = serializers.JSONField(
        required=False, allow_null=True, help_text="Restart from START with this; state is kept."
    )
    context = _values("Values of the run's context to change.")  # type: ignore[assignment]
    configurable = _values("Values of the config's `configurable` to change.")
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


class ContinueBody(Strict):
    answer = serializers.JSONField(
        required=False, allow_null=True, help_text="For the only question. Null counts as one."
    )
    answers = _values("Answers, by the `id` of each of `questions`.")
    calls = _values('By the `id` of each of `held`: "run", "recorded", or {"result": VALUE}.')
    step = serializers.BooleanField(default=False, help_text="Stop again after one step.")


class ExperimentFilter(serializers.Serializer[Any]):
    thread = serializers.IntegerField(
        required=False, min_value=0, max_value=2**62, help_text="The `id` of the real thread."
    )
    batch = serializers.CharField(required=False)


def _variant(body: dict[str, Any]) -> Variant:
    parts = {f.name: body[f.name] for f in fields(Fork) if body.get(f.name) is not None}
    return Variant(body.get("name") or "", Fork(**parts), body.get("graph") or "")


def _verdict(given: Any) -> Verdict:
    if isinstance(given, dict) and given.keys() == {"result"}:
        return Verdict("result", given["result"])
    if given not in ("run", "recorded"):
        raise Invalid('A call takes "run", "recorded" or {"result": VALUE}.', field="calls")
    return Verdict(given)


def _keys(experiment: Experiment) -> dict[str, Any]:
    run = {"id": experiment.run_id} if experiment.run_id else None
    return {"run": run, "thread": {"id": experiment.thread_id}}


def show_experiment(experiment: Experiment) -> dict[str, Any]:
    source, run = experiment.thread.source, experiment.run
    names = "id name created_at status checkpoint_id ns graph code timeout step_limit resumable"
    return {name: getattr(experiment, name) for name in names.split()} | {
        **_keys(experiment),
        "reason": masked_text(experiment.reason, source),
        "author": experiment.actor_name,
        "error": masked_text(run.error, source) if run and run.error else None,
        "origin": {"id": experiment.origin_id},
        "fork": masked_fork(experiment.fork, source),
        "batch": experiment.batch or None,
        "next": experiment.thread.next,
    }


class Forks(View):
    needs = Permission.EXPERIMENT

    @extend_schema(request=StartBody, responses={202: STARTED, **_REFUSALS})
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
        )
        replies = [_keys(one) | {"experiment": {"id": one.pk}} for one in started]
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


class Experiments(View):
    @extend_schema(
        operation_id="experiments_list",
        parameters=[ExperimentFilter, *shapes.PAGING],
        responses={200: shapes.page_of(EXPERIMENT)},
    )
    def get(self, request: Request) -> Response:
        """Experiments, newest first."""
        wanted = self.read(ExperimentFilter, request.query_params)
        columns = {{"thread": "root"}.get(name, name): value for name, value in wanted.items()}
        found = experiments_for(self.actor).filter(**columns)
        return self.page(found, show_experiment, "-id")


class OneExperiment(View):
    @extend_schema(responses={200: DETAILED})
    def get(self, request: Request, id: int) -> Response:
        """An experiment, with the questions and the guarded calls that it waits on."""
        experiment = experiments_for(self.actor).get(pk=id)
        source = experiment.thread.source
        questions = [
            {"id": key, "node": asked.task.name, "response_schema": plain(asked.interrupt.schema)}
            | {"value": masked(plain(asked.interrupt.value), source)}
            for key, asked in questions_of(experiment).items()
        ]
        held = [
            {"id": h.key, "kind": h.kind, "name": h.name, "has_recording": h.has_recording}
            | {"arguments": masked(h.arguments, source), "recorded": masked(h.recorded, source)}
            for h in holds_of(experiment)
        ]
        return Response(show_experiment(experiment) | {"questions": questions, "held": held})

    @extend_schema(responses={204: None, 409: shapes.ERROR})
    def delete(self, request: Request, id: int) -> Response:
        """Delete an experiment, and those that were forked from it."""
        delete_experiment(actor=self.actor, experiment=experiments_for(self.actor).get(pk=id))
        return Response(status=204)


class Continue(View):
    needs = Permission.EXPERIMENT

    @extend_schema(request=ContinueBody, responses={202: shapes.ACCEPTED, **_REFUSALS})
    def post(self, request: Request, id: int) -> Response:
        """Answer an experiment's questions, settle its held calls, or let it run on."""
        experiment = experiments_for(self.actor).get(pk=id)
        body = self.read(ContinueBody, request.data)
        answers = body.get("answers") or {}
        if "answer" in body:
            if answers or len(asked := questions_of(experiment)) != 1:
                raise Invalid(
                    "answer is for exactly one open question: use answers.", field="answer"
                )
            answers = dict.fromkeys(asked, body["answer"])
        run = continue_experiment(
            actor=self.actor,
            experiment=experiment,
            answers=answers,
            verdicts={key: _verdict(given) for key, given in (body.get("calls") or {}).items()},
            step=body["step"],
            after_run=experiment.run_id,
        )
        return Response({"run": {"id": run.pk}}, 202)


urlpatterns = [
    path("threads/<int:id>/comparison/", Compare.as_view()),
    path("threads/<int:id>/forks/", Forks.as_view()),
    path("threads/<int:id>/forks/preview/", ForkPreview.as_view()),
    path("experiments/", Experiments.as_view()),
    path("experiments/<int:id>/", OneExperiment.as_view()),
    path("experiments/<int:id>/continue/", Continue.as_view()),
]
