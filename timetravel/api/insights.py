"""The conversation, blame and diagram of a step."""

from dataclasses import asdict
from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from timetravel.access.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Invalid
from timetravel.insights.blame import PAGE, Blame
from timetravel.insights.conversation import conversation_at
from timetravel.insights.diagram import diagram_at
from timetravel.models import Checkpoint

from . import insight_replies as replies
from .base import View
from .threads import Place, Reveal, exact, show_place


class ChatWindow(Place):
    field = exact(help_text="Which list of messages, if there are several.")
    before = serializers.IntegerField(required=False, min_value=0, help_text="Follow `next`.")
    limit = serializers.IntegerField(default=100, min_value=1, max_value=1000)


class Subject(Place):
    field = exact(help_text="Without it, the reply says who last set each field.")
    message = exact(help_text="A message's `reference`, within `field`.")
    older = exact(help_text="Follow `next` rather than set this.")
    limit = serializers.IntegerField(default=PAGE, min_value=1, max_value=100)


class StepView(View):
    def locate(self, id: int, asked: dict[str, Any]) -> tuple[ArchivedHistory, Checkpoint]:
        history = ArchivedHistory(self.thread(id))
        if selected := history.find(asked.get("checkpoint_id"), asked.get("ns")):
            return history, selected
        raise exceptions.NotFound("This thread has no such checkpoint.")

    def next_page(self, selected: Checkpoint, **params: Any) -> str:
        """It names the checkpoint, because the head may move between pages."""
        url = self.request.build_absolute_uri()
        for name, value in (show_place(selected.key) | params).items():
            url = replace_query_param(url, name, value)
        return url


class ThreadConversation(StepView):
    @extend_schema(parameters=[ChatWindow], responses={200: replies.CONVERSATION})
    def get(self, request: Request, id: int) -> Response:
        """The latest messages at a checkpoint, in order. `next` leads to earlier ones."""
        asked = self.read(ChatWindow, request.query_params)
        history, selected = self.locate(id, asked)
        found = conversation_at(history, selected, asked.get("field", ""))
        if asked.get("field", found.name) != found.name:
            raise Invalid("That field holds no messages at this checkpoint.", field="field")
        turns, earlier, _ = found.window(asked.get("before"), asked["limit"])
        return Response(
            replies.show_conversation(found, turns)
            | {
                "next": self.next_page(selected, before=turns[0].index)
                if earlier and turns
                else None
            }
        )


class ThreadBlame(StepView):
    @extend_schema(parameters=[Subject], responses={200: replies.BLAME})
    def get(self, request: Request, id: int) -> Response:
        """Who set a field or a message, with each of its values on this branch, newest first."""
        asked = self.read(Subject, request.query_params)
        history, selected = self.locate(id, asked)
        blame, name = Blame(history, selected.key), asked.get("field")
        masks = masks_for(history.thread.source)
        if name is None:
            if "message" in asked:
                raise Invalid("Name the field that holds this message.", field="field")
            state = history.state(selected.key)
            if state.problem:
                raise Invalid(f"The checkpoint cannot be read: it is {state.problem.reason}.")
            rows = blame.overview(state.values)
            note = f"Only {len(rows)} fields are listed." if len(rows) < len(state.values) else None
            results = [replies.show_last_set(row, masks) for row in rows]
            return Response({"results": results, "next": None, "note": note})
        window = asked.get("older", ""), asked["limit"]
        if "message" in asked:
            found = blame.of_message(name, asked["message"], *window)
        else:
            found = blame.of_field(name, *window)
        return Response(
            {
                "results": [
                    replies.show_version(name, version, masks) for version in found.versions
                ],
                "next": self.next_page(selected, older=found.older) if found.older else None,
                "note": found.note or None,
            }
        )


class ThreadDiagram(StepView):
    @extend_schema(parameters=[Place], responses={200: replies.DIAGRAM})
    def get(self, request: Request, id: int) -> Response:
        """A checkpoint's graph and the path to it. With `graph` null, only what was observed."""
        history, selected = self.locate(id, self.read(Place, request.query_params))
        found = diagram_at(history, selected.key)
        return Response(
            show_place(selected.key)
            | {
                "graph": found.graph or None,
                "gaps": found.gaps,
                "nodes": list(map(replies.show_node, found.nodes)),
                "edges": list(map(asdict, found.edges)),
            }
        )


urlpatterns = [
    path("threads/<int:id>/reveal/", Reveal.as_view()),
    path("threads/<int:id>/conversation/", ThreadConversation.as_view()),
    path("threads/<int:id>/blame/", ThreadBlame.as_view()),
    path("threads/<int:id>/diagram/", ThreadDiagram.as_view()),
]
