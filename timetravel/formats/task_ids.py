"""How each LangGraph derives the IDs of tasks and interrupts."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence

import xxhash

from .channels import PULL
from .outline import Outline


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _as_uuid(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


def _uuid_bytes(text: str) -> bytes | None:
    try:
        quick = bytes.fromhex(text.replace("-", "")) if len(text) == 36 else b""
        return quick if len(quick) == 16 else uuid.UUID(text).bytes
    except ValueError:
        return None


def task_ns(ns: str, node: str) -> str:
    return f"{ns}|{node}" if ns else node


def possible_ids(
    outline: Outline, node: str, kind: str, tail: Sequence[str], inside: str = ""
) -> Iterator[str]:
    """The task's ID by the current scheme, then by those of LangGraph 0.2 and LangGraph.js.

    `tail` is the node's triggers for a PULL task, and the Send's position for a PUSH task.
    `inside` is the namespace of the task that started this one, if one did.
    """
    base, step = _uuid_bytes(outline.key.checkpoint_id), outline.step
    if base is None or step is None:
        return
    head = [task_ns(inside or outline.key.ns, node), str(step + 1), node, kind]
    text = base + _bytes("".join([*head, *tail]))
    yield _as_uuid(xxhash.xxh3_128_hexdigest(text))
    yield _as_uuid(hashlib.sha1(text, usedforsecurity=False).hexdigest())
    parts = [*head, list(tail) if kind == PULL else "".join(tail)]
    listed = _bytes(json.dumps(parts, separators=(",", ":"), ensure_ascii=False))
    yield str(uuid.uuid5(uuid.UUID(bytes=base), listed.decode()))


def outside_id(outline: Outline, label: str) -> str:
    """The ID under which `update_state` ("__interrupt__") or input ("__input__") writes."""
    base = _uuid_bytes(outline.key.checkpoint_id)
    return str(uuid.uuid5(uuid.UUID(bytes=base), label)) if base else ""


def interrupt_id(ns: str, node: str, task_id: str, answered: int) -> str:
    place = f"{task_ns(ns, node)}:{task_id}"
    return id_of_place(f"{place}|{answered}" if answered else place)


def id_of_place(place: str) -> str:
    return xxhash.xxh3_128_hexdigest(_bytes(place))
