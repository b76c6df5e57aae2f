from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked, masks_for
from timetravel.access.permissions import Permission
from timetravel.access.viewing import allow_reveal
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.reports import checkpoint_report, state_report, task_report
from timetravel.archive.steps import before_unseen
from timetravel.errors import Invalid
from timetravel.experiments.queries import experiments_for
from timetravel.formats.diffing import diff_fields
from timetravel.formats.gist import differences
from timetravel.formats.masks import Masks, Revealed
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.insights.search import Hit, Search, search_threads
from timetravel.models import Complaint, Source, Thread
from timetravel.reviews.deciding import choose_graph

from . import shapes
from .base import Strict, View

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


class Revealing(Strict, Place):
    reason = serializers.CharField(help_text="For the audit trail.")


class GraphChoice(Strict):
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
