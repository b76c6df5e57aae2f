"""Runs, graphs, the feed and hand-overs as the API shows and takes them."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel import conf
from timetravel import serializers as shared
from timetravel.accounts.masking import masked
from timetravel.models import FeedEntry, Graph, Review, Run
from timetravel.runner.protocol.jobs import dump_job

from .graphs.reloads import CodeStatus
from .graphs.setup import DEFAULT, GraphSetup
from .handover import REPORTED, HandoverOffer, PendingWork


class RunSerializer(shared.ModelSerializer[Run]):
    error = shared.MaskedTextField(allow_null=True)
    traceback = shared.MaskedTextField(allow_null=True)
    result = serializers.SerializerMethodField()
    overdue = serializers.BooleanField()

    class Meta:
        model = Run
        fields = (
            *("id", "kind", "status", "graph", "thread", "review", "overdue"),
            *("created_at", "started_at", "finished_at", "error", "traceback", "result"),
        )

    def get_result(self, run: Run) -> dict[str, Any]:
        result: dict[str, Any] = masked(run.result, run.thread.source)
        if edited := run.result.get("rehearsal", {}).get("edited"):
            # Masked apart, so that rules for a field's own path apply.
            rehearsal = result["rehearsal"] | {"edited": masked(edited, run.thread.source)}
            return result | {"rehearsal": rehearsal}
        return result


class SettleSerializer(shared.BodySerializer):
    took_effect = serializers.BooleanField(help_text="False lets the review be answered again.")
    reason = serializers.CharField(max_length=5000)


class _Text(serializers.CharField):
    """Any text, as a thread's ID or an error may be."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_blank=True, trim_whitespace=False, **options)
        self.validators = []


class FeedQuerySerializer(shared.BodySerializer):
    source = serializers.CharField(required=False)  # type: ignore[assignment]
    after = serializers.IntegerField(default=0, min_value=0, help_text="The last reply's cursor.")
    limit = serializers.IntegerField(default=100, min_value=1, max_value=1000)
    waiting = serializers.BooleanField(default=False, help_text="Only decisions not yet taken.")


class PendingQuerySerializer(shared.BodySerializer):
    source = serializers.CharField()  # type: ignore[assignment]
    thread_id = _Text()


class TakeSerializer(shared.BodySerializer):
    claim = serializers.RegexField(r"\A[0-9a-f]{32}\Z", help_text="Random, and new for each try.")


class RefusalSerializer(shared.BodySerializer):
    error = _Text()
    field = _Text(default="")


class WrittenSerializer(shared.BodySerializer):
    ns = _Text()
    checkpoint_id = _Text()
    writes = serializers.ListField(
        child=serializers.ListField(child=_Text(), min_length=2, max_length=2),
        help_text="Pairs of a task's ID and a channel.",
    )


class RunReportSerializer(TakeSerializer):
    status = serializers.ChoiceField(REPORTED, required=False, help_text="Absent while it runs.")
    error = _Text(required=False)
    traceback = _Text(required=False)
    field = _Text(required=False)
    warnings = serializers.ListField(child=_Text(), required=False)
    written = serializers.ListField(child=WrittenSerializer(), required=False)
    ran_twice = serializers.BooleanField(required=False, help_text="Another party ran the step.")


class FeedEventSerializer(shared.Serializer):
    id = serializers.CharField()
    type = serializers.ChoiceField(FeedEntry.Kind.values)
    timestamp = shared.TimeField()
    data: Any = serializers.DictField()
    cursor = serializers.IntegerField()


class FeedSerializer(shared.Serializer):
    results = FeedEventSerializer(many=True)
    next = serializers.CharField(allow_null=True)
    cursor = serializers.IntegerField()
    expired = serializers.BooleanField()


class PendingReviewSerializer(shared.ModelSerializer[Review]):
    node = serializers.CharField()

    class Meta:
        model = Review
        fields = ("id", "status", "kind", "node", "asked_at")


class RunStatusSerializer(shared.ModelSerializer[Run]):
    class Meta:
        model = Run
        fields = ("id", "status")


class PendingSerializer(shared.Serializer):
    pending = serializers.SerializerMethodField()
    reviews = PendingReviewSerializer(many=True)
    runs = RunStatusSerializer(many=True)

    def get_pending(self, found: PendingWork) -> bool:
        return bool(found.reviews or found.runs)


class OfferSerializer(shared.Serializer):
    state = serializers.ChoiceField(["ready", "yours", "later", "gone", "refused"])
    detail = serializers.CharField()
    job = serializers.SerializerMethodField()
    report_within = serializers.SerializerMethodField()

    def get_job(self, offer: HandoverOffer) -> dict[str, Any] | None:
        return dump_job(offer.job) if offer.job else None

    def get_report_within(self, offer: HandoverOffer) -> float:
        return conf.current().delivery.hand_over_timeout


class HeardSerializer(shared.ModelSerializer[Run]):
    stop = serializers.SerializerMethodField()

    class Meta:
        model = Run
        fields = ("status", "stop")

    def get_stop(self, run: Run) -> bool:
        return run.cancel_requested or run.status not in Run.LOCKING


class InterpreterSerializer(shared.Serializer):
    path = serializers.CharField()
    python = serializers.CharField(help_text="Its version.")
    packages = serializers.DictField(child=serializers.CharField())
    self_checked = serializers.BooleanField(help_text="Its versions are not among the tested ones.")
    refusals = serializers.DictField(
        child=serializers.CharField(), help_text='Why "live" runs or "experiments" are not safe.'
    )


class GraphSerializer(shared.ModelSerializer[Graph]):
    state = serializers.CharField()
    error = shared.TextOrNullField()
    levels = serializers.DictField(source="info.levels", default=dict)
    code = serializers.DictField(source="info.code", allow_null=True)
    stale = serializers.BooleanField(source="loaded.stale")
    changed_files = shared.StringListField(source="loaded.changed")
    reloading = serializers.BooleanField(source="loaded.reloading")
    reload_error = shared.TextOrNullField(source="loaded.reload_error")
    interpreters = InterpreterSerializer(many=True)

    class Meta:
        model = Graph
        fields = (
            *("name", "state", "error", "levels", "code"),
            *("stale", "changed_files", "reloading", "reload_error", "interpreters"),
        )

    def to_representation(self, graph: Any) -> dict[str, Any]:
        graph.loaded = CodeStatus([graph])
        return super().to_representation(graph)


def _answers(choices: list[str], help_text: str) -> serializers.DictField:
    child = serializers.ChoiceField(choices, allow_null=True)
    return serializers.DictField(child=child, default=dict, help_text=help_text)


class SetupAnswersSerializer(shared.BodySerializer):
    nodes = _answers(["safe", "guarded"], "By path. Null takes an answer back.")
    context: Any = _answers(
        [DEFAULT], 'By field: "default" says that its default is right. Null takes that back.'
    )


class _AnsweredSerializer(shared.Serializer):
    answer = serializers.CharField(allow_null=True)
    answered_by = serializers.CharField(source="said.actor_name", allow_null=True)
    answered_at = shared.TimeField(source="said.answered_at", allow_null=True)

    def to_representation(self, subject: Any) -> dict[str, Any]:
        """An answer that was taken back shows as none."""
        shown = super().to_representation(subject)
        return shown if subject.answer else shown | dict.fromkeys(_AnsweredSerializer().fields)


class NodeSetupSerializer(_AnsweredSerializer):
    path = serializers.CharField()
    standing = serializers.ChoiceField(["safe", "guarded", "builtin", "unclassified"])


class FieldSetupSerializer(_AnsweredSerializer):
    name = serializers.CharField()
    required: Any = serializers.BooleanField()
    default_accepted = serializers.BooleanField(source="accepted")


class GraphSetupSerializer(shared.Serializer):
    graph = serializers.CharField(source="graph.name")
    has_hook = serializers.BooleanField()
    nodes = serializers.SerializerMethodField()
    context: Any = serializers.SerializerMethodField()

    @extend_schema_field(NodeSetupSerializer(many=True))
    def get_nodes(self, setup: GraphSetup) -> Any:
        return NodeSetupSerializer(setup.nodes.values(), many=True).data

    @extend_schema_field(FieldSetupSerializer(many=True))
    def get_context(self, setup: GraphSetup) -> Any:
        return FieldSetupSerializer(setup.fields.values(), many=True).data


class ReloadingSerializer(shared.Serializer):
    reloading = serializers.BooleanField()
