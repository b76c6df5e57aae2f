"""The filters of threads and of their log lines.

A new filter is a line in `ThreadFilter`, and a control in `threads/list.html`.
"""

import datetime as dt
import logging
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import django_filters as filters
from django import forms
from django.db.models import Count, Exists, OuterRef, Q, QuerySet
from django.forms.utils import flatatt
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from rest_framework import serializers

from timetravel.archive.graph_match import METADATA_NAMES, Catalog, level_of
from timetravel.archive.mask_versions import Outdated
from timetravel.archive.queries import listed_sources, listed_threads
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.forms import ExactTextField
from timetravel.models import Graph, LogLine, ServedGraph, Source, Tag, Thread
from timetravel.models.threads import ThreadQuerySet as Threads

from .findings import USER_KEY
from .logs.entries import parse_level
from .search import Search, key_tags

_NEWEST_FIRST = ("-updated_at", "-pk")
_NO_STATUS = f"'%(value)s' is not a status. Choose from {', '.join(Thread.STATUSES)}."
_PERIODS = {
    "1h": "Last hour",
    "24h": "Last 24 hours",
    "168h": "Last 7 days",
    "720h": "Last 30 days",
}
_STATUS_LABELS = {"interrupted": "Waiting for a person"}
# The findings that can be told from derived columns. The others take reading the thread.
_FINDINGS = {
    "tool_error": "A tool failed",
    "error": "An error was raised",
    "log": "A warning was logged",
    "stalled": "The run stalled",
    "users": "Several users",
    "dropped_input": "Dropped input",
    "growth": "The state grew",
}
_NO_FINDING = f"Threads cannot be listed by '%(value)s'. Choose from {', '.join(_FINDINGS)}."
# Times are kept within these, beyond which a change of zone may overflow.
_EARLIEST, _LATEST = (dt.datetime(year, 1, 1, tzinfo=dt.UTC) for year in (1970, 9000))


class _ExactTextFilter(filters.Filter):
    field_class = ExactTextField


class _IntegerFilter(filters.Filter):
    field_class = forms.IntegerField


class ThreadFilter(filters.FilterSet):
    """The threads that an actor may list, newest first, narrowed by a query string."""

    data: Any
    queryset: Threads

    thread_id = _ExactTextFilter(method="_applied_apart")
    q = _ExactTextFilter(method="_applied_apart", help_text="An ID, a business key or a phrase.")
    status = filters.ChoiceFilter(
        method="by_status",
        label="Status",
        choices=[(name, _STATUS_LABELS.get(name, name.title())) for name in Thread.STATUSES],
        empty_label="Any status",
        error_messages={"invalid_choice": _NO_STATUS},
    )
    source: filters.Filter = filters.CharFilter(method="by_source")
    graph: filters.Filter = filters.CharFilter(method="by_graph")
    complaint = filters.ChoiceFilter(
        method="by_complaint",
        label="Complaint",
        choices=[("open", "Open"), ("resolved", "Resolved")],
        empty_label="Any or none",
    )
    node = filters.CharFilter(
        method="by_node",
        label="Node",
        help_text="A node that ran or was about to.",
        widget=forms.TextInput({"placeholder": "any node"}),
    )
    tool = filters.CharFilter(
        method="by_tool",
        label="Tool",
        help_text="A tool that the model called.",
        widget=forms.TextInput({"placeholder": "any tool"}),
    )
    tool_error = filters.ChoiceFilter(
        method="by_tool_error",
        label="Tool errors",
        help_text="Whether a tool call failed. With `tool`, a call of that tool.",
        choices=[("true", "Some"), ("false", "None")],
        empty_label="Any or none",
        error_messages={"invalid_choice": "Give true or false. Name a tool with `tool`."},
    )
    finding = filters.ChoiceFilter(
        method="by_finding",
        label="Finding",
        help_text="The `kind` of a finding.",
        choices=list(_FINDINGS.items()),
        empty_label="Any finding",
        error_messages={"invalid_choice": _NO_FINDING},
    )
    key = filters.CharFilter(
        method="by_key",
        label="Key",
        help_text="A business key's value, or name=value.",
        widget=forms.TextInput({"placeholder": "user_id=u-77"}),
    )
    since = filters.IsoDateTimeFilter(method="by_since", help_text="Last written at or after this.")
    until = filters.IsoDateTimeFilter(method="by_until", help_text="Last written before this.")
    error = _IntegerFilter(
        method="by_error",
        label="Error",
        help_text="The `error` of a finding.",
        widget=forms.HiddenInput,
    )

    def __init__(
        self,
        data: Any,
        actor: Actor,
        ordering: Iterable[str] = _NEWEST_FIRST,
        *,
        lean: bool = False,
    ) -> None:
        """With `lean`, the form has only the fields that are given, and is quicker to make."""
        if lean:
            self.base_filters = OrderedDict(f for f in self.base_filters.items() if f[0] in data)
        super().__init__(data, listed_threads(actor).order_by(*ordering))
        self.actor = actor

    @classmethod
    def from_body(cls, body: Mapping[str, Any], actor: Actor) -> Self:
        """A valid filter from a JSON object, in which an unknown key is an error."""
        if unknown := body.keys() - cls.base_filters.keys():
            known = ", ".join(cls.base_filters)
            raise Invalid(f"{min(unknown)!r} is not a key of this body. Known: {known}.")
        text = serializers.CharField(allow_blank=True, trim_whitespace=False)
        return cls(serializers.DictField(child=text).run_validation(body), actor).require_valid()

    def require_valid(self) -> Self:
        for name, problems in self.errors.items():
            raise Invalid(f"{name}: {problems[0]}", field=name)
        return self

    @cached_property
    def search(self) -> Search | None:
        """What was typed into the search box, if anything."""
        text = self.data.get("q", "")
        return Search(text, self.actor) if text.strip() else None

    @cached_property
    def _before_search(self) -> QuerySet[Thread]:
        threads = self.queryset
        if "thread_id" in self.data:  # the empty ID is an ID too
            threads = threads.with_id(self.data["thread_id"])
        return self.filter_queryset(threads) if self.is_valid() else threads.none()

    @cached_property
    def qs(self) -> QuerySet[Thread]:
        """Every thread that matches. With an invalid filter, none does."""
        threads = self._before_search
        return threads.filter(self.search.threads) if self.search else threads

    def leading(self, count: int) -> QuerySet[Thread] | None:
        """The first `count` of `qs`, if they are quicker to find than all of it. Otherwise None."""
        return self.search.leading(self._before_search, count) if self.search else None

    def _applied_apart(self, threads: Threads, name: str, value: str) -> Threads:
        return threads

    def by_status(self, threads: Threads, name: str, value: str) -> Threads:
        return threads.with_status(value)

    def by_source(self, threads: Threads, name: str, value: str) -> Threads:
        return threads.filter(source__in=[s for s in Source.objects.all() if s.name == value])

    def by_graph(self, threads: Threads, name: str, value: str) -> Threads:
        return threads.filter(_written_by(value))

    def by_complaint(self, threads: Threads, name: str, value: str) -> Threads:
        return threads.filter(complaint__resolved=value == "resolved")

    def by_node(self, threads: Threads, name: str, value: str) -> Threads:
        return threads.filter(_tagged(Q(value_digest=Tag.digest_of(Tag.Kind.NODE, "", value))))

    def by_tool(self, threads: Threads, name: str, value: str) -> Threads:
        return threads.filter(_with_tag(Tag.Kind.TOOL, value, Outdated().rest))

    def by_tool_error(self, threads: Threads, name: str, value: str) -> Threads:
        failed = Q(tool_errors__gt=0)
        if tool := self.form.cleaned_data.get("tool"):
            failed = _with_tag(Tag.Kind.FAILED_TOOL, tool)
        return threads.filter(failed if value == "true" else ~failed)

    def by_finding(self, threads: Threads, name: str, value: str) -> Threads:
        if value == "tool_error":
            return threads.filter(tool_errors__gt=0)
        if value == "stalled":
            quiet = threads.filter(updated_at__lt=Thread.quiet_since(), deleted_at=None)
            return quiet.filter(standing=Thread.Standing.PENDING)
        if value == "log":
            own = Q(source_name="") | Q(source_name=OuterRef("source__name"))
            lines = LogLine.objects.filter(own, thread_digest=OuterRef("digest"))
            return threads.filter(Exists(lines.filter(level__gte=logging.WARNING)))
        if value == "users":
            users = Tag.objects.filter(kind=Tag.Kind.KEY, name__iregex=rf"(^|\.){USER_KEY}$")
            several = users.values("thread_id", "name").annotate(count=Count("pk"))
            return threads.filter(pk__in=several.filter(count__gt=1).values("thread_id"))
        return threads.filter(_with_tag(Tag.Kind.FINDING, value))

    def by_key(self, threads: Threads, name: str, value: str) -> Threads:
        return threads.filter(_tagged(key_tags(value) & Outdated().rest))

    def by_since(self, threads: Threads, name: str, value: dt.datetime) -> Threads:
        return threads.filter(updated_at__gte=min(max(value, _EARLIEST), _LATEST))

    def by_until(self, threads: Threads, name: str, value: dt.datetime) -> Threads:
        return threads.filter(updated_at__lt=min(max(value, _EARLIEST), _LATEST))

    def by_error(self, threads: Threads, name: str, value: int) -> Threads:
        return threads.filter(_tagged(Q(digest=value, kind=Tag.Kind.ERROR) & Outdated().rest))


def _graph_choices() -> list[tuple[str, str]]:
    names = Graph.objects.order_by().values_list("name", flat=True)
    served = ServedGraph.objects.order_by().values_list("name", flat=True)
    return [(name, name) for name in sorted(names.union(served))]


class _Menu(forms.Select):
    """A flat `<select>`. Django's renders two templates for each option, a tenth of the list."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        widget = self.get_context(name, value, attrs)["widget"]
        options = [
            (option["value"], " selected" if option["selected"] else "", option["label"])
            for _, group, _ in widget["optgroups"]
            for option in group
        ]
        listed = format_html_join("", '<option value="{}"{}>{}</option>', options)
        return format_html(
            '<select name="{}"{}>{}</select>', name, flatatt(widget["attrs"]), listed
        )


class ThreadPageFilter(ThreadFilter):
    """`ThreadFilter` with a page's controls: menus of names, and whole days in place of times."""

    source = filters.ChoiceFilter(method="by_source", label="Source", empty_label="Any source")
    graph = filters.ChoiceFilter(
        method="by_graph",
        label="Graph",
        choices=_graph_choices,
        empty_label="Any graph",
    )
    period = filters.ChoiceFilter(
        method="by_period", label="Period", choices=list(_PERIODS.items()), empty_label="Any time"
    )
    since = filters.DateFilter(  # type: ignore[assignment]
        method="by_first_day", label="Since", widget=forms.DateInput({"type": "date"})
    )
    until = filters.DateFilter(  # type: ignore[assignment]
        method="by_last_day", label="Until", widget=forms.DateInput({"type": "date"})
    )

    def __init__(self, data: Any, actor: Actor) -> None:
        super().__init__(data, actor)
        self.sources = list(listed_sources(actor))
        self.filters["source"].extra["choices"] = [(s.name, s.name) for s in self.sources]
        for each in self.filters.values():
            each.extra.pop("help_text", None)  # it is the API's, and the page does not show it
            if isinstance(each, filters.ChoiceFilter):
                each.extra["widget"] = _Menu

    @property
    def is_used(self) -> bool:
        return bool(self.search or {*self.form.changed_data} - {"q"})

    @property
    def uses_more(self) -> bool:
        """Whether a control under "More filters" is set."""
        more = {"tool", "tool_error", "complaint", "node", "key", "since", "until"}
        return bool(more & {*self.form.changed_data})

    def by_period(self, threads: Threads, name: str, value: str) -> Threads:
        return self.by_since(threads, name, timezone.now() - dt.timedelta(hours=int(value[:-1])))

    def by_first_day(self, threads: Threads, name: str, value: dt.date) -> Threads:
        return self.by_since(threads, name, _on(value, dt.time.min))

    def by_last_day(self, threads: Threads, name: str, value: dt.date) -> Threads:
        return self.by_until(threads, name, _on(value, dt.time.max))


class LogLineFilter(filters.FilterSet):
    level = filters.CharFilter(method="by_level", help_text="This level and those above it.")

    def by_level(self, lines: QuerySet[LogLine], name: str, value: str) -> QuerySet[LogLine]:
        return lines.filter(level__gte=parse_level(value))


def _on(day: dt.date, time: dt.time) -> dt.datetime:
    return dt.datetime.combine(day, time, timezone.get_current_timezone())


def _tagged(which: Q) -> Q:
    return Q(pk__in=Tag.objects.filter(which).values("thread_id"))


def _with_tag(kind: str, value: str, *more: Q) -> Q:
    return _tagged(Q(*more, digest=Tag.digest_of(kind, "", value)))


def _written_by(name: str) -> Q:
    """`Catalog.match` as a query. A thread that fits several graphs is listed under each."""
    graphs = Catalog().graphs
    wanted = [graph for graph in graphs if graph.name == name]

    def named(names: list[str]) -> Q:
        digests = [Tag.key_digest(key, value) for key in METADATA_NAMES for value in names]
        return _tagged(Q(digest__in=digests))

    def names_of(found: list[Graph]) -> list[str]:
        return [text for g in found for text in (g.name, g.info.get("agent_name")) if text]

    nodes = Tag.objects.filter(thread=OuterRef("pk"), kind=Tag.Kind.NODE, name="")
    known = [node for graph in wanted for node in level_of(graph, "").get("nodes", ())]
    fits = Q(source__graph="") & Exists(nodes) & ~Exists(nodes.exclude(value__in=known))
    unnamed = ~named(names_of(graphs)) & (Q(source__graph=name) | fits)
    return Q(graph=name) | (Q(graph="") & (named([name, *names_of(wanted)]) | unnamed))
