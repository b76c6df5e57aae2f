"""Who made a change: a node, a run's input, a person, or an edit from outside."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import Step, Steps
from timetravel.formats import channels
from timetravel.formats.rows import Key, WriteRow
from timetravel.formats.tasks import Kind
from timetravel.models import Decision

from .reading import prefetch, skips_steps

KINDS = ("node", "input", "caller", "initial", "person", "edit", "unknown")
_UNREADABLE = "The step before this one is missing or unreadable, so it may have been set earlier."
_SKIPPED = "The application saved several steps as one, so it is not known which node it was."
_NO_WRITE = "No stored write names this field, so this is what ran in the step."
_ALSO_EDITED = "The application also changed it from outside as it resumed the run."


@dataclass(frozen=True, slots=True)
class Author:
    """`names` are nodes or a person. `trail` is another graph's step, where the story goes on."""

    kind: str
    names: tuple[str, ...] = ()
    reason: str = ""
    review: int | None = None
    doubt: str = ""
    trail: Key | None = None


def is_blind(steps: Steps, step: Step) -> bool:
    """Whether what this step changed is unknown. Only an unreadable checkpoint has no size."""
    pair = [step, steps.get(step.parent)] if step.parent_id else [step]
    return any(not one or ("flaw" in one.summary and "size" not in one.summary) for one in pair)


class Authors:
    """Fetches at once all that it takes to attribute the changes of these steps."""

    def __init__(self, history: ArchivedHistory, steps: Steps, wanted: Sequence[Step]) -> None:
        self._history, self._steps = history, steps
        parents = {step.parent for step in wanted if step.parent in steps}
        prefetch(history, parents)
        tags = {tag for step in wanted if 0 < (tag := step.summary.get("run", 0)) < 2**63}
        decided = Decision.objects.filter(review__thread=history.thread, run__in=tags)
        self._people = {
            run: Author("person", (name,), reason, review)
            for run, name, reason, review in decided.values_list(
                "run", "actor_name", "reason", "review"
            )
        }
        self._called = [step for step in steps.values() if step.enclosing_id]

    def of(self, step: Step, field: str, needles: Sequence[bytes] = ()) -> Author:
        """`needles` tell apart parallel writers of a list, by what their writes hold."""
        if is_blind(self._steps, step):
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
        return replace(author, doubt=_ALSO_EDITED) if len(by_nodes) < len(writes) else author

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
