"""Making archive rows from the JSON of a server's history.

A checkpoint becomes a row in LangGraph's own layout, with the server's IDs and values. The API has
no channel versions and no routing, so the row names its tasks instead (`formats.outline.Listing`).
A task's result, question and error become the writes that a saver would hold. A Send's argument,
and an answer that no run shows, are `UNTOLD`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import msgpack

from timetravel.formats import channels
from timetravel.formats.decoder import UNTOLD, decode
from timetravel.formats.outline import LISTING, Contents, Listing, Outline
from timetravel.formats.rows import CheckpointRow, Encoded, Key, WriteRow, pack
from timetravel.formats.tasks import Task, interrupt_id, possible_ids
from timetravel.formats.values import same

Json = dict[str, Any]

# How LangGraph's serializer packs a pydantic model.
_MODEL = 5
_MESSAGE_KEYS = {"type", "content", "additional_kwargs", "response_metadata"}
_MESSAGE_CLASSES = {
    "human": ("human", "HumanMessage"),
    "ai": ("ai", "AIMessage"),
    "AIMessageChunk": ("ai", "AIMessageChunk"),
    "system": ("system", "SystemMessage"),
    "tool": ("tool", "ToolMessage"),
    "function": ("function", "FunctionMessage"),
    "chat": ("chat", "ChatMessage"),
    "remove": ("modifier", "RemoveMessage"),
}
# The places that savers give these among a task's writes.
_PLACES = {channels.ERROR: -1, channels.INTERRUPT: -3, channels.RESUME: -4}
_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")
_MOST_QUESTIONS = 200


def encoded(value: Any) -> Encoded:
    return Encoded("msgpack", pack(_with_messages(value)))


def _with_messages(value: Any) -> Any:
    """The value, with each whole dump of a LangChain message packed as that message."""
    if type(value) is list:
        return list(map(_with_messages, value))
    if type(value) is not dict:
        return value
    if value.keys() >= _MESSAGE_KEYS and (found := _MESSAGE_CLASSES.get(str(value["type"]))):
        module = f"langchain_core.messages.{found[0]}"
        return msgpack.ExtType(_MODEL, pack([module, found[1], value, "model_validate_json"]))
    return {name: _with_messages(item) for name, item in value.items()}


def _fields(value: Any) -> Json:
    """A state or a result by channel. One that is no record is a single value."""
    return value if isinstance(value, dict) else {} if value is None else {channels.ROOT: value}


@dataclass(frozen=True)
class Snapshot:
    """One entry of a thread's history. `partial` is as in `Listing`."""

    thread_id: str
    data: Json
    partial: bool = False

    @cached_property
    def key(self) -> Key:
        place = self.data["checkpoint"]
        return Key(place.get("checkpoint_ns") or "", str(place["checkpoint_id"]))

    @property
    def parent_id(self) -> str | None:
        return (self.data.get("parent_checkpoint") or {}).get("checkpoint_id")

    @property
    def metadata(self) -> Json:
        return self.data.get("metadata") or {}

    @property
    def tasks(self) -> list[Json]:
        return self.data.get("tasks") or []

    @cached_property
    def values(self) -> Json:
        """Its channels. A run's input shows only as what its first task wrote."""
        starts = {t["name"]: t.get("result") for t in self.tasks if t["name"] == channels.START}
        return _fields(self.data.get("values")) | starts

    def row(self, thread_metadata: Json, breakpoints: Json) -> CheckpointRow:
        tasks = [(task["id"], task["name"], self._position(task)) for task in self.tasks]
        body = {
            "v": 4,
            "id": self.key.checkpoint_id,
            "ts": self.data.get("created_at"),
            "channel_values": self.values,
            "channel_versions": {},
            "versions_seen": {},
            LISTING: asdict(Listing(tasks, self.partial, **breakpoints)),
        }
        metadata = self.metadata | ({channels.THREAD: thread_metadata} if thread_metadata else {})
        as_json = Encoded("json", json.dumps(metadata, separators=(",", ":")).encode())
        return CheckpointRow(self.thread_id, *self.key, self.parent_id, encoded(body), as_json)

    def _position(self, task: Json) -> int | None:
        """Which of the step's Sends made the task, if one did. Aegra tells that only by the ID."""
        match task.get("path"):
            case [channels.PUSH, int(position), *_]:
                return position
            case [channels.PULL, *_]:
                return None
        outline = Outline(self.key, self.parent_id, self.metadata)
        for position in range(len(self.tasks)):
            if task["id"] in possible_ids(outline, task["name"], channels.PUSH, [str(position)]):
                return position
        return None

    def edits_since(self, archived: CheckpointRow) -> list[WriteRow]:
        """The fields that differ from an earlier reading, as writes that no task made.

        The API folds a `Command(update=...)` into the checkpoint that it was given at.
        """
        before = Contents(archived)
        changed = [
            (name, {"__overwrite__": value})
            for name, value in self.values.items()
            if channels.is_state(name) and not same(before.value(name), decode(encoded(value)))
        ]
        return self._rows(channels.NULL_TASK, "", changed)

    def writes(self, task: Json, answers: list[Any]) -> list[WriteRow]:
        """What a saver would hold of one of its tasks, which was given these answers."""
        asked, error = task.get("interrupts"), task.get("error")
        told = {channels.INTERRUPT: asked, channels.RESUME: answers, channels.ERROR: error}
        writes = [(channel, value) for channel, value in told.items() if value]
        if task.get("result") is not None:
            writes += list(_outputs(task["result"])) or [("__no_writes__", None)]
        path = f"~{channels.PULL}, {task['name']}"
        if (position := self._position(task)) is not None:
            path = f"~{channels.PUSH}, {position:010}, {False:010}"
        return self._rows(task["id"], path, writes)

    def _rows(self, task_id: str, path: str, writes: list[tuple[str, Any]]) -> list[WriteRow]:
        rows, outputs = [], 0
        for channel, value in writes:
            place = _PLACES.get(channel, outputs)
            outputs += place >= 0
            rows.append(
                WriteRow(self.thread_id, *self.key, task_id, place, path, channel, encoded(value))
            )
        return rows

    def question_ids(self, task: Json, archived: Task | None) -> list[str]:
        """The IDs of the questions that the task has asked, of which the API shows only the last.

        Its own have IDs that count them. A subgraph's are that subgraph's business, but where the
        server does not know that graph, and for an `@task`, they count as far as they were seen.
        """
        if not (asked := task.get("interrupts")):
            return []
        last, own = asked[0].get("id") or "", list[str]()
        while len(own) < _MOST_QUESTIONS and last not in own:
            own.append(interrupt_id(self.key.ns, task["name"], task["id"], len(own)))
        if last not in own and subgraph_of(task):
            return []
        earlier = 0
        if archived and archived.interrupts:
            # If it went on after its last question, that one's answer is among these.
            went_on = bool(archived.answers) and (archived.finished or archived.error is not None)
            is_new = all(interrupt.id != last for interrupt in archived.interrupts)
            earlier = len(archived.answers) - went_on + is_new
        return own if last in own and len(own) > earlier else [""] * earlier + [last]


def _outputs(result: Any) -> Iterator[tuple[str, Any]]:
    for channel, value in _fields(result).items():
        several = isinstance(value, dict) and value.keys() == {"$writes"}
        for one in value["$writes"] if several else [value]:
            yield channel, one


def subgraph_of(task: Json) -> str:
    """The namespace of a task's subgraph, if the server knows that its node has one."""
    place = task.get("checkpoint") or (task.get("state") or {}).get("configurable") or {}
    return str(place.get("checkpoint_ns") or "")


@dataclass(frozen=True, slots=True)
class Runs:
    """What a thread's newest runs were given, where the server says so. Aegra does not."""

    runs: list[Json]

    def answer(self, question_id: str, ended_by: str = "") -> Any:
        """A question's answer, or UNTOLD.

        `ended_by` is the run that ended the step, if that step can have had no other question.
        """
        given = []
        for run in self.runs:
            resume = ((run.get("kwargs") or {}).get("command") or {}).get("resume")
            keyed = (
                isinstance(resume, dict) and resume and all(map(_INTERRUPT_ID.fullmatch, resume))
            )
            found = resume.get(question_id, UNTOLD) if resume is not None and keyed else UNTOLD
            if run.get("run_id") == ended_by and resume is not None:
                return found if keyed else resume
            if found is not UNTOLD and run.get("status") != "pending":
                given.append(found)
        # A server accepts an answer that comes too late, and does nothing with it.
        return given[0] if given and all(same(given[0], other) for other in given) else UNTOLD

    def breakpoints(self) -> Json:
        """Those that the last run was given, as arguments of `Listing`."""
        last = max(self.runs, key=lambda run: str(run.get("created_at")), default={})
        given = (last.get("kwargs") or {}) if last.get("status") == "success" else {}
        sides = {side: given.get(f"interrupt_{side}") or [] for side in ("before", "after")}
        return {side: [nodes] if nodes == "*" else nodes for side, nodes in sides.items()}
