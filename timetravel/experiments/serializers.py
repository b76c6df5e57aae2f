"""The API's bodies and replies for experiments and regression suites."""

from collections.abc import Callable
from functools import partial
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel import serializers as shared
from timetravel.accounts.masking import masked, masks_for
from timetravel.errors import Invalid
from timetravel.formats.values import plain
from timetravel.models import Case, CaseResult, Experiment, Suite, SuiteRun
from timetravel.runner.protocol.cases import EXPECTATIONS, FAULTS, PARTS, RESULTS, Definition
from timetravel.runner.protocol.forks import BlockedCallChoice, Fork
from timetravel.threads.serializers import PlaceSerializer

from .actions import Variant
from .comparison import Comparison, ComparisonColumn
from .options import FORK_OPTIONS, ValueType
from .queries import blocked_calls_of, masked_fork, questions_of
from .suites.actions import STARTS
from .suites.queries import cases_of, headline_of, report_of
from .suites.results import check_text, masked_entry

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


@extend_schema_field(shared.IdSerializer)
class ReferenceField(serializers.IntegerField):
    """A row's key, shown as `{"id": 7}`."""

    def to_representation(self, value: int) -> Any:
        return {"id": value}


class _MaskedField(serializers.JSONField):
    """A value of the experiment that the outermost serializer shows, masked as its thread is."""

    def to_representation(self, value: Any) -> Any:
        experiment: Any = self.root.instance
        return masked(plain(value), experiment.thread.source)


class ExperimentSerializer(shared.ModelSerializer[Experiment]):
    name = serializers.CharField()
    reason = shared.MaskedTextField()
    author = serializers.CharField(source="actor_name")
    status = serializers.ChoiceField(Experiment.Status.values)
    error = shared.MaskedTextField(source="run.error", allow_null=True)
    thread = ReferenceField(source="thread_id")
    origin = ReferenceField(source="origin_id")
    run = ReferenceField(source="run_id", allow_null=True)
    code = serializers.DictField()
    fork = serializers.SerializerMethodField()
    batch = shared.TextOrNullField()
    next = shared.StringListField(source="thread.next")

    class Meta:
        model = Experiment
        fields: tuple[str, ...] = (
            *("id", "name", "reason", "author", "created_at", "status", "error", "thread"),
            *("origin", "run", "checkpoint_id", "ns", "graph", "code", "fork", "batch"),
            *("timeout", "step_limit", "next", "resumable"),
        )

    def get_fork(self, experiment: Experiment) -> dict[str, Any]:
        return masked_fork(experiment.fork, experiment.thread.source)


class ExperimentQuestionSerializer(shared.Serializer):
    id = serializers.CharField(source="interrupt.id")
    node = serializers.CharField(source="task.name", allow_null=True)
    value = _MaskedField(source="interrupt.value", allow_null=True)
    response_schema = shared.ValueField(source="interrupt.schema")


class BlockedCallSerializer(shared.Serializer):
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


class StartedExperimentSerializer(shared.Serializer):
    run = ReferenceField(source="run_id", allow_null=True)
    thread = ReferenceField(source="thread_id")
    experiment = ReferenceField(source="pk")


class StartedExperimentsSerializer(StartedExperimentSerializer):
    """The first experiment that was started, and then all of them."""

    experiments = StartedExperimentSerializer(many=True, source="started_together")

    def to_representation(self, started: Any) -> dict[str, Any]:
        started[0].started_together = started
        return super().to_representation(started[0])


class VariantSerializer(shared.BodySerializer):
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


class ContinueExperimentSerializer(shared.BodySerializer):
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


class ComparisonQuerySerializer(shared.Serializer):
    experiment = serializers.ListField(
        child=serializers.IntegerField(min_value=0, max_value=2**62), default=list, max_length=100
    )
    checkpoint_id = shared.StringListField(
        default=list,
        help_text="Where each of the thread's own branches ends. By default, the original.",
    )


class BranchTokensSerializer(shared.Serializer):
    input = serializers.IntegerField()
    output = serializers.IntegerField()


class ComparedBranchSerializer(shared.Serializer):
    name = serializers.CharField(source="branch.name")
    experiment = serializers.IntegerField(source="branch.experiment.pk", allow_null=True)
    thread = serializers.IntegerField(source="branch.thread.pk")
    checkpoint_id = serializers.CharField(source="branch.tip.checkpoint_id")
    status = serializers.CharField(source="branch.status")
    outcome = serializers.IntegerField()
    path = shared.StringListField()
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


class ComparisonSerializer(shared.Serializer):
    parting = serializers.SerializerMethodField()
    changed_fields = shared.StringListField(source="differing")
    branches = ComparedBranchSerializer(many=True, source="columns")

    @extend_schema_field(PlaceSerializer)
    def get_parting(self, comparison: Comparison) -> Any:
        return PlaceSerializer(comparison.parting or {"checkpoint_id": None, "ns": ""}).data


def _entries(kinds: dict[str, Any]) -> serializers.ListField:
    forms = (f"{kind} ({', '.join(keys)})" if keys else kind for kind, (keys, _) in kinds.items())
    about = f"Each has a `kind`, and that kind's keys: {', '.join(forms)}."
    return shared.ObjectListField(required=False, help_text=about)


class CaseSerializer(shared.ModelSerializer[Case]):
    name = shared.MaskedTextField()
    suite = ReferenceField(source="suite_id")
    thread = ReferenceField(source="thread_id")
    faults = shared.ObjectListField(source="shown.faults")
    results = shared.ObjectListField(source="shown.results")
    expectations = shared.ObjectListField(source="shown.expectations")
    ignore = shared.StringListField(source="shown.ignore")
    reuse_recorded = serializers.BooleanField(source="shown.reuse_recorded")
    timeout = serializers.FloatField(source="shown.timeout")
    step_limit = serializers.IntegerField(source="shown.step_limit")
    accepted_by = shared.TextOrNullField()

    class Meta:
        model = Case
        fields = (
            *("id", "name", "suite", "thread", "ns", "checkpoint_id", "graph", "revision"),
            *Definition.__dataclass_fields__,
            "accepted_by",
        )

    def to_representation(self, case: Any) -> dict[str, Any]:
        masks, stored = masks_for(case.thread.source), Definition.read(case.definition).dump()
        case.shown = stored | {p: [masked_entry(e, masks) for e in stored[p]] for p in PARTS}
        return super().to_representation(case)


class SuiteRunSerializer(shared.ModelSerializer[SuiteRun]):
    suite = ReferenceField(source="suite_id")
    error = shared.TextOrNullField()
    author = serializers.CharField(source="actor_name")

    class Meta:
        model = SuiteRun
        fields = ["id", "suite", "status", "error", "author", "created_at", "finished_at"]


class SuiteSerializer(shared.ModelSerializer[Suite]):
    source = serializers.CharField(source="source.name")  # type: ignore[assignment]
    case_count = serializers.IntegerField()
    last_run = ReferenceField(allow_null=True)

    class Meta:
        model = Suite
        fields: tuple[str, ...] = ("id", "name", "source", "case_count", "last_run")


class SuiteDetailSerializer(SuiteSerializer):
    cases = serializers.SerializerMethodField()
    runs = serializers.SerializerMethodField()

    class Meta(SuiteSerializer.Meta):
        fields = (*SuiteSerializer.Meta.fields, "cases", "runs")

    @extend_schema_field(CaseSerializer(many=True))
    def get_cases(self, suite: Suite) -> Any:
        return CaseSerializer(cases_of(suite).defer("baseline"), many=True).data

    @extend_schema_field(SuiteRunSerializer(many=True))
    def get_runs(self, suite: Suite) -> Any:
        return SuiteRunSerializer(suite.runs.order_by("-pk"), many=True).data


class SkippedThreadSerializer(shared.Serializer):
    thread = ReferenceField(source="thread.pk")
    reason = shared.MaskedTextField()


class BuiltSuiteSerializer(shared.Serializer):
    suite = ReferenceField(source="suite.pk")
    cases = CaseSerializer(many=True)
    skipped = SkippedThreadSerializer(many=True)


class CaseOfResultSerializer(shared.Serializer):
    id = serializers.IntegerField(source="case_id")
    name = shared.MaskedTextField(source="case.name", by="run.suite.source")


class CaseResultSerializer(shared.ModelSerializer[CaseResult]):
    case = CaseOfResultSerializer(source="*")
    summary = serializers.SerializerMethodField()
    code = serializers.DictField()

    class Meta:
        model = CaseResult
        fields: tuple[str, ...] = ("id", "case", "status", "summary", "code", "seconds", "accepted")

    def get_summary(self, result: CaseResult) -> str:
        return headline_of(result, masks_for(result.run.suite.source))


class SuiteRunDetailSerializer(SuiteRunSerializer):
    results = serializers.SerializerMethodField()

    class Meta(SuiteRunSerializer.Meta):
        fields = [*SuiteRunSerializer.Meta.fields, "results"]

    @extend_schema_field(CaseResultSerializer(many=True))
    def get_results(self, run: SuiteRun) -> Any:
        return CaseResultSerializer(run.results.with_cases().defer("report"), many=True).data


class ExpectationCheckSerializer(shared.Serializer):
    text = serializers.SerializerMethodField()
    met = serializers.BooleanField()

    def get_text(self, check: dict[str, Any]) -> str:
        return check_text(check, self.context["masks"])


class _ChangesField(shared.ObjectListField):
    def to_representation(self, changes: Any) -> list[Any]:
        return [change.as_json() for change in self.context["masks"].value(changes)]


class DriftSerializer(shared.Serializer):
    path = serializers.BooleanField()
    ending = shared.TextOrNullField()
    pause = _ChangesField()
    state = _ChangesField()
    conversation = _ChangesField()


class CaseReportSerializer(CaseResultSerializer):
    # Its context needs the source's `masks`.
    error = shared.MaskedTextField(source="decoded.error", by="case.thread.source", allow_null=True)
    checks = ExpectationCheckSerializer(many=True, source="decoded.checks")
    path = shared.StringListField(source="decoded.trace.path", allow_null=True)
    baseline_path = shared.StringListField(source="decoded.baseline.path", allow_null=True)
    drift = DriftSerializer(source="decoded.drift", allow_null=True)
    notes = serializers.SerializerMethodField()

    class Meta(CaseResultSerializer.Meta):
        fields = (
            *CaseResultSerializer.Meta.fields,
            *("error", "checks", "path", "baseline_path", "drift", "notes"),
        )

    def to_representation(self, result: Any) -> dict[str, Any]:
        result.decoded = report_of(result)
        return super().to_representation(result)

    def get_notes(self, result: Any) -> list[str]:
        return list(self.context["masks"].value(result.decoded.notes))


class DefinitionSerializer(shared.BodySerializer):
    faults = _entries(FAULTS)
    results = _entries(RESULTS)
    expectations = _entries(EXPECTATIONS)
    ignore = shared.StringListField(required=False, help_text="Fields whose drift is no matter.")
    reuse_recorded = serializers.BooleanField(
        required=False, help_text=FORK_OPTIONS["reuse_recorded"].description
    )
    timeout = serializers.FloatField(required=False, help_text="In seconds.")
    step_limit = serializers.IntegerField(required=False)

    def validate(self, body: dict[str, Any]) -> dict[str, Any]:
        """Gather these keys under `definition`, as the actions take them."""
        definition = {key: body.pop(key) for key in Definition.__dataclass_fields__ if key in body}
        return body | {"definition": definition}


class NewCaseSerializer(DefinitionSerializer):
    suite = serializers.CharField(help_text="Its name. A new name makes a new suite.")
    name = serializers.CharField()
    checkpoint_id = serializers.CharField(trim_whitespace=False)
    ns = shared.VerbatimField(allow_blank=True)
    graph = serializers.CharField(required=False)


class CaseChangeSerializer(DefinitionSerializer):
    name = serializers.CharField(required=False)
    revision = serializers.IntegerField(required=False, help_text="Refuse if it has moved on.")


class BuildSuiteSerializer(DefinitionSerializer):
    suite = serializers.CharField(help_text="Its name. A new name makes a new suite.")
    search = serializers.DictField(help_text="The filters of `GET threads/`, with `source`.")
    start = serializers.ChoiceField(list(STARTS), required=False)
    node = serializers.CharField(required=False, help_text="With `start` set to node.")
    limit = serializers.IntegerField(required=False, help_text="The newest 20 by default.")
    graph = serializers.CharField(required=False)


class SuiteExportSerializer(shared.BodySerializer):
    unmasked = serializers.BooleanField(default=False, help_text="For those who may reveal values.")
    reason = serializers.CharField(default="", help_text="Required with `unmasked`.")
