"""Counting decisions and live runs, each once."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from django.db.models import Q, QuerySet

from timetravel.archive.buckets import Entries
from timetravel.formats import measures
from timetravel.models import Decision, Run, Source

from .names import DECISION, RUN
from .turns import Turn

_PAGE = 2000
# Keys are not in commit order, so one that is missing may yet appear.
_LATE_SECONDS, _LATE_KEYS = 600, 100
# Returns False if the row must be looked at again.
Count = Callable[[Entries, dict[str, Any]], bool]


def count_runs(turn: Turn) -> None:
    runs = Run.objects.values("pk", "live", "status", "finished_at", "result", "thread__source")
    _follow(turn, "run", runs, "thread__source", _count_run)
    source = "review__thread__source"
    decisions = Decision.objects.values("pk", "action", "created_at", "review__asked_at", source)
    _follow(turn, "decision", decisions, source, _count_decision)


def _count_run(entries: Entries, run: Mapping[str, Any]) -> bool:
    if not run["live"]:
        return True
    if run["status"] in Run.ACTIVE:
        return False
    when = run["finished_at"].timestamp() if run["finished_at"] else time.time()
    outcome = Run.Status.UNKNOWN if "settled_by" in run["result"] else run["status"]
    entries.at(when, RUN, str(outcome)).count += 1
    entries.add(when, measures.load(run["result"].get("measures", {})))
    return True


def _count_decision(entries: Entries, decision: Mapping[str, Any]) -> bool:
    if decision["action"] != Decision.Action.SAVE:
        waited = (decision["created_at"] - decision["review__asked_at"]).total_seconds()
        entries.at(decision["created_at"].timestamp(), DECISION).time(max(0, waited))
    return True


def _follow(turn: Turn, name: str, rows: QuerySet[Any, Any], path: str, count: Count) -> None:
    """The cursor is the last key read, with the earlier ones that are still awaited."""
    last, awaited = turn.cursors.get(name, (0, []))
    now, again = time.time(), dict(awaited)
    found = list(rows.filter(Q(pk__gt=last) | Q(pk__in=again)).order_by("pk")[: _PAGE + len(again)])
    sources = Source.objects.exclude(kind=Source.Kind.EXPERIMENTS).values_list("pk", flat=True)
    entries = {key: Entries(key) for key in sources}
    for row in found:
        key = row["pk"]
        again |= dict.fromkeys(range(max(last + 1, key - _LATE_KEYS), key), now)
        again[key], last = now, max(last, key)
        if row[path] not in entries or count(entries[row[path]], row):
            del again[key]
    turn.behind |= len(found) >= _PAGE + len(awaited)
    if found or awaited:
        waiting = [pair for pair in again.items() if pair[1] > now - _LATE_SECONDS]
        with turn.committing(**{name: (last, waiting)}):
            for key in sorted({row[path] for row in found} & entries.keys()):
                entries[key].save()
