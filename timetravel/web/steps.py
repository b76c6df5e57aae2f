"""The thread page: its timeline, and the panel for one step or a comparison of two."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.http import Http404, HttpResponse
from django.shortcuts import redirect
from django.utils.http import url_has_allowed_host_and_scheme

from timetravel.access.masking import mask_metadata
from timetravel.access.permissions import Permission
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.queries import all_threads
from timetravel.formats import channels
from timetravel.formats.decoding import decode
from timetravel.formats.diffing import diff_fields
from timetravel.formats.outline import Outline
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind, Task, read_send
from timetravel.models import Checkpoint, Review, Run, Thread
from timetravel.reviews.deciding import choose_graph

from .pages import Request, page, show
from .timeline import build_timeline, title_of

TABS = ("changes", "state", "tasks", "metadata")
_MAX_TASKS = 100
_UNNAMED = {
    Kind.CALL: "An @task call",
    Kind.HANDLER: "An error handler",
    Kind.OUTSIDE: "An edit, input or answer from outside",
}


def step_url(key: Key, tab: str = "", base: Key | None = None) -> str:
    query = {"checkpoint": key.checkpoint_id, "ns": key.ns, "tab": tab}
    query |= {"base": base.checkpoint_id, "base_ns": base.ns} if base else {}
    return "?" + urlencode({name: value for name, value in query.items() if value})


@dataclass(frozen=True, slots=True)
class TaskView:
    task: Task

    @property
    def name(self) -> str:
        return self.task.name or _UNNAMED.get(self.task.kind, "A task whose name is not stored")

    @property
    def status(self) -> str:
        task = self.task
        if task.finished or task.kind == Kind.OUTSIDE:
            return "done"
        if task.error is not None:
            return "failed"
        return "interrupted" if task.interrupts else "no result"

    @property
    def outputs(self) -> list[tuple[str, Any]]:
        found = []
        for write in self.task.writes[:_MAX_TASKS]:
            if write.channel == channels.SENDS:
                node, argument = read_send(decode(write.value))
                found.append((f"sent to {node}", argument))
            elif channels.is_state(write.channel):
                found.append((f"wrote {write.channel}", decode(write.value)))
        return found

    @property
    def routes(self) -> list[str]:
        triggers = [w.channel for w in self.task.writes if channels.is_trigger(w.channel)]
        return [channel.rpartition(":")[2] for channel in triggers]


def _find(history: ArchivedHistory, query: Mapping[str, Any], name: str, ns: str) -> Checkpoint:
    if found := history.find(query.get(name), query.get(ns)):
        return found
    raise Http404


def _stamp(thread: Thread, reviews: list[Review], run: Run | None) -> str:
    """Changes whenever the page would."""
    parts = [thread.generation, thread.status, *(review.pk for review in reviews)]
    return "-".join(map(str, [*parts, run.status if run else ""]))


@page()
def thread_page(request: Request, key: int) -> HttpResponse:
    thread, query = all_threads().get(pk=key), request.GET
    reviews = list(thread.reviews.filter(status__in=Review.WAITING).order_by("pk")[:20])
    run = thread.runs.filter(live=True, status__in=(*Run.ACTIVE, Run.Status.UNKNOWN)).first()
    stamp = _stamp(thread, reviews, run)
    if request.headers.get("Timetravel-Seen") == stamp:
        return HttpResponse(status=204)

    history = ArchivedHistory(thread)
    selected = _find(history, query, "checkpoint", "ns")
    base = _find(history, query, "base", "base_ns") if query.get("base") else None
    tab = query["tab"] if query.get("tab") in TABS and not base else TABS[0]
    timeline = build_timeline(thread, selected.key)

    def url(to: Key) -> str:
        return step_url(to, str(tab) * (tab != TABS[0]), base.key if base else None)

    for row in timeline.rows:
        row.url = url(row.point.key)
    catalog = Catalog()
    return show(
        request,
        "threads/thread",
        section="threads",
        thread=thread,
        stamp=stamp,
        reviews=reviews,
        run=run,
        match=catalog.match(thread),
        graphs=catalog.usable,
        failures=[TaskView(task) for _, task in history.standing.failures[:5]],
        timeline=timeline,
        earlier_url=timeline.earlier and url(timeline.earlier[0]),
        later_url=timeline.later and url(timeline.later[0]),
        selected=selected,
        title=title_of(selected.origin, selected.summary),
        base=base,
        base_title=base and title_of(base.origin, base.summary),
        tab=tab,
        tabs=[(name, step_url(selected.key, name)) for name in TABS],
        compare_url=step_url(selected.key, base=selected.key),
        **_panel(history, selected, base, str(tab)),
    )


def _panel(
    history: ArchivedHistory, selected: Checkpoint, base: Checkpoint | None, tab: str
) -> dict[str, Any]:
    key = selected.key
    outline: Outline | None = history.outline(key)
    assert outline is not None
    tasks = [TaskView(task) for task in history.tasks(key)]
    panel: dict[str, Any] = {"tasks": tasks[:_MAX_TASKS], "more_tasks": len(tasks[_MAX_TASKS:])}
    if tab == "tasks":
        producing = history.producing_tasks(outline)
        panel["more_tasks"] += len(producing[_MAX_TASKS:])
        return panel | {"producing": list(map(TaskView, producing[:_MAX_TASKS]))}
    if tab == "metadata":
        metadata = mask_metadata(outline.metadata)
        return panel | {
            "outline": outline,
            "metadata": metadata,
            "digest": bytes(selected.digest).hex(),
        }
    state = history.state(key)
    panel |= {"state": state, "fieldless": not history.shape(key.ns).fields}
    if tab == "changes" and not state.problem:
        earlier = base.key if base else outline.parent
        before = history.state(earlier) if earlier else None
        panel["base_problem"] = before and before.problem
        panel["changes"] = diff_fields(before.values if before else {}, state.values)
    return panel


@page(Permission.DECIDE, methods="POST")
def set_graph(request: Request, key: int) -> HttpResponse:
    thread, back = all_threads().get(pk=key), request.POST.get("back", "")
    choose_graph(actor=request.actor, thread=thread, name=request.POST.get("graph", ""))
    safe = back.startswith("/") and url_has_allowed_host_and_scheme(back, allowed_hosts=None)
    return redirect(back if safe else thread)
