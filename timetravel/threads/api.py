"""The API's routes for threads and their log lines."""

import gzip
import io
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import IO, Any

from django.core.exceptions import RequestDataTooBig
from django.db.models import QuerySet
from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import PolymorphicProxySerializer, extend_schema
from rest_framework import exceptions
from rest_framework.mixins import ListModelMixin
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from timetravel.accounts.masking import masked, masks_for
from timetravel.accounts.permissions import Permission, require
from timetravel.api import MAX_BODY_BYTES, JsonBody, View, ViewSet, read_limited, replies
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, before_unseen, steps_of
from timetravel.audit.events import Actor
from timetravel.audit.visits import allow_reveal
from timetravel.errors import Invalid
from timetravel.experiments.queries import experiments_for
from timetravel.formats.diffs import diff_fields, differences
from timetravel.formats.masks import Revealed
from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, LogImport, LogLine, Note, Source, Thread
from timetravel.reviews.actions import choose_graph
from timetravel.serializers import ErrorSerializer

from . import search, serializers
from .actions import add_note, correct_note, mark_complaint, notes_for, withdraw_note
from .blame import Blame
from .conversation import conversation_at
from .diagram import diagram_at
from .filters import LogLineFilter, ThreadFilter
from .findings import findings_of
from .logs import otlp
from .logs.actions import imports_for, undo_import
from .logs.entries import MAX_REQUEST_LINES, LogEntry
from .logs.links import lines_of, link_lines
from .logs.readers import read_record
from .logs.storage import StoreResult, store_lines
from .logs.times import Clock
from .logs.zones import ZoneCheck

_OPTIONS = ("source", "timezone")
_REFUSALS = dict.fromkeys((400, 413, 503), ErrorSerializer)
_OTLP_BODIES = {otlp.PROTOBUF: OpenApiTypes.BINARY, otlp.JSON: OpenApiTypes.OBJECT}
_BATCH_OR_LINES = PolymorphicProxySerializer(
    "LogBatchOrLines",
    [serializers.LogBatchSerializer, serializers.SentLineSerializer(many=True)],
    resource_type_field_name=None,
    many=False,
)


class ThreadViewSet(ViewSet):
    queryset = Thread.objects.none()
    serializer_class = serializers.ThreadSerializer
    filterset_class = ThreadFilter
    ordering = ["-id"]

    @extend_schema(operation_id="threads_list")
    def list(self, request: Request) -> Response:
        """Threads, the most recently archived first. With `q`, `match` says where each matched."""
        filters = ThreadFilter(request.query_params, self.actor, self.ordering, lean=True)
        filters.require_valid()
        leading = None if "cursor" in request.query_params else filters.leading(self.page_size + 1)
        found = (filters.qs if leading is None else leading).select_related(None)
        found = found.select_related("complaint").only(*serializers.ThreadSerializer.columns())
        page = self.paginate_queryset(found) or []
        # One object for each source, and not one for each thread. It may have just been removed.
        sources = Source.objects.only("name", "kind", "origin", "server_url").in_bulk()
        threads = [thread for thread in page if thread.source_id in sources]
        hits = filters.search.hits(threads) if filters.search else {}
        for thread in threads:
            thread.match = hits.get(thread.pk)  # type: ignore[attr-defined]
            Thread.source.field.set_cached_value(thread, sources[thread.source_id])
        return self.get_paginated_response(serializers.ThreadSerializer(threads, many=True).data)

    @replies(serializers.ThreadSerializer)
    def retrieve(self, request: Request, id: int) -> object:
        """One thread, by timetravel's own key."""
        return self.thread(id)


class ThreadGraphView(View):
    needs = Permission.DECIDE

    @replies(serializers.ThreadSerializer, body=serializers.GraphChoiceBodySerializer)
    def post(self, request: Request, id: int) -> object:
        """Say which graph wrote a thread that fits several, or none."""
        thread = self.thread(id)
        choose_graph(actor=self.actor, thread=thread, name=self.body["graph"])
        return self.thread(id)


class CheckpointViewSet(ListModelMixin, ViewSet):
    """The checkpoints of every namespace, oldest first."""

    queryset = Checkpoint.objects.none()
    serializer_class = serializers.CheckpointSerializer
    ordering = ["checkpoint_id", "id"]

    def get_queryset(self) -> QuerySet[Checkpoint]:
        return self.thread(self.kwargs["id"]).checkpoint_set.defer("stored")


class NoteViewSet(ListModelMixin, ViewSet):
    """The notes on a thread and its steps, oldest first."""

    queryset = Note.objects.none()
    serializer_class = serializers.NoteSerializer
    ordering = ["id"]

    def get_queryset(self) -> QuerySet[Note]:
        return self.thread(self.kwargs["id"]).notes.all()

    @replies(serializers.NoteSerializer, 201, body=serializers.NoteBodySerializer)
    def create(self, request: Request, id: int) -> object:
        """Add a note to a step or, with no `checkpoint_id`, to the thread."""
        thread = self.thread(id)
        require(self.actor, Permission.ANNOTATE, thread.source)
        body = self.body
        step = Key(body.get("ns", ""), body["checkpoint_id"]) if "checkpoint_id" in body else None
        return add_note(actor=self.actor, thread=thread, text=body["text"], step=step)


class NoteView(View):
    needs = Permission.ANNOTATE

    @replies(serializers.NoteSerializer, body=serializers.NoteTextBodySerializer, errors=[409])
    def patch(self, request: Request, id: int) -> object:
        """Correct a note of your own."""
        note = notes_for(self.actor).get(pk=id)
        return correct_note(actor=self.actor, note=note, text=self.body["text"])

    @replies(None, 204, errors=[409])
    def delete(self, request: Request, id: int) -> None:
        """Withdraw a note of your own or, as an admin, any. It stays listed, without its text."""
        withdraw_note(actor=self.actor, note=notes_for(self.actor).get(pk=id))


class ComplaintView(View):
    needs = Permission.ANNOTATE

    @replies(serializers.ComplaintSerializer, body=serializers.ComplaintBodySerializer)
    def post(self, request: Request, id: int) -> object:
        """Set a thread's complaint reference, or mark it open or resolved."""
        return mark_complaint(actor=self.actor, thread=self.thread(id), **self.body)


class FindingsView(View):
    @replies(serializers.FindingListSerializer)
    def get(self, request: Request, id: int) -> object:
        """What looks wrong in a thread. `threads/?error=` lists the threads with the same error."""
        thread = self.thread(id)
        found = findings_of(ArchivedHistory(thread), steps_of(thread), Catalog(), self.actor)
        return {"results": found}


class FindStepsView(View):
    @replies(serializers.PlaceListSerializer, query=serializers.FindQuerySerializer)
    def get(self, request: Request, id: int) -> object:
        """Steps within one thread, oldest first. Give one of the three parameters."""
        thread, asked = self.thread(id), self.query
        if len([value for value in asked.values() if value]) != 1:
            raise Invalid("Give one of q, before and error.")
        if "q" in asked:
            hits = serializers.HitSerializer(search.Search(asked["q"]).within(thread), many=True)
            return Response({"results": hits.data, "next": None})
        if "before" in asked:
            keys = search.before_each(steps_of(thread), asked["before"])
        else:
            keys = [key] if (key := search.first_error(steps_of(thread))) else []
        return {"results": keys}


class _StepView(View):
    # The base of the routes about one checkpoint, which is the head unless the request names one.

    def locate(self, id: int) -> tuple[ArchivedHistory, Checkpoint]:
        """The thread's history, and the checkpoint that the query string names."""
        asked, history = self.query, ArchivedHistory(self.thread(id))
        return history, _find(history, asked)

    def next_page(self, selected: Checkpoint, **params: Any) -> str:
        """The next page's URL. It names the checkpoint, because the head may move meanwhile."""
        url = self.request.build_absolute_uri()
        for name, value in (selected.key._asdict() | params).items():
            url = replace_query_param(url, name, value)
        return url


class StateView(_StepView):
    @replies(serializers.StateSerializer, query=serializers.StepQuerySerializer)
    def get(self, request: Request, id: int) -> object:
        """The state at a checkpoint, with the tasks that start from it and their writes."""
        history, selected = self.locate(id)
        masks = masks_for(history.thread.source)
        return Response(serializers.StateSerializer.at(history, selected.key, masks).data)


class RevealView(View):
    needs = Permission.UNMASK

    @replies(serializers.StateSerializer, body=serializers.RevealBodySerializer)
    def post(self, request: Request, id: int) -> object:
        """As `state/`, without masks. The audit trail records each call."""
        thread, body = self.thread(id), self.body
        history = ArchivedHistory(thread)
        key = _find(history, body).key
        place = {"checkpoint_id": key.checkpoint_id, "ns": key.ns}
        allow_reveal(actor=self.actor, thread=thread, reason=body["reason"], via="api", **place)
        state = serializers.StateSerializer.at(history, key, Revealed())
        return Response(state.data, headers={"Cache-Control": "no-store"})


class DiffView(View):
    @replies(serializers.DiffSerializer, query=serializers.DiffQuerySerializer)
    def get(self, request: Request, id: int) -> object:
        """What differs between any two checkpoints of the thread, or one and an experiment's."""
        history = later = ArchivedHistory(self.thread(id))
        asked = self.query
        if "experiment" in asked:
            # Of one source, so that the same masks apply to both sides.
            source = history.thread.source.origin or history.thread.source
            allowed = experiments_for(self.actor).filter(thread__source__origin=source)
            later = ArchivedHistory(self.thread(allowed.get(pk=asked["experiment"]).thread_id))
        key = _find(later, asked).key
        base: Key | None
        if "base_id" in asked or later is not history:
            base = _find(history, asked, "base_id", "base_ns").key
        else:
            outline = history.outline(key)
            base = (outline and outline.parent) or before_unseen(history.thread, key)
        states = [history.state(base), later.state(key)] if base else [later.state(key)]
        for state in states:
            if state.problem:
                raise Invalid(f"A checkpoint cannot be compared: it is {state.problem.reason}.")
        compare = diff_fields if later is history else differences
        changes = compare(states[0].values if base else {}, states[-1].values)
        changes = masked(changes, history.thread.source)
        return {
            "changed_fields": [change.name for change in changes],
            "changes": [change.as_json() for change in changes],
        }


class ConversationView(_StepView):
    @replies(serializers.ConversationSerializer, query=serializers.ConversationQuerySerializer)
    def get(self, request: Request, id: int) -> object:
        """The latest messages at a checkpoint, in order. `next` leads to earlier ones."""
        asked, (history, selected) = self.query, self.locate(id)
        chat = conversation_at(history, selected, asked.get("field", ""))
        if asked.get("field", chat.name) != chat.name:
            raise Invalid("That field holds no messages at this checkpoint.", field="field")
        turns, earlier, _ = chat.window(asked.get("before"), asked["limit"])
        reply: dict[str, Any] = {"chat": chat, "results": turns}
        if earlier and turns:
            reply["next"] = self.next_page(selected, before=turns[0].index)
        return reply


class BlameView(_StepView):
    @replies(serializers.BlameSerializer, query=serializers.BlameQuerySerializer)
    def get(self, request: Request, id: int) -> object:
        """Who set a field or a message, with each of its values on this branch, newest first."""
        asked, (history, selected) = self.query, self.locate(id)
        blame, reply = Blame(history, selected.key), dict[str, Any]()
        if name := asked.get("field"):
            window = asked.get("older", ""), asked["limit"]
            if "message" in asked:
                found = blame.of_message(name, asked["message"], *window)
            else:
                found = blame.of_field(name, *window)
            reply |= {"results": found.versions, "note": found.note}
            if found.older:
                reply["next"] = self.next_page(selected, older=found.older)
        elif "message" in asked:
            raise Invalid("Name the field that holds this message.", field="field")
        else:
            state = history.state(selected.key)
            if state.problem:
                raise Invalid(f"The checkpoint cannot be read: it is {state.problem.reason}.")
            reply["results"] = rows = blame.overview(state.values)
            if len(rows) < len(state.values):
                reply["note"] = f"Only {len(rows)} fields are listed."
        context = {"masks": masks_for(history.thread.source)}
        return Response(serializers.BlameSerializer(reply, context=context).data)


class DiagramView(_StepView):
    @replies(serializers.DiagramSerializer, query=serializers.StepQuerySerializer)
    def get(self, request: Request, id: int) -> object:
        """A checkpoint's graph and the path to it. With `graph` null, only what was observed."""
        history, selected = self.locate(id)
        return diagram_at(history, selected.key)


def _find(
    history: ArchivedHistory, asked: dict[str, Any], name: str = "checkpoint_id", ns: str = "ns"
) -> Checkpoint:
    if checkpoint := history.find(asked.get(name), asked.get(ns)):
        return checkpoint
    raise exceptions.NotFound("This thread has no such checkpoint.")


def _unpacked(stream: IO[bytes], context: Any) -> bytes:
    data = read_limited(stream, context, MAX_BODY_BYTES)
    encoding = context["request"].headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity":
        return data
    if encoding != "gzip":
        raise Invalid("Content-Encoding must be gzip, or absent.")
    try:
        return read_limited(gzip.open(io.BytesIO(data)), None, MAX_BODY_BYTES)  # type: ignore[arg-type]
    except (EOFError, OSError, zlib.error):
        raise Invalid("The body is not valid gzip.") from None


class _GzipJsonBody(JsonBody):
    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Any = None) -> Any:
        return super().parse(io.BytesIO(_unpacked(stream, parser_context)))


class _OtlpProtobuf(BaseParser):
    media_type = otlp.PROTOBUF

    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Any = None) -> Any:
        return _few(otlp.read_export(_unpacked(stream, parser_context), self.media_type))


class _OtlpJson(_OtlpProtobuf):
    media_type = otlp.JSON


class _AnyAccept(DefaultContentNegotiation):
    """OTLP answers in the request's own format, whatever `Accept` says."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: Any = None) -> Any:
        return renderers[0], renderers[0].media_type


def _few(records: Iterable[Any]) -> list[Any]:
    if len(found := list(islice(records, MAX_REQUEST_LINES + 1))) > MAX_REQUEST_LINES:
        raise RequestDataTooBig(f"The body has more than {MAX_REQUEST_LINES:,} lines.")
    return found


def _store(
    actor: Actor, records: Iterable[Any], source: str = "", timezone: str = ""
) -> StoreResult:
    clock = Clock(timezone)
    entries = [read_record(found, clock, number) for number, found in enumerate(records, 1)]
    if not clock.has_zone:
        zones = ZoneCheck(actor, source)
        for entry in entries:
            if isinstance(entry, LogEntry):
                zones.note(entry)
        zones.refuse_if_missed()
    return store_lines(actor=actor, entries=entries, source_name=source, corrects=clock.has_zone)


class LogLineViewSet(ViewSet):
    queryset = LogLine.objects.none()
    serializer_class = serializers.LogLineSerializer
    filterset_class = LogLineFilter
    ordering = ["time", "id"]

    def list(self, request: Request, id: int) -> Response:
        """The thread's log lines, oldest first, each linked to a checkpoint."""
        thread = self.thread(id)
        lines = self.paginate_queryset(self.filter_queryset(lines_of(thread))) or []
        links = link_lines(thread, lines)
        return self.get_paginated_response(self.get_serializer(links, many=True).data)


class LogsView(View):
    needs = Permission.PUSH
    parser_classes = [_GzipJsonBody]

    @extend_schema(
        request=_BATCH_OR_LINES,
        responses={200: serializers.StoredLinesSerializer, **_REFUSALS},
    )
    def post(self, request: Request) -> Response:
        """Store log lines, spelt as in a JSON Lines file. A repeat adds nothing.

        Bad lines are reported by their place, from 1, and the rest are kept. If every line is bad,
        the reply is 400. So it is if `timezone` is not given, and times without a zone miss their
        threads by a zone's offset.
        """
        body: Any = request.data
        options = {"lines": body} if isinstance(body, list) else body
        if not isinstance(options, dict) or not isinstance(options.get("lines"), list):
            raise Invalid('The body must be a list of lines, or {"lines": [...]}.', field="lines")
        lines = options.pop("lines")
        for name, value in options.items():
            if name not in _OPTIONS or not isinstance(value, str) or len(value) > 100:
                raise Invalid("Besides lines, the body may have the texts source and timezone.")
        stored = _store(self.actor, _few(lines), **options)
        if lines and stored.bad == len(lines):
            raise Invalid(f"No line can be read. Line 1: {stored.bad_lines[0].reason}.")
        return Response(serializers.StoredLinesSerializer(stored).data)


class OtlpLogsView(View):
    needs = Permission.PUSH
    parser_classes = [_OtlpProtobuf, _OtlpJson]
    content_negotiation_class = _AnyAccept

    @extend_schema(
        request=_OTLP_BODIES,
        responses={(200, kind): body for kind, body in _OTLP_BODIES.items()} | _REFUSALS,
    )
    def post(self, request: Request) -> HttpResponse:
        """Receive an OTLP/HTTP log export, as protobuf or JSON, gzipped or not."""
        stored = _store(self.actor, request.data)
        kind = otlp.PROTOBUF if request.content_type.startswith(otlp.PROTOBUF) else otlp.JSON
        return HttpResponse(otlp.write_reply(stored, kind), content_type=kind)


class LogImportViewSet(ListModelMixin, ViewSet):
    """The log files that were imported, newest first."""

    needs = Permission.PUSH
    queryset = LogImport.objects.none()
    serializer_class = serializers.LogImportSerializer
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[LogImport]:
        return imports_for(self.actor)

    @replies(serializers.UndoneImportSerializer, errors=[409])
    def undo(self, request: Request, id: int) -> object:
        """Delete the lines that an import added or corrected. The file can be imported again."""
        deleted = undo_import(actor=self.actor, key=id)
        return {"deleted": deleted}
