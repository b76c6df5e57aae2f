"""A report as text and as JUnit XML. Both are masked, since they end up in a CI's logs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from timetravel.formats.diffs import Change
from timetravel.formats.masks import Masks
from timetravel.formats.messages import as_message
from timetravel.runner.protocol.cases import describe, quoted

from .results import Report, check_text, masked_entry

MAX_CHANGES = 20
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def versions_of(codes: Iterable[dict[str, Any]]) -> list[str]:
    """The versions of the code that some results ran, each once and in words."""
    versions = set()
    for code in filter(None, codes):
        parts = [f"commit {code['commit'][:10]}"] if code.get("commit") else []
        parts += ["with uncommitted changes"] if code.get("dirty") else []
        parts += [f"files {code['digest'][:8]}"] if code.get("digest") else []
        versions.add(", ".join(parts) or "an unknown version")
    return sorted(versions)


def details_of(report: Report, masks: Masks) -> list[str]:
    """A report's faults, expectations and drift, one to a line."""
    lines = [f"fault: {describe(masked_entry(fault, masks))}" for fault in report.faults]
    lines += [f"{'met' if c['met'] else 'NOT MET'}: {check_text(c, masks)}" for c in report.checks]
    if (drift := report.drift) and report.baseline and report.trace:
        if drift.path:
            lines.append(f"path was: {' > '.join(report.baseline.path or ['(no node)'])}")
            lines.append(f"path now: {' > '.join(report.trace.path or ['(no node)'])}")
        changes = masks.value([*drift.pause, *drift.state, *drift.conversation])
        told = [line for change in changes for line in _lines(change, "")]
        lines += filter(None, [drift.ending, *told[:MAX_CHANGES]])
        if len(told) > MAX_CHANGES:
            lines.append(f"and {len(told) - MAX_CHANGES} more")
    return lines


def junit(suite: str, reports: Sequence[tuple[str, Report]], masks: Masks) -> bytes:
    """JUnit XML. Drift and unmet expectations are failures, and an unfinished case is an error."""

    def add(parent: ElementTree.Element, tag: str, /, **values: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {k: _xml(str(v)) for k, v in values.items()})

    statuses, root = [report.status for _, report in reports], ElementTree.Element("testsuites")
    group = add(
        root,
        "testsuite",
        name=suite,
        tests=len(reports),
        failures=statuses.count("failed") + statuses.count("drifted"),
        errors=statuses.count("error"),
        skipped=0,
        time=f"{sum(report.seconds for _, report in reports):.3f}",
    )
    properties = add(group, "properties")
    for version in versions_of(report.code for _, report in reports):
        add(properties, "property", name="code", value=version)
    for name, report in reports:
        seconds = f"{report.seconds:.3f}"
        case = add(group, "testcase", classname=suite, name=masks.text(name), time=seconds)
        lines = [*details_of(report, masks), *map(masks.text, [*report.notes, report.traceback])]
        if report.status == "passed":
            body = add(case, "system-out")
        else:
            tag = "error" if report.status == "error" else "failure"
            body = add(case, tag, type=report.status, message=report.headline(masks))
        body.text = _xml("\n".join(filter(None, lines)))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _lines(change: Change, within: str) -> Iterator[str]:
    name = f"{within}{change.name}"
    before, after = (
        quoted(message.content if (message := as_message(side)) and message.content else side)
        for side in (change.before, change.after)
    )
    if change.parts:
        for part in change.parts:
            yield from _lines(part, f"{name}.")
    elif change.kind == "changed":
        yield f"{name}: {before} -> {after}"
    else:
        yield f"{name}: {change.kind} {after if change.kind == 'added' else before}"


def _xml(text: str) -> str:
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)
