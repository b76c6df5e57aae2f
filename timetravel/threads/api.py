from dataclasses import asdict
from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from timetravel import shapes
from timetravel.accounts.masking import masked, masked_text, masks_for
from timetravel.accounts.permissions import Permission, require
from timetravel.api import View
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Step, before_unseen, steps_of
from timetravel.audit.visits import allow_reveal
from timetravel.errors import Invalid
from timetravel.experiments.queries import experiments_for
from timetravel.formats.diffs import diff_fields, differences
from timetravel.formats.masks import Masks, Revealed
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.models import Checkpoint, Complaint, Note, Source, Thread
from timetravel.reviews.actions import choose_graph
from timetravel.serializers import BodySerializer
from timetravel.shapes import (
    ANY,
    FLAG,
    PLACE,
    TEXT,
    TIME,
    WHOLE,
    many,
    maybe,
    one_of,
    page_of,
    record,
)

from . import search
from .actions import add_note, mark_complaint
from .blame import KINDS, PAGE, Author, Blame, LastSet, Version
from .conversation import (
    AnsweredCall,
    Block,
    CallResult,
    Conversation,
    Turn,
    Usage,
    blocks_of,
    conversation_at,
)
from .diagram import Node, diagram_at
from .findings import findings_of
from .search import Hit, Search, search_threads
from .serializers import checkpoint_report, state_report, task_report
from .states import ABSENT

_SHOWN = (
    *("source", "thread_id", "standing", "head_id", "next", "keys", "checkpoint_count"),
    *("deleted_at", "updated_at", "complaint__reference", "complaint__resolved"),
)


def exact(**options: Any) -> serializers.CharField:
    """An ID, in which spaces count."""
    return serializers.CharField(required=False, trim_whitespace=False, **options)


class ThreadFilter(serializers.Serializer[Any]):
    thread_id = exact(allow_blank=True)
    q = serializers.CharField(required=False, help_text="An ID, a business key or a phrase.")
    graph = serializers.CharField(required=False)
    node = serializers.CharField(required=False, help_text="A node that ran or was about to.")
    key = serializers.CharField(required=False, help_text="A business key's value, or name=value.")
    error = serializers.IntegerField(required=False, help_text="The `error` of a finding.")
    complaint = serializers.ChoiceField(["open", "resolved"], required=False)
    status = serializers.CharField(required=False, help_text=", ".join(Thread.STATUSES))
    since = serializers.DateTimeField(required=False, help_text="Last written at or after this.")
    until = serializers.DateTimeField(required=False)
    source = serializers.CharField(required=False)  # type: ignore[assignment]


class Place(serializers.Serializer[Any]):
    checkpoint_id = exact(help_text="By default, the head.")
    ns = exact(allow_blank=True)


class Comparison(Place):
    base_id = exact(help_text="What to compare with. By default, the parent.")
    base_ns = exact(allow_blank=True)
    experiment = serializers.IntegerField(
        required=False,
        min_value=0,
        max_value=2**62,
        help_text="Take the checkpoint from this experiment. The base is then the thread's head.",
    )


class Revealing(BodySerializer, Place):
    reason = serializers.CharField(help_text="For the audit trail.")


class GraphChoice(BodySerializer):
    graph = serializers.CharField()


def show_place(key: Key | None) -> dict[str, Any]:
    return {"checkpoint_id": key and key.checkpoint_id, "ns": key.ns if key else ""}


def show_hit(hit: Hit) -> dict[str, Any]:
    return show_place(hit.key) | {"in": hit.place, "excerpt": "".join(hit.excerpt)}


def show_complaint(complaint: Complaint | None) -> dict[str, Any] | None:
    if complaint is None:
        return None
    return {"reference": complaint.reference, "resolved": complaint.resolved}


def show_thread(thread: Thread) -> dict[str, Any]:
    return {
        "id": thread.pk,
        "thread_id": thread.thread_id,
        "source": thread.source.name,
        "status": thread.status,
        "head": thread.head_id or None,
        "next": thread.next,
        "stalled": thread.stalled,
        "deleted": thread.deleted_at is not None,
        "metadata": masked(thread.keys, thread.source),
        "complaint": show_complaint(getattr(thread, "complaint", None)),
        "checkpoints": thread.checkpoint_count,
        "updated_at": thread.updated_at,
    }


def _key(history: ArchivedHistory, checkpoint_id: str | None, ns: str | None) -> Key:
    if checkpoint := history.find(checkpoint_id, ns):
        return checkpoint.key
    raise exceptions.NotFound("This thread has no such checkpoint.")


def _show_state(history: ArchivedHistory, key: Key, masks: Masks) -> dict[str, Any]:
    outline = history.outline(key)
    return (
        show_place(key)
        | state_report(history.state(key), masks)
        | {
            "next": history.next_nodes(key),
            "metadata": plain(masks.value(outline.metadata if outline else {})),
            "tasks": [task_report(task, masks) for task in history.tasks(key)],
        }
    )


class Threads(View):
    @extend_schema(
        operation_id="threads_list",
        parameters=[ThreadFilter, *shapes.PAGING],
        responses={200: shapes.page_of(shapes.THREAD)},
    )
    def get(self, request: Request) -> Response:
        """Threads, the most recently archived first. With `q`, `match` says where each matched."""
        wanted = self.read(ThreadFilter, request.query_params)
        search = Search(q, self.actor) if (q := wanted.pop("q", "")) else None
        found = search_threads(actor=self.actor, **wanted).select_related(None)
        found = found.select_related("complaint").only(*_SHOWN)
        found = self._matching(found.order_by("-id"), search) if search else found
        reply = self.page(found, lambda thread: thread, "-id")
        sources = Source.objects.only("name", "origin").in_bulk()
        # One object for each source, and not one for each thread. It may have just been removed.
        reply.data["results"] = [t for t in reply.data["results"] if t.source_id in sources]
        for thread in reply.data["results"]:
            thread.source = sources[thread.source_id]
        hits = search.hits(reply.data["results"]) if search else {}
        reply.data["results"] = [
            show_thread(thread)
            | ({"match": show_hit(hits[thread.pk])} if thread.pk in hits else {})
            for thread in reply.data["results"]
        ]
        return reply

    def _matching(self, threads: QuerySet[Thread], search: Search) -> QuerySet[Thread]:
        first = "cursor" not in self.request.query_params
        leading = search.leading(threads, self.page_size + 1) if first else None
        return threads.filter(search.threads) if leading is None else leading


class OneThread(View):
    @extend_schema(responses={200: shapes.THREAD})
    def get(self, request: Request, id: int) -> Response:
        """One thread, by timetravel's own key."""
        return Response(show_thread(self.thread(id)))


class Checkpoints(View):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(shapes.CHECKPOINT)})
    def get(self, request: Request, id: int) -> Response:
        """The checkpoints of every namespace, oldest first."""
        found = self.thread(id).checkpoint_set.defer("stored")
        return self.page(found, checkpoint_report, "checkpoint_id", "id")


class State(View):
    @extend_schema(parameters=[Place], responses={200: shapes.STATE})
    def get(self, request: Request, id: int) -> Response:
        """The state at a checkpoint, with the tasks that start from it and their writes."""
        history = ArchivedHistory(self.thread(id))
        place = self.read(Place, request.query_params)
        key = _key(history, place.get("checkpoint_id"), place.get("ns"))
        return Response(_show_state(history, key, masks_for(history.thread.source)))


class Reveal(View):
    needs = Permission.UNMASK

    @extend_schema(request=Revealing, responses={200: shapes.STATE, 400: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """As `state/`, without masks. The audit trail records each call."""
        thread = self.thread(id)
        history, body = ArchivedHistory(thread), self.read(Revealing, request.data)
        key = _key(history, body.get("checkpoint_id"), body.get("ns"))
        allow_reveal(
            actor=self.actor, thread=thread, reason=body["reason"], via="api", **show_place(key)
        )
        shown = _show_state(history, key, Revealed())
        return Response(shown, headers={"Cache-Control": "no-store"})


class Diff(View):
    @extend_schema(parameters=[Comparison], responses={200: shapes.DIFF})
    def get(self, request: Request, id: int) -> Response:
        """What differs between any two checkpoints of the thread, or one and an experiment's."""
        history = later = ArchivedHistory(self.thread(id))
        asked = self.read(Comparison, request.query_params)
        if "experiment" in asked:
            # Of one source, so that the same masks hold for both sides.
            source = history.thread.source.origin or history.thread.source
            allowed = experiments_for(self.actor).filter(thread__source__origin=source)
            later = ArchivedHistory(self.thread(allowed.get(pk=asked["experiment"]).thread_id))
        key = _key(later, asked.get("checkpoint_id"), asked.get("ns"))
        base: Key | None
        if "base_id" in asked or later is not history:
            base = _key(history, asked.get("base_id"), asked.get("base_ns"))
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
        return Response(
            {
                "changed_fields": [change.name for change in changes],
                "changes": [change.as_json() for change in changes],
            }
        )


class ThreadGraph(View):
    needs = Permission.DECIDE

    @extend_schema(request=GraphChoice, responses={200: shapes.THREAD, 400: shapes.ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Say which graph wrote a thread that fits several, or none."""
        thread, name = self.thread(id), self.read(GraphChoice, request.data)["graph"]
        choose_graph(actor=self.actor, thread=thread, name=name)
        return Response(show_thread(self.thread(id)))


# MERGED: Findings, jumps and notes.


class Wanted(serializers.Serializer[Any]):
    q = serializers.CharField(required=False, help_text="Where this text first appears.")
    before = serializers.CharField(
        required=False, help_text="Each time this node was about to run."
    )
    error = serializers.BooleanField(default=False, help_text="The first error.")


class NoteBody(BodySerializer, Place):
    text = serializers.CharField()


class ComplaintBody(BodySerializer):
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
            results = list(map(show_place, search.before_each(steps_of(thread), wanted["before"])))
        else:
            results = list(map(show_place, filter(None, [search.first_error(steps_of(thread))])))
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


# MERGED: A conversation, a blame and a diagram as JSON, each beside its OpenAPI shape.

Json = dict[str, Any]

_USAGE = maybe(record(input=WHOLE, output=WHOLE, total=WHOLE, replies=WHOLE, complete=FLAG))
_BLOCKS = many(
    record(
        kind=one_of(["text", "reasoning", "image", "file", "data"]), text=TEXT, url=TEXT, data=ANY
    )
)
_RESULT = record(reference=TEXT, mark=maybe(TEXT), failed=FLAG, blocks=_BLOCKS)
_CALL = record(
    id=TEXT,
    name=TEXT,
    arguments=ANY,
    status=one_of(["answered", "failed", "unanswered", "invalid"]),
    result=maybe(_RESULT),
)
_TURN = record(
    index=WHOLE,
    reference=TEXT,
    role=TEXT,
    name=maybe(TEXT),
    mark=maybe(TEXT) | {"description": "`new` or `edited`, if this step did that."},
    usage=_USAGE,
    blocks=_BLOCKS,
    tool_calls=many(_CALL),
    unmatched_results=many(_RESULT),
)
CONVERSATION = record(
    **PLACE["properties"],
    field=maybe(TEXT),
    fields=many(TEXT),
    messages=WHOLE,
    removed=WHOLE,
    usage=record(step=_USAGE, thread=_USAGE),
    note=maybe(TEXT),
    unreadable=maybe(TEXT),
    **page_of(_TURN)["properties"],
)
_AUTHOR = record(
    kind=one_of(KINDS),
    names=many(TEXT),
    reason=maybe(TEXT),
    review=maybe(WHOLE),
    doubt=maybe(TEXT),
    trail=maybe(PLACE),
)
_VERSION = record(
    field=TEXT,
    **PLACE["properties"],
    step=maybe(WHOLE),
    time=maybe(TIME),
    by=_AUTHOR,
    removed=FLAG,
    value=ANY,
)
BLAME = record(**page_of(_VERSION)["properties"], note=maybe(TEXT))
DIAGRAM = record(
    **PLACE["properties"],
    graph=maybe(TEXT),
    gaps=FLAG,
    nodes=many(
        record(
            name=TEXT,
            visits=WHOLE,
            failures=WHOLE,
            current=FLAG,
            next=FLAG,
            failed=FLAG,
            asked=FLAG,
            step=maybe(PLACE),
            inside=maybe(PLACE),
        )
    ),
    edges=many(
        record(
            source=TEXT,
            target=TEXT,
            declared=FLAG,
            conditional=FLAG,
            guessed=FLAG,
            taken=WHOLE,
            next=FLAG,
        )
    ),
)


def _place(key: Key | None) -> Json | None:
    return show_place(key) if key else None


def _usage(usage: Usage | None) -> Json | None:
    return asdict(usage) | {"total": usage.total} if usage and usage.replies else None


def _blocks(blocks: list[Block]) -> list[Json]:
    return [{"kind": b.kind, "text": b.text, "url": b.url, "data": plain(b.data)} for b in blocks]


def _result(result: CallResult) -> Json:
    return {
        "reference": result.reference,
        "mark": result.mark or None,
        "failed": result.reply.failed,
        "blocks": _blocks(blocks_of(result.reply.content)),
    }


def _call(call: AnsweredCall) -> Json:
    return {
        "id": call.request.id,
        "name": call.request.name,
        "arguments": plain(call.request.arguments),
        "status": call.status,
        "result": _result(call.result) if call.result else None,
    }


def _turn(turn: Turn) -> Json:
    return {
        "index": turn.index,
        "reference": turn.reference,
        "role": turn.role,
        "name": turn.name or None,
        "mark": turn.mark or None,
        "usage": _usage(turn.usage),
        "blocks": _blocks(turn.blocks),
        "tool_calls": list(map(_call, turn.calls)),
        "unmatched_results": list(map(_result, turn.strays)),
    }


def show_conversation(found: Conversation, turns: list[Turn]) -> Json:
    return show_place(found.key) | {
        "field": found.name or None,
        "fields": found.fields,
        "messages": found.count,
        "removed": found.removed,
        "usage": {"step": _usage(found.step_usage), "thread": _usage(found.thread_usage)},
        "note": found.note or None,
        "unreadable": found.problem.reason if found.problem else None,
        "results": list(map(_turn, turns)),
    }


def _change(name: str, step: Step | None, author: Author, value: Any, masks: Masks) -> Json:
    return show_place(step.key if step else None) | {
        "field": name,
        "step": step.step if step else None,
        "time": step.time if step else None,
        "by": {
            "kind": author.kind,
            "names": author.names,
            "reason": masks.text(author.reason) or None,
            "review": author.review,
            "doubt": author.doubt or None,
            "trail": _place(author.trail),
        },
        "removed": value is ABSENT,
        "value": None if value is ABSENT else plain(masks.value(value, (name,))),
    }


def show_version(name: str, version: Version, masks: Masks | None = None) -> Json:
    return _change(name, version.step, version.author, version.value, masks or masks_for(None))


def show_last_set(last: LastSet, masks: Masks | None = None) -> Json:
    return _change(last.name, last.step, last.author, last.value, masks or masks_for(None))


def show_node(node: Node) -> Json:
    return asdict(node) | {"step": _place(node.step), "inside": _place(node.inside)}


# MERGED: The conversation, blame and diagram of a step.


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
    @extend_schema(parameters=[ChatWindow], responses={200: CONVERSATION})
    def get(self, request: Request, id: int) -> Response:
        """The latest messages at a checkpoint, in order. `next` leads to earlier ones."""
        asked = self.read(ChatWindow, request.query_params)
        history, selected = self.locate(id, asked)
        found = conversation_at(history, selected, asked.get("field", ""))
        if asked.get("field", found.name) != found.name:
            raise Invalid("That field holds no messages at this checkpoint.", field="field")
        turns, earlier, _ = found.window(asked.get("before"), asked["limit"])
        return Response(
            show_conversation(found, turns)
            | {
                "next": self.next_page(selected, before=turns[0].index)
                if earlier and turns
                else None
            }
        )


class ThreadBlame(StepView):
    @extend_schema(parameters=[Subject], responses={200: BLAME})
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
            results = [show_last_set(row, masks) for row in rows]
            return Response({"results": results, "next": None, "note": note})
        window = asked.get("older", ""), asked["limit"]
        if "message" in asked:
            found = blame.of_message(name, asked["message"], *window)
        else:
            found = blame.of_field(name, *window)
        return Response(
            {
                "results": [show_version(name, version, masks) for version in found.versions],
                "next": self.next_page(selected, older=found.older) if found.older else None,
                "note": found.note or None,
            }
        )


class ThreadDiagram(StepView):
    @extend_schema(parameters=[Place], responses={200: DIAGRAM})
    def get(self, request: Request, id: int) -> Response:
        """A checkpoint's graph and the path to it. With `graph` null, only what was observed."""
        history, selected = self.locate(id, self.read(Place, request.query_params))
        found = diagram_at(history, selected.key)
        return Response(
            show_place(selected.key)
            | {
                "graph": found.graph or None,
                "gaps": found.gaps,
                "nodes": list(map(show_node, found.nodes)),
                "edges": list(map(asdict, found.edges)),
            }
        )
