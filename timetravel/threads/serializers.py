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

from timetravel import serializers as shared
from timetravel.accounts.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.chat import BLOCK_KINDS, blocks_of
from timetravel.formats.decoder import decode
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key, WriteRow
from timetravel.formats.tasks import Task
from timetravel.formats.values import plain
from timetravel.models import Thread

from . import blame
from .conversation import CallResult, Usage
from .logs.entries import LEVELS, MAX_REQUEST_LINES
from .reports import masked_state
from .search import Hit
from .states import ABSENT
from .story import Gist


@extend_schema_field(OpenApiTypes.OBJECT)
class _ObjectField(serializers.JSONField):
    """A JSON object with any keys."""


@extend_schema_field({"type": "array", "items": {"type": "string"}})
class _StringsField(serializers.JSONField):
    """A list of names, as it is stored."""


@extend_schema_field(OpenApiTypes.DATETIME)
class _IsoTimeField(serializers.ReadOnlyField):
    """A time as text that ends in +00:00, which `json.dumps` can print."""

    def to_representation(self, value: dt.datetime) -> str:
        return value.isoformat()


class PlaceSerializer(shared.Serializer):
    """A checkpoint of a thread."""

    checkpoint_id = CharField(allow_null=True)
    ns = CharField()


class _AtStepSerializer(shared.Serializer):
    """The checkpoint of whatever has a `key`, which may be None."""

    checkpoint_id = CharField(source="key.checkpoint_id", allow_null=True)
    ns = CharField(source="key.ns", read_only=True, default="")


class HitSerializer(_AtStepSerializer):
    excerpt = serializers.SerializerMethodField()

    def get_fields(self) -> dict[str, Any]:
        return {**super().get_fields(), "in": CharField(source="place")}

    def get_excerpt(self, hit: Hit) -> str:
        return "".join(hit.excerpt)


class ComplaintSerializer(shared.Serializer):
    reference = CharField()
    resolved = BooleanField()


class ThreadSerializer(shared.Serializer):
    id = IntegerField()
    thread_id = CharField()
    source = CharField(source="source.name")  # type: ignore[assignment]
    status = ChoiceField(Thread.STATUSES)
    title = serializers.SerializerMethodField(
        help_text="What the person first asked or, with no conversation, the first values."
    )
    outcome = serializers.SerializerMethodField(help_text="How it ended, or what it waits for.")
    turns = IntegerField(help_text="The messages that a person sent, on every branch.")
    tool_errors = IntegerField(help_text="The tool calls that raised, or returned an error.")
    head = shared.TextOrNullField(source="head_id")
    next = _StringsField()
    stalled = BooleanField()
    deleted = BooleanField()
    lossless = BooleanField(
        source="source.capabilities.lossless", help_text="False for JSON from a server's API."
    )
    metadata = serializers.SerializerMethodField()
    complaint = ComplaintSerializer(source="complaint_or_none", allow_null=True)
    checkpoints = IntegerField(source="checkpoint_count")
    updated_at = shared.TimeField()
    match = HitSerializer(required=False, help_text="In a search: where the thread matched.")

    _last_gist: Gist | None = None

    @classmethod
    def columns(cls) -> set[str]:
        """What a list must load: the columns that are shown, and those that properties read."""
        shown = {field.source or name for name, field in cls._declared_fields.items()}
        stored = {column.name for column in Thread._meta.concrete_fields}
        complaint = {f"complaint__{name}" for name in ComplaintSerializer._declared_fields}
        return shown & stored | complaint | {"source", "standing", "keys", "deleted_at", "story"}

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

    def _gist(self, thread: Thread) -> Gist:
        if self._last_gist is None or self._last_gist.thread is not thread:
            self._last_gist = Gist(thread)
        return self._last_gist

    def get_title(self, thread: Thread) -> str:
        return self._gist(thread).title

    def get_outcome(self, thread: Thread) -> str:
        return self._gist(thread).outcome

    @extend_schema_field(OpenApiTypes.OBJECT)
    def get_metadata(self, thread: Thread) -> Any:
        if thread.source_id not in self._masks:
            self._masks[thread.source_id] = masks_for(thread.source)
        return self._masks[thread.source_id].value(thread.keys)


class CheckpointSerializer(shared.Serializer):
    id = CharField(source="checkpoint_id")
    ns = CharField()
    parent_id = shared.TextOrNullField()
    step = IntegerField(allow_null=True)
    source = shared.TextOrNullField(source="origin")  # type: ignore[assignment]
    time = _IsoTimeField(allow_null=True)
    nodes = _StringsField(source="summary.nodes", read_only=True, default=list)
    next = _StringsField(source="summary.next", read_only=True, default=list)
    changed = _StringsField(source="summary.changed", read_only=True, default=list)
    deleted = BooleanField(source="gone")
    flaw = CharField(source="summary.flaw", allow_null=True)


class TaskWriteSerializer(shared.Serializer):
    channel = CharField()
    value = serializers.SerializerMethodField("masked_value")

    @extend_schema_field(shared.ValueField)
    def masked_value(self, write: WriteRow) -> Any:
        return plain(self.context["masks"].value(decode(write.value), (write.channel,)))


class TaskSerializer(shared.Serializer):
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


class DiffSerializer(shared.Serializer):
    changed_fields = _StringsField()
    changes = serializers.ListField(child=_ObjectField())


class NoteSerializer(shared.Serializer):
    id = IntegerField()
    text = shared.MaskedTextField()
    author = CharField(source="actor_name")
    checkpoint_id = shared.TextOrNullField()
    ns = CharField()
    time = shared.TimeField(source="created_at")
    changed_at = shared.TimeField(allow_null=True, help_text="When it was corrected or withdrawn.")
    withdrawn_by = shared.TextOrNullField()


class FindingSerializer(_AtStepSerializer):
    kind = CharField()
    title = CharField()
    detail = CharField()
    serious = BooleanField()
    others = IntegerField()
    error = CharField(allow_null=True)


class FindingListSerializer(shared.OnePageSerializer):
    results = FindingSerializer(many=True)


class PlaceListSerializer(shared.OnePageSerializer):
    results = PlaceSerializer(many=True)


# The conversation.


class UsageSerializer(shared.Serializer):
    """Tokens. It is null where no message states its usage."""

    input = IntegerField()
    output = IntegerField()
    replies = IntegerField()
    complete = BooleanField()
    total = IntegerField()

    def get_attribute(self, instance: Any) -> Usage | None:
        usage: Usage | None = super().get_attribute(instance)
        return usage if usage and usage.replies else None


class ConversationUsageSerializer(shared.Serializer):
    step = UsageSerializer(source="step_usage", allow_null=True)
    thread = UsageSerializer(source="thread_usage", allow_null=True)


class BlockSerializer(shared.Serializer):
    kind = ChoiceField(BLOCK_KINDS)
    text = CharField()
    title = CharField(help_text="Of a document.")
    url = CharField()
    data = shared.ValueField()  # type: ignore[assignment]


class ToolResultSerializer(shared.Serializer):
    reference = CharField()
    mark = shared.TextOrNullField()
    failed = BooleanField(source="reply.failed")
    blocks = serializers.SerializerMethodField()

    @extend_schema_field(BlockSerializer(many=True))
    def get_blocks(self, result: CallResult) -> Any:
        return BlockSerializer(blocks_of(result.reply.content), many=True).data


class TurnToolCallSerializer(shared.Serializer):
    id = CharField(source="request.id")
    name = CharField(source="request.name")
    arguments = shared.ValueField(source="request.arguments")
    status = ChoiceField(["answered", "failed", "unanswered", "invalid"])
    result = ToolResultSerializer(allow_null=True)


class TurnSerializer(shared.Serializer):
    index = IntegerField()
    reference = CharField()
    role = CharField()
    name = shared.TextOrNullField()
    mark = shared.TextOrNullField(help_text="`new` or `edited`, if this step did that.")
    usage = UsageSerializer(allow_null=True)
    blocks = BlockSerializer(many=True)
    tool_calls = TurnToolCallSerializer(source="calls", many=True)
    unmatched_results = ToolResultSerializer(source="strays", many=True)


class ConversationSerializer(shared.Serializer):
    checkpoint_id = CharField(source="chat.key.checkpoint_id")
    ns = CharField(source="chat.key.ns")
    field = shared.TextOrNullField(source="chat.name")
    fields = _StringsField(source="chat.fields")  # type: ignore[assignment]
    messages = IntegerField(source="chat.count")
    removed = IntegerField(source="chat.removed")
    usage = ConversationUsageSerializer(source="chat")
    note = shared.TextOrNullField(source="chat.note")
    unreadable = CharField(source="chat.problem.reason", allow_null=True)
    results = TurnSerializer(many=True)
    next = CharField(allow_null=True)


# Blame.


class AuthorSerializer(shared.Serializer):
    kind = ChoiceField(blame.KINDS)
    names = _StringsField()
    reason = serializers.SerializerMethodField()
    review = IntegerField(allow_null=True)
    doubt = shared.TextOrNullField()
    trail = PlaceSerializer(allow_null=True)

    def get_reason(self, author: blame.Author) -> str | None:
        return self.context["masks"].text(author.reason) or None


class FieldVersionSerializer(shared.Serializer):
    """One value of a field or a message, and who set it."""

    checkpoint_id = CharField(source="step.checkpoint_id", allow_null=True)
    ns = CharField(source="step.ns", read_only=True, default="")
    field = CharField(source="name")
    step = IntegerField(source="step.step", allow_null=True)
    time = shared.TimeField(source="step.time", allow_null=True)
    by = AuthorSerializer(source="author")
    removed = serializers.SerializerMethodField()
    value = serializers.SerializerMethodField("masked_value")

    def get_removed(self, version: blame.Version | blame.LastSet) -> bool:
        return version.value is ABSENT

    @extend_schema_field(shared.ValueField)
    def masked_value(self, version: blame.Version | blame.LastSet) -> Any:
        if version.value is ABSENT:
            return None
        return plain(self.context["masks"].value(version.value, (version.name,)))


class BlameSerializer(shared.Serializer):
    results = FieldVersionSerializer(many=True)
    next = CharField(allow_null=True)
    note = shared.TextOrNullField()


# The diagram.


class DiagramNodeSerializer(shared.Serializer):
    name = CharField()
    visits = IntegerField()
    failures = IntegerField()
    current = BooleanField()
    next = BooleanField()
    failed = BooleanField()
    asked = BooleanField()
    step = PlaceSerializer(allow_null=True)
    inside = PlaceSerializer(allow_null=True)


class DiagramEdgeSerializer(shared.Serializer):
    source = CharField()  # type: ignore[assignment]
    target = CharField()
    declared = BooleanField()
    conditional = BooleanField()
    guessed = BooleanField()
    taken = IntegerField()
    next = BooleanField()


class DiagramSerializer(_AtStepSerializer):
    graph = shared.TextOrNullField()
    gaps = BooleanField()
    nodes = DiagramNodeSerializer(many=True)
    edges = DiagramEdgeSerializer(many=True)


# Query strings and bodies.


class StepQuerySerializer(shared.Serializer):
    checkpoint_id = shared.VerbatimField(help_text="By default, the head.")
    ns = shared.VerbatimField(allow_blank=True)


class DiffQuerySerializer(StepQuerySerializer):
    base_id = shared.VerbatimField(help_text="What to compare with. By default, the parent.")
    base_ns = shared.VerbatimField(allow_blank=True)
    experiment = IntegerField(
        required=False,
        min_value=0,
        max_value=2**62,
        help_text="Take the checkpoint from this experiment. The base is then the thread's head.",
    )


class ConversationQuerySerializer(StepQuerySerializer):
    field = shared.VerbatimField(help_text="Which list of messages, if there are several.")
    before = IntegerField(required=False, min_value=0, help_text="Follow `next`.")
    limit = IntegerField(default=100, min_value=1, max_value=1000)


class BlameQuerySerializer(StepQuerySerializer):
    field = shared.VerbatimField(help_text="Without it, the reply says who last set each field.")
    message = shared.VerbatimField(help_text="A message's `reference`, within `field`.")
    older = shared.VerbatimField(help_text="Follow `next` rather than set this.")
    limit = IntegerField(default=blame.PAGE, min_value=1, max_value=100)


class FindQuerySerializer(shared.Serializer):
    q = CharField(required=False, help_text="Where this text first appears.")
    before = CharField(required=False, help_text="Each time this node was about to run.")
    error = BooleanField(default=False, help_text="The first error.")


class RevealBodySerializer(shared.BodySerializer, StepQuerySerializer):
    reason = CharField(help_text="For the audit trail.")


class GraphChoiceBodySerializer(shared.BodySerializer):
    graph = CharField()


class NoteBodySerializer(shared.BodySerializer, StepQuerySerializer):
    text = CharField()


class NoteTextBodySerializer(shared.BodySerializer):
    text = CharField()


class ComplaintBodySerializer(shared.BodySerializer):
    reference = CharField(required=False, allow_blank=True)
    resolved = BooleanField(required=False)


class LogLineSerializer(shared.Serializer):
    """A log line, with the checkpoint that it is linked to."""

    id = IntegerField(source="line.pk")
    time = shared.TimeField(source="line.time")
    level = ChoiceField(["UNKNOWN", "TRACE", *LEVELS])
    message = CharField(source="line.message")
    checkpoint_id = CharField(
        source="checkpoint.checkpoint_id",
        allow_null=True,
        help_text="If exact, where the logging task started.",
    )
    ns = CharField(source="checkpoint.ns", allow_null=True)
    link = ChoiceField(["exact", "inferred"], source="kind")
    logger = shared.TextOrNullField(source="line.logger")
    node = shared.TextOrNullField(source="line.node")
    task_id = shared.TextOrNullField(source="line.task_id")
    traceback = shared.TextOrNullField(source="line.traceback")
    fields = DictField(source="line.fields")  # type: ignore[assignment]


class SentLineSerializer(shared.Serializer):
    """A log line as it is sent. Its parts may have any of their usual names."""

    time = serializers.JSONField(required=False, help_text="A date and time, or an epoch time.")
    message = serializers.JSONField(required=False)


class LogBatchSerializer(shared.Serializer):
    """Log lines to store. The list may also be sent by itself."""

    lines = serializers.ListField(child=SentLineSerializer(), max_length=MAX_REQUEST_LINES)
    source = CharField(required=False, max_length=100)  # type: ignore[assignment]
    timezone = CharField(required=False, max_length=100)


class BadLineSerializer(shared.Serializer):
    line = IntegerField(source="number")
    reason = CharField()


class StoredLinesSerializer(shared.Serializer):
    added = IntegerField()
    known = IntegerField()
    bad = IntegerField()
    bad_lines = BadLineSerializer(many=True)


class LogImportSerializer(shared.Serializer):
    id = IntegerField()
    file = CharField(source="filename")
    source = shared.TextOrNullField(source="source_name")  # type: ignore[assignment]
    timezone = shared.TextOrNullField()
    lines = IntegerField(source="line_count", help_text="The lines that undoing it would delete.")
    imported_at = shared.TimeField()
    imported_by = CharField(source="actor_name")
    undone_at = shared.TimeField(allow_null=True)
    undone_by = shared.TextOrNullField()


class UndoneImportSerializer(shared.Serializer):
    deleted = IntegerField()
