"""The columns that lists and timelines read, worked out from the stored bytes."""

from collections.abc import Callable, Container, Iterable
from typing import Any

from django.db.models import Count, Max, Min, Q

from timetravel.accounts.masking import masks_for
from timetravel.formats import channels
from timetravel.formats.history import History
from timetravel.formats.outline import Outline, changed_fields
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Task
from timetravel.formats.values import MASK, plain
from timetravel.models import Checkpoint, Thread

from . import sql, stories
from .business_keys import is_withheld
from .history import ArchivedHistory, aware
from .store_claims import author_of

# Raise this when a change here or in `formats` reads old rows differently. Threads with another
# version are derived again at the next start.
VERSION = 6
MAX_KEYS = 20
_PAGE = 200
_GROWTH_BYTES, _GROWTH_FACTOR = 50_000, 3


def checkpoint_columns(history: ArchivedHistory, outline: Outline) -> dict[str, Any]:
    """A checkpoint's derived columns. `summary` holds only names, which no store encrypts."""
    tasks, parent = history.tasks(outline.key), history.predecessor(outline)
    known = not outline.problem and (not outline.parent or (parent and not parent.problem))
    wrote = [(task.name or "?", write.channel) for task in tasks for write in task.writes]
    summary = {
        "nodes": history.producers(outline),
        "next": history.next_nodes(outline.key),
        "changed": changed_fields(parent, outline) if known else [],
        "raised": sorted({name for name, channel in wrote if channel == channels.ERROR}),
        "asked": sorted({name for name, channel in wrote if channel == channels.INTERRUPT}),
        "flaw": outline.flaw and outline.flaw.reason,
        "size": outline.size,
        "dropped": channels.START in outline.triggers and dropped_input(history, outline, tasks),
        "run": author_of(outline),
    }
    enclosing = outline.enclosing or Key("", "")
    return {
        "time": outline.time,
        "step": outline.step,
        "origin": outline.origin,
        "enclosing_ns": enclosing.ns,
        "enclosing_id": enclosing.checkpoint_id,
        "unreadable": outline.flaw is not None,
        "summary": {name: value for name, value in summary.items() if value},
        **stories.story_columns(history, outline),
    }


def dropped_input(history: History, outline: Outline, tasks: list[Task]) -> list[str]:
    """The keys of a run's input that the graph did not take into its state."""
    start = next((task for task in tasks if task.name == channels.START and task.finished), None)
    if start is None or (contents := history.contents(outline.key)) is None:
        return []
    given, taken = contents.value(channels.START), {write.channel for write in start.writes}
    if not isinstance(given, dict) or channels.ROOT in taken:
        return []
    # LangGraph before format 3 treats a None as no value at all.
    passed = [key for key, value in given.items() if value is not None]
    return sorted(key[:100] for key in passed if isinstance(key, str) and key not in taken)[:20]


def has_grown(before: int, after: int) -> bool:
    """Whether a state's size rose so much in one step that it is a finding."""
    return bool(before) and after >= max(before + _GROWTH_BYTES, before * _GROWTH_FACTOR)


def learn(history: ArchivedHistory, outlines: Iterable[Outline]) -> bool:
    """Take in new checkpoints. True if they change how the thread's earlier ones are read."""
    thread = history.thread
    before = {path: shape.bearing for path, shape in history.shapes.items()}
    for outline in sorted(outlines, key=lambda outline: outline.key.checkpoint_id):
        history.shape(outline.key.ns).learn(outline)
        if not outline.key.ns:
            given = {
                name: MASK if is_withheld(thread, outline, name) else value
                for name, value in outline.given.items()
            }
            newest = outline.key.checkpoint_id >= thread.head_id
            if history.last_keys == (offered := (repr(given), newest)):
                continue  # every checkpoint of one call has the same
            history.last_keys = offered
            masked = masks_for(thread.source).value(given)
            keys = {name: plain(value) for name, value in masked.items() if len(str(value)) <= 200}
            merged = thread.keys | keys if newest else keys | thread.keys
            thread.keys = dict(sorted(merged.items())[:MAX_KEYS])
    thread.shapes = {path: shape.dump() for path, shape in sorted(history.shapes.items())}
    return any(history.shapes[path].bearing != bearing for path, bearing in before.items())


def derive_again(
    history: ArchivedHistory,
    which: Q,
    skip: Container[Key] = (),
    columns: Callable[[ArchivedHistory, Outline], sql.Columns] = checkpoint_columns,
) -> None:
    """Refresh the derived columns of some of a thread's stored checkpoints."""
    found = history.thread.checkpoint_set.filter(which).values_list("pk", "ns", "checkpoint_id")
    keys = [pk for pk, ns, checkpoint_id in found if Key(ns, checkpoint_id) not in skip]
    for start in range(0, len(keys), _PAGE):
        page = list(Checkpoint.objects.filter(pk__in=keys[start : start + _PAGE]))
        history.preload(page)
        changes = [
            columns(history, outline) | {"id": checkpoint.pk}
            for checkpoint in page
            if (outline := history.outline(checkpoint.key))
        ]
        sql.update(Checkpoint, changes)


def count_stored(thread: Thread) -> None:
    """Set the thread's head, counts, times and story from its archived checkpoints."""
    totals = thread.checkpoint_set.aggregate(
        head=Max("checkpoint_id", filter=Q(ns="", gone=False)),
        last=Max("checkpoint_id", filter=Q(ns="")),
        count=Count("pk"),
        flawed=Count("pk", filter=Q(unreadable=True)),
        started=Min("time"),
        updated=Max("time"),
        **stories.TOTALS,
    )
    stories.recount(thread, totals)
    thread.head_id = totals["head"] or totals["last"] or ""
    thread.checkpoint_count, thread.unreadable_count = totals["count"], totals["flawed"]
    thread.started_at = totals["started"] or thread.started_at
    thread.updated_at = totals["updated"] or thread.updated_at


def count_new(thread: Thread, outlines: list[Outline]) -> None:
    """Add new checkpoints to a thread's counts. They must be later than any that is `gone`."""
    roots = [outline.key.checkpoint_id for outline in outlines if not outline.key.ns]
    times = [outline.time for outline in outlines if outline.time]
    if thread.checkpoint_count:
        times += [aware(thread.started_at), aware(thread.updated_at)]
    thread.head_id = max([*roots, thread.head_id])
    thread.checkpoint_count += len(outlines)
    thread.unreadable_count += sum(1 for outline in outlines if outline.flaw is not None)
    thread.started_at = min(times, default=thread.started_at)
    thread.updated_at = max(times, default=thread.updated_at)
