"""Suites, cases, runs and results as the API shows them, and the bodies that it takes."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel.accounts.masking import masks_for
from timetravel.experiments.options import FORK_OPTIONS
from timetravel.experiments.serializers import MaskedTextField, ReferenceField
from timetravel.models import Case, CaseResult, Suite, SuiteRun
from timetravel.runner.protocol.cases import EXPECTATIONS, FAULTS, PARTS, RESULTS, Definition
from timetravel.serializers import (
    BodySerializer,
    ModelSerializer,
    Serializer,
    StringListField,
    TextOrNullField,
)

from .actions import STARTS
from .queries import cases_of, headline_of, report_of
from .results import check_text, masked_entry


def _objects(**options: Any) -> serializers.ListField:
    return serializers.ListField(child=serializers.DictField(), **options)


def _entries(kinds: dict[str, Any]) -> serializers.ListField:
    forms = (f"{kind} ({', '.join(keys)})" if keys else kind for kind, (keys, _) in kinds.items())
    about = f"Each has a `kind`, and that kind's keys: {', '.join(forms)}."
    return _objects(required=False, help_text=about)


class CaseSerializer(ModelSerializer[Case]):
    name = MaskedTextField()
    suite = ReferenceField(source="suite_id")
    thread = ReferenceField(source="thread_id")
    faults = _objects(source="shown.faults")
    results = _objects(source="shown.results")
    expectations = _objects(source="shown.expectations")
    ignore = StringListField(source="shown.ignore")
    reuse_recorded = serializers.BooleanField(source="shown.reuse_recorded")
    timeout = serializers.FloatField(source="shown.timeout")
    step_limit = serializers.IntegerField(source="shown.step_limit")
    accepted_by = TextOrNullField()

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


class SuiteRunSerializer(ModelSerializer[SuiteRun]):
    suite = ReferenceField(source="suite_id")
    error = TextOrNullField()
    author = serializers.CharField(source="actor_name")

    class Meta:
        model = SuiteRun
        fields = ["id", "suite", "status", "error", "author", "created_at", "finished_at"]


class SuiteSerializer(ModelSerializer[Suite]):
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


class SkippedThreadSerializer(Serializer):
    thread = ReferenceField(source="thread.pk")
    reason = MaskedTextField()


class BuiltSuiteSerializer(Serializer):
    suite = ReferenceField(source="suite.pk")
    cases = CaseSerializer(many=True)
    skipped = SkippedThreadSerializer(many=True)


class CaseOfResultSerializer(Serializer):
    id = serializers.IntegerField(source="case_id")
    name = MaskedTextField(source="case.name", by="run.suite.source")


class CaseResultSerializer(ModelSerializer[CaseResult]):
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


class ExpectationCheckSerializer(Serializer):
    text = serializers.SerializerMethodField()
    met = serializers.BooleanField()

    def get_text(self, check: dict[str, Any]) -> str:
        return check_text(check, self.context["masks"])


class _ChangesField(serializers.ListField):
    child = serializers.DictField()

    def to_representation(self, changes: Any) -> list[Any]:
        return [change.as_json() for change in self.context["masks"].value(changes)]


class DriftSerializer(Serializer):
    path = serializers.BooleanField()
    ending = TextOrNullField()
    pause = _ChangesField()
    state = _ChangesField()
    conversation = _ChangesField()


class CaseReportSerializer(CaseResultSerializer):
    # Its context needs the source's `masks`.
    error = MaskedTextField(source="decoded.error", by="case.thread.source", allow_null=True)
    checks = ExpectationCheckSerializer(many=True, source="decoded.checks")
    path = StringListField(source="decoded.trace.path", allow_null=True)
    baseline_path = StringListField(source="decoded.baseline.path", allow_null=True)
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


class DefinitionSerializer(BodySerializer):
    faults = _entries(FAULTS)
    results = _entries(RESULTS)
    expectations = _entries(EXPECTATIONS)
    ignore = StringListField(required=False, help_text="Fields whose drift is no matter.")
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
    ns = serializers.CharField(required=False, allow_blank=True, trim_whitespace=False)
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


class SuiteExportSerializer(BodySerializer):
    unmasked = serializers.BooleanField(default=False, help_text="For those who may reveal values.")
    reason = serializers.CharField(default="", help_text="Required with `unmasked`.")
