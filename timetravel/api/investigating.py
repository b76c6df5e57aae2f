"""Findings, jumps and notes."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked_text
from timetravel.access.permissions import Permission, require
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import steps_of
from timetravel.errors import Invalid
from timetravel.formats.rows import Key
from timetravel.insights import jumps
from timetravel.insights.findings import findings_of
from timetravel.insights.notes import add_note, mark_complaint
from timetravel.insights.search import Search
from timetravel.models import Note

from . import shapes
from .base import Strict, View
from .threads import Place, show_complaint, show_hit, show_place


class Wanted(serializers.Serializer[Any]):
    q = serializers.CharField(required=False, help_text="Where this text first appears.")
    before = serializers.CharField(
        required=False, help_text="Each time this node was about to run."
    )
    error = serializers.BooleanField(default=False, help_text="The first error.")


class NoteBody(Strict, Place):
    text = serializers.CharField()


class ComplaintBody(Strict):
    reference = serializers.CharField(required=False, allow_blank=True)
    resolved = serializers.BooleanField(required=False)


def _show_note(note: Note) -> dict[str, Any]:
    shown = {
        "id": note.pk,
        "text": masked_text(note.text, note.thread.source),
        "author": note.actor_name,
    }
    return shown | show_place(note.key if note.checkpoint_id else None) | {"time": note.created_at}


class Findings(View):
    @extend_schema(responses={200: shapes.page_of(shapes.FINDING)})
    def get(self, request: Request, id: int) -> Response:
        """What looks wrong in a thread. `threads/?error=` lists the threads with the same error."""
        thread = self.thread(id)
        results = [
            {
                name: getattr(found, name)
                for name in ("kind", "title", "detail", "serious", "others")
            }
            | {"error": None if found.error is None else str(found.error)}
            | show_place(found.key)
            for found in findings_of(
                ArchivedHistory(thread), steps_of(thread), Catalog(), self.actor
            )
        ]
        return Response({"results": results, "next": None})


class Find(View):
    @extend_schema(parameters=[Wanted], responses={200: shapes.page_of(shapes.PLACE)})
    def get(self, request: Request, id: int) -> Response:
        """Steps within one thread, oldest first. Give one of the three parameters."""
        thread, wanted = self.thread(id), self.read(Wanted, request.query_params)
        if sum(map(bool, wanted.values())) != 1:
            raise Invalid("Give one of q, before and error.")
        if "q" in wanted:
            results = list(map(show_hit, Search(wanted["q"]).within(thread)))
        elif "before" in wanted:
            results = list(map(show_place, jumps.before_each(steps_of(thread), wanted["before"])))
        else:
            results = list(map(show_place, filter(None, [jumps.first_error(steps_of(thread))])))
        return Response({"results": results, "next": None})


class Notes(View):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(shapes.NOTE)})
    def get(self, request: Request, id: int) -> Response:
        """The notes on a thread and its steps, oldest first."""
        return self.page(self.thread(id).notes.all(), _show_note, "id")

    @extend_schema(request=NoteBody, responses={201: shapes.NOTE, 400: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Add a note to a step or, with no `checkpoint_id`, to the thread."""
        thread = self.thread(id)
        require(self.actor, Permission.ANNOTATE, thread.source)
        body = self.read(NoteBody, request.data)
        step = Key(body.get("ns", ""), body["checkpoint_id"]) if "checkpoint_id" in body else None
        note = add_note(actor=self.actor, thread=thread, text=body["text"], step=step)
        return Response(_show_note(note), 201)


class ComplaintMark(View):
    needs = Permission.ANNOTATE

    @extend_schema(request=ComplaintBody, responses={200: shapes.COMPLAINT, 400: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Set a thread's complaint reference, or mark it open or resolved."""
        thread, body = self.thread(id), self.read(ComplaintBody, request.data)
        return Response(show_complaint(mark_complaint(actor=self.actor, thread=thread, **body)))
