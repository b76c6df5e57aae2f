"""The thread page: findings, the timeline, and the panel for one step or a comparison of two."""

import logging
from functools import cached_property
from typing import Any

from django.db.models import Count, Max, Q
from django.http import Http404, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.text import slugify

from timetravel import conf
from timetravel.access.masking import masks_for
from timetravel.archive.belongings import belongings_of
from timetravel.archive.catalog import Catalog
from timetravel.archive.queries import thread_for
from timetravel.archive.steps import Steps, steps_of
from timetravel.experiments.queries import experiments_stamp
from timetravel.formats.masks import Revealed
from timetravel.formats.rows import Key
from timetravel.formats.wording import duration
from timetravel.insights import jumps
from timetravel.insights.findings import findings_of
from timetravel.insights.search import Hit, Search
from timetravel.insights.states import ViewedHistory
from timetravel.logs.linking import lines_of, link_lines
from timetravel.models import Checkpoint, Complaint, Note, Review, Run, Thread
from timetravel.models.evidence import OutsideAction
from timetravel.models.experiments import Experiment

from . import panels
from .addresses import step_url
from .pages import Request, page, paged, show
from .revealing import revealed_until
from .timeline import Timeline, title_in
from .views import blame, conversation, diagram

TABS = {
    "changes": "Changes",
    "state": "State",
    "conversation": "Conversation",
    "logs": "Logs",
    "blame": "Blame",
    "diagram": "Graph",
    "tasks": "Tasks",
    "metadata": "Metadata",
}
_VIEWS = {"conversation": conversation.panel, "blame": blame.panel}
# A line that states no level counts as INFO.
LEVELS = {
    "debug": ("All logs", Q()),
    "": ("Info logs", Q(level__gte=logging.INFO) | Q(level=0)),
    "warning": ("Warnings", Q(level__gte=logging.WARNING)),
    "error": ("Errors", Q(level__gte=logging.ERROR)),
    "none": ("No logs", Q(pk__in=[])),
}
# What stays in the address as one moves from step to step.
_KEPT = ("level", "find", "field", "message")


@page()
def thread_page(request: Request, key: int) -> HttpResponse:
    view = ThreadPage(request, thread_for(request.actor, key))
    if request.headers.get("Timetravel-Seen") == view.stamp:
        return HttpResponse(status=204)
    if "go" in request.GET:
        return redirect(view.thread.get_absolute_url() + view.jump(request.GET))
    return view.render()


class ThreadPage:
    def __init__(self, request: Request, thread: Thread) -> None:
        self.request, self.thread, self.query = request, thread, request.GET
        self.history, self.has = ViewedHistory(thread), belongings_of(thread)
        self.reviews: list[Review] = []
        # An experiment's questions are answered on its own page.
        if Review in self.has and not thread.source.origin_id:
            waiting = thread.reviews.filter(status__in=Review.WAITING)
            self.reviews = list(waiting.order_by("pk")[:20])
        self.run = self.complaint = None
        if Run in self.has:
            self.run = thread.runs.filter(live=True, status__in=Run.UNSETTLED).first()
        if Complaint in self.has:
            self.complaint = Complaint.objects.filter(thread=thread).first()
        self.notes = list(thread.notes.order_by("-pk")[:100])[::-1] if Note in self.has else []
        self.lines = lines_of(thread)
        self.logs: dict[str, Any] = {"count": 0, "last": None}
        if not self.lines.query.is_empty():
            self.logs = self.lines.aggregate(count=Count("pk"), last=Max("pk"))
            self.lines = self.lines if self.logs["count"] else self.lines.none()
        self.level = self.query.get("level", "") if self.query.get("level") in LEVELS else ""
        tab = self.query.get("tab", "")
        self.tab = tab if tab in TABS and not self.query.get("base") else "changes"
        self._kept = {name: value for name in _KEPT if (value := self.query.get(name))}
        self.revealed_until = revealed_until(request, thread)
        self.masks = Revealed() if self.revealed_until else masks_for(thread.source)

    @property
    def reveal_period(self) -> str:
        return duration(conf.current().masking.reveal_period)

    @property
    def reveal_left(self) -> str:
        """In seconds."""
        now = timezone.now()
        return f"{((self.revealed_until or now) - now).total_seconds():.0f}"

    @cached_property
    def stamp(self) -> str:
        """Changes whenever the page would."""
        parts = [self.thread.generation, self.thread.status, self.run and self.run.status]
        parts += [self.logs["last"], self.complaint and self.complaint.changed_at.timestamp()]
        outside = self.thread.outside_actions.count() if OutsideAction in self.has else 0
        source = self.thread.source
        parts += [bool(self.revealed_until), outside]
        parts += [slugify(source.trouble), source.paused, source.lags]
        parts += [source.report.get("unsent")]
        parts += [Experiment in self.has and experiments_stamp(self.thread)]
        return "-".join(map(str, [*parts, *(row.pk for row in (*self.reviews, *self.notes[-1:]))]))

    def _find(self, name: str, ns: str) -> Checkpoint:
        if found := self.history.find(self.query.get(name), self.query.get(ns)):
            return found
        raise Http404

    @cached_property
    def selected(self) -> Checkpoint:
        return self._find("checkpoint", "ns")

    @cached_property
    def base(self) -> Checkpoint | None:
        return self._find("base", "base_ns") if self.query.get("base") else None

    @cached_property
    def steps(self) -> Steps:
        return steps_of(self.thread)

    def url(self, key: Key, tab: str | None = None, **changes: str) -> str:
        """Naming a tab also ends a comparison."""
        base = self.base.key if self.base and tab is None else None
        shown = self.tab if tab is None else tab
        return step_url(key, "" if shown == "changes" else shown, base, **self._kept | changes)

    def hits(self) -> list[tuple[Hit, Key]]:
        text = self.query.get("find", "").strip()
        found = Search(text).within(self.thread) if text else []
        return [(hit, hit.key) for hit in found if hit.key and hit.key in self.steps]

    def jump(self, query: QueryDict) -> str:
        """The address of the step that a control asked for. It stays put if there is none."""
        here, how = self.selected.key, query.get("go")
        target: Key | None = None
        if how == "position" and (at := query.get("at", "")).isdecimal():
            target = Timeline(self.thread, self.steps, here, self.has).key_at(int(at[:9]))
        elif how == "find":
            target = next((key for _, key in self.hits()), None)
        elif query.get("to") == "error":
            target = jumps.first_error(self.steps)
        elif query.get("to", "").startswith("before:"):
            target = jumps.before_node(self.steps, query.get("to", "").partition(":")[2], here)
        return self.url(target or here)

    def render(self, status: int = 200, **more: Any) -> HttpResponse:
        thread, selected, base, catalog = self.thread, self.selected, self.base, Catalog()
        timeline = Timeline(thread, self.steps, selected.key, self.has)
        if self.logs["count"]:
            timeline.add_lines(LEVELS[self.level][1], self.lines)
        noted = self.steps.keys() & {note.key for note in self.notes}
        for row in timeline.rows:
            key = row.point.key
            row.url, row.is_noted = self.url(key), key in noted
            row.is_selected, row.is_base = key == selected.key, bool(base and key == base.key)
        at, first, last = timeline.at, timeline.earlier - 1, timeline.earlier + len(timeline.rows)
        moves = {"previous": at - 1, "next": at + 1, "earlier": first, "later": last}
        # Findings read the head. Read first, it holds most of what the panel's states are made of.
        findings = findings_of(self.history, self.steps, catalog, self.request.actor, self.lines)
        here = self.url(selected.key)
        return show(
            self.request,
            "threads/thread",
            status,
            section="threads",
            thread=thread,
            view=self,
            masks=self.masks,
            here=here,
            # A page that was opened at the head follows the head.
            poll_url=here if self.query.get("checkpoint") else f"?{self.query.urlencode()}",
            state_fields=list(QueryDict(here[1:]).items()),
            match=catalog.match(thread),
            graphs=catalog.usable,
            findings=[(found, found.key and self.url(found.key, "changes")) for found in findings],
            hits=[
                (hit, self.url(key), self.steps[key], key == selected.key)
                for hit, key in self.hits()
            ],
            timeline=timeline,
            moves={name: self.url(timeline.key_at(index)) for name, index in moves.items()},
            nodes=jumps.nodes_in(self.steps),
            has_error=jumps.first_error(self.steps),
            levels=[(name, label) for name, (label, _) in LEVELS.items()],
            lines=next((row.lines for row in timeline.rows if row.point.pk == selected.pk), []),
            notes=[self._note(note) for note in self.notes],
            selected=selected,
            title=title_in(thread, selected),
            base=base,
            base_title=base and title_in(thread, base),
            tab=self.tab,
            tabs=[(name, label, self.url(selected.key, name)) for name, label in TABS.items()],
            compare_url=step_url(selected.key, base=selected.key),
            blame_url=step_url(selected.key, "blame"),
            **(self._panel() | more),
        )

    def _note(self, note: Any) -> tuple[Any, str, str]:
        step = self.steps.get(note.key)
        title = f"step {step.step}, {title_in(self.history.thread, step)}" if step else ""
        return note, self.url(note.key) if step else "", title

    def _panel(self) -> dict[str, Any]:
        history, selected = self.history, self.selected
        template = {"view_template": f"timetravel/threads/views/{self.tab}.html"}
        if self.tab in _VIEWS:
            return template | _VIEWS[self.tab](history, selected, self.query, self.masks)
        if self.tab == "diagram":
            return template | diagram.panel(history, selected, self.query)
        if self.tab == "logs":
            lines = self.lines.filter(LEVELS[self.level][1]).order_by("time", "pk")
            shown = paged(self.request, lines)
            found = link_lines(self.thread, [*shown], self.masks)
            links = [(link, link.step_in(self.steps)) for link in found]
            rows = [(link, key and self.url(key), key == selected.key) for link, key in links]
            return {"log_page": shown, "log_rows": rows}
        if self.tab == "changes":
            return panels.changes_panel(history, selected, self.base)
        simple = {"state": panels.state_panel, "tasks": panels.tasks_panel}
        return simple.get(self.tab, panels.metadata_panel)(history, selected)
