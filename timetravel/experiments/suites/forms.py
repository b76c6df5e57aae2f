"""The form of a case: what it has already, and rows for new faults, results and expectations."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from timetravel.accounts.masking import masks_for
from timetravel.errors import Invalid
from timetravel.experiments.validation import StartingPoint
from timetravel.formats.json_input import exact_float
from timetravel.reviews.forms.builder import inputs_for
from timetravel.reviews.forms.widgets import edits_of, parse_json
from timetravel.runner.cases.results import masked_entry
from timetravel.runner.protocol.cases import MAX_ENTRIES, PARTS, Definition, Entry, describe

from .validation import root_fields

Data = Mapping[str, Any]
_CHOICES = {
    "faults": {
        "empty": "A field is empty",
        "missing": "A field is missing",
        "raises": "A node raises",
    },
    "results": {"node": "A node returns", "tool": "A tool replies"},
    "expectations": {
        "visits": "The path visits",
        "avoids": "The path avoids",
        "equals": "A field equals",
        "contains": "A field contains",
        "unchanged": "A field is unchanged",
        "no_error": "No error",
        "no_drift": "No drift",
    },
}


def number_in(data: Data, name: str, label: str, default: float, *, whole: bool = False) -> float:
    text = data.get(name, "").strip()
    with suppress(ValueError):
        number = (int(text) if whole else float(text)) if text else default
        if abs(number) < 2**53 and math.isfinite(number):
            return number
    raise Invalid(f"{label} must be a {'whole ' * whole}number.", field=name)


def _typed(text: str) -> Any:
    """JSON if it reads as that, and otherwise the text itself."""
    try:
        return json.loads(text, parse_float=exact_float, parse_constant=str)
    except (ValueError, RecursionError, Invalid):
        return text


class CaseForm:
    def __init__(self, point: StartingPoint, old: dict[str, Any], data: Data) -> None:
        self.point, self.old, self.data = point, Definition.read(old).dump(), data
        source = point.thread.source
        self.inputs = inputs_for("wrong", point.fields.values(), data, source)
        self.nodes, self.fields = (
            point.node_paths,
            [*dict.fromkeys([*root_fields(point), *point.fields])],
        )
        self.tools = list(point.graph.info.get("tools", ())) if point.graph else []
        self.faults, self.results, self.expectations = (self._part(name) for name in _CHOICES)

    @property
    def touched(self) -> bool:
        return any(found.touched for found in self.inputs)

    @property
    def limits(self) -> dict[str, Any]:
        if self.data:
            return {
                k: self.data.get(k, "")
                for k in ("ignore", "timeout", "step_limit", "reuse_recorded")
            }
        return self.old | {
            "ignore": ", ".join(self.old["ignore"]),
            "timeout": f"{self.old['timeout']:g}",
        }

    def _part(self, name: str) -> dict[str, Any]:
        data, masks = self.data, masks_for(self.point.thread.source)
        rows = [
            {key: data.get(f"{name}.{at}.{key}", "") for key in ("kind", "target", "value")}
            for at in range(MAX_ENTRIES)
            if f"{name}.{at}.kind" in data
        ]
        if not rows or (data.get("add") == name and len(rows) < MAX_ENTRIES):
            rows.append({"kind": "", "target": "", "value": "", "fresh": bool(rows)})
        kept = [
            {"text": describe(masked_entry(entry, masks)), "dropped": f"drop.{name}.{at}" in data}
            for at, entry in enumerate(self.old[name])
        ]
        return {"name": name, "rows": rows, "kept": kept, "choices": _CHOICES[name]}

    def _entries(self, part: dict[str, Any]) -> list[Entry]:
        name = part["name"]
        pairs = zip(self.old[name], part["kept"], strict=True)
        entries = [entry for entry, shown in pairs if not shown["dropped"]]
        for row in part["rows"]:
            kind, target, value = row["kind"], row["target"].strip(), row["value"].strip()
            if kind not in part["choices"]:
                if target or value:
                    raise Invalid(f"Choose what the row with {target or value} means.", field=name)
                continue
            keys = PARTS[name][kind][0]
            if keys and not target:
                raise Invalid(f"Name the {keys[0]} for “{part['choices'][kind]}”.", field=name)
            error = value or "RuntimeError: an injected fault"
            given = {"node": target, "field": target, "value": _typed(value), "error": error}
            if kind == "tool":  # a reply is text
                given |= {"tool": target, "value": value}
            if kind == "node":
                given["value"] = parse_json(value or "{}", f"The result of {target}", name)
            if kind == "contains" and isinstance(given["value"], float):
                given["value"] = value if str(given["value"]) != value else given["value"]  # 2.50
            entries.append({"kind": kind} | {key: given[key] for key in keys})
        return entries

    def definition(self) -> dict[str, Any]:
        data, old = self.data, self.old
        wrong = edits_of(self.inputs)
        faults = [
            fault
            for fault in self._entries(self.faults)
            if not (fault["kind"] == "wrong" and fault["field"] in wrong)
        ]
        return {
            "faults": faults
            + [{"kind": "wrong", "field": k, "value": v} for k, v in wrong.items()],
            "results": self._entries(self.results),
            "expectations": self._entries(self.expectations),
            "ignore": [
                name for name in re.split(r"\s*,\s*", data.get("ignore", "").strip()) if name
            ],
            "reuse_recorded": "reuse_recorded" in data,
            "timeout": number_in(data, "timeout", "The timeout", old["timeout"]),
            "step_limit": number_in(
                data, "step_limit", "The step limit", old["step_limit"], whole=True
            ),
        }
