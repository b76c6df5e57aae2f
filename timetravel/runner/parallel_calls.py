"""Giving each answer to the tool call that asked for it, where one task makes several calls.

A ToolNode runs a message's calls side by side in one task. LangGraph hands that task's answers to
whichever call reaches `interrupt()` first, and runs every call again after each answer. Here each
call sees only its own answers, and a call that has finished is not made again.

Which call asked what, and each result, is noted in the store beside the task's own writes, under
task IDs that LangGraph does not know and so ignores. `patches` sends a ToolNode's calls here.
"""

from __future__ import annotations  # `Interrupt` is generic only in new versions

import hashlib
import json
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.types import Interrupt

from timetravel.formats.channels import CALL_NOTES, RESUME
from timetravel.formats.messages import result_in
from timetravel.formats.rows import Key
from timetravel.formats.values import plain

from .checkpoints import ThreadReader, address
from .compat import (
    RunningTask,
    calls_given_to,
    config_of_call,
    is_invalid_resume,
    messages_field,
    task_id_in,
    with_config_of_call,
    with_values,
)
from .pauses import Paused
from .values import shown

LEDGERS = "__timetravel_ledgers"  # in `configurable`: a `Ledger` for each task ID
_BATCH = "__timetravel_batch"
_NOBODY = ""  # the owner of an answer that no call was given
_NOT_PLACED = (
    "No tool call asked this question when the step ran again, so none was given the answer. "
    "The thread now waits at the question as it is asked today."
)
_TOO_LATE = "The tool call had already finished on an earlier answer, so it was not made again."
_Note = dict[str, Any]
_current_call: ContextVar[str] = ContextVar("timetravel_current_call", default="")


@dataclass(slots=True)
class Ledger:
    """What is known about one paused task. `number` and `digest` are of its latest question."""

    place: Any  # the config of its checkpoint
    path: str
    notes: list[_Note]
    number: int = -1
    digest: str = ""
    decided: bool = False  # whether this run brings the answer to that question
    in_use: bool = False
    warnings: list[str] = field(default_factory=list)
    by_hand: dict[str, ToolMessage] = field(default_factory=dict)  # replies, by their call's ID

    def owners(self) -> dict[int, str]:
        """The call that asked each question, by its number."""
        found = defaultdict(set)
        for note in self.notes:
            replaced = note.get("number") == self.number and note["digest"] != self.digest
            if "number" in note and not replaced:
                found[note["number"]].add(note["call"])
        return {n: calls.pop() if len(calls) == 1 else _NOBODY for n, calls in found.items()}


async def read_ledgers(
    scratch: ThreadReader, paused: Paused, heads: dict[str, str], renamed: dict[str, str]
) -> dict[str, Ledger]:
    """A ledger for each task that has asked something. `heads` and `renamed` follow any edit."""
    ledgers = {}
    for key in paused.standing.heads:
        head = Key(key.ns, heads[key.ns])
        notes = [note for _, channel, note in await scratch.writes(head) if channel == CALL_NOTES]
        for task in paused.history.tasks(key):
            own = [note for note in notes if note["task"] == task.path]
            ledger = Ledger(address(scratch.thread_id, *head), task.path, own)
            for question in paused.standing.questions:
                if question.task is task:
                    ledger.number = question.number
                    ledger.digest = _digest(plain(question.interrupt.value))
                    ledger.decided = question is paused.question
            if task.id and not task.finished and (own or ledger.digest):
                ledgers[renamed.get(task.id, task.id)] = ledger
    return ledgers


async def noted_replies(
    scratch: ThreadReader, key: Key, path: str | None = None
) -> list[ToolMessage]:
    """The replies of calls that finished in a task that did not, or in any task at this step."""
    notes = [note for _, channel, note in await scratch.writes(key) if channel == CALL_NOTES]
    results = [result_in(note) for note in notes if path in (None, note["task"])]
    return [result for result in results if isinstance(result, ToolMessage)]


class Batch:
    """One run of a ToolNode's calls. It goes round again whenever an answer finds its call."""

    def __init__(self, ledger: Ledger, calls: list[Any], config: Any) -> None:
        self.ledger, self._task = ledger, RunningTask(config)
        self.config = with_values(config, {_BATCH: self})
        self._calls, self._keys = calls, _keys_of(calls)  # the keys go by the objects' IDs
        self._copies: dict[str, Any] = {}  # of this round's calls, by key
        self._owners = ledger.owners()
        self._results = {n["call"]: result_in(n) for n in ledger.notes if "result" in n}
        self._asking: dict[str, Interrupt[Any]] = {}
        self._passing: dict[str, list[Interrupt[Any]]] = {}  # the questions of a call's subgraph
        self._notes: list[_Note] = []
        self._lock = threading.Lock()
        self._drawn: dict[str, list[int]] = {}
        for note in ledger.notes:
            for name, numbers in note["drawn"].items():
                self._drawn[name] = max(numbers, self._drawn.get(name, []), key=len)
        self._draws: Counter[str] = Counter()
        # The node may have asked questions of its own, or called subgraphs, before this.
        self._first = self._task.next_question()
        self._task.redirect_counters(self._draw)
        if ledger.decided and self._owners.get(ledger.number) in self._results:
            ledger.warnings.append(_TOO_LATE)

    def _draw(self, counter: str, lowest: int) -> int:
        """The number of a call's next @task or subgraph, by which LangGraph finds its state."""
        with self._lock:
            name = f"{counter} {_current_call.get()}"
            own = self._drawn.setdefault(name, [])
            if self._draws[name] == len(own):
                taken = {n for k, ns in self._drawn.items() if k.startswith(counter) for n in ns}
                own.append(next(n for n in count(lowest) if n not in taken))
            self._draws[name] += 1
            return own[self._draws[name] - 1]

    def _key(self, call: Any) -> str:
        """The key of a call, or of its copy. Older ToolNodes copy them, as a subclass may."""
        if id(call) in self._keys:
            return self._keys[id(call)]
        with self._lock:
            alike = [own for own in self._calls if own["id"] == call["id"]]
            if len(alike) > 1:
                alike = [own for own in alike if _is_copy(call, own)]
            for key in (self._keys[id(own)] for own in alike):
                if self._copies.setdefault(key, call) is call:
                    return key
        return f"{call['id']} 1"

    def outcome(self, call: Any) -> Any:
        """The call's result, a stand-in while it waits, or None if it is to be made."""
        key = self._key(call)
        if key in self._asking or key in self._passing:
            return ToolMessage("", tool_call_id=call["id"] or "")
        return self._results.get(key)

    @contextmanager
    def making(self, call: Any, runtime: Any) -> Iterator[Any]:
        """The tool's runtime, with the call's own answers. A question ends the block quietly."""
        key = self._key(call)
        numbers = sorted(n for n, owner in self._owners.items() if owner == key)
        answers = [self._task.answers[n] for n in numbers if n < len(self._task.answers)]
        given = config_of_call(runtime)
        values = {name: v for name, v in given["configurable"].items() if name != _BATCH}
        values |= self._task.values_for_call(answers, self._send)
        config: Any = {**given, "configurable": values}
        for counter in RunningTask.COUNTERS:
            self._draws[f"{counter} {key}"] = 0
        config_token, call_token = var_child_runnable_config.set(config), _current_call.set(key)
        try:
            yield with_config_of_call(runtime, config)
        except GraphInterrupt as pause:
            asked = list(pause.args[0])
            if [question.id for question in asked] == [self._task.question_id(len(answers))]:
                self._asking[key] = asked[0]
                self._note(call=key, waits_after=len(answers))
            else:
                self._passing[key] = asked
        finally:
            var_child_runnable_config.reset(config_token)
            _current_call.reset(call_token)

    def _send(self, writes: Any) -> None:
        """Pass on a call's writes, but not its answers, which are only some of the task's."""
        self._task.write([write for write in writes if write[0] != RESUME])

    def finished(self, node: ToolNode, call: Any, result: Any) -> None:
        key = self._key(call)
        self._results[key] = result
        self._note(call=key, result={messages_field(node): [result]})

    def _note(self, **parts: Any) -> None:
        with self._lock:
            drawn = {name: list(numbers) for name, numbers in self._drawn.items()}
            note = {"task": self.ledger.path, "drawn": drawn, **parts}
            self._notes.append(note)
            self.ledger.notes.append(note)  # for a retry policy's next attempt

    def save_notes(self) -> None:
        for write in self._unsaved():
            self._task.saver.put_writes(*write)

    async def asave_notes(self) -> None:
        for write in self._unsaved():
            await self._task.saver.aput_writes(*write)

    def _unsaved(self) -> list[tuple[Any, ...]]:
        """The arguments of `put_writes` for each new note."""
        with self._lock:
            notes, self._notes = self._notes, []
        writes = []
        for note in notes:
            parts = ("task", "call", "number", "digest", "waits_after")
            name = repr([note.get(part) for part in parts])
            task_id = str(uuid.uuid5(uuid.NAMESPACE_OID, name))
            writes.append((self.ledger.place, [(CALL_NOTES, note)], task_id))
        return writes

    @property
    def _askers(self) -> list[str]:
        return [key for key in self._keys.values() if key in self._asking]

    def advance(self) -> bool:
        """After a round: whether an answer found its call, which must then be made again."""
        ledger, askers = self.ledger, self._askers
        self._copies.clear()
        unplaced = [n for n in range(self._first, len(self._task.answers)) if n not in self._owners]
        earlier = [number for number in unplaced if number != ledger.number]
        alike = [key for key in askers if _digest(shown(self._asking[key].value)) == ledger.digest]
        if ledger.number in unplaced and alike:
            # Calls that ask the very same are answered in their order.
            return self._give(ledger.number, alike[min(len(earlier), len(alike) - 1)])
        if earlier and len(askers) == 1:
            # The application gave this answer, and only one call can have had it.
            return self._give(earlier[0], askers[0])
        if askers:
            for number in unplaced:
                self._give(number, _NOBODY)
            if ledger.decided and ledger.number in unplaced:
                ledger.warnings.append(_NOT_PLACED)
            digest = _digest(shown(self._asking[askers[0]].value))
            self._note(call=askers[0], number=len(self._task.answers), digest=digest)
        return False

    def _give(self, number: int, key: str) -> bool:
        self._owners[number] = key
        self._asking.pop(key, None)
        digest = self.ledger.digest if number == self.ledger.number else ""
        self._note(call=key, number=number, digest=digest)
        return True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Stores the task's answers as `interrupt()` would, and then asks the next question."""
        self.ledger.in_use, answers = True, self._task.answers
        try:
            yield
        except Exception as error:
            if answers and not is_invalid_resume(error):
                self._task.write([(RESUME, answers)])
            raise
        finally:
            self.ledger.in_use = False
        used = [number + 1 for number in self._owners if number < len(answers)]
        self._task.set_next_question(max([self._first, *used]))
        if answers:
            self._task.write([(RESUME, answers)])
        if askers := self._askers:
            asked = replace(self._asking[askers[0]], id=self._task.question_id(len(answers)))
            raise GraphInterrupt([asked])
        if self._passing:
            raise GraphInterrupt(next(iter(self._passing.values())))


def batch_for(node: ToolNode, given: Any, config: Any) -> Batch | None:
    """A new batch for a ToolNode's calls, or None where LangGraph's own way is right."""
    config = ensure_config(config)
    ledger = config["configurable"].get(LEDGERS, {}).get(task_id_in(config))
    if ledger is None or ledger.in_use:
        return None
    calls = calls_given_to(node, given, config)
    return Batch(ledger, calls, config) if len(calls) > 1 or ledger.notes else None


def batch_of_call(runtime: Any) -> Batch | None:
    batch: Batch | None = config_of_call(runtime).get("configurable", {}).get(_BATCH)
    return batch


def _digest(question: Any) -> str:
    return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()


def _is_copy(call: Any, of: Any) -> bool:
    """Whether it has the same name and arguments, beside any that were injected."""
    args = call["args"]
    return call["name"] == of["name"] and all(
        name in args and (args[name] is value or args[name] == value)
        for name, value in of["args"].items()
    )


def _keys_of(calls: list[Any]) -> dict[int, str]:
    """A name for each call object, in order. Some models repeat an ID, or give none."""
    seen: Counter[str] = Counter()
    keys = {}
    for call in calls:
        seen[call["id"]] += 1
        keys[id(call)] = f"{call['id']} {seen[call['id']]}"
    return keys
