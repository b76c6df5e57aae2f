"""Saving, changing and deleting cases and suites, and accepting a new result."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, require
from timetravel.archive.graph_match import level_of
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.status import lock_thread, lock_threads
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.actions import drop_unneeded, start_experiment
from timetravel.experiments.queries import real_thread_of, starting_words
from timetravel.experiments.validation import (
    MAX_NAME,
    StartingPoint,
    check_fork,
    checked_name,
    hint_for,
)
from timetravel.formats import channels
from timetravel.formats.masks import has_mask
from timetravel.models import Case, CaseResult, Experiment, Source, Suite, SuiteRun, Thread
from timetravel.models.threads import Checkpoint
from timetravel.reviews.validation import check_storable
from timetravel.runner.protocol.cases import PARTS, Definition, Entry, fork_of, job_of
from timetravel.runner.protocol.forks import GOTO, names_node

from .files import MAX_CASES
from .queries import report_of
from .results import masked_entry
from .storage import encode, pack, recorded_trace

MAX_THREADS = 100
# Where the cases that are built from a search may start.
STARTS = {
    "last_turn": "The start of its latest turn",
    "first_turn": "The start of its first turn",
    "node": "Just before a node last ran",
}


def checked_suite_name(name: str) -> str:
    """The name, if it is fit to be typed in a shell and to name a file."""
    if not re.fullmatch(r"\w[\w-]*( [\w-]+)*", name := name.strip()) or len(name) > 80:
        raise Invalid(
            "Name the suite with up to 80 letters, digits, spaces, hyphens and underscores.",
            field="suite",
        )
    return name


def defaults() -> dict[str, Any]:
    """The definition of a new case."""
    config = conf.current().experiments
    return Definition(timeout=config.timeout, step_limit=config.step_limit).dump()


def checked_definition(
    point: StartingPoint, given: dict[str, Any], old: dict[str, Any]
) -> Definition:
    """`old` with the given parts in place of its own, checked against the graph.

    An entry that comes back as it was shown, masks and all, stands for the one in `old`.
    """
    old = Definition.read(old).dump()  # an older case lacks some parts
    definition, masks = Definition.read(old | given), masks_for(point.thread.source)

    def restored(part: str) -> Any:
        shown = [(masked_entry(entry, masks), entry) for entry in old[part]]
        entries = getattr(definition, part)
        return [next((real for seen, real in shown if seen == e), e) for e in entries]

    definition = replace(definition, **{part: restored(part) for part in PARTS})
    for entry in definition.results:
        _check_result(point, entry)
    if definition.timeout > (longest := conf.current().experiments.max_timeout):
        raise Invalid(f"The timeout must be at most {longest:g} seconds.", field="timeout")
    edits = check_fork(point, fork_of(definition)).edits
    for entry in definition.expectations:
        _check_expectation(point, entry)
    faults = [
        fault | {"value": edits[fault["field"]]} if fault["kind"] == "wrong" else fault
        for fault in definition.faults
    ]
    return replace(definition, faults=faults)


def root_fields(point: StartingPoint) -> list[str]:
    """The fields that the root graph declares. There are none where the state takes any key."""
    fields = level_of(point.graph, "").get("fields", {}) if point.graph else {}
    return [] if channels.ROOT in fields else list(fields)


def _check_result(point: StartingPoint, entry: Entry) -> None:
    """Refuse a result that no node could return. A tool may have any name: some are built late."""
    name, value = entry[entry["kind"]], entry["value"]
    check_storable(value, f"The result of {name}", "results")
    if has_mask(value):
        raise Invalid(f"Type the result of {name} in full, in place of its mask.", field="results")
    if entry["kind"] == "tool" or not (point.graph and point.node_paths):
        return
    known = [*point.node_paths, *point.graph.info.get("nodes", ())]
    path = next((path for path in known if names_node([name], path)), None)
    if path is None:
        raise Invalid(f"There is no node named {name!r}. {hint_for(name, known)}", field="results")
    level = point.graph.info["levels"].get(path.rpartition("|")[0], {})
    fields = list(level.get("fields", ()))
    if path not in point.node_paths or not fields or channels.ROOT in fields:
        return
    if not isinstance(value, dict):
        example = json.dumps({fields[-1]: "…"}, ensure_ascii=False)
        wanted = f"JSON of the fields that it returns, as in {example}"
        raise Invalid(f"The result of {name} must be {wanted}.", field="results")
    if unknown := next((field for field in value if field not in (*fields, GOTO)), None):
        problem = f"{name} cannot return {unknown!r}, which is no field."
        raise Invalid(f"{problem} {hint_for(unknown, fields)}", field="results")


def _check_expectation(point: StartingPoint, entry: Entry) -> None:
    """Refuse an unknown node or field, with which "avoids" and "unchanged" would always be met."""
    check_storable(entry.get("value"), "An expectation", "expectations")
    problem, paths, fields = "", point.node_paths, root_fields(point)
    name = entry.get("field", "").partition(".")[0]
    if has_mask(entry.get("value")):
        problem = f"Type the value that {entry['field']} is to have in place of its mask."
    elif "node" in entry and paths and not any(names_node([entry["node"]], p) for p in paths):
        problem = f"There is no node named {entry['node']!r}. {hint_for(entry['node'], paths)}"
    elif "field" in entry and fields and not {name, entry["field"]} & set(fields):
        problem = f"There is no field named {name!r}. {hint_for(name, fields)}"
    if problem:
        raise Invalid(problem, field="expectations")


@transaction.atomic
def save_case(
    *,
    actor: Actor,
    suite: str,
    thread: Thread,
    checkpoint_id: str,
    name: str,
    ns: str | None = None,
    graph: str = "",
    definition: dict[str, Any] | None = None,
) -> Case:
    """Save a checkpoint in a suite, which may be new. `definition` has a `Definition`'s keys."""
    require(actor, Permission.EXPERIMENT, thread.source)
    thread = lock_thread(thread.pk)  # so that retention cannot thin it meanwhile
    point = StartingPoint.find(thread, checkpoint_id, ns, graph)
    checked = checked_definition(point, definition or {}, defaults())
    if not point.history.next_nodes(point.key):
        raise Invalid("Nothing runs after this step. Save an earlier one.", field="checkpoint_id")
    home = _open_suite(suite, thread.source)
    if home.cases.count() >= MAX_CASES:
        raise Conflict(f"A suite holds at most {MAX_CASES} cases. Start another.")
    case = Case(
        suite=home,
        thread=thread,
        **point.key._asdict(),
        author=actor.name,
        graph=str(point.graph),
        definition=checked.dump(),
        baseline=encode(asdict(recorded_trace(point)), thread),
    )
    _store(case, name)
    _audit(actor, case, "saved")
    return case


@transaction.atomic
def change_case(
    *,
    actor: Actor,
    case: Case,
    name: str | None = None,
    definition: dict[str, Any] | None = None,
    revision: int | None = None,
) -> Case:
    """Change what is given of a case. `revision` is the one that the person was looking at."""
    case = _locked(actor, case)
    if revision not in (None, case.revision):
        raise Conflict("Somebody has changed this case meanwhile. Open it again.")
    point = StartingPoint(case.thread, case.key, case.graph)
    case.definition = checked_definition(point, definition or {}, case.definition).dump()
    case.revision += 1
    _store(case, case.name if name is None else name)
    _audit(actor, case, "changed")
    return case


def why_not_accept(result: CaseResult) -> str:
    if result.accepted:
        return "This result has been accepted."
    if result.revision != result.case.revision:
        return "The case has changed since this run. Run the suite again."
    if result.status in (CaseResult.Status.WAITING, CaseResult.Status.ERROR):
        return "The case did not finish, so it has no result to accept."
    return ""


@transaction.atomic
def accept_result(*, actor: Actor, result: CaseResult) -> None:
    """Make a result its case's baseline. Expectations stay as they are."""
    case = _locked(actor, result.case)
    result.refresh_from_db()
    result.case = case
    if problem := why_not_accept(result):
        raise Conflict(problem)
    report = report_of(result)
    if not (report.trace and report.drifted):
        raise Conflict("This result does not differ from its baseline.")
    Case.objects.filter(pk=case.pk).update(
        baseline=encode(asdict(report.trace), case.thread),
        accepted_by=actor.name,
        accepted_at=timezone.now(),
        revision=F("revision") + 1,
    )
    CaseResult.objects.filter(pk=result.pk).update(accepted=True)
    _audit(actor, case, "accepted a new result", suite_run=result.run_id, code=result.code)


@transaction.atomic
def restore_baseline(*, actor: Actor, case: Case, revision: int | None = None) -> None:
    """Compare with what the thread recorded again. `revision` is as for `change_case`."""
    case = _locked(actor, case)
    if revision not in (None, case.revision) and case.accepted_at:
        raise Conflict("Somebody has changed this case meanwhile. Open it again.")
    trace = recorded_trace(StartingPoint(case.thread, case.key, case.graph))
    case.baseline, case.revision = encode(asdict(trace), case.thread), case.revision + 1
    case.accepted_by, case.accepted_at = "", None
    case.save()
    _audit(actor, case, "went back to the recorded result")


@transaction.atomic
def delete_case(*, actor: Actor, case: Case) -> None:
    require(actor, Permission.EXPERIMENT, case.thread.source)
    real = real_thread_of(case.thread)
    lock_thread(real.pk)
    case = _locked(actor, case)
    Case.objects.filter(pk=case.pk).delete()
    SuiteRun.cancel_emptied()
    drop_unneeded(real)
    _audit(actor, case, "deleted")


@transaction.atomic
def delete_suite(*, actor: Actor, suite: Suite) -> None:
    """Delete a suite with its cases. A run that is under way stops when it finds its row gone."""
    require(actor, Permission.EXPERIMENT, suite.source)
    details = {"suite": suite.name, "change": "deleted", "cases": suite.cases.count()}
    kept = Thread.objects.filter(cases__suite=suite, experiment__deleted=True)  # for its cases
    real_threads = lock_threads(Thread.objects.filter(pk__in=kept.values("experiment__root")))
    Suite.objects.filter(pk=suite.pk).delete()
    for real in real_threads:
        drop_unneeded(real)
    record(Event.SUITE_CHANGED, actor=actor, source=suite.source, details=details)


class SkippedThread(NamedTuple):
    thread: Thread
    reason: str


@dataclass(slots=True)
class BuiltSuite:
    """The cases that were made from a search, and the threads that were left out."""

    suite: Suite | None = None
    cases: list[Case] = field(default_factory=list)
    skipped: list[SkippedThread] = field(default_factory=list)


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
) -> BuiltSuite:
    """Save a case of each of the source's first `limit` threads, each in its own transaction."""
    require(actor, Permission.EXPERIMENT, source)
    name, built = checked_suite_name(suite), BuiltSuite()
    wanted = Definition.read(defaults() | (definition or {}))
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
            built.skipped.append(SkippedThread(thread, str(error)))
        except Thread.DoesNotExist:
            continue  # it was erased meanwhile
        else:
            built.cases.append(case)
            built.suite = case.suite
    if not built.cases:
        why = built.skipped[0].reason if built.skipped else f"No thread of {source} matches."
        raise Invalid(f"No case was saved. {why}")
    return built


def starting_point(thread: Thread, start: str, node: str) -> Checkpoint:
    """The checkpoint that one of `STARTS` means in this thread."""
    newest = thread.checkpoint_set.defer("stored").order_by("-checkpoint_id")
    if start != "node":
        turns = newest.filter(ns="", origin="input")
        if found := turns.first() if start == "last_turn" else turns.last():
            return found
        raise Invalid("The start of its turn is not in the archive.")
    for point in newest.iterator():
        paths = (channels.node_path(point.ns, name) for name in point.summary.get("next", []))
        if any(names_node([node], path) for path in paths):
            return point
    raise Invalid(f"It never reached {node}.")


def open_as_experiment(*, actor: Actor, case: Case) -> Experiment:
    """Start an experiment with a case's faults, so that its every step can be looked into.

    Unlike a case, an experiment refuses an empty value that does not fit its field's type.
    """
    definition = Definition.read(case.definition)
    values = ArchivedHistory(case.thread).state(case.key).values
    fork = fork_of(definition)
    for fault in definition.faults_of("empty"):
        value = values.get(fault["field"])
        fork.edits[fault["field"]] = type(value)() if isinstance(value, str | list | dict) else None
    return start_experiment(
        actor=actor,
        thread=case.thread,
        **case.key._asdict(),
        name=case.name,
        reason=f"A case of the suite {case.suite}.",
        fork=replace(fork, unset=[fault["field"] for fault in definition.faults_of("missing")]),
        graph=case.graph,
        timeout=definition.timeout,
        step_limit=definition.step_limit,
    )


def _open_suite(name: str, source: Source) -> Suite:
    """The suite of this name, made if there is none, and locked."""
    source, name = source.origin or source, checked_suite_name(name)
    suite, _ = Suite.objects.get_or_create(name=name, defaults={"source": source})
    if suite.source_id != source.pk:
        raise Conflict(f"{suite.name} is the name of another source's suite. Choose another name.")
    return Suite.objects.select_for_update().get(pk=suite.pk)


def _store(case: Case, name: str) -> None:
    case.name = checked_name(name, "case")
    if Case.objects.filter(suite=case.suite, name=case.name).exclude(pk=case.pk).exists():
        raise Conflict(f"The suite {case.suite} already has a case of this name.")
    case.guarded_nodes = list(conf.current().experiments.guarded_nodes)
    job_of(pack(case))  # what could never run is refused now
    case.save()


def _locked(actor: Actor, case: Case) -> Case:
    """The case as it is now, with its thread locked, if the actor may change it."""
    require(actor, Permission.EXPERIMENT, case.thread.source)
    lock_thread(case.thread_id)
    return Case.objects.select_related("suite", "thread__source").get(pk=case.pk)


def _audit(actor: Actor, case: Case, change: str, **more: Any) -> None:
    """Write an audit entry on the case's thread, so that it is erased with it."""
    masks = masks_for(case.thread.source)
    details = {"suite": str(case.suite), "case": masks.text(case.name), "change": change, **more}
    if change in ("saved", "changed"):
        for part in PARTS:
            details[part] = [masked_entry(entry, masks) for entry in case.definition[part]]
        details["ignore"] = case.definition["ignore"]
    record(Event.SUITE_CHANGED, actor=actor, thread=case.thread, details=details)


def _free_name(suite: str, thread: Thread, point: Checkpoint, node: str) -> str:
    where = f"before {node[:60]}" if node else starting_words(point)
    stem = " ".join(f"{thread.thread_id[: MAX_NAME - 90]} {where}".split())
    taken = set(Case.objects.filter(suite__name=suite).values_list("name", flat=True))
    names = (stem if number == 1 else f"{stem} ({number})" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
