"""What the routes for suites reply with, and the shapes of it."""

from typing import Any

from timetravel.accounts.masking import masks_for
from timetravel.formats.masks import Masks
from timetravel.models.suites import Case, CaseResult, SuiteRun
from timetravel.runner.cases.results import check_text, masked_entry
from timetravel.runner.protocol.cases import PARTS, Definition
from timetravel.shapes import FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record

from .actions import Built
from .queries import headline_of, report_of

_KEY, _NUMBER = record(id=WHOLE), {"type": "number"}
SUITE = record(id=WHOLE, name=TEXT, source=TEXT, case_count=WHOLE, last_run=maybe(_KEY))
CASE = record(
    id=WHOLE,
    name=TEXT,
    suite=_KEY,
    thread=_KEY,
    ns=TEXT,
    checkpoint_id=TEXT,
    graph=TEXT,
    revision=WHOLE,
    faults=many(MAP),
    results=many(MAP),
    expectations=many(MAP),
    ignore=many(TEXT),
    reuse_recorded=FLAG,
    timeout=_NUMBER,
    step_limit=WHOLE,
    accepted_by=maybe(TEXT),
)
RUN = record(
    id=WHOLE,
    suite=_KEY,
    status=one_of(SuiteRun.Status.values),
    error=maybe(TEXT),
    author=TEXT,
    created_at=TIME,
    finished_at=maybe(TIME),
)
RESULT = record(
    id=WHOLE,
    case=record(id=WHOLE, name=TEXT),
    status=one_of(CaseResult.Status.values),
    summary=TEXT,
    code=MAP,
    seconds=_NUMBER,
    accepted=FLAG,
)
DRIFT = record(
    path=FLAG, ending=maybe(TEXT), pause=many(MAP), state=many(MAP), conversation=many(MAP)
)
BUILT = record(suite=_KEY, cases=many(CASE), skipped=many(record(thread=_KEY, reason=TEXT)))
WHOLE_SUITE = record(**SUITE["properties"], cases=many(CASE), runs=many(RUN))
WHOLE_RUN = record(**RUN["properties"], results=many(RESULT))
WHOLE_RESULT = record(
    **RESULT["properties"],
    error=maybe(TEXT),
    checks=many(record(text=TEXT, met=FLAG)),
    path=maybe(many(TEXT)),
    baseline_path=maybe(many(TEXT)),
    drift=maybe(DRIFT),
    notes=many(TEXT),
)


def show_suite(suite: Any) -> dict[str, Any]:
    """One of `suites_for`, which counts its cases."""
    found = {"id": suite.pk, "name": suite.name, "source": suite.source.name}
    last = suite.last_run and {"id": suite.last_run}
    return found | {"case_count": suite.case_count, "last_run": last}


def show_case(case: Case) -> dict[str, Any]:
    masks, definition = masks_for(case.thread.source), Definition.read(case.definition).dump()
    return {
        "id": case.pk,
        "name": masks.text(case.name),
        "suite": {"id": case.suite_id},
        "thread": {"id": case.thread_id},
        **case.key._asdict(),
        "graph": case.graph,
        "revision": case.revision,
        **definition,
        **{part: [masked_entry(e, masks) for e in definition[part]] for part in PARTS},
        "accepted_by": case.accepted_by or None,
    }


def show_built(built: Built) -> dict[str, Any]:
    skipped = [
        {"thread": {"id": thread.pk}, "reason": masks_for(thread.source).text(why)}
        for thread, why in built.skipped
    ]
    cases = list(map(show_case, built.cases))
    return {"suite": cases[0]["suite"], "cases": cases, "skipped": skipped}


def show_run(run: SuiteRun) -> dict[str, Any]:
    found = {name: getattr(run, name) for name in ("id", "status", "created_at", "finished_at")}
    return found | {
        "suite": {"id": run.suite_id},
        "error": run.error or None,
        "author": run.actor_name,
    }


def show_result(result: CaseResult, masks: Masks) -> dict[str, Any]:
    found = {
        name: getattr(result, name) for name in ("id", "status", "code", "seconds", "accepted")
    }
    case = {"id": result.case_id, "name": masks.text(result.case.name)}
    return found | {"case": case, "summary": headline_of(result, masks)}


def show_report(result: CaseResult, masks: Masks) -> dict[str, Any]:
    report, shown = report_of(result), None
    if drift := report.drift:
        shown = {"path": drift.path, "ending": drift.ending or None} | {
            part: [change.as_json() for change in masks.value(getattr(drift, part))]
            for part in ("pause", "state", "conversation")
        }
    return show_result(result, masks) | {
        "error": masks.text(report.error) or None,
        "checks": [{"text": check_text(c, masks), "met": c["met"]} for c in report.checks],
        "path": report.trace and report.trace.path,
        "baseline_path": report.baseline and report.baseline.path,
        "drift": shown,
        "notes": masks.value(report.notes),
    }
