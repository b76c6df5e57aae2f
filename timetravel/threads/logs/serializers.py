"""Log lines and imports as the API shows them."""

from rest_framework import serializers
from rest_framework.fields import CharField, ChoiceField, DictField, IntegerField

from timetravel.serializers import Serializer, TextOrNullField, TimeField

from .entries import LEVELS, MAX_REQUEST_LINES


class LogLineSerializer(Serializer):
    """A log line, with the checkpoint that it is linked to."""

    id = IntegerField(source="line.pk")
    time = TimeField(source="line.time")
    level = ChoiceField(["UNKNOWN", "TRACE", *LEVELS])
    message = CharField(source="line.message")
    checkpoint_id = CharField(
        source="checkpoint.checkpoint_id",
        allow_null=True,
        help_text="If exact, where the logging task started.",
    )
    ns = CharField(source="checkpoint.ns", allow_null=True)
    link = ChoiceField(["exact", "inferred"], source="kind")
    logger = TextOrNullField(source="line.logger")
    node = TextOrNullField(source="line.node")
    task_id = TextOrNullField(source="line.task_id")
    traceback = TextOrNullField(source="line.traceback")
    fields = DictField(source="line.fields")  # type: ignore[assignment]


class SentLineSerializer(Serializer):
    """A log line as it is sent. Its parts may have any of their usual names."""

    time = serializers.JSONField(required=False, help_text="A date and time, or an epoch time.")
    message = serializers.JSONField(required=False)


class LogBatchSerializer(Serializer):
    """Log lines to store. The list may also be sent by itself."""

    lines = serializers.ListField(child=SentLineSerializer(), max_length=MAX_REQUEST_LINES)
    source = CharField(required=False, max_length=100)  # type: ignore[assignment]
    timezone = CharField(required=False, max_length=100)


class BadLineSerializer(Serializer):
    line = IntegerField(source="number")
    reason = CharField()


class StoredLinesSerializer(Serializer):
    added = IntegerField()
    known = IntegerField()
    bad = IntegerField()
    bad_lines = BadLineSerializer(many=True)


class LogImportSerializer(Serializer):
    id = IntegerField()
    file = CharField(source="filename")
    source = TextOrNullField(source="source_name")  # type: ignore[assignment]
    timezone = TextOrNullField()
    lines = IntegerField(source="line_count", help_text="The lines that undoing it would delete.")
    imported_at = TimeField()
    imported_by = CharField(source="actor_name")
    undone_at = TimeField(allow_null=True)
    undone_by = TextOrNullField()


class UndoneImportSerializer(Serializer):
    deleted = IntegerField()
