"""Finding suites, cases and results. They exist only for those who may experiment on the source."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from django.db.models import QuerySet

from timetravel.accounts.permissions import Permission, visible
from timetravel.audit.events import Actor
from timetravel.errors import Conflict, Invalid
from timetravel.formats.masks import Masks
from timetravel.models import Case, CaseResult, Suite, SuiteRun

from .results import Report
from .storage import decode

_NEEDS = Permission.EXPERIMENT


def suites_for(actor: Actor) -> QuerySet[Suite]:
    return visible(actor, Suite.objects.with_summary().order_by("name"), "source", _NEEDS)


def suite_named(name: str) -> Suite:
    suites = {suite.name: suite for suite in Suite.objects.order_by("name")}
    if name not in suites:
        raise Invalid(f"No suite is named {name!r}. Known: {', '.join(suites) or 'none yet'}.")
    return suites[name]


def cases_of(suite: Suite) -> QuerySet[Case]:
    return suite.cases.select_related("thread__source__origin").order_by("pk")


def cases_for(actor: Actor) -> QuerySet[Case]:
    cases = Case.objects.exclude(suite=None).select_related("suite__source", "thread__source")
    return visible(actor, cases, "suite__source", _NEEDS)


def runs_for(actor: Actor) -> QuerySet[SuiteRun]:
    runs = SuiteRun.objects.select_related("suite__source")
    return visible(actor, runs, "suite__source", _NEEDS)


def results_for(actor: Actor) -> QuerySet[CaseResult]:
    results = CaseResult.objects.select_related("run__suite__source", "case__thread__source")
    return visible(actor, results, "run__suite__source", _NEEDS)


def report_of(result: CaseResult) -> Report:
    if not result.report:
        return Report(problem="The run stopped before this case.")
    return Report.load(decode(result.report))


def headline_of(result: CaseResult, masks: Masks) -> str:
    """A result in one masked line. For an encrypted thread, only its report has that."""
    if result.case.thread.encrypted and result.report:
        with suppress(Invalid):
            return report_of(result).headline(masks)
    return masks.text(result.headline)


def tally(statuses: Iterable[str]) -> str:
    """The statuses counted, as in "3 passed, 1 drifted"."""
    counts, (waiting, *ran) = Counter(statuses), CaseResult.Status
    found = [f"{counts[s]} {s.label.lower()}" for s in (*ran, waiting) if counts[s]]
    return ", ".join(found) or "no cases"


def reports_of(run: SuiteRun) -> list[tuple[str, Report]]:
    if run.active:
        raise Conflict("The run has not ended yet.")
    if not (results := run.results.with_cases()):
        raise Conflict("The run's cases have been deleted, so it has nothing to report.")
    return [(result.case.name, report_of(result)) for result in results]
