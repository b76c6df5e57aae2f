"""Checks of a case against its checkpoint and its graph, made when it is saved."""

import re
from dataclasses import replace
from typing import Any

from timetravel import conf
from timetravel.access.masking import has_mask, masks_for
from timetravel.archive.catalog import level_of
from timetravel.errors import Invalid
from timetravel.experiments.checking import StartingPoint, check_fork, hint_for
from timetravel.formats import channels
from timetravel.graphs.forks import names_node
from timetravel.reviews.checking import check_storable

from .definitions import Definition, Entry
from .jobs import fork_of
from .judging import masked_entry

MAX_CASE_NAME = 200


def checked_suite_name(name: str) -> str:
    """It is typed in a shell, and names a file."""
    if not re.fullmatch(r"\w[\w-]*( [\w-]+)*", name := name.strip()) or len(name) > 80:
        raise Invalid(
            "Name the suite with up to 80 letters, digits, spaces, hyphens and underscores.",
            field="suite",
        )
    return name


def checked_case_name(name: str) -> str:
    if not 0 < len(name := " ".join(name.split())) <= MAX_CASE_NAME:
        raise Invalid(f"Give the case a name of up to {MAX_CASE_NAME} characters.", field="name")
    return name


def defaults() -> dict[str, Any]:
    config = conf.current().experiments
    return Definition(timeout=config.timeout, step_limit=config.step_limit).dump()


def checked_definition(
    point: StartingPoint, given: dict[str, Any], old: dict[str, Any]
) -> Definition:
    """An entry that comes back as it was shown, masks and all, stands for the one in `old`."""
    definition, masks = Definition.read(old | given), masks_for(point.thread.source)

    def restored(part: str) -> list[Entry]:
        shown = [(masked_entry(entry, masks), entry) for entry in old[part]]
        entries = getattr(definition, part)
        return [next((real for seen, real in shown if seen == e), e) for e in entries]

    definition = replace(definition, faults=restored("faults"))
    definition = replace(definition, expectations=restored("expectations"))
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
    """Those that the graph declares. It is empty where the state takes any key."""
    fields = level_of(point.graph, "").get("fields", {}) if point.graph else {}
    return [] if channels.ROOT in fields else list(fields)


def _check_expectation(point: StartingPoint, entry: Entry) -> None:
    """A misspelt name would make "avoids" and "unchanged" hold for ever."""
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
