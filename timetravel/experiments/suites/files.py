"""The file that a suite exports to. It is a stored format: raise `VERSION` to change it."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from django.db import transaction
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, require
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.audit.visits import allow_reveal
from timetravel.errors import Invalid
from timetravel.formats.json_input import unique_keys
from timetravel.formats.trace import ENDINGS
from timetravel.models import Suite
from timetravel.runner.protocol.cases import Definition

from .queries import cases_of
from .storage import masked_case, pack

FORMAT, VERSION = "timetravel-suite", 2
MAX_BYTES = 64 * 2**20
MAX_CASES = 500
MAX_DEPTH = 200
_STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.S)


def _object(**parts: Any) -> dict[str, Any]:
    closed = {"required": list(parts), "additionalProperties": False}
    return {"type": "object", "properties": parts, **closed}


def _many(item: Any, **limits: int) -> dict[str, Any]:
    return {"type": "array", "items": item, **limits}


_TEXT, _MAP, _LIST = {"type": "string"}, {"type": "object"}, {"type": "array"}
_TEXTS = _many(_TEXT)
_PLACE = {"ns": _TEXT, "checkpoint_id": _TEXT}
_CHANNELS = {"channel_values": _MAP, "channel_versions": _MAP}
_STORED = _object(
    metadata=_MAP,
    interrupt_before=_TEXTS,
    interrupt_after=_TEXTS,
    checkpoints=_many(
        _object(
            **_PLACE,
            parent_id={"type": ["string", "null"]},
            metadata=_MAP,
            checkpoint=_MAP | {"properties": _CHANNELS, "required": list(_CHANNELS)},
        ),
        minItems=1,
    ),
    writes=_many(
        _object(
            **_PLACE,
            task_id=_TEXT,
            idx={"type": "integer"},
            task_path=_TEXT,
            channel=_TEXT,
            value=True,
        )
    ),
    recordings=_many(
        _object(
            kind={"enum": ["node", "tool"]},
            name=_TEXT,
            arguments=True,
            writes=_many(_LIST | {"prefixItems": [_TEXT], "minItems": 2, "maxItems": 2}),
            message=_MAP,
            state=_MAP,
            step=_MAP,
        )
        | {"required": ["kind", "name", "arguments", "writes", "message"]}
    ),
)
# What version 2 added. A case of version 1 has none of it, and so no classified node.
_SETUP = {
    "safe_nodes": _TEXTS,
    "node_answers": _MAP | {"additionalProperties": {"enum": ["safe", "guarded"]}},
    "context_defaults": _TEXTS,
}
_CASE = _object(
    name=_TEXT,
    graph=_TEXT,
    thread_id=_TEXT,
    start=_object(**_PLACE),
    **dict.fromkeys(Definition.__dataclass_fields__, True),
    guarded_nodes=_TEXTS,
    safe_tools=_TEXTS,
    baseline=_object(
        path={"type": ["array", "null"], "items": _TEXT},
        ending={"enum": list(ENDINGS)},
        values=_MAP,
        questions=_LIST,
        errors=_TEXTS,
        began=_TEXT,
        ended=_TEXT,
    ),
    stored=_STORED,
)
_CASE["properties"] |= _SETUP
_CASE["required"].remove("results")  # nor does it give any call a result
_FILE = _object(
    format=True,
    version=True,
    name=_TEXT,
    masked={"type": "boolean"},
    cases=_many(_CASE, minItems=1, maxItems=MAX_CASES),
)


def write_suite(name: str, cases: list[dict[str, Any]], *, masked: bool) -> bytes:
    """The file of these packed cases. It has no date, so the same suite gives the same bytes."""
    document = {"format": FORMAT, "version": VERSION, "name": name, "masked": masked}
    text = json.dumps(document | {"cases": cases}, indent=1, ensure_ascii=False) + "\n"
    data = text.encode(errors="backslashreplace")  # which is JSON's own escape of half a pair
    _check_limits("The file", len(data), text)
    return data


def _check_limits(what: str, size: int, text: str) -> None:
    if size > MAX_BYTES:
        raise Invalid(f"{what} is larger than the limit of {MAX_BYTES >> 20} MiB: split the suite.")
    brackets = re.findall(r"[][{}]", _STRINGS.sub("", text))
    if any(depth > MAX_DEPTH for depth in accumulate(1 if b in "[{" else -1 for b in brackets)):
        raise Invalid(f"{what} is nested more than {MAX_DEPTH} levels deep.")


def read_suite(path: Path) -> dict[str, Any]:
    """A file's content, checked, and with what an older version lacks filled in."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        text = data.decode(json.detect_encoding(data)) if len(data) <= MAX_BYTES else ""
        _check_limits(str(path), len(data), text)
        document = json.loads(text, object_pairs_hook=unique_keys)
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"Cannot read {path}: save it as UTF-8.") from None
    except ValueError as error:
        raise Invalid(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Invalid(f"{path} is not a suite. Make one with: timetravel suite export NAME FILE")
    if (version := document.get("version")) not in (1, VERSION):
        raise Invalid(
            f"{path} is of version {json.dumps(version)[:20]}, and this timetravel reads 1 to "
            f"{VERSION}."
        )
    if flaw := best_match(Draft202012Validator(_FILE).iter_errors(document)):
        # Other messages quote the value, which may be long or secret.
        plain = flaw.validator in ("required", "additionalProperties")
        why = flaw.message[:200] if plain else f"{flaw.validator} must be {flaw.validator_value}"
        raise Invalid(f"{path} is malformed at {flaw.json_path}: {why}.")
    for number, case in enumerate(document["cases"], 1):
        for part, nothing in (("safe_nodes", []), ("node_answers", {}), ("context_defaults", [])):
            case.setdefault(part, nothing)
        case.setdefault("results", [])
        try:
            Definition.read(case)
        except Invalid as error:
            raise Invalid(f"{path}, case {number}: {error}") from None
    return document


def export_suite(*, actor: Actor, suite: Suite, unmasked: bool = False, reason: str = "") -> bytes:
    """A suite's file. Like any look behind the masks, an `unmasked` export takes a reason."""
    require(actor, Permission.EXPERIMENT, suite.source)
    if unmasked:
        require(actor, Permission.UNMASK, suite.source)
    if not (cases := list(cases_of(suite))):
        raise Invalid(f"The suite {suite} has no cases to export.")
    packed = list(map(pack, cases))
    if not unmasked:
        packed = [masked_case(case, masks_for(suite.source)) for case in packed]
    data = write_suite(suite.name, packed, masked=not unmasked)
    with transaction.atomic():
        for thread in {case.thread for case in cases}:
            if unmasked:
                allow_reveal(actor=actor, thread=thread, reason=reason, suite=suite.name)
            details = {"what": "suite", "suite": suite.name, "masked": not unmasked}
            record(Event.EXPORTED, actor=actor, thread=thread, details=details)
    return data
