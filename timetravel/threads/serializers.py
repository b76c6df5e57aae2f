"""Threads as the API shows them, and what the API's requests hold.

A new column of the list is a line in `ThreadSerializer`, and a cell in `threads/list.html`.
"""

import datetime as dt
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.fields import BooleanField, CharField, ChoiceField, DictField, IntegerField

from timetravel.accounts.masking import masked_text, masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.decoder import decode
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key, WriteRow
from timetravel.formats.tasks import Task
from timetravel.formats.values import plain
from timetravel.models import Note, Thread
from timetravel.serializers import BodySerializer, Serializer, TextOrNullField, TimeField
from timetravel.threads.logs.entries import LEVELS, MAX_REQUEST_LINES

from . import blame
from .conversation import CallResult, Usage, blocks_of
from .reports import masked_state
from .search import Hit
from .states import ABSENT


@extend_schema_field(OpenApiTypes.OBJECT)
class _ObjectField(serializers.JSONField):
    """A JSON object with any keys."""


@extend_schema_field({"type": "array", "items": {"type": "string"}})
class _StringsField(serializers.JSONField):
    """A list of names, as it is stored."""


@extend_schema_field({"nullable": True})
class _ValueField(serializers.JSONField):
    """Any decoded value, as plain JSON."""

    def to_representation(self, value: Any) -> Any:
        return plain(value)


@extend_schema_field(OpenApiTypes.DATETIME)
class _IsoTimeField(serializers.ReadOnlyField):
    """A time as text that ends in +00:00, which `json.dumps` can print."""

    def to_representation(self, value: dt.datetime) -> str:
        return value.isoformat()


class PlaceSerializer(Serializer):
    """A checkpoint of a thread."""

    checkpoint_id = CharField(allow_null=True)
    ns = CharField()


class _AtStepSerializer(Serializer):
    """The checkpoint of whatever has a `key`, which may be None."""

    checkpoint_id = CharField(source="key.checkpoint_id", allow_null=True)
    ns = CharField(source="key.ns", read_only=True, default="")


class HitSerializer(_AtStepSerializer):
    excerpt = serializers.SerializerMethodField()

    def get_fields(self) -> dict[str, Any]:
        return {**super().get_fields(), "in": CharField(source="place")}

    def get_excerpt(self, hit: Hit) -> str:
        return "".join(hit.excerpt)


class ComplaintSerializer(Serializer):
    reference = CharField()
    resolved = BooleanField()


class ThreadSerializer(Serializer):
    id = IntegerField()
    thread_id = CharField()
    source = CharField(source="source.name")  # type: ignore[assignment]
    status = ChoiceField(Thread.STATUSES)
    head = TextOrNullField(source="head_id")
    next = _StringsField()
    stalled = BooleanField()
    deleted = BooleanField()
    metadata = serializers.SerializerMethodField()
    complaint = ComplaintSerializer(source="complaint_or_none", allow_null=True)
    checkpoints = IntegerField(source="checkpoint_count")
    updated_at = TimeField()
    match = HitSerializer(required=False, help_text="In a search: where the thread matched.")

    @classmethod
    def columns(cls) -> set[str]:
        """What a list must load: the columns that are shown, and those that properties read."""
        shown = {field.source or name for name, field in cls._declared_fields.items()}
        stored = {column.name for column in Thread._meta.concrete_fields}
        complaint = {f"complaint__{name}" for name in ComplaintSerializer._declared_fields}
        return shown & stored | complaint | {"source", "standing", "keys", "deleted_at"}

    @cached_property
    def _masks(self) -> dict[int, Masks]:
        return {}

    @cached_property
    def _getters(self) -> list[tuple[str, Callable[[Thread], Any], Callable[[Any], Any]]]:
        return [
            (name, attrgetter(field.source or name), field.to_representation)
            if field.source != "*"
            else (name, lambda thread: thread, field.to_representation)
            for name, field in self.fields.items()
            if name != "match"
        ]

    def to_representation(self, thread: Thread) -> dict[str, Any]:
        """As DRF's own, but with plain attribute access, in half the time for a long list."""
        shown = {
            name: None if (value := get(thread)) is None else show(value)
            for name, get, show in self._getters
        }
        if hit := getattr(thread, "match", None):
            shown["match"] = self.fields["match"].to_representation(hit)
        return shown

    @extend_schema_field(OpenApiTypes.OBJECT)
    def get_metadata(self, thread: Thread) -> Any:
        if thread.source_id not in self._masks:
            self._masks[thread.source_id] = masks_for(thread.source)
        return self._masks[thread.source_id].value(thread.keys)


class CheckpointSerializer(Serializer):
    id = CharField(source="checkpoint_id")
    ns = CharField()
    parent_id = TextOrNullField()
    step = IntegerField(allow_null=True)
    source = TextOrNullField(source="origin")  # type: ignore[assignment]
    time = _IsoTimeField(allow_null=True)
    nodes = _StringsField(source="summary.nodes", read_only=True, default=list)
    next = _StringsField(source="summary.next", read_only=True, default=list)
    changed = _StringsField(source="summary.changed", read_only=True, default=list)
    deleted = BooleanField(source="gone")
    flaw = CharField(source="summary.flaw", allow_null=True)


class TaskWriteSerializer(Serializer):
    channel = CharField()
    value = serializers.SerializerMethodField("masked_value")

    @extend_schema_field(_ValueField)
    def masked_value(self, write: WriteRow) -> Any:
        return plain(self.context["masks"].value(decode(write.value), (write.channel,)))


class TaskSerializer(Serializer):
    id = CharField(allow_null=True)
    name = CharField(allow_null=True)
    kind = CharField(source="kind.value")
    finished = BooleanField()
    error = serializers.SerializerMethodField()
    writes = TaskWriteSerializer(many=True)

    def get_error(self, task: Task) -> str | None:
        return self.context["masks"].value(task.error)  # type: ignore[no-any-return]


class StateSerializer(_AtStepSerializer):
    """The state at a checkpoint, and the tasks that start from it."""

    values = _ObjectField()
    types = _ObjectField(help_text="By JSON Pointer, each value with no JSON form of its own.")
    notes = _ObjectField(required=False, help_text="About fields that were reconstructed.")
    unreadable = CharField(required=False, help_text="Why the checkpoint cannot be read.")
    next = _StringsField()
    metadata = _ObjectField()
    tasks = TaskSerializer(many=True)

    @classmethod
    def at(cls, history: ArchivedHistory, key: Key, masks: Masks) -> "StateSerializer":
        outline = history.outline(key)
        state = masked_state(history.state(key), masks) | {
            "key": key,
            "next": history.next_nodes(key),
            "metadata": plain(masks.value(outline.metadata if outline else {})),
            "tasks": history.tasks(key),
        }
        return cls(state, context={"masks": masks})


class DiffSerializer(Serializer):
    changed_fields = _StringsField()
    changes = serializers.ListField(child=_ObjectField())


class NoteSerializer(Serializer):
    id = IntegerField()
    text = serializers.SerializerMethodField()
    author = CharField(source="actor_name")
    checkpoint_id = TextOrNullField()
    ns = CharField()
    time = TimeField(source="created_at")

    def get_text(self, note: Note) -> str:
        return masked_text(note.text, note.thread.source)


class FindingSerializer(_AtStepSerializer):
    kind = CharField()
    title = CharField()
    detail = CharField()
    serious = BooleanField()
    others = IntegerField()
    error = CharField(allow_null=True)


class FindingListSerializer(Serializer):
    results = FindingSerializer(many=True)
    next = CharField(allow_null=True)


class PlaceListSerializer(Serializer):
    results = PlaceSerializer(many=True)
    next = CharField(allow_null=True)


# The conversation.


class UsageSerializer(Serializer):
    """Tokens. It is null where no message states its usage."""

    input = IntegerField()
    output = IntegerField()
    replies = IntegerField()
    complete = BooleanField()
    total = IntegerField()

    def get_attribute(self, instance: Any) -> Usage | None:
        usage: Usage | None = super().get_attribute(instance)
        return usage if usage and usage.replies else None


class ConversationUsageSerializer(Serializer):
    step = UsageSerializer(source="step_usage", allow_null=True)
    thread = UsageSerializer(source="thread_usage", allow_null=True)


class BlockSerializer(Serializer):
    kind = ChoiceField(["text", "reasoning", "image", "file", "data"])
    text = CharField()
    url = CharField()
    data = _ValueField()  # type: ignore[assignment]


class ToolResultSerializer(Serializer):
    reference = CharField()
    mark = TextOrNullField()
    failed = BooleanField(source="reply.failed")
    blocks = serializers.SerializerMethodField()

    @extend_schema_field(BlockSerializer(many=True))
    def get_blocks(self, result: CallResult) -> Any:
        return BlockSerializer(blocks_of(result.reply.content), many=True).data


class TurnToolCallSerializer(Serializer):
    id = CharField(source="request.id")
    name = CharField(source="request.name")
    arguments = _ValueField(source="request.arguments")
    status = ChoiceField(["answered", "failed", "unanswered", "invalid"])
    result = ToolResultSerializer(allow_null=True)


class TurnSerializer(Serializer):
    index = IntegerField()
    reference = CharField()
    role = CharField()
    name = TextOrNullField()
    mark = TextOrNullField(help_text="`new` or `edited`, if this step did that.")
    usage = UsageSerializer(allow_null=True)
    blocks = BlockSerializer(many=True)
    tool_calls = TurnToolCallSerializer(source="calls", many=True)
    unmatched_results = ToolResultSerializer(source="strays", many=True)


class ConversationSerializer(Serializer):
    checkpoint_id = CharField(source="chat.key.checkpoint_id")
    ns = CharField(source="chat.key.ns")
    field = TextOrNullField(source="chat.name")
    fields = _StringsField(source="chat.fields")  # type: ignore[assignment]
    messages = IntegerField(source="chat.count")
    removed = IntegerField(source="chat.removed")
    usage = ConversationUsageSerializer(source="chat")
    note = TextOrNullField(source="chat.note")
    unreadable = CharField(source="chat.problem.reason", allow_null=True)
    results = TurnSerializer(many=True)
    next = CharField(allow_null=True)


# Blame.


class AuthorSerializer(Serializer):
    kind = ChoiceField(blame.KINDS)
    names = _StringsField()
    reason = serializers.SerializerMethodField()
    review = IntegerField(allow_null=True)
    doubt = TextOrNullField()
    trail = PlaceSerializer(allow_null=True)

    def get_reason(self, author: blame.Author) -> str | None:
        return self.context["masks"].text(author.reason) or None


class FieldVersionSerializer(Serializer):
    """One value of a field or a message, and who set it."""

    checkpoint_id = CharField(source="step.checkpoint_id", allow_null=True)
    ns = CharField(source="step.ns", read_only=True, default="")
    field = CharField(source="name")
    step = IntegerField(source="step.step", allow_null=True)
    time = TimeField(source="step.time", allow_null=True)
    by = AuthorSerializer(source="author")
    removed = serializers.SerializerMethodField()
    value = serializers.SerializerMethodField("masked_value")

    def get_removed(self, version: blame.Version | blame.LastSet) -> bool:
        return version.value is ABSENT

    @extend_schema_field(_ValueField)
    def masked_value(self, version: blame.Version | blame.LastSet) -> Any:
        if version.value is ABSENT:
            return None
        return plain(self.context["masks"].value(version.value, (version.name,)))


class BlameSerializer(Serializer):
    results = FieldVersionSerializer(many=True)
    next = CharField(allow_null=True)
    note = TextOrNullField()


# The diagram.


class DiagramNodeSerializer(Serializer):
    name = CharField()
    visits = IntegerField()
    failures = IntegerField()
    current = BooleanField()
    next = BooleanField()
    failed = BooleanField()
    asked = BooleanField()
    step = PlaceSerializer(allow_null=True)
    inside = PlaceSerializer(allow_null=True)


class DiagramEdgeSerializer(Serializer):
    source = CharField()  # type: ignore[assignment]
    target = CharField()
    declared = BooleanField()
    conditional = BooleanField()
    guessed = BooleanField()
    taken = IntegerField()
    next = BooleanField()


class DiagramSerializer(_AtStepSerializer):
    graph = TextOrNullField()
    gaps = BooleanField()
    nodes = DiagramNodeSerializer(many=True)
    edges = DiagramEdgeSerializer(many=True)


# Query strings and bodies.


def _exact(**options: Any) -> CharField:
    """An optional ID, in which spaces count."""
    return CharField(required=False, trim_whitespace=False, **options)


class StepQuerySerializer(Serializer):
    checkpoint_id = _exact(help_text="By default, the head.")
    ns = _exact(allow_blank=True)


class DiffQuerySerializer(StepQuerySerializer):
    base_id = _exact(help_text="What to compare with. By default, the parent.")
    base_ns = _exact(allow_blank=True)
    experiment = IntegerField(
        required=False,
        min_value=0,
        max_value=2**62,
        help_text="Take the checkpoint from this experiment. The base is then the thread's head.",
    )


class ConversationQuerySerializer(StepQuerySerializer):
    field = _exact(help_text="Which list of messages, if there are several.")
    before = IntegerField(required=False, min_value=0, help_text="Follow `next`.")
    limit = IntegerField(default=100, min_value=1, max_value=1000)


class BlameQuerySerializer(StepQuerySerializer):
    field = _exact(help_text="Without it, the reply says who last set each field.")
    message = _exact(help_text="A message's `reference`, within `field`.")
    older = _exact(help_text="Follow `next` rather than set this.")
    limit = IntegerField(default=blame.PAGE, min_value=1, max_value=100)


class FindQuerySerializer(Serializer):
    q = CharField(required=False, help_text="Where this text first appears.")
    before = CharField(required=False, help_text="Each time this node was about to run.")
    error = BooleanField(default=False, help_text="The first error.")


class RevealBodySerializer(BodySerializer, StepQuerySerializer):
    reason = CharField(help_text="For the audit trail.")


class GraphChoiceBodySerializer(BodySerializer):
    graph = CharField()


class NoteBodySerializer(BodySerializer, StepQuerySerializer):
    text = CharField()


class ComplaintBodySerializer(BodySerializer):
    reference = CharField(required=False, allow_blank=True)
    resolved = BooleanField(required=False)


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
