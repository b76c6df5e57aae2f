"""Checks of a case against its checkpoint and its graph, made when it is saved."""

import json
import re
from dataclasses import replace
from typing import Any

from timetravel import conf
from timetravel.accounts.masking import masks_for
from timetravel.archive.graph_match import level_of
from timetravel.errors import Invalid
from timetravel.experiments.validation import StartingPoint, check_fork, hint_for
from timetravel.formats import channels
from timetravel.formats.masks import has_mask
from timetravel.reviews.validation import check_storable
from timetravel.runner.protocol.cases import PARTS, Definition, Entry, fork_of
from timetravel.runner.protocol.forks import GOTO, names_node

from .results import masked_entry


def checked_suite_name(name: str) -> str:
    """The name, if it is fit to be typed in a shell and to name a file."""
    if not re.fullmatch(r"\w[\w-]*( [\w-]+)*", name := name.strip()) or len(name) > 80:
        raise Invalid(
            "Name the suite with up to 80 letters, digits, spaces, hyphens and underscores.",
            field="suite",
        )
    return name


def defaults() -> dict[str, Any]:
    """The definition of a new case."""
    config = conf.current().experiments
    return Definition(timeout=config.timeout, step_limit=config.step_limit).dump()


def checked_definition(
    point: StartingPoint, given: dict[str, Any], old: dict[str, Any]
) -> Definition:
    """`old` with the given parts in place of its own, checked against the graph.

    An entry that comes back as it was shown, masks and all, stands for the one in `old`.
    """
    old = Definition.read(old).dump()  # an older case lacks some parts
    definition, masks = Definition.read(old | given), masks_for(point.thread.source)

    def restored(part: str) -> Any:
        shown = [(masked_entry(entry, masks), entry) for entry in old[part]]
        entries = getattr(definition, part)
        return [next((real for seen, real in shown if seen == e), e) for e in entries]

    definition = replace(definition, **{part: restored(part) for part in PARTS})
    for entry in definition.results:
        _check_result(point, entry)
    if definition.timeout > (longest := conf.current().experiments.max_timeout):
        raise Invalid(f"The timeout must be at most {longest:g} seconds.", field="timeout")
    edits = check_fork(point, fork_of(definition)).edits
    for entry in definition.expectations:
        _check_expectation(point, entry)
    faults = [
        fault | {"value": edits[fault["field"]]} if fault["kind"] == "wrong" else fault
        for fault in definition.faults
    ]
    return replace(definition, faults=faults)


def root_fields(point: StartingPoint) -> list[str]:
    """The fields that the root graph declares. There are none where the state takes any key."""
    fields = level_of(point.graph, "").get("fields", {}) if point.graph else {}
    return [] if channels.ROOT in fields else list(fields)


def _check_result(point: StartingPoint, entry: Entry) -> None:
    """Refuse a result that no node could return. A tool may have any name: some are built late."""
    name, value = entry[entry["kind"]], entry["value"]
    check_storable(value, f"The result of {name}", "results")
    if has_mask(value):
        raise Invalid(f"Type the result of {name} in full, in place of its mask.", field="results")
    if entry["kind"] == "tool" or not (point.graph and point.node_paths):
        return
    known = [*point.node_paths, *point.graph.info.get("nodes", ())]
    path = next((path for path in known if names_node([name], path)), None)
    if path is None:
        raise Invalid(f"There is no node named {name!r}. {hint_for(name, known)}", field="results")
    level = point.graph.info["levels"].get(path.rpartition("|")[0], {})
    fields = list(level.get("fields", ()))
    if path not in point.node_paths or not fields or channels.ROOT in fields:
        return
    if not isinstance(value, dict):
        example = json.dumps({fields[-1]: "…"}, ensure_ascii=False)
        wanted = f"JSON of the fields that it returns, as in {example}"
        raise Invalid(f"The result of {name} must be {wanted}.", field="results")
    if unknown := next((field for field in value if field not in (*fields, GOTO)), None):
        problem = f"{name} cannot return {unknown!r}, which is no field."
        raise Invalid(f"{problem} {hint_for(unknown, fields)}", field="results")


def _check_expectation(point: StartingPoint, entry: Entry) -> None:
    """Refuse an unknown node or field, with which "avoids" and "unchanged" would always be met."""
    check_storable(entry.get("value"), "An expectation", "expectations")
    problem, paths, fields = "", point.node_paths, root_fields(point)
    name = entry.get("field", "").partition(".")[0]
    if has_mask(entry.get("value")):
        problem = f"Type the value that {entry['field']} is to have in place of its mask."
    elif "node" in entry and paths and not any(names_node([entry["node"]], p) for p in paths):
        problem = f"There is no node named {entry['node']!r}. {hint_for(entry['node'], paths)}"
    elif "field" in entry and fields and not {name, entry["field"]} & set(fields):
        problem = f"There is no field named {name!r}. {hint_for(name, fields)}"
    if problem:
        raise Invalid(problem, field="expectations")
