"""Who set a field or a message, and what it was before, along one step's own ancestry."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any

import msgpack

from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.formats import channels
from timetravel.formats.chat import read_message
from timetravel.formats.rows import Key, WriteRow
from timetravel.formats.tasks import Kind
from timetravel.formats.values import Unreadable, same
from timetravel.models import Decision

from .conversation import reference_of
from .states import ABSENT, WriteScan, ancestry, prefetch, read_field, skips_steps

KINDS = ("node", "input", "caller", "initial", "person", "edit", "unknown")
_DESCRIPTIONS = {
    "input": "the input",
    "caller": "the enclosing graph",
    "initial": "the start of a run",
    "edit": "an edit from outside",
}
_UNREADABLE = "The step before this one is missing or unreadable, so it may have been set earlier."
_SKIPPED = "The application saved several steps as one, so it is not known which node it was."
_NO_WRITE = "No stored write names this field, so this is what ran in the step."
_ALSO_EDITED = "The application also changed it from outside as it resumed the run."
_ALSO_DECIDED = "{} also changed it, with the decision that resumed the run."

PAGE = 10
_MAX_FIELDS = 200
# A page of large values ends early, though never before it has this many.
_FEWEST, _PAGE_BYTES = 2, 3 * 2**20
_MAX_HINTS = 6


@dataclass(frozen=True, slots=True)
class Author:
    """Who made a change: a node, a run's input, a person, or an edit from outside.

    `names` are nodes or a person. `trail` is another graph's step, where the story goes on.
    """

    kind: str
    names: tuple[str, ...] = ()
    reason: str = ""
    review: int | None = None
    doubt: str = ""
    trail: Key | None = None

    @property
    def description(self) -> str:
        """What to call an author that has no names."""
        return _DESCRIPTIONS.get(self.kind, "an unknown step")


@dataclass(frozen=True, slots=True)
class Version:
    """A value, and the one that it replaced. Either may be `ABSENT`."""

    name: str
    step: Step
    author: Author
    value: Any
    before: Any


@dataclass(frozen=True, slots=True)
class Versions:
    """A page of versions, newest first. `older` is the checkpoint ID that starts the next."""

    versions: list[Version] = field(default_factory=list)
    older: str = ""
    total: int | None = None
    note: str = ""


@dataclass(frozen=True, slots=True)
class LastSet:
    """A field's value, who set it last, and how many times it changed."""

    name: str
    value: Any
    step: Step | None
    author: Author
    changes: int


class Blame:
    """The history of the fields and messages of one checkpoint."""

    def __init__(self, history: ArchivedHistory, key: Key) -> None:
        self._history, self._key = history, key
        self._steps = Steps(history.thread)
        self._line = ancestry(self._steps, key)
        self._blind = {step.pk for step in self._line if _is_blind(self._steps, step)}

    def _changes(self, name: str, start: str = "") -> list[Step]:
        """The steps that changed a field, or may have, from the checkpoint `start` back."""
        ids = [step.checkpoint_id for step in self._line]
        line = self._line[ids.index(start) :] if start in ids else self._line
        return [s for s in line if name in s.summary.get("changed", ()) or s.pk in self._blind]

    def overview(self, values: dict[str, Any]) -> list[LastSet]:
        """Who last set each of the step's fields, the most recently set first."""
        changes = {name: self._changes(name) for name in islice(values, _MAX_FIELDS)}
        authors = _Authors(self._history, self._steps, [c[0] for c in changes.values() if c])
        unknown = Author("unknown", doubt="No stored step changed it.")
        found = [
            LastSet(name, values[name], steps[0], authors.of(steps[0], name), len(steps))
            if steps
            else LastSet(name, values[name], None, unknown, 0)
            for name, steps in sorted(changes.items())
        ]
        return sorted(found, key=lambda last: last.step.checkpoint_id if last.step else "")[::-1]

    def of_field(self, name: str, start: str = "", limit: int = PAGE) -> Versions:
        changes = self._changes(name, start)
        prefetch(self._history, [step.key for step in changes[: limit + 1]])
        readings, spent = [], 0
        for step in changes[: limit + 1]:
            readings.append(read_field(self._history, step.key, name))
            if (spent := spent + readings[-1].size) > _PAGE_BYTES and len(readings) > _FEWEST:
                break
        values = [reading.value for reading in readings]
        if len(values) == len(changes) <= limit:
            values.append(ABSENT)
        shown = changes[: len(values) - 1]
        authors = _Authors(self._history, self._steps, shown)
        return Versions(
            [
                Version(name, step, authors.of(step, name), value, before)
                for step, (value, before) in zip(shown, pairwise(values), strict=True)
                if value is not ABSENT or before is not ABSENT
            ],
            older=changes[len(shown)].checkpoint_id if len(shown) < len(changes) else "",
            total=None if self._blind else len(self._changes(name)),
            note=next((reading.note for reading in readings if reading.note), ""),
        )

    def of_message(self, name: str, reference: str, start: str = "", limit: int = PAGE) -> Versions:
        search = _MessageSearch(self._history, self._changes(name, start), name, reference)
        found = list(islice(search.changes(), limit + 1))
        authors = _Authors(self._history, self._steps, [step for step, _, _ in found])
        versions = [
            Version(name, step, authors.of(step, name, _needles(reference, value)), value, before)
            for step, value, before in found[:limit]
        ]
        older = found[limit][0].checkpoint_id if len(found) > limit else ""
        return Versions(versions, older, None if older or start else len(found), search.note)


def _is_blind(steps: Steps, step: Step) -> bool:
    """Whether what this step changed is unknown. Only an unreadable checkpoint has no size."""
    pair = [step, steps.get(step.parent)] if step.parent_id else [step]
    return any(not one or ("flaw" in one.summary and "size" not in one.summary) for one in pair)


class _Authors:
    """Finds who made the changes of some steps. It fetches all that it needs at once."""

    def __init__(self, history: ArchivedHistory, steps: Steps, wanted: Sequence[Step]) -> None:
        self._history, self._steps = history, steps
        parents = {step.parent for step in wanted if step.parent in steps}
        prefetch(history, parents)
        tags = {tag for step in wanted if 0 < (tag := step.summary.get("run", 0)) < 2**63}
        decided = Decision.objects.filter(review__thread=history.thread, run__in=tags)
        rows = decided.values_list("run", "actor_name", "reason", "review")
        self._people = {
            run: Author("person", (name,), reason, review) for run, name, reason, review in rows
        }
        self._called = [step for step in steps.values() if step.enclosing_id]

    def of(self, step: Step, field: str, needles: Sequence[bytes] = ()) -> Author:
        """Who changed a field. `needles` tell parallel writers apart by what they wrote."""
        if _is_blind(self._steps, step):
            return Author("unknown", doubt=_UNREADABLE)
        outsider = self._people.get(step.summary.get("run", 0), Author("edit"))
        if step.origin in ("update", "fork"):
            return outsider
        if step.origin == "input":
            return Author("initial")
        ran = tuple(sorted(set(step.summary.get("nodes", ())) - {channels.START}))
        if skips_steps(self._steps, step):
            return Author("unknown", ran, doubt=_SKIPPED)
        writes = self._writes(step, field)
        writes = [w for w in writes if any(text in w.value.data for text in needles)] or writes
        by_nodes = [write for write in writes if write.task_id != channels.NULL_TASK]
        if writes and not by_nodes:
            return outsider
        if not ran and step.summary.get("nodes"):
            caller = Key(step.enclosing_ns, step.enclosing_id)
            trail = caller if caller in self._steps else None
            return Author("caller", trail=trail) if step.ns else Author("input")
        if not ran:
            return Author("unknown", doubt="The store does not say what ran in this step.")
        author = self._nodes(step, ran, by_nodes)
        if len(by_nodes) == len(writes):
            return author
        doubt = _ALSO_DECIDED.format(*outsider.names) if outsider.names else _ALSO_EDITED
        return replace(author, doubt=doubt)

    def _writes(self, step: Step, field: str) -> list[WriteRow]:
        stored = self._history.writes(step.parent) if step.parent in self._steps else ()
        return [write for write in stored if write.channel in (field, channels.ROOT)]

    def _nodes(self, step: Step, ran: tuple[str, ...], writes: list[WriteRow]) -> Author:
        names, ids = ran, {write.task_id for write in writes}
        parent = self._steps.get(step.parent)
        # With one node there is nothing to tell apart, unless its error handler stood in for it.
        if writes and parent and (len(ran) > 1 or parent.summary.get("raised")):
            tasks = [task for task in self._history.tasks(parent.key) if task.kind != Kind.OUTSIDE]
            names = tuple(sorted({task.name for task in tasks if task.name and task.id in ids}))
        if not (names and writes):
            return Author("node", ran, doubt=_NO_WRITE)
        inside = [
            called.key
            for called in self._called
            if (called.enclosing_ns, called.enclosing_id) == step.parent
            and called.ns.rpartition(":")[2].partition("|")[0] in ids
        ]
        return Author("node", names, trail=inside[-1] if inside else None)


def _needles(reference: str, item: Any) -> list[bytes]:
    """What a write of this message holds. It may have been written before it got its ID."""
    message = read_message(item)
    words = message.content[:80] if message and isinstance(message.content, str) else ""
    # The ID is framed as each encoding stores it, so that "ai-3" does not find "ai-30".
    framed = [msgpack.packb(reference, unicode_errors="replace"), json.dumps(reference).encode()]
    return [*framed, words.encode(errors="replace")] if words else framed


class _MessageSearch:
    """Finds the steps that changed one message, among the many that changed its list.

    It reads the list around each write that mentions the message. Where two readings differ and
    no write explains it, it halves the stretch between them.
    """

    def __init__(self, history: ArchivedHistory, steps: list[Step], name: str, ref: str) -> None:
        self._history, self._steps, self._name, self._reference = history, steps, name, ref
        self._seen: dict[int, Any] = {len(steps): ABSENT}
        self.note = ""

    def changes(self) -> Iterator[tuple[Step, Any, Any]]:
        needles = _needles(self._reference, self._at(0))
        scan = WriteScan(self._history.thread, [self._name])
        mentions = {key for key, _ in scan.containing(*needles)}
        hints = [
            index
            for index, step in enumerate(self._steps)
            if step.parent in mentions or step.origin == "update"
        ]
        hints = hints[:_MAX_HINTS] + hints[-_MAX_HINTS:]
        probes = sorted({0, len(self._steps), *hints, *(index + 1 for index in hints)})
        prefetch(self._history, [self._steps[index].key for index in probes[:-1]])
        for newer, older in pairwise(probes):
            yield from self._between(newer, older)

    def _between(self, newer: int, older: int) -> Iterator[tuple[Step, Any, Any]]:
        if same(self._at(newer), self._at(older)):
            return
        if older == newer + 1:
            yield self._steps[newer], self._at(newer), self._at(older)
        else:
            yield from self._between(newer, (newer + older) // 2)
            yield from self._between((newer + older) // 2, older)

    def _at(self, index: int) -> Any:
        if index not in self._seen:
            items, _, note = read_field(self._history, self._steps[index].key, self._name)
            self.note = self.note or note
            listed = enumerate(items if isinstance(items, list) else [])
            found = (item for at, item in listed if reference_of(item, at) == self._reference)
            self._seen[index] = items if isinstance(items, Unreadable) else next(found, ABSENT)
        return self._seen[index]
