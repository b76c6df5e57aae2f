"""Following, continuing and deleting experiments."""

from dataclasses import fields
from typing import Any

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import shapes
from timetravel.accounts.masking import masked, masked_text
from timetravel.accounts.permissions import Permission
from timetravel.api import View
from timetravel.errors import Invalid
from timetravel.formats.values import plain
from timetravel.models.experiments import Experiment
from timetravel.runner.protocol.forks import BlockedCallChoice, Fork
from timetravel.serializers import BodySerializer
from timetravel.shapes import ANY, FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record
from timetravel.threads.api import show_place

from .actions import (
    Variant,
    continue_experiment,
    delete_experiment,
    questions_of,
    request_preview,
    start_variants,
)
from .comparison import Column, Comparison, choose_branches
from .queries import blocked_calls_of, experiment_of, experiments_for, masked_fork

# MERGED: Starting replays and forks.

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


class ForkBody(BodySerializer):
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


# MERGED: Branches side by side.

BRANCH = record(
    name=TEXT,
    experiment=maybe(WHOLE),
    thread=WHOLE,
    checkpoint_id=TEXT,
    status=TEXT,
    outcome=WHOLE,
    path=many(TEXT),
    tokens=maybe(record(input=WHOLE, output=WHOLE)),
    seconds={"type": "number"},
    values=MAP,
)
COMPARISON = record(parting=shapes.PLACE, changed_fields=many(TEXT), branches=many(BRANCH))


class Chosen(serializers.Serializer[Any]):
    experiment = serializers.ListField(
        child=serializers.IntegerField(min_value=0, max_value=2**62), default=list, max_length=100
    )
    checkpoint_id = serializers.ListField(
        child=serializers.CharField(),
        default=list,
        help_text="Where each of the thread's own branches ends. By default, the original.",
    )


def _show(column: Column, names: list[str]) -> dict[str, Any]:
    branch, tokens = column.branch, column.tokens
    values = {name: branch.state.values[name] for name in names if name in branch.state.values}
    return {
        "name": branch.name,
        "experiment": branch.experiment and branch.experiment.pk,
        "thread": branch.thread.pk,
        "checkpoint_id": branch.tip and branch.tip.checkpoint_id,
        "status": branch.status,
        "outcome": column.outcome,
        "path": column.path,
        "tokens": {"input": tokens.input, "output": tokens.output} if tokens.replies else None,
        "seconds": column.time.seconds,
        "values": plain(masked(values, branch.thread.source)),
    }


class Compare(View):
    @extend_schema(parameters=[Chosen], responses={200: COMPARISON, 400: shapes.ERROR})
    def get(self, request: Request, id: int) -> Response:
        """Branches since they parted. `values` has the final fields that are not alike in all."""
        thread, chosen = self.thread(id), self.read(Chosen, request.query_params)
        thread = own.real_thread if (own := experiment_of(thread)) else thread
        experiments = [experiments_for(self.actor).get(pk=key) for key in chosen["experiment"]]
        found = Comparison(choose_branches(thread, chosen["checkpoint_id"], experiments, True))
        return Response(
            {
                "parting": show_place(found.parting.key if found.parting else None),
                "changed_fields": found.differing,
                "branches": [_show(column, found.differing) for column in found.columns],
            }
        )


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


class ContinueBody(BodySerializer):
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


def _verdict(given: Any) -> BlockedCallChoice:
    if isinstance(given, dict) and given.keys() == {"result"}:
        return BlockedCallChoice("result", given["result"])
    if given not in ("run", "recorded"):
        raise Invalid(
            'A call takes "run", "recorded" or {"result": VALUE}, and a node also "safe" or '
            '"guarded".',
            field="calls",
        )
    return BlockedCallChoice(given)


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
            for h in blocked_calls_of(experiment)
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
