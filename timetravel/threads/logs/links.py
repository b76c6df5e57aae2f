"""Which thread and step a line belongs to. Decided when reading, so arrival order is no matter."""

import datetime as dt
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, NamedTuple

from django.db import models
from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery

from timetravel.accounts.masking import masks_for
from timetravel.archive.erasure import MARGIN, MAX_THREADS_PER_KEY
from timetravel.archive.history import Steps
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, LogKey, LogLine, Tag, Thread
from timetravel.models.kinds import experiment_kinds

from .entries import level_name


@dataclass(frozen=True, slots=True)
class LineLink:
    """A log line, and the checkpoint that it belongs to."""

    line: LogLine
    checkpoint: Key | None  # None only if the thread has no root checkpoint
    exact: bool
    # Of an inferred link: the step that was being worked out at the line's time, if any was.
    running: Key | None = None

    @property
    def level(self) -> str:
        return level_name(self.line.level)

    @property
    def kind(self) -> str:
        return "exact" if self.exact else "inferred"

    def step_in(self, steps: Steps) -> Key | None:
        """The step to show it at: the one that its node made, or else the one before it."""
        if self.exact and self.checkpoint:
            return steps.result_of(self.checkpoint)
        return self.running or self.checkpoint


class _Root(NamedTuple):
    time: dt.datetime
    checkpoint_id: str
    origin: str
    summary: dict[str, Any]


def lines_of(thread: Thread) -> QuerySet[LogLine]:
    """The thread's log lines, oldest first."""
    if not LogLine.objects.exists():  # building the query takes milliseconds
        return LogLine.objects.none()
    lines = LogLine.objects.filter(source_name__in=["", thread.source.name])
    named = lines.filter(thread_digest=thread.digest).filter(_not_of_another(thread.pk))
    # By `thread_id`, which has no index, so that the planner starts from the thread's own rows.
    placed = lines.filter(
        thread_id="", checkpoint_id__in=thread.checkpoint_set.values("checkpoint_id")
    )
    keyed = _unplaced(lines).filter(
        ~_has_another_value(thread.pk),
        keys__digest__in=_rare_keys(thread.tags.all()).values("digest"),
        time__range=(thread.started_at - MARGIN, thread.updated_at + MARGIN),
    )
    found = named.values("pk").union(placed.values("pk"), keyed.values("pk"), all=True)
    return LogLine.objects.filter(pk__in=found).order_by("time", "pk")


def threads_of(lines: QuerySet[LogLine]) -> Q:
    """Selects each thread of which `lines_of` gives at least one of these lines."""
    lines = LogLine.objects.filter(pk__in=lines.values("pk"))
    unnamed, unplaced = lines.filter(thread_id=""), _unplaced(lines)

    naming = lines.filter(_from_source("source"), thread_digest=OuterRef("digest"))
    named = Thread.objects.filter(
        Exists(naming.filter(_not_of_another(OuterRef(OuterRef("pk"))))),
        digest__in=lines.values("thread_digest"),
    )
    placing = unnamed.filter(
        _from_source("thread__source"), checkpoint_id=OuterRef("checkpoint_id")
    )
    placed = Checkpoint.objects.filter(
        Exists(placing), checkpoint_id__in=unnamed.values("checkpoint_id")
    )
    sharing = unplaced.filter(
        ~_has_another_value(OuterRef(OuterRef(OuterRef("thread")))),
        _from_source("thread__source"),
        keys__digest=OuterRef("digest"),
        time__gte=OuterRef("start"),
        time__lte=OuterRef("end"),
    )
    tags = Tag.objects.filter(digest__in=LogKey.objects.filter(line__in=unplaced).values("digest"))
    span = {"start": F("thread__started_at") - MARGIN, "end": F("thread__updated_at") + MARGIN}
    keyed = _rare_keys(tags).annotate(**span).filter(Exists(sharing))
    found = named.values("pk").union(placed.values("thread"), keyed.values("thread"), all=True)
    return Q(pk__in=found)


def link_lines(
    thread: Thread, lines: Iterable[LogLine], masks: Masks | None = None
) -> list[LineLink]:
    """A link to a masked copy of each line, in order. It takes at most two queries of its own."""
    masks = masks or masks_for(thread.source)
    lines = [_masked(line, masks) for line in lines]
    archived: dict[str, list[str]] = defaultdict(list)
    named = thread.checkpoint_set.filter(
        checkpoint_id__in={line.checkpoint_id for line in lines} - {""}
    )
    for checkpoint_id, ns in named.order_by("ns").values_list("checkpoint_id", "ns"):
        archived[checkpoint_id].append(ns)
    roots = [] if all(line.checkpoint_id in archived for line in lines) else _roots(thread)

    def link(line: LogLine) -> LineLink:
        if spaces := archived.get(line.checkpoint_id):
            ns = line.ns if line.ns in spaces else spaces[0]
            return LineLink(line, Key(ns, line.checkpoint_id), exact=True)
        return _by_time(line, roots) if roots else LineLink(line, None, exact=False)

    return list(map(link, lines))


def gravest(links: list[LineLink], count: int) -> list[LineLink]:
    """The most serious of these lines, still in order of time."""
    kept = {link.line.pk for link in sorted(links, key=lambda link: -link.line.level)[:count]}
    return [link for link in links if link.line.pk in kept]


def _by_time(line: LogLine, roots: list[_Root]) -> LineLink:
    """Link a line to the node that was running at its time.

    A checkpoint is saved as its nodes end, so the one after a line is that of the line's node. A
    time that was cut to milliseconds or seconds stands for a span, in which several nodes may have
    run. Then it is the one that the line names, or else the one that ran longest.
    """
    start, end = line.time, line.time + _precision(line.time)
    first, last = (bisect_right(roots, time, key=lambda root: root.time) for time in (start, end))
    before = roots[max(first - 1, 0)]

    def fit(span: tuple[_Root, _Root]) -> tuple[bool, dt.timedelta]:
        began, made = span
        overlap = min(made.time, end) - max(began.time, start)
        return line.node in made.summary.get("nodes", ()), overlap

    spans = pairwise(roots[max(first - 1, 0) : last + 1])
    if not (runs := [(began, made) for began, made in spans if made.origin == "loop"]):
        return LineLink(line, Key("", before.checkpoint_id), exact=False)
    began, made = max(runs, key=fit)
    return LineLink(line, Key("", began.checkpoint_id), False, Key("", made.checkpoint_id))


def _precision(time: dt.datetime) -> dt.timedelta:
    if time.microsecond % 1000:
        return dt.timedelta()
    return dt.timedelta(microseconds=999 if time.microsecond else 999_999)


def _masked(line: LogLine, masks: Masks) -> LogLine:
    shown = copy(line)
    shown.message, shown.traceback = masks.text(line.message), masks.text(line.traceback)
    shown.fields = masks.value(line.fields)
    return shown


def _roots(thread: Thread) -> list[_Root]:
    """The root checkpoints by time. An unreadable one has none, and is a last resort."""
    rows = thread.checkpoint_set.filter(ns="").order_by("checkpoint_id")
    roots = list(starmap(_Root, rows.values_list(*_Root._fields)))
    timed = sorted((root for root in roots if root.time), key=lambda root: root.time)
    return timed or [root._replace(time=thread.started_at) for root in roots[:1]]


def _named_checkpoints() -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(checkpoint_id=OuterRef("checkpoint_id"))


def _not_of_another(thread: int | OuterRef) -> Q:
    """Leaves out the lines of another source's thread with the same ID, by checkpoint or time."""
    time = models.ExpressionWrapper(OuterRef("time"), models.DateTimeField())
    active = Thread.objects.filter(
        digest=OuterRef("thread_digest"),
        started_at__lte=time + MARGIN,
        updated_at__gte=time - MARGIN,
    )
    in_time = (
        ~Q(source_name="")
        | Exists(active.filter(pk=thread))
        | ~Exists(active.exclude(source__kind__in=experiment_kinds()))
    )
    unplaced = Q(checkpoint_id="") | ~Exists(_named_checkpoints())
    return Q(unplaced, in_time) | Q(Exists(_named_checkpoints().filter(thread=thread)))


def _has_another_value(thread: int | OuterRef) -> Exists:
    """Whether a line has one of the thread's keys only with other threads' values.

    Two customers may share an `account_id`, and the line of one names the other `user_id`.
    """
    name = Tag.objects.filter(digest=OuterRef("digest")).values("name")[:1]
    keys = LogKey.objects.filter(line=OuterRef("pk")).annotate(name=Subquery(name))
    own = Tag.objects.filter(thread=thread, kind=Tag.Kind.KEY, name=OuterRef("name"))
    in_line = LogKey.objects.filter(line=OuterRef(OuterRef("line")), digest=OuterRef("digest"))
    return Exists(keys.filter(Exists(own), ~Exists(own.filter(Exists(in_line)))))


def _unplaced(lines: QuerySet[LogLine]) -> QuerySet[LogLine]:
    return lines.filter(~Exists(_named_checkpoints()), thread_id="")


def _from_source(path: str) -> Q:
    return Q(source_name="") | Q(source_name=OuterRef(f"{path}__name"))


def _rare_keys(tags: QuerySet[Tag]) -> QuerySet[Tag]:
    """The business keys that few enough threads share to link a line by."""
    alike = Tag.objects.filter(digest=OuterRef("digest"))
    one_too_many = alike.exclude(thread__source__kind__in=experiment_kinds())[MAX_THREADS_PER_KEY:]
    return tags.filter(~Exists(one_too_many), kind=Tag.Kind.KEY)
