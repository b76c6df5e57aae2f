"""Sources as the API shows them, and the body and the reply of a push."""

from collections.abc import Callable
from functools import partial
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel.archive.queries import source_counts
from timetravel.errors import Invalid
from timetravel.formats import wire
from timetravel.formats.spans import MAX_VALUE_BYTES
from timetravel.models import Source
from timetravel.serializers import BodySerializer, ModelSerializer, Serializer

from .push import Received


class SourceSerializer(ModelSerializer[Source]):
    threads = serializers.IntegerField(source="counts.threads")
    checkpoints = serializers.IntegerField(source="counts.checkpoints")
    unreadable = serializers.IntegerField(source="counts.unreadable")
    deleted = serializers.IntegerField(source="counts.deleted")
    reviews = serializers.IntegerField(source="counts.reviews")
    failing = serializers.BooleanField(source="error", read_only=True)
    lossless = serializers.BooleanField(
        source="capabilities.lossless", help_text="False for JSON from a server's API."
    )

    class Meta:
        model = Source
        fields = (
            *("id", "name", "kind", "paused", "hand_over", "synced_at", "failing", "lossless"),
            *("threads", "checkpoints", "unreadable", "deleted", "reviews"),
        )

    def to_representation(self, source: Any) -> dict[str, Any]:
        source.counts = source_counts(source)
        return super().to_representation(source)


class AttachSerializer(BodySerializer):
    address = serializers.CharField(help_text="A SQLite path, or a database's or server's URL.")
    name = serializers.CharField(default="", allow_blank=True)
    schema = serializers.CharField(default="", allow_blank=True)
    server = serializers.CharField(
        default="",
        allow_blank=True,
        help_text="The Agent Server or Aegra that writes to the store.",
    )
    headers = serializers.DictField(
        child=serializers.CharField(),
        default=dict,
        help_text="For an Agent Server: each header's value. An API key is `x-api-key`.",
    )


def _text(name: str) -> serializers.CharField:
    return serializers.CharField(max_length=wire.TEXT_LIMITS[name], allow_blank=True)


class StoredValueSerializer(Serializer):
    codec = _text("codec")
    data: Any = serializers.CharField(
        help_text=f"What `serde.dumps_typed` returns, in base64. Up to {MAX_VALUE_BYTES >> 20} MiB."
    )


class _RowSerializer(Serializer):
    thread_id = _text("thread_id")
    ns = _text("ns")
    checkpoint_id = _text("checkpoint_id")


class PushedCheckpointSerializer(_RowSerializer):
    parent_id = serializers.CharField(allow_null=True)
    body = StoredValueSerializer()
    metadata = StoredValueSerializer()
    values = serializers.DictField(child=StoredValueSerializer())


class PushedWriteSerializer(_RowSerializer):
    task_id = _text("task_id")
    task_path = _text("task_path")
    channel = _text("channel")
    idx = serializers.IntegerField()
    value = StoredValueSerializer()
    if_held = serializers.ChoiceField(wire.IF_HELD)


class _RowsField(serializers.ListField):
    """A list whose items `formats.wire` reads, as it does for the client and for bundles.

    `child` only describes them: DRF's own fields are slow, and refuse text that an ID may hold.
    """

    def __init__(self, load: Callable[[Any], Any], **options: Any) -> None:
        super().__init__(default=list, **options)
        self._load = load

    def to_internal_value(self, items: Any) -> list[Any]:
        name, limit = str(self.field_name), self.max_length or 0
        if not isinstance(items, list) or len(items) > limit:
            raise Invalid(f"{name} must be a list of at most {limit:,} items.", field=name)
        loaded: list[Any] = []
        try:
            for item in items:
                loaded.append(self._load(item))
        except Invalid as error:
            raise Invalid(f"{name}[{len(loaded)}]: {error}", field=name) from None
        return loaded


class SaverReportSerializer(BodySerializer):
    calls = serializers.FloatField(min_value=0)
    p50_ms = serializers.FloatField(min_value=0)
    p99_ms = serializers.FloatField(min_value=0)
    unsent = serializers.FloatField(min_value=0)

    def to_internal_value(self, data: Any) -> Any:
        """The numbers as they were sent, so that a count stays whole."""
        shaped = isinstance(data, dict) and data.keys() == self.fields.keys()
        if not shaped or not all(type(n) in (int, float) and 0 <= n < 2**63 for n in data.values()):
            raise Invalid(f"report must have the numbers {', '.join(self.fields)}.", field="report")
        return data


_thread_ids = partial(_RowsField, partial(wire.text, name="thread_id"), max_length=wire.MAX_THREADS)


class PushSerializer(BodySerializer):
    source: Any = serializers.CharField(trim_whitespace=False)
    checkpoints = _RowsField(
        wire.load_checkpoint, child=PushedCheckpointSerializer(), max_length=wire.MAX_ROWS
    )
    writes = _RowsField(wire.load_write, child=PushedWriteSerializer(), max_length=wire.MAX_ROWS)
    whole = _thread_ids(
        child=serializers.CharField(),
        help_text="Threads with no more rows to come, which get a status.",
    )
    deleted = _thread_ids(child=serializers.CharField())
    report = SaverReportSerializer(allow_null=True, default=None)

    def validate_source(self, name: str) -> str:
        if not isinstance(self.initial_data["source"], str):
            raise serializers.ValidationError("It must be text.")
        return name


class ArchivedWriteSerializer(Serializer):
    write = serializers.IntegerField()
    value = StoredValueSerializer()


class ReceivedSerializer(Serializer):
    checkpoints = serializers.IntegerField()
    writes = serializers.IntegerField()
    held = serializers.SerializerMethodField()

    @extend_schema_field(ArchivedWriteSerializer(many=True))
    def get_held(self, received: Received) -> list[dict[str, Any]]:
        return [{"write": at, "value": wire.dump_value(v)} for at, v in received.held.items()]
