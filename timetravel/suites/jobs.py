"""From a case, in the form that a file holds, to a job for the engine, with its faults in it."""

import copy
import json
from typing import Any

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.rows import CheckpointRow, Encoded, Key, WriteRow
from timetravel.graphs.forks import Fork, ForkJob, Guards, Recording

from .definitions import Definition, Entry
from .portable import from_tree, marker

THREAD_ID = "suite-case"
_DELTAS = "counters_since_delta_snapshot"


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
    """A node that a Send gave its own copy of the field would pass without meeting the fault."""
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
