"""What a case injects, and what it expects. The same JSON is stored, sent and exported."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from timetravel.errors import Invalid
from timetravel.formats.values import one_line

MAX_ENTRIES = 50
MAX_NAME = 300
MAX_TIMEOUT = 86_400
MAX_STEP_LIMIT = 10_000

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
    faults: list[Entry] = field(default_factory=list)
    expectations: list[Entry] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    reuse_recorded: bool = False
    timeout: float = 120
    step_limit: int = 100
    results: list[Entry] = field(default_factory=list)

    @classmethod
    def read(cls, data: dict[str, Any]) -> Self:
        """Checked as far as it can be without a graph. Other keys are left alone."""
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
        if type(found.step_limit) is not int or not 1 <= found.step_limit <= MAX_STEP_LIMIT:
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
        _check_name(entry[key], f"The {key} of {kind!r}", part)
    if kind == "contains" and entry["value"] in ("", {}):
        raise Invalid(f"Say what {entry['field']} is to contain.", field=part)


def quoted(value: Any) -> str:
    return f'"{one_line(value, 120)}"' if isinstance(value, str) else one_line(value, 120)


def describe(entry: Entry) -> str:
    """Mask the entry first."""
    wording = (FAULTS | RESULTS | EXPECTATIONS)[entry["kind"]][1]
    return wording.format(**entry | {"value": quoted(entry.get("value"))})


def field_path(name: str) -> tuple[str, ...]:
    """As masks and `ignore` name a value: without positions in lists."""
    return tuple(part for part in name.split(".") if not part.removeprefix("-").isdecimal())
