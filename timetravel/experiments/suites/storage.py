"""How a case is kept: its baseline and reports in the archive, and all of it packed to run."""

import json
import os
import zlib
from collections.abc import Collection
from dataclasses import asdict
from functools import partial
from typing import Any

from Crypto.Cipher import AES

from timetravel import conf
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Invalid
from timetravel.experiments.jobs import ancestors_of, fork_job
from timetravel.experiments.recordings import recordings_from
from timetravel.experiments.validation import StartingPoint
from timetravel.formats import channels
from timetravel.formats.cipher import KEY_VARIABLE, decrypt, has_key
from timetravel.formats.history import open_levels
from timetravel.formats.masks import Masks
from timetravel.formats.outline import plain_metadata
from timetravel.formats.portable import marker, masked_tree, to_tree
from timetravel.formats.rows import CheckpointRow, Encoded, Key
from timetravel.formats.trace import Lineage, Trace, trace_from
from timetravel.formats.values import Unreadable
from timetravel.models import Case, Thread
from timetravel.runner.protocol.cases import Definition
from timetravel.runner.protocol.forks import Recording
from timetravel.runs.graphs.setup import GraphSetup

from .results import masked_entry

_CLEAR, _ENCRYPTED = b"z", b"a"
_PLAIN_PARTS = ("arguments", "message", "state", "step")  # of a recording
_METADATA = ("source", "step", "parents", "counters_since_delta_snapshot")


def encode(value: Any, thread: Thread) -> bytes:
    """A value derived from a thread's, compressed, and encrypted if the thread is."""
    data = zlib.compress(json.dumps(value).encode())
    if not (thread.encrypted and has_key()):  # without the key, none of its values was read
        return _CLEAR + data
    cipher = AES.new(os.environ[KEY_VARIABLE].encode(), AES.MODE_EAX)
    text, tag = cipher.encrypt_and_digest(data)
    return _ENCRYPTED + bytes(cipher.nonce) + tag + text


def decode(kept: bytes | memoryview) -> Any:
    form, data = bytes(kept[:1]), bytes(kept[1:])
    clear = decrypt(Encoded("zlib+aes" if form == _ENCRYPTED else "zlib", data))
    if isinstance(clear, Unreadable):
        raise Invalid(f"The case is {clear.reason}.")
    return json.loads(zlib.decompress(clear.data))


def recorded_trace(point: StartingPoint) -> Trace:
    """What the thread did from a checkpoint on, as a case's first baseline."""
    history, start, catalog = point.history, point.key, point.catalog
    thread, root = point.thread, open_levels(history, start)[-1]
    later = thread.checkpoint_set.filter(checkpoint_id__gte=root.checkpoint_id)
    columns = "ns", "checkpoint_id", "parent_id", "enclosing_ns", "enclosing_id"
    links = [
        Lineage(Key(ns, own), Key(ns, parent), Key(*outer))
        for ns, own, parent, *outer in later.values_list(*columns)
    ]
    return trace_from(history, links, start, lambda stop: bool(catalog.breakpoint_at(thread, stop)))


def pack(case: Case, marked: Collection[str] = ()) -> dict[str, Any]:
    """A case with all that it needs to run, unmasked, in the form that a file has.

    `marked` are the nodes that today's code marks as guarded.
    """
    case.require_readable()
    job, setup = fork_job(case.thread, case.key, thread_id=""), GraphSetup.named(case.graph)
    config, lineage = conf.current().experiments, list(ancestors_of(case.thread, case.key))
    guards = setup.guards()
    guards.nodes.extend([*case.guarded_nodes, *marked])
    # With those of unclassified nodes, so that guarding one later needs no new export.
    wanted = partial(setup.may_block, guards)
    recordings = [
        recording
        for thread, key in lineage
        for recording in recordings_from(ArchivedHistory(thread), key, wanted, setup.nodes)
    ]
    return {
        "name": case.name,
        "graph": case.graph,
        "thread_id": lineage[-1][0].thread_id,
        "start": case.key._asdict(),
        **Definition.read(case.definition).dump(),
        # What the code marks is read from the code that runs, so only the settings are kept.
        "guarded_nodes": sorted({*config.guarded_nodes, *case.guarded_nodes}),
        "safe_tools": list(config.safe_tools),
        "safe_nodes": list(config.safe_nodes),
        "node_answers": dict(sorted(setup.node_answers.items())),
        "context_defaults": setup.context_defaults,
        "baseline": decode(case.baseline),
        "stored": {
            "metadata": job.metadata,
            "interrupt_before": job.interrupt_before,
            "interrupt_after": job.interrupt_after,
            "checkpoints": list(map(_checkpoint, job.checkpoints)),
            "writes": [
                {k: v for k, v in asdict(write).items() if k != "thread_id"}
                | {"value": to_tree(write.value)}
                for write in job.writes
                if write.channel not in channels.CONTROL_WRITES
            ],
            "recordings": list(map(_recording, recordings)),
        },
    }


def masked_case(case: dict[str, Any], masks: Masks) -> dict[str, Any]:
    """A packed case, masked. LangGraph's own bookkeeping stays, or the case could not run."""

    def channel(name: str, tree: Any) -> Any:
        if channels.is_trigger(name):
            return tree
        named = channels.is_state(name) and name != channels.ROOT
        return masked_tree(tree, masks, (name,) if named else ())

    def checkpoint(body: dict[str, Any]) -> dict[str, Any]:
        values = {name: channel(name, tree) for name, tree in body["channel_values"].items()}
        sends = {k: masked_tree(v, masks) for k, v in body.items() if k == "pending_sends"}
        return body | sends | {"channel_values": values}

    for entry in (*case["faults"], *case["results"], *case["expectations"]):
        if masked_entry(entry, masks) != entry:
            raise Invalid(
                f"The case {masks.text(case['name'])!r} injects, gives or expects a value that is "
                "masked, so a masked copy would test something else. Change it, or export raw "
                "values."
            )
    stored, baseline = case["stored"], case["baseline"]
    return case | {
        "name": masks.text(case["name"]),
        "thread_id": masks.text(case["thread_id"]),
        "baseline": baseline
        | {part: masks.value(baseline[part]) for part in ("values", "questions", "errors")},
        "stored": stored
        | {
            "metadata": masks.value(stored["metadata"]),
            "checkpoints": [
                entry | {"checkpoint": checkpoint(entry["checkpoint"])}
                for entry in stored["checkpoints"]
            ],
            "writes": [w | {"value": channel(w["channel"], w["value"])} for w in stored["writes"]],
            "recordings": [
                entry
                | {part: masks.value(entry[part]) for part in _PLAIN_PARTS}
                | {"writes": [[name, channel(name, tree)] for name, tree in entry["writes"]]}
                for entry in stored["recordings"]
            ],
        },
    }


def _recording(recording: Recording) -> dict[str, Any]:
    writes = [[channel, to_tree(value)] for channel, value in recording.writes]
    return asdict(recording) | {"writes": writes}


def _checkpoint(row: CheckpointRow) -> dict[str, Any]:
    if row.body.codec == "json":
        raise Invalid("LangGraph.js or an early LangGraph wrote this thread, so it cannot run.")
    checkpoint, metadata = to_tree(row.body), plain_metadata(row)
    blobs = {name: to_tree(blob) for name, blob in row.blobs.items() if blob.codec != "empty"}
    if marker(values := checkpoint.get("channel_values") or {}):
        raise Invalid("A state field whose name starts with $ cannot be kept in a case.")
    return {
        **row.key._asdict(),
        "parent_id": row.parent_id,
        "metadata": {name: metadata[name] for name in _METADATA if name in metadata},
        "checkpoint": checkpoint | {"channel_values": values | blobs},
    }
