"""The thread page: findings, the timeline, and the panel for one step or a comparison of two.

The query string says which step is selected, also when one of the page's forms is posted.
"""

import datetime as dt
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import Count, Max, Q
from django.http import Http404, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.text import slugify

from timetravel import conf
from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, may
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import Step, Steps, steps_of
from timetravel.archive.queries import thread_for
from timetravel.archive.related_tables import belongings_of
from timetravel.archive.search_index import NOTE
from timetravel.archive.stories import lines_in
from timetravel.audit.visits import allow_reveal
from timetravel.experiments.queries import experiments_stamp
from timetravel.formats import story
from timetravel.formats.english import duration
from timetravel.formats.masks import Revealed
from timetravel.formats.rows import Key
from timetravel.models import (
    Checkpoint,
    Complaint,
    Experiment,
    Note,
    OutsideAction,
    Review,
    Run,
    Thread,
)
from timetravel.pages import Request, is_local, page, paged, show, step_url
from timetravel.reviews.actions import choose_graph
from timetravel.threads import search
from timetravel.threads.actions import may_withdraw
from timetravel.threads.findings import Finding, findings_of
from timetravel.threads.forms import NotesForm, ThreadGraphForm, ThreadRevealForm
from timetravel.threads.logs.links import lines_of, link_lines
from timetravel.threads.search import Hit, Search
from timetravel.threads.states import ViewedHistory, ancestry
from timetravel.threads.story import Gist, own_nodes
from timetravel.threads.timeline import Timeline, title_in

from . import tabs

_SESSION_KEY = "timetravel_revealed"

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
# A line that states no level counts as INFO.
_LEVELS = {
    "debug": ("All logs", Q()),
    "": ("Info logs", Q(level__gte=logging.INFO) | Q(level=0)),
    "warning": ("Warnings", Q(level__gte=logging.WARNING)),
    "error": ("Errors", Q(level__gte=logging.ERROR)),
    "none": ("No logs", Q(pk__in=[])),
}
# The stops that the conversation shows best. The Changes tab has any other in full.
_AT_A_TOOL = (story.APPROVAL, story.TOOL_RAISED)
# What stays in the address as one moves from step to step.
_KEPT = ("level", "find", "steps", "field", "message", "notes")
_NOTES_PER_PAGE = 100
_HEAD = Key("", "")  # in an address, whichever step is the newest


@page()
def thread_page(request: Request, key: int) -> HttpResponse:
    view = ThreadPage(request, thread_for(request.actor, key))
    if (seen := request.headers.get("Timetravel-Seen")) == view.stamp:
        return HttpResponse(status=204)
    if seen and not view.history.find(request.GET.get("checkpoint"), request.GET.get("ns")):
        # Retention has taken the open step, which is not to say that the thread is gone.
        return HttpResponse(status=204, headers={"HX-Redirect": view.thread.get_absolute_url()})
    if "go" in request.GET:
        return redirect(view.thread.get_absolute_url() + view.jump(request.GET))
    return view.render()


@page(Permission.UNMASK, methods="POST")
def reveal(request: Request, key: int) -> HttpResponse:
    """Take the masks off one thread's page, in this session, for a few minutes."""
    thread, running = thread_for(request.actor, key), _reveals(request)
    if (form := ThreadRevealForm(request.POST)).ends:
        running.pop(str(key), None)
    else:
        seconds, reason = conf.current().masking.reveal_period, form.require_valid()["reason"]
        allow_reveal(actor=request.actor, thread=thread, reason=reason, via="page", seconds=seconds)
        running[str(key)] = timezone.now().timestamp() + seconds
    request.session[_SESSION_KEY] = running
    return redirect(f"{thread.get_absolute_url()}?{request.GET.urlencode()}")


@page(Permission.DECIDE, methods="POST")
def set_graph(request: Request, key: int) -> HttpResponse:
    thread, data = thread_for(request.actor, key), ThreadGraphForm(request.POST).require_valid()
    choose_graph(actor=request.actor, thread=thread, name=data["graph"], was=data["was"])
    return redirect(data["back"] if is_local(data["back"]) else thread)


class ThreadPage:
    """What one request shows of a thread. Templates know it as `view`."""

    def __init__(self, request: Request, thread: Thread, *, may_reveal: bool = True) -> None:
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
        self.notes = thread.notes.order_by("-pk") if Note in self.has else Note.objects.none()
        self.lines = lines_of(thread)
        self.logs: dict[str, Any] = {"count": 0, "last": None}
        if not self.lines.query.is_empty():
            self.logs = self.lines.aggregate(count=Count("pk"), last=Max("pk"))
            self.lines = self.lines if self.logs["count"] else self.lines.none()
        self.level = self.query.get("level", "") if self.query.get("level") in _LEVELS else ""
        self.shows_all_steps = self.query.get("steps") == "all"
        self._kept = {name: value for name in _KEPT if (value := self.query.get(name))}
        self.revealed_until = _revealed_until(request, thread) if may_reveal else None
        self.masks = Revealed() if self.revealed_until else masks_for(thread.source)

    @property
    def run_alert(self) -> str:
        """What to say about the live run that has not ended."""
        if self.run and self.run.status == Run.Status.UNKNOWN:
            return (
                "A run was cut off, and may or may not have had its effect. "
                "The thread is locked until a person settles it."
            )
        if self.run and self.run.overdue:
            return "A run on this thread is overdue."
        return "A run is in progress on this thread."

    @property
    def reveal_period(self) -> str:
        return duration(conf.current().masking.reveal_period)

    @property
    def reveal_left(self) -> str:
        """The seconds until the masks are back."""
        now = timezone.now()
        return f"{((self.revealed_until or now) - now).total_seconds():.0f}"

    @cached_property
    def stamp(self) -> str:
        """A value that changes whenever the page would, so that a poll can be answered 204."""
        parts = [self.thread.generation, self.thread.status, self.run and self.run.status]
        parts += [self.logs["last"], self.complaint and self.complaint.changed_at.timestamp()]
        outside = self.thread.outside_actions.count() if OutsideAction in self.has else 0
        source = self.thread.source
        parts += [bool(self.revealed_until), outside]
        parts += [slugify(source.trouble), source.paused, source.lags]
        parts += [source.report.get("unsent")]
        parts += [Experiment in self.has and experiments_stamp(self.thread)]
        if Note in self.has:
            notes = self.notes.aggregate(last=Max("pk"), changed=Max("changed_at"))
            parts += [notes["last"], notes["changed"] and notes["changed"].timestamp()]
        return "-".join(map(str, [*parts, *(review.pk for review in self.reviews)]))

    def _find(self, name: str, ns: str) -> Checkpoint:
        if found := self.history.find(self.query.get(name), self.query.get(ns)):
            return found
        raise Http404

    @cached_property
    def selected(self) -> Checkpoint:
        if self._is_opening and (failed := self._failed_in_last_turn()):
            return self.history.stored(failed.key) or self._find("checkpoint", "ns")
        return self._find("checkpoint", "ns")

    @property
    def _is_opening(self) -> bool:
        """Whether the address leaves it to the page to choose what matters."""
        return not any(self.query.get(name) for name in ("checkpoint", "ns", "tab", "base"))

    def _failed_in_last_turn(self) -> Step | None:
        """The last tool error of a thread that went on to its end. Any other is at the head."""
        thread = self.thread
        if not (thread.tool_errors and thread.status == "done" and thread.head):
            return None
        last_turn = {}
        for step in ancestry(self.steps, thread.head):
            last_turn[step.key] = step
            if step.turns:
                break
        for step in self.steps.values():  # callers come before their subgraphs
            if step.ns and Key(step.enclosing_ns, step.enclosing_id) in last_turn:
                last_turn[step.key] = step
        failed = [s for s in last_turn.values() if s.tool_errors and "raised" not in s.summary]
        return max(failed, key=lambda step: step.checkpoint_id, default=None)

    @cached_property
    def tab(self) -> str:
        if not self._is_opening:
            tab = self.query.get("tab", "")
            return tab if tab in TABS and not self.query.get("base") else "changes"
        selected = self.selected
        stops = selected.summary.keys() & {"raised", "asked"}
        in_chat = any(line.kind in _AT_A_TOOL for line in lines_in(selected.story))
        if selected.unreadable or (stops and not in_chat):
            return "changes"
        if any(step.turns is not None for step in self.steps.values()):
            return "conversation"
        return "changes" if selected.summary.keys() & {"changed", "next"} else "state"

    @cached_property
    def timeline(self) -> Timeline:
        noted = (
            self.notes.filter(withdrawn_by="").values_list(*Key._fields) if Note in self.has else ()
        )
        return Timeline(
            self.thread,
            self.steps,
            self.selected.key,
            self.has,
            base=self.base.key if self.base else None,
            noted=set(map(Key._make, noted)),
            lines=self.lines.filter(_LEVELS[self.level][1]) if self.logs["count"] else None,
            everything=self.shows_all_steps,
        )

    @cached_property
    def base(self) -> Checkpoint | None:
        return self._find("base", "base_ns") if self.query.get("base") else None

    @cached_property
    def steps(self) -> Steps:
        return steps_of(self.thread)

    def url(self, key: Key, tab: str | None = None, **changes: str) -> str:
        """The query string that selects a step. Naming a tab also ends a comparison."""
        base = self.base.key if self.base and tab is None else None
        shown = self.tab if tab is None else tab
        return step_url(key, "" if shown == "changes" else shown, base, **self._kept | changes)

    @property
    def follows(self) -> bool:
        """Whether the page moves on to each new step: it is at the head, and names no step."""
        named = any(self.query.get(name) for name in ("checkpoint", "ns", "base"))
        return not named and self.selected.key == self.thread.head

    def following_url(self, tab: str, **changes: str) -> str:
        return step_url(_HEAD, tab, None, **self._kept | changes)

    def _tab_url(self, tab: str) -> str:
        """A tab opens on all its fields, and a page that follows goes on following."""
        if self.follows:
            return self.following_url(tab, field="", message="")
        return self.url(self.selected.key, tab, field="", message="")

    @property
    def newer_steps(self) -> int:
        """How many of the timeline's rows came after the selected step."""
        here = self.selected
        if here.key == self.thread.head:
            return 0
        return sum(point.checkpoint_id > here.checkpoint_id for point in self.timeline.order)

    def hits(self) -> list[tuple[Hit, Key]]:
        text = self.query.get("find", "").strip()
        found = Search(text).within(self.thread) if text else []
        placed = [(hit, hit.key or (hit.place == NOTE and self.selected.key)) for hit in found]
        return [(hit, key) for hit, key in placed if key and key in self.steps]

    def jump(self, query: QueryDict) -> str:
        """The address of the step that a control asked for. It stays put if there is none."""
        here, how = self.selected.key, query.get("go")
        target: Key | None = None
        if how == "position" and (at := query.get("at", "")).isdecimal():
            target = self.timeline.key_at(int(at[:9]))
        elif how == "find":
            target = next((key for _, key in self.hits()), None)
        elif query.get("to") == "error":
            target = search.first_error(self.steps)
        elif query.get("to", "").startswith("before:"):
            target = search.before_node(self.steps, query.get("to", "").partition(":")[2], here)
        return self.url(target or here)

    def render(self, notes_form: NotesForm | None = None) -> HttpResponse:
        thread, selected, base, catalog = self.thread, self.selected, self.base, Catalog()
        timeline = self.timeline
        for row in timeline.rows:
            row.url = self.url(row.point.key)
        current = timeline.selected
        # Findings read the head. Read first, it holds most of what the panel's states are made of.
        actor = self.request.actor
        findings = findings_of(self.history, self.steps, catalog, actor, self.lines, self.has)
        here, nodes = self.url(selected.key), search.nodes_in(self.steps)
        return show(
            self.request,
            "threads/thread",
            notes_form.status if notes_form else 200,
            thread=thread,
            view=self,
            masks=self.masks,
            here=here,
            follow_url=self.following_url(self.tab),
            step_query=step_url(selected.key),
            state_fields=list(QueryDict(here[1:]).items()),
            match=catalog.described(thread),
            graphs=catalog.usable,
            findings=[(found, self._address_of(found)) for found in findings],
            hits=[
                (hit, self.url(key), self.steps[key], key == selected.key)
                for hit, key in self.hits()
            ],
            timeline=timeline,
            moves={name: self.url(key) for name, key in timeline.moves.items()},
            nodes=nodes if self.shows_all_steps else own_nodes(nodes),
            has_error=search.first_error(self.steps),
            levels=[(name, label) for name, (label, _) in _LEVELS.items()],
            lines=current.lines if current else [],
            **self._notes_panel(),
            selected=selected,
            gist=Gist(thread),
            title=current.heading if current else title_in(thread, selected),
            raised=current.raised if current else [],
            base=base,
            base_title=base and title_in(thread, base),
            tab=self.tab,
            tabs=[(name, label, self._tab_url(name)) for name, label in TABS.items()],
            compare_url=step_url(selected.key, base=selected.key),
            blame_url=step_url(selected.key, "blame"),
            notes_form=notes_form or NotesForm(self.complaint),
            reveal_form=ThreadRevealForm,
            tab_template=f"timetravel/threads/tabs/{self.tab}.html",
            **self._panel(),
        )

    def _address_of(self, finding: Finding) -> str:
        """A failed tool is best seen beside its call. The Changes tab has the rest."""
        tab = "conversation" if finding.kind == "tool_error" else "changes"
        return self.url(finding.key, tab) if finding.key else ""

    def _notes_panel(self) -> dict[str, Any]:
        """A page of notes, the oldest at the top. The first page has the newest."""
        if Note not in self.has:
            return {"notes": [], "note_count": 0, "older_notes": False, "newer_notes": False}
        found: Page[Note] = Paginator(self.notes, _NOTES_PER_PAGE).get_page(self.query.get("notes"))

        def address(number: int) -> str:
            return self.url(self.selected.key, notes=str(number) if number > 1 else "") + "#notes"

        return {
            "notes": [self._note(note) for note in reversed(list(found))],
            "note_count": found.paginator.count,
            "older_notes": found.has_next() and address(found.number + 1),
            "newer_notes": found.has_previous() and address(found.number - 1),
        }

    def _note(self, note: Note) -> tuple[Note, str, str, bool]:
        step = self.steps.get(note.key)
        title = f"step {step.step}, {title_in(self.history.thread, step)}" if step else ""
        may_change = may_withdraw(self.request.actor, note)
        return note, self.url(note.key) if step else "", title, may_change

    def _panel(self) -> dict[str, Any]:
        """The context of the selected tab."""
        step = self.history, self.selected
        panels: dict[str, Callable[[], dict[str, Any]]] = {
            "changes": lambda: tabs.changes_panel(*step, self.base),
            "state": lambda: tabs.state_panel(*step),
            "conversation": lambda: tabs.conversation_panel(*step, self.query, self.masks),
            "logs": self._logs_panel,
            "blame": lambda: tabs.blame_panel(*step, self.query, self.masks),
            "diagram": lambda: tabs.diagram_panel(*step, self.query),
            "tasks": lambda: tabs.tasks_panel(*step),
            "metadata": lambda: tabs.metadata_panel(*step),
        }
        return panels[self.tab]()

    def _logs_panel(self) -> dict[str, Any]:
        lines = self.lines.filter(_LEVELS[self.level][1]).order_by("time", "pk")
        shown = paged(self.request, lines)
        found = link_lines(self.thread, [*shown], self.masks)
        links = [(link, link.step_in(self.steps)) for link in found]
        rows = [(link, key and self.url(key), key == self.selected.key) for link, key in links]
        return {"log_page": shown, "log_rows": rows}


def _reveals(request: Request) -> dict[str, float]:
    """When each of the session's running reveals ends, by thread."""
    now = timezone.now().timestamp()
    return {key: end for key, end in request.session.get(_SESSION_KEY, {}).items() if end > now}


def _revealed_until(request: Request, thread: Thread) -> dt.datetime | None:
    """When the thread's reveal ends, if one is running and the role is still there."""
    end = _reveals(request).get(str(thread.pk))
    if end and may(request.actor, Permission.UNMASK, thread.source):
        return dt.datetime.fromtimestamp(end, dt.UTC)
    return None
