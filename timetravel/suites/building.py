"""Making a case of each thread that a search found."""

from dataclasses import dataclass, field
from typing import Any

from django.db.models import QuerySet

from timetravel.access.permissions import Permission, require
from timetravel.audit.actors import Actor
from timetravel.errors import Conflict, Invalid
from timetravel.formats import channels
from timetravel.graphs.forks import names_node
from timetravel.models import Checkpoint, Source, Thread
from timetravel.models.suites import Case, Suite

from .checking import MAX_CASE_NAME, checked_suite_name, defaults
from .definitions import Definition
from .editing import save_case

MAX_THREADS = 100
STARTS = {
    "last_turn": "The start of its latest turn",
    "first_turn": "The start of its first turn",
    "node": "Just before a node last ran",
}


@dataclass(slots=True)
class Built:
    suite: Suite | None = None
    cases: list[Case] = field(default_factory=list)
    skipped: list[tuple[Thread, str]] = field(default_factory=list)  # each with the reason


def build_suite(
    *,
    actor: Actor,
    suite: str,
    source: Source,
    threads: QuerySet[Thread],
    start: str = "last_turn",
    node: str = "",
    limit: int = 20,
    graph: str = "",
    definition: dict[str, Any] | None = None,
) -> Built:
    """From the first `limit` threads of the source. Each case is saved on its own."""
    require(actor, Permission.EXPERIMENT, source)
    name, built = checked_suite_name(suite), Built()
    Definition.read(defaults() | (definition or {}))
    if start not in STARTS:
        raise Invalid(f"start must be one of {', '.join(STARTS)}.", field="start")
    if (start == "node") != bool(node):
        raise Invalid("To start before a node, both choose that and name the node.", field="node")
    if not 1 <= limit <= MAX_THREADS:
        raise Invalid(f"Take from 1 to {MAX_THREADS} threads at a time.", field="limit")
    for thread in threads.filter(source=source)[:limit]:
        try:
            point = starting_point(thread, start, node)
            same = thread.cases.filter(suite__name=name, **point.key._asdict())
            wanted = Definition.read(defaults() | (definition or {}))
            if any(Definition.read(case.definition) == wanted for case in same):
                raise Conflict("The suite has this case already.")
            case = save_case(
                actor=actor,
                suite=name,
                thread=thread,
                **point.key._asdict(),
                name=_free_name(name, thread, point, node),
                graph=graph,
                definition=definition,
            )
        except (Invalid, Conflict) as error:
            built.skipped.append((thread, str(error)))
        except Thread.DoesNotExist:
            continue  # it was erased meanwhile
        else:
            built.cases.append(case)
            built.suite = case.suite
    if not built.cases:
        why = built.skipped[0][1] if built.skipped else f"No thread of {source} matches."
        raise Invalid(f"No case was saved. {why}")
    return built


def starting_point(thread: Thread, start: str, node: str) -> Checkpoint:
    newest = thread.checkpoint_set.defer("stored").order_by("-checkpoint_id")
    if start != "node":
        turns = newest.filter(ns="", origin="input")
        if found := turns.first() if start == "last_turn" else turns.last():
            return found
        raise Invalid("The start of its turn is not in the archive.")
    for point in newest.iterator():
        prefix = f"{channels.graph_path(point.ns)}|" * bool(point.ns)
        if any(names_node([node], prefix + name) for name in point.summary.get("next", [])):
            return point
    raise Invalid(f"It never reached {node}.")


def _free_name(suite: str, thread: Thread, point: Checkpoint, node: str) -> str:
    where = f"before {node[:60]}" if node else f"from step {point.step}"
    stem = " ".join(f"{thread.thread_id[: MAX_CASE_NAME - 90]} {where}".split())
    taken = set(Case.objects.filter(suite__name=suite).values_list("name", flat=True))
    names = (stem if number == 1 else f"{stem} ({number})" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
