"""Experiments and comparisons as the API shows them, and the bodies that it takes."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel.accounts.masking import masked, masked_text
from timetravel.errors import Invalid
from timetravel.formats.values import plain
from timetravel.models import Experiment
from timetravel.runner.protocol.forks import BlockedCallChoice, Fork
from timetravel.serializers import (
    BodySerializer,
    IdSerializer,
    ModelSerializer,
    Serializer,
    StringListField,
    TextOrNullField,
)
from timetravel.threads.serializers import PlaceSerializer

from .actions import Variant
from .comparison import Comparison, ComparisonColumn
from .options import FORK_OPTIONS, ValueType
from .queries import blocked_calls_of, masked_fork, questions_of

_optional: dict[str, Any] = {"required": False, "allow_null": True}
_text = partial(serializers.CharField, allow_blank=True, trim_whitespace=False, **_optional)


def _by_name(child: Any, **options: Any) -> serializers.DictField:
    return serializers.DictField(child=child, **_optional, **options)


def _values(**options: Any) -> serializers.DictField:
    return _by_name(serializers.JSONField(allow_null=True), **options)


_OPTION_FIELDS: dict[ValueType, Callable[..., Any]] = {
    ValueType.SWITCH: partial(serializers.BooleanField, required=False),
    ValueType.NAME: _text,
    ValueType.NAMES: lambda **options: serializers.ListField(
        child=serializers.CharField(trim_whitespace=False), **_optional, **options
    ),
    ValueType.JSON: partial(serializers.JSONField, **_optional),
    ValueType.VALUES_BY_NAME: _values,
    ValueType.TEXTS_BY_NAME: lambda **options: _by_name(
        serializers.CharField(allow_blank=True), **options
    ),
}


@extend_schema_field(IdSerializer)
class ReferenceField(serializers.IntegerField):
    """A row's key, shown as `{"id": 7}`."""

    def to_representation(self, value: int) -> Any:
        return {"id": value}


class MaskedTextField(serializers.CharField):
    """Text, masked by the rules of the source that the path `by` leads to."""

    def __init__(self, by: str = "thread.source", **options: Any) -> None:
        super().__init__(**options)
        self._source_of = attrgetter(by)

    def get_attribute(self, row: Any) -> str | None:
        text = masked_text(super().get_attribute(row) or "", self._source_of(row))
        return None if self.allow_null and not text else text


class _MaskedField(serializers.JSONField):
    """A value of the experiment that the outermost serializer shows, masked as its thread is."""

    def to_representation(self, value: Any) -> Any:
        experiment: Any = self.root.instance
        return masked(plain(value), experiment.thread.source)


class ExperimentSerializer(ModelSerializer[Experiment]):
    name = serializers.CharField()
    reason = MaskedTextField()
    author = serializers.CharField(source="actor_name")
    status = serializers.ChoiceField(Experiment.Status.values)
    error = MaskedTextField(source="run.error", allow_null=True)
    thread = ReferenceField(source="thread_id")
    origin = ReferenceField(source="origin_id")
    run = ReferenceField(source="run_id", allow_null=True)
    code = serializers.DictField()
    fork = serializers.SerializerMethodField()
    batch = TextOrNullField()
    next = StringListField(source="thread.next")

    class Meta:
        model = Experiment
        fields: tuple[str, ...] = (
            *("id", "name", "reason", "author", "created_at", "status", "error", "thread"),
            *("origin", "run", "checkpoint_id", "ns", "graph", "code", "fork", "batch"),
            *("timeout", "step_limit", "next", "resumable"),
        )

    def get_fork(self, experiment: Experiment) -> dict[str, Any]:
        return masked_fork(experiment.fork, experiment.thread.source)


class ExperimentQuestionSerializer(Serializer):
    id = serializers.CharField(source="interrupt.id")
    node = serializers.CharField(source="task.name", allow_null=True)
    value = _MaskedField(source="interrupt.value", allow_null=True)
    response_schema = serializers.SerializerMethodField()

    @extend_schema_field(serializers.JSONField(allow_null=True))
    def get_response_schema(self, question: Any) -> Any:
        return plain(question.interrupt.schema)


class BlockedCallSerializer(Serializer):
    id = serializers.CharField(source="key")
    kind = serializers.CharField()
    name = serializers.CharField()
    reason = serializers.ChoiceField(["guarded", "unclassified"])
    arguments = _MaskedField(allow_null=True)
    has_recording = serializers.BooleanField()
    recorded = _MaskedField(allow_null=True)


class ExperimentDetailSerializer(ExperimentSerializer):
    questions = ExperimentQuestionSerializer(many=True)
    held = BlockedCallSerializer(many=True, source="blocked_calls")

    class Meta(ExperimentSerializer.Meta):
        fields = (*ExperimentSerializer.Meta.fields, "questions", "held")

    def to_representation(self, experiment: Any) -> dict[str, Any]:
        experiment.questions = questions_of(experiment).values()
        experiment.blocked_calls = blocked_calls_of(experiment)
        return super().to_representation(experiment)


class StartedExperimentSerializer(Serializer):
    run = ReferenceField(source="run_id", allow_null=True)
    thread = ReferenceField(source="thread_id")
    experiment = ReferenceField(source="pk")


class StartedExperimentsSerializer(StartedExperimentSerializer):
    """The first experiment that was started, and then all of them."""

    experiments = StartedExperimentSerializer(many=True, source="started_together")

    def to_representation(self, started: Any) -> dict[str, Any]:
        started[0].started_together = started
        return super().to_representation(started[0])


class VariantSerializer(BodySerializer):
    name = _text(help_text="Required, except in a preview.")
    graph = _text(help_text="Another registered graph to run, such as a newer version.")

    def get_fields(self) -> dict[str, Any]:
        return super().get_fields() | {
            name: _OPTION_FIELDS[option.takes](help_text=option.description)
            for name, option in FORK_OPTIONS.items()
        }

    @staticmethod
    def variant(body: dict[str, Any]) -> Variant:
        options = {name: body[name] for name in FORK_OPTIONS if body.get(name) is not None}
        return Variant(body.get("name") or "", Fork(**options), body.get("graph") or "")


class ForkPreviewSerializer(VariantSerializer):
    checkpoint_id = serializers.CharField(trim_whitespace=False)
    ns = _text(help_text="By default, the outermost namespace that has the checkpoint.")


class NewForkSerializer(ForkPreviewSerializer):
    reason = _text(help_text="For the audit trail.")
    timeout = serializers.FloatField(help_text="In seconds.", **_optional)
    step_limit = serializers.IntegerField(**_optional)
    repeat = serializers.IntegerField(default=1, help_text="Run it this many times.")
    variants = serializers.ListField(
        child=serializers.DictField(),
        required=False,
        max_length=100,
        help_text="Forks to run in parallel. Each has a name, and overrides the body's keys.",
    )


class ContinueExperimentSerializer(BodySerializer):
    answer = serializers.JSONField(
        help_text="For the only question. Null counts as one.", **_optional
    )
    answers = _values(help_text="Answers, by the `id` of each of `questions`.")
    calls = _values(
        help_text='By the `id` of each of `held`: "run", "recorded", or {"result": VALUE}. For a '
        'node also "safe" or "guarded", which classifies it for its graph from now on.'
    )
    step = serializers.BooleanField(default=False, help_text="Stop again after one step.")

    def validate(self, body: dict[str, Any]) -> dict[str, Any]:
        """Part `calls` into the `classes` of nodes and the `choices` for calls."""
        calls = body.pop("calls", None) or {}
        classes = {key: given for key, given in calls.items() if given in ("safe", "guarded")}
        choices = {key: _choice(given) for key, given in calls.items() if key not in classes}
        return body | {"classes": classes, "choices": choices}


def _choice(given: Any) -> BlockedCallChoice:
    if isinstance(given, dict) and given.keys() == {"result"}:
        return BlockedCallChoice("result", given["result"])
    if given not in ("run", "recorded"):
        raise Invalid(
            'A call takes "run", "recorded" or {"result": VALUE}, and a node also "safe" or '
            '"guarded".',
            field="calls",
        )
    return BlockedCallChoice(given)


class ComparisonQuerySerializer(Serializer):
    experiment = serializers.ListField(
        child=serializers.IntegerField(min_value=0, max_value=2**62), default=list, max_length=100
    )
    checkpoint_id = StringListField(
        default=list,
        help_text="Where each of the thread's own branches ends. By default, the original.",
    )


class BranchTokensSerializer(Serializer):
    input = serializers.IntegerField()
    output = serializers.IntegerField()


class ComparedBranchSerializer(Serializer):
    name = serializers.CharField(source="branch.name")
    experiment = serializers.IntegerField(source="branch.experiment.pk", allow_null=True)
    thread = serializers.IntegerField(source="branch.thread.pk")
    checkpoint_id = serializers.CharField(source="branch.tip.checkpoint_id")
    status = serializers.CharField(source="branch.status")
    outcome = serializers.IntegerField()
    path = StringListField()
    tokens = serializers.SerializerMethodField()
    seconds = serializers.FloatField()
    values = serializers.SerializerMethodField()

    @extend_schema_field(BranchTokensSerializer(allow_null=True))
    def get_tokens(self, column: ComparisonColumn) -> Any:
        return BranchTokensSerializer(column.tokens).data if column.tokens.replies else None

    def get_values(self, column: ComparisonColumn) -> dict[str, Any]:
        comparison: Any = self.root.instance
        state = column.branch.state.values
        values = {name: state[name] for name in comparison.differing if name in state}
        return dict(plain(masked(values, column.branch.thread.source)))


class ComparisonSerializer(Serializer):
    parting = serializers.SerializerMethodField()
    changed_fields = StringListField(source="differing")
    branches = ComparedBranchSerializer(many=True, source="columns")

    @extend_schema_field(PlaceSerializer)
    def get_parting(self, comparison: Comparison) -> Any:
        return PlaceSerializer(comparison.parting or {"checkpoint_id": None, "ns": ""}).data
