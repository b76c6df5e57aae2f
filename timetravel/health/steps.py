"""What a thread's new checkpoints say of its nodes' time and of conflicts between writers."""

from collections import defaultdict
from collections.abc import Sequence

from timetravel.archive.buckets import Entries
from timetravel.archive.catalog import Catalog
from timetravel.formats import channels
from timetravel.models import Checkpoint, Source, Thread

from .names import CONFLICT, NODE_TIME, WRITTEN

COLUMNS = (
    *("thread", "ns", "checkpoint_id", "parent_id"),
    *("revision", "gone", "time", "step", "origin", "summary"),
)
AT_ONCE = 1.0  # seconds
_DELIBERATE = ("fork", "update")


def node_label(ns: str, node: str) -> str:
    return "/".join(filter(None, (*channels.graph_path(ns).split("|"), node)))


def count_steps(
    entries: Entries, thread: Thread, steps: Sequence[Checkpoint], after: int, catalog: Catalog
) -> None:
    """`steps` are all of the thread's, in the order of their keys. Those past `after` are new."""
    source, stops = thread.source, _breakpoints(thread, catalog)
    watched = source.kind == Source.Kind.CHECKPOINTER or bool(source.report)
    by_key = {(step.ns, step.checkpoint_id): step for step in steps}
    latest: dict[tuple[str, str], Checkpoint] = {}  # child of each parent
    for step in steps:
        place = step.ns, step.parent_id
        parent, sibling = by_key.get(place), latest.get(place)
        if not step.gone:
            latest[place] = step
        if step.pk <= after or step.revision or step.time is None:
            continue
        when = step.time.timestamp()
        if parent and parent.time and _only_worked(parent, step, stops):
            for node in set(step.summary.get("nodes", ())) - {channels.START}:
                seconds = max(0, when - parent.time.timestamp())
                entries.at(when, NODE_TIME, node_label(step.ns, node)).time(seconds)
        ours = step.summary.get("run") or (sibling and sibling.summary.get("run"))
        clash = sibling is not None and _conflict(parent, sibling, step)
        if watched or step.summary.get("run") or (ours and clash):
            entries.at(when, WRITTEN).count += 1
            if clash:
                entries.at(when, CONFLICT).count += 1


def _conflict(parent: Checkpoint | None, *children: Checkpoint) -> bool:
    """A replay or an edit begins with a checkpoint that says so. New input at an old one does not,
    and neither does a second run from an edit, so those count only if both came at once.
    """
    first, second = sorted(children, key=lambda child: child.checkpoint_id)
    if second.origin in _DELIBERATE:
        return False
    if second.origin == "loop" and parent and parent.origin not in _DELIBERATE:
        return True
    if first.time is None or second.time is None:
        return False
    return abs((second.time - first.time).total_seconds()) < AT_ONCE


def _breakpoints(thread: Thread, catalog: Catalog) -> dict[str, set[str]]:
    """Keyed by the part of a checkpoint's summary in which the node shows at the pause."""
    stops: dict[str, set[str]] = defaultdict(set)
    levels = [{"before": thread.source.interrupt_before, "after": thread.source.interrupt_after}]
    for graph in catalog.match(thread).candidates:
        levels += graph.info.get("levels", {}).values()
    for level in levels:
        stops["next"].update(level.get("before", ()))
        stops["nodes"].update(level.get("after", ()))
    return stops


def _only_worked(parent: Checkpoint, step: Checkpoint, stops: dict[str, set[str]]) -> bool:
    """Time spent waiting for a person or for a retry is not the node's."""
    before = parent.summary
    if (parent.origin, step.origin) != ("loop", "loop") or parent.step is None:
        return False
    if step.step != parent.step + 1 or before.get("run") != step.summary.get("run"):
        return False
    stopped = any(names & {"*", *before.get(part, ())} for part, names in stops.items())
    return not (stopped or before.keys() & {"asked", "raised"})
