"""Running one case of a suite, with no archive and no store, and noting what it does."""

import json
from contextlib import AsyncExitStack
from typing import Any

from langgraph.graph.state import CompiledStateGraph

from timetravel.formats import channels
from timetravel.formats.history import RowHistory, inherited_writes, open_levels
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.formats.trace import Lineage, Trace, trace_from, written_values

from .classes import require_allowed
from .compat import Graph
from .context import open_to_read
from .fields import editable_fields, levels
from .fork import run_fork
from .json_rows import as_shown
from .link import WorkerLink
from .loader import LoadedGraph
from .protocol.cases import Observation, job_of
from .protocol.forks import GUARDED, SAFE, BlockedCall, ForkJob, names_node
from .protocol.setup import SETUP
from .values import equal


async def run_case(
    loaded: LoadedGraph, link: WorkerLink, case: dict[str, Any], allowed: list[str] | None
) -> Observation:
    """With `allowed`, the case is from a file, and names no other class that is not safe."""
    job, saved = job_of(case), list[Row]()
    assert job.start is not None
    start, baseline = RowHistory(job.checkpoints, ()).outline(job.start), case["baseline"]["values"]
    async with AsyncExitStack() as stack:
        graph = await open_to_read(loaded, job.as_origin(), stack)
        if allowed is not None:
            require_allowed(graph, case, allowed)
        unknown = _unknown_names(graph, case)
        meant = as_shown(graph, baseline) if start and start.listing else {}

    outcome = await run_fork(loaded, job, link, lambda offers: saved.extend(r for r, _ in offers))
    shared = ("traceback", "first_values", "values", "effects", "notes", "code", "left_running")
    seen = Observation(**{name: getattr(outcome, name) for name in shared})
    seen.unclassified, seen.unsure_context = outcome.unclassified, outcome.unsure_context
    seen.needs_setup = bool(outcome.unclassified) or outcome.field == SETUP
    seen.visited, seen.not_entered = outcome.path, outcome.not_entered
    if start and start.sends and any(f["kind"] in ("empty", "missing") for f in case["faults"]):
        seen.notes.append("The next nodes were sent their own arguments, which have no fault.")
    if outcome.blocked:
        seen.problem = " ".join(dict.fromkeys(map(_why_blocked, outcome.blocked)))
    elif outcome.status == "refused" or outcome.ending == "step_limit":
        seen.problem = outcome.error
    else:
        seen.error = outcome.error
        _trace(seen, job, job.start, saved, outcome.ending or "error")
        seen.problem = _vacuous(unknown, seen)
        # A value that a server's JSON only writes in another form has not drifted.
        now = seen.trace.values if seen.trace else {}
        now |= {k: baseline[k] for k in meant.keys() & now.keys() if equal(meant[k], now[k])}
    return seen


def _trace(seen: Observation, job: ForkJob, start: Key, saved: list[Row], ending: str) -> None:
    new = [row for row in saved if isinstance(row, CheckpointRow)]
    # A DeltaChannel's value is rebuilt from the writes before the start too.
    past = RowHistory(job.checkpoints, job.writes)
    around = open_levels(past, start)
    writes = [write for key in past.rows for write in inherited_writes(past, around, key)]
    writes += [row for row in saved if isinstance(row, WriteRow)]
    history = RowHistory([*job.checkpoints, *new], writes)
    outlines = [outline for row in new if (outline := history.outline(row.key))]
    links = [Lineage(outline.key, outline.parent, outline.enclosing) for outline in outlines]
    first = next(link.key for link in links if link.parent == start)
    trace: Trace = trace_from(history, links, first)
    trace.ending, seen.trace = ending, trace
    if not start.ns and history.next_nodes(first) == [channels.START]:
        # A turn's own input is part of what it started with.
        applied = next((link.key for link in links if link.parent == first), first)
        seen.first_values |= written_values(history, applied)


def _why_blocked(call: BlockedCall) -> str:
    if call.reason == "unclassified":
        return f"The node {call.name} is neither safe nor guarded, so it did not run."
    if call.kind == "tool":
        cure = f"add it to safe_tools under [experiments], or set {SAFE} in its metadata"
    else:
        cure = (
            f"say so on the graph's set-up page, drop its {GUARDED} mark, or take it out of "
            "guarded_nodes and save the case again"
        )
    why, reuse = "the original run has no result of it", ""
    if call.has_recording:
        why = "its arguments differ from the recorded ones"
        if call.cannot_compare:
            why = "a checkpoint does not keep the arguments of an @task to compare"
        reuse = " Or let the case reuse recorded results whatever the arguments."
    return (
        f"The {call.kind} {call.name} is guarded and {why}, so it was not called. "
        f"Give it a result in the case or, if it is safe to call, {cure}.{reuse}"
    )


def _unknown_names(graph: Graph, case: dict[str, Any]) -> list[dict[str, Any]]:
    """The expectations that name a node or a field which the code no longer has."""
    nodes = [f"{at}|{n}".removeprefix("|") for at, g in levels(graph).items() for n in g.nodes]
    fields = editable_fields(graph) if isinstance(graph, CompiledStateGraph) else {}

    def is_lost(entry: dict[str, Any]) -> bool:
        if entry["kind"] == "avoids":
            return not any(names_node([entry["node"]], path) for path in nodes)
        if entry["kind"] == "unchanged" and fields and channels.ROOT not in fields:
            return not {entry["field"], entry["field"].partition(".")[0]} & fields.keys()
        return False

    return list(filter(is_lost, case["expectations"]))


def _vacuous(unknown: list[dict[str, Any]], seen: Observation) -> str:
    """After a renaming, "avoids" and "unchanged" would be met for ever."""
    for entry in unknown:
        if not any(names_node([entry.get("node", "")], path) for path in seen.visited):
            what = "node" if "node" in entry else "field"
            return f"The graph has no {what} {json.dumps(entry[what])}, which the case names."
    return ""
