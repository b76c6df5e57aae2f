"""The policies of a configuration as plain data, and what one set has lost against another.

Adding a safeguard or changing its value is an ordinary edit. Only taking one away is a loss,
since that is also what a wrong, old or truncated file looks like.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from . import Config
from .retention import RetentionConfig, StoreRetention

Tables = dict[str, Any]

_NAMES = (
    *("queues", "buttons", "experiments", "retention"),
    *("masking", "audit", "sign_in", "sources"),
)
_SOURCE_GUARDS = ("read_only", "hand_over", "interrupt_before", "interrupt_after")
_QUEUE_GUARDS = ("reviewers", "two_approvals_when", "require_reason", "for_end_user")
_MASKING = ("fields", "patterns", "readable", "sources", "reveal_roles", "reveal_period")


def tables_of(config: Config) -> Tables:
    """The tables that say what is allowed, shown and kept. A source's address is left out."""
    tables = json.loads(json.dumps(asdict(config), default=str))
    guards = {
        name: {key: table[key] for key in _SOURCE_GUARDS if table[key]}
        for name, table in tables["sources"].items()
    }
    tables["sources"] = {name: found for name, found in guards.items() if found}
    return {name: tables[name] for name in _NAMES}


def masking_digest(masking: Tables) -> str:
    """What the audit trail says of masking. A pattern may spell out the thing that it hides."""
    rules = {name: masking[name] for name in _MASKING}
    return hashlib.sha256(json.dumps(rules).encode()).hexdigest()


def losses(before: Tables, after: Tables, *, edited: bool) -> list[str]:
    """The safeguards of `before` that `after` lacks, each named as in `timetravel.toml`.

    `edited` says that `after` is a later version of the same file. Otherwise a different condition
    is a loss too, since nothing shows that it is the newer one.
    """
    found = []
    for name, queue in before["queues"].items():
        if (now := after["queues"].get(name)) is None:
            found.append(f"queues.{name}")
        else:
            found += [f"queues.{name}.{loss}" for loss in _queue_losses(queue, now, edited=edited)]
    return [
        *found,
        *_masking_losses(before["masking"], after["masking"]),
        *_retention_losses(before["retention"], after["retention"]),
        *_other_losses(before, after),
    ]


def _dropped(setting: str, before: Any, after: Any) -> Iterator[str]:
    """A setting that is off now, or the names that a list has lost."""
    if isinstance(before, list):
        yield from (f"{name!r} in {setting}" for name in before if name not in (after or ()))
    elif before and not after:
        yield setting


def _queue_losses(before: Tables, after: Tables, *, edited: bool) -> Iterator[str]:
    yield from (key for key in _QUEUE_GUARDS if before[key] and not after[key])
    if "*" in after["editable"] and "*" not in before["editable"]:
        yield "editable"
    for key in ("sources", "graphs", "nodes"):
        if after[key] and set(before[key]) - set(after[key]):
            yield f"{key} (it names fewer)"
    for key in () if edited else ("when", "two_approvals_when"):
        if after[key] and after[key] != before[key]:
            yield f"{key} (it differs)"


def _masking_losses(before: Tables | str, after: Tables) -> Iterator[str]:
    if isinstance(before, str):  # all that an upgraded archive knows, until a server has started
        if before not in (masking_digest(after), masking_digest(tables_of(Config())["masking"])):
            yield "masking (its rules differ)"
        return
    places = [("masking", before, after)] + [
        (f"masking.sources.{name}", rules, after["sources"].get(name, {}))
        for name, rules in before["sources"].items()
    ]
    for place, old, new in places:
        yield from _dropped(
            f"{place}.fields", old["fields"], new.get("fields", []) + after["fields"]
        )
        for number, pattern in enumerate(old["patterns"], 1):
            if pattern not in new.get("patterns", []) + after["patterns"]:
                yield f"pattern {number} of {place}.patterns"
    if "admin" in after["reveal_roles"] and "admin" not in before["reveal_roles"]:
        yield "masking.reveal_roles"


def _retention_losses(before: Tables, after: Tables) -> Iterator[str]:
    """A line that is lost here falls back to a default that may delete more."""
    yield from _dropped("retention.preset", before["preset"], after["preset"])
    yield from _dropped("retention.stores", list(before["stores"]), after["stores"])
    if before["preset"] and after["preset"]:
        yield from _dropped("retention.sources", bool(before["sources"]), after["sources"])
        for key in ("thin_after_days", "final_after_days"):
            if before[key] > after[key] == getattr(RetentionConfig, key):
                yield f"retention.{key}"
    for name, store in after["stores"].items():
        days = before["stores"].get(name, store)["after_days"]
        if days > store["after_days"] == StoreRetention.after_days:
            yield f"retention.stores.{name}.after_days"


def _other_losses(before: Tables, after: Tables) -> Iterator[str]:
    yield from _dropped("buttons", bool(before["buttons"]), after["buttons"])
    for table, key in (
        ("experiments", "guarded_nodes"),
        ("audit", "heads_folder"),
        ("audit", "signing_key"),
    ):
        yield from _dropped(f"{table}.{key}", before[table][key], after[table][key])
    issuers = (tables["sign_in"]["oidc"]["issuer"] for tables in (before, after))
    yield from _dropped("sign_in.oidc", *issuers)
    for name, guards in before["sources"].items():
        for key, value in guards.items():
            now = after["sources"].get(name, {}).get(key)
            yield from _dropped(f"sources.{name}.{key}", value, now)
