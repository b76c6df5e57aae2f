"""A suite's case: what it injects and expects, the job that it makes, and what the runner saw.

The same JSON is stored, sent and exported.
"""

import copy
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from typing_extensions import Self

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.portable import from_tree, marker
from timetravel.formats.rows import CheckpointRow, Encoded, Key, WriteRow
from timetravel.formats.trace import Trace
from timetravel.formats.values import one_line

from .forks import Fork, ForkJob, Guards, Recording

MAX_ENTRIES = 50
MAX_NAME = 300
MAX_TIMEOUT = 86_400
MAX_STEP_LIMIT = 10_000
THREAD_ID = "suite-case"
_DELTAS = "counters_since_delta_snapshot"

# Each kind, with the keys that it takes and how it reads.
FAULTS = {
    "empty": (("field",), "{field} is empty"),
    "missing": (("field",), "{field} is missing"),
    "wrong": (("field", "value"), "{field} is {value}"),
    "raises": (("node", "error"), "{node} raises {error}"),
}
# Results that stand in for calls, such as guarded ones which the original never made.
RESULTS = {
    "node": (("node", "value"), "{node} returns {value}"),
    "tool": (("tool", "value"), "{tool} replies {value}"),
}
EXPECTATIONS = {
    "visits": (("node",), "The path visits {node}"),
    "avoids": (("node",), "The path avoids {node}"),
    "equals": (("field", "value"), "{field} equals {value}"),
    "contains": (("field", "value"), "{field} contains {value}"),
    "unchanged": (("field",), "{field} is unchanged"),
    "no_error": ((), "No error"),
    "no_drift": ((), "No drift"),
}
# The parts of a definition that are lists of such entries.
PARTS: dict[str, dict[str, Any]] = {
    "faults": FAULTS,
    "results": RESULTS,
    "expectations": EXPECTATIONS,
}
Entry = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Definition:
    """The part of a case that a person edits."""

    faults: list[Entry] = field(default_factory=list)
    expectations: list[Entry] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    reuse_recorded: bool = False
    timeout: float = 120
    step_limit: int = 100
    results: list[Entry] = field(default_factory=list)

    @classmethod
    def read(cls, data: dict[str, Any]) -> Self:
        """Check it as far as can be done without a graph. Other keys are left alone."""
        found = cls(**{name: data[name] for name in cls.__dataclass_fields__ if name in data})
        for part, kinds in PARTS.items():
            for entry in _listed(getattr(found, part), part):
                _check_entry(entry, kinds, part)
        for name in _listed(found.ignore, "ignore"):
            _check_name(name, "A field to ignore", "ignore")
        targets = [(f.get("field"), f.get("node")) for f in found.faults]
        if twice := next((target for target in targets if targets.count(target) > 1), None):
            raise Invalid(f"{twice[0] or twice[1]} has two faults: keep one.", field="faults")
        _check_results(found)
        if not isinstance(found.reuse_recorded, bool):
            raise Invalid("reuse_recorded must be true or false.", field="reuse_recorded")
        if type(found.timeout) not in (int, float) or not 0 < found.timeout <= MAX_TIMEOUT:
            raise Invalid(f"The timeout must be above 0, up to {MAX_TIMEOUT:,} s.", field="timeout")
        if type(found.step_limit) is not int:
            raise Invalid("The step limit must be a whole number, such as 100.", field="step_limit")
        if not 1 <= found.step_limit <= MAX_STEP_LIMIT:
            limit = f"{MAX_STEP_LIMIT:,}"
            raise Invalid(f"The step limit must be from 1 to {limit}.", field="step_limit")
        return found

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    def faults_of(self, *kinds: str) -> list[Entry]:
        return [fault for fault in self.faults if fault["kind"] in kinds]

    def results_of(self, kind: str) -> dict[str, Any]:
        """The results that the case gives to nodes, or to tools, by name."""
        return {entry[kind]: entry["value"] for entry in self.results if entry["kind"] == kind}


def _check_results(definition: Definition) -> None:
    given = [(entry["kind"], entry[entry["kind"]]) for entry in definition.results]
    raising = [("node", fault["node"]) for fault in definition.faults_of("raises")]
    for call in given:
        if given.count(call) > 1:
            raise Invalid(f"{call[1]} has two results: keep one.", field="results")
        if call in raising:
            raise Invalid(f"{call[1]} cannot both raise and have a result.", field="results")


@dataclass(slots=True)
class Observation:
    """What the runner saw of a case. With a `problem`, the case was not run to its end."""

    problem: str = ""
    error: str = ""  # what the graph raised
    traceback: str = ""
    trace: Trace | None = None
    visited: list[str] = field(default_factory=list)
    # Nodes whose tools did not run, and so neither did the graphs that those tools call.
    not_entered: list[str] = field(default_factory=list)
    first_values: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    effects: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    code: dict[str, Any] = field(default_factory=dict)
    left_running: bool = False
    # What the graph's set-up lacks, as in a `ForkOutcome`.
    unclassified: dict[str, str] = field(default_factory=dict)
    unsure_context: list[str] = field(default_factory=list)
    needs_setup: bool = False


def _listed(entries: Any, part: str) -> list[Any]:
    if not isinstance(entries, list) or len(entries) > MAX_ENTRIES:
        raise Invalid(f"{part} must be a list of at most {MAX_ENTRIES}.", field=part)
    return entries


def _check_name(name: Any, what: str, part: str) -> None:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME:
        raise Invalid(f"{what} must be text of 1 to {MAX_NAME} characters.", field=part)


def _check_entry(entry: Any, kinds: dict[str, Any], part: str) -> None:
    kind = entry.get("kind") if isinstance(entry, dict) else None
    if not isinstance(kind, str) or kind not in kinds:
        raise Invalid(f"Each of the {part} needs a kind: {', '.join(kinds)}.", field=part)
    keys = kinds[kind][0]
    if entry.keys() != {"kind", *keys}:
        wanted = " and ".join(keys) or "nothing else"
        raise Invalid(f"Besides its kind, {kind!r} takes {wanted}.", field=part)
    for key in set(keys) - {"value"}:
        _check_name(entry[key], f"The {key} in each of the {part}", part)
    if kind == "contains" and entry["value"] in ("", {}):
        raise Invalid(f"Say what {entry['field']} is to contain.", field=part)


def quoted(value: Any) -> str:
    return f'"{one_line(value, 120)}"' if isinstance(value, str) else one_line(value, 120)


def describe(entry: Entry) -> str:
    """A fault, a result or an expectation in words. Mask the entry first."""
    wording = (FAULTS | RESULTS | EXPECTATIONS)[entry["kind"]][1]
    return wording.format(**entry | {"value": quoted(entry.get("value"))})


def field_path(name: str) -> tuple[str, ...]:
    """A value's path as masks and `ignore` name it: without positions in lists."""
    return tuple(part for part in name.split(".") if not part.removeprefix("-").isdecimal())


def fork_of(definition: Definition) -> Fork:
    """The faults that the engine injects. Empty and missing values need not fit their type."""
    return Fork(
        edits={fault["field"]: fault["value"] for fault in definition.faults_of("wrong")},
        faults={fault["node"]: fault["error"] for fault in definition.faults_of("raises")},
        reuse_recorded=definition.reuse_recorded,
        node_results=definition.results_of("node"),
        tool_results=definition.results_of("tool"),
    )


def job_of(case: dict[str, Any]) -> ForkJob:
    """The job for a case in the form that a file has, with its faults in it."""
    definition, stored = Definition.read(case), case["stored"]
    start = Key(**case["start"])
    return ForkJob(
        thread_id=THREAD_ID,
        origin_thread_id=case["thread_id"],
        name=case["name"],
        start=start,
        checkpoints=[_row(entry, start, definition) for entry in stored["checkpoints"]],
        writes=[
            WriteRow(THREAD_ID, **write | {"value": from_tree(write["value"])})
            for write in stored["writes"]
        ],
        metadata=stored["metadata"],
        interrupt_before=stored["interrupt_before"],
        interrupt_after=stored["interrupt_after"],
        fork=fork_of(definition),
        guards=Guards(
            nodes=case["guarded_nodes"],
            safe_tools=case["safe_tools"],
            recordings=list(map(_recording, stored["recordings"])),
            safe_nodes=case["safe_nodes"],
            answers=case["node_answers"],
        ),
        context_defaults=case["context_defaults"],
        step_limit=definition.step_limit,
    )


def _recording(entry: dict[str, Any]) -> Recording:
    writes = [(channel, from_tree(value)) for channel, value in entry["writes"]]
    parts = {name: entry[name] for name in ("kind", "name", "arguments", "message")}
    return Recording(
        **parts, writes=writes, state=entry.get("state", {}), step=entry.get("step", {})
    )


def _row(entry: dict[str, Any], start: Key, definition: Definition) -> CheckpointRow:
    key, checkpoint = Key(entry["ns"], entry["checkpoint_id"]), entry["checkpoint"]
    if key == start:
        for fault in definition.faults_of("empty", "missing", "wrong"):
            _require_unsent(fault["field"], checkpoint)
    if key == start and (faults := definition.faults_of("empty", "missing")):
        checkpoint = copy.deepcopy(checkpoint)
        for fault in faults:
            _inject(fault, checkpoint, entry["metadata"])
    metadata = Encoded("json", json.dumps(entry["metadata"]).encode())
    return CheckpointRow(THREAD_ID, *key, entry["parent_id"], from_tree(checkpoint), metadata)


def _require_unsent(name: str, checkpoint: dict[str, Any]) -> None:
    """Refuse a fault that a node would not meet, because a Send gave it its own copy."""
    values = checkpoint["channel_values"]
    sends = values.get(channels.SENDS) or checkpoint.get("pending_sends")
    for send in sends if isinstance(sends, list) else []:
        if marker(send) != "$class" or send["as"] != "args":
            continue
        node, argument, *_ = send["value"]
        if name in values and (name, values[name]) in _fields(argument).items():
            raise Invalid(
                f"{name} was already sent to {node}, which would not see the fault. "
                "Save an earlier step, or make the node raise."
            )


def _inject(fault: Entry, checkpoint: dict[str, Any], metadata: dict[str, Any]) -> None:
    name, values = fault["field"], checkpoint["channel_values"]
    # The run's input is applied next, and would be written over the fault.
    places = [values, *(_fields(values.get(own)) for own in (channels.ROOT, channels.START))]
    holders = [place for place in places if name in place]
    is_delta = name in metadata.get(_DELTAS, {}) or marker(values.get(name)) == "$snapshot"
    if not (holders or is_delta):
        raise Invalid(f"{name} is not set at this step, so it cannot be made {fault['kind']}.")
    before = values.get(name)
    for place in holders:
        if fault["kind"] == "empty":
            place[name] = _emptied(place[name])
        else:
            del place[name]
    if is_delta:  # with no value, it would be rebuilt from earlier writes
        values[name] = {"$snapshot": _emptied(before["$snapshot"]) if marker(before) else []}
    elif name not in values:
        checkpoint["channel_versions"].pop(name, None)


def _fields(tree: Any) -> dict[str, Any]:
    tree = tree["value"] if marker(tree) == "$class" else tree
    return tree if isinstance(tree, dict) and not marker(tree) else {}


def _emptied(tree: Any) -> Any:
    """Text, a list, a set or a dict with nothing in it. Any other value becomes None."""
    if marker(tree) == "$class" and tree["as"] == "value" and isinstance(tree["value"], list):
        return tree | {"value": []}
    if isinstance(tree, str | list | dict) and marker(tree) in ("", "$pairs"):
        return type(tree)()
    return None
