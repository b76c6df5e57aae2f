"""What the agent did, step by step, for the report."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from django.db import DatabaseError, InterfaceError

from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import Step, Steps
from timetravel.formats import channels
from timetravel.formats.diffing import diff_fields
from timetravel.formats.rows import Key
from timetravel.formats.state import State
from timetravel.formats.wording import tally
from timetravel.logs.levels import level_name

from .gathering import Evidence
from .wording import Fact, as_facts, as_text, change_facts, utc

MAX_STEP_LINES = 50
_ORIGINS = {"input": "Input", "update": "Edit", "fork": "Fork"}


class Story:
    """The steps, oldest first, each with what it changed and what was logged."""

    def __init__(self, evidence: Evidence) -> None:
        self._shown, self._history = evidence.shown, ArchivedHistory(evidence.thread)
        self._steps = Steps(evidence.thread)
        self._last: tuple[Key | None, State] = None, State()
        self._final = State()
        self._lines: dict[Key | None, list[Fact]] = defaultdict(list)
        self._counts: Counter[Key | None] = Counter()
        for link in evidence.links():
            self._counts[key := link.step_in(self._steps)] += 1
            if self._counts[key] <= MAX_STEP_LINES:
                label = f"{level_name(link.line.level)} log{'' if link.exact else ' (inferred)'}"
                self._lines[key].append((label.strip(), as_text(self._shown(link.line.message))))
        self._outside = defaultdict(list)
        for action in evidence.thread.outside_actions.order_by("pk"):
            self._outside[action.ns, action.checkpoint_id].append(action.get_kind_display())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        latest: dict[str, str] = {}
        for step in self._steps.values():
            before, latest[step.ns] = latest.get(step.ns), step.checkpoint_id
            nodes = [node for node in step.summary.get("nodes", ()) if node != channels.START]
            yield {
                "step": step,
                "title": tally(nodes) or _ORIGINS.get(step.origin, "Start"),
                "branches": step.parent in self._steps and step.parent_id != before,
                "time": utc(step.time),
                "subgraph": channels.graph_path(step.ns),
                "marks": [*self._outside[step.key], *self._marks(step)],
                "facts": list(self._facts(step)),
            }

    def _marks(self, step: Step) -> Iterator[str]:
        if step.parent_id and step.parent not in self._steps:
            yield "The step before it is not stored"
        if step.gone:
            yield "No longer at the source"
        if flaw := step.summary.get("flaw"):
            yield f"Unreadable: {flaw}"

    def _facts(self, step: Step) -> Iterator[Fact]:
        history = self._history
        try:
            known = self._last[0] == step.parent
            before = self._last[1] if known else history.state(step.parent)
            state, tasks = history.state(step.key), history.tasks(step.key)
        except (DatabaseError, InterfaceError):
            raise
        except Exception:  # a report is needed most when the archive was tampered with
            yield "Damaged", "The archived bytes of this step cannot be read."
            return
        self._last = step.key, state
        if step.key == history.thread.head:
            self._final = state
        if isinstance(state.input, dict):
            yield from as_facts(self._shown(state.input))
        elif state.input is not None:
            yield "Input", as_text(self._shown(state.input))
        if not state.problem:
            yield from change_facts(self._shown(diff_fields(before.values, state.values)))
        changed = step.summary.get("changed", ())
        yield from ((name, note) for name, note in state.notes.items() if name in changed)
        for task in tasks:
            asked = [("asked", question.value) for question in task.interrupts]
            said = [*asked, *(("was answered", answer) for answer in task.answers)]
            said += [("raised", task.error)] if task.error is not None else []
            for verb, value in said if task.name else ():
                yield f"Then {task.name} {verb}", as_text(self._shown(value))
        yield from self._lines[step.key]
        if (more := self._counts[step.key] - MAX_STEP_LINES) > 0:
            yield "More logs", f"{more:,} more lines are in the bundle's logs.jsonl."

    def final_state(self) -> list[Fact]:
        """Known once the steps have been gone through."""
        return as_facts(self._shown(self._final.values))
