"""Following, continuing and deleting experiments."""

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
from timetravel.formats.values import plain
from timetravel.graphs.forks import Verdict
from timetravel.models.experiments import Experiment

from . import shapes
from .base import Strict, View
from .comparing import Compare
from .forking import KEY, ForkPreview, Forks, keys_of, values_field
from .shapes import ANY, FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record

EXPERIMENT = record(
    id=WHOLE,
    name=TEXT,
    reason=TEXT,
    author=TEXT,
    created_at=TIME,
    status=one_of(Experiment.Status.values),
    error=maybe(TEXT),
    thread=KEY,
    origin=KEY,
    run=maybe(KEY),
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
HELD = record(
    id=TEXT,
    kind=TEXT,
    name=TEXT,
    reason=one_of(["guarded", "unclassified"]),
    arguments=ANY,
    has_recording=FLAG,
    recorded=ANY,
)
_CLASSES = ("safe", "guarded")
DETAILED = record(**EXPERIMENT["properties"], questions=many(QUESTION), held=many(HELD))


class ContinueBody(Strict):
    answer = serializers.JSONField(
        required=False, allow_null=True, help_text="For the only question. Null counts as one."
    )
    answers = values_field("Answers, by the `id` of each of `questions`.")
    calls = values_field(
        'By the `id` of each of `held`: "run", "recorded", or {"result": VALUE}. For a node also '
        '"safe" or "guarded", which classifies it for its graph from now on.'
    )
    step = serializers.BooleanField(default=False, help_text="Stop again after one step.")


class ExperimentFilter(serializers.Serializer[Any]):
    thread = serializers.IntegerField(
        required=False, min_value=0, max_value=2**62, help_text="The `id` of the real thread."
    )
    batch = serializers.CharField(required=False)


def _verdict(given: Any) -> Verdict:
    if isinstance(given, dict) and given.keys() == {"result"}:
        return Verdict("result", given["result"])
    if given not in ("run", "recorded"):
        raise Invalid(
            'A call takes "run", "recorded" or {"result": VALUE}, and a node also "safe" or '
            '"guarded".',
            field="calls",
        )
    return Verdict(given)


def show_experiment(experiment: Experiment) -> dict[str, Any]:
    source, run = experiment.thread.source, experiment.run
    names = "id name created_at status checkpoint_id ns graph code timeout step_limit resumable"
    return {name: getattr(experiment, name) for name in names.split()} | {
        **keys_of(experiment),
        "reason": masked_text(experiment.reason, source),
        "author": experiment.actor_name,
        "error": masked_text(run.error, source) if run and run.error else None,
        "origin": {"id": experiment.origin_id},
        "fork": masked_fork(experiment.fork, source),
        "batch": experiment.batch or None,
        "next": experiment.thread.next,
    }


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
        """An experiment, with the questions and the held calls that it waits on."""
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
            | {"reason": h.reason}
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

    @extend_schema(request=ContinueBody, responses={202: shapes.ACCEPTED, **shapes.REFUSALS})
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
        calls = body.get("calls") or {}
        classes = {key: given for key, given in calls.items() if given in _CLASSES}
        run = continue_experiment(
            actor=self.actor,
            experiment=experiment,
            answers=answers,
            verdicts={key: _verdict(given) for key, given in calls.items() if key not in classes},
            classes=classes,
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
