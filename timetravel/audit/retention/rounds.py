"""One round of retention, over every source that it is set for."""

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, require
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Invalid
from timetravel.models import Round, Source
from timetravel.models.kinds import experiment_kinds, kinds_where

from .reports import RetentionReport
from .thinning import thin_source
from .trimming import trim_source

JOB = "apply"
# How many threads a request or one of the server's rounds looks at.
BATCH = 500
OFF = 'Retention is off. To turn it on, set preset = "standard" in [retention] of timetravel.toml.'


def apply_retention(*, actor: Actor, dry_run: bool, limit: int | None = None) -> RetentionReport:
    """Run a round for an admin. While retention is off, a dry run shows the preset's work."""
    require(actor, Permission.ADMINISTER)
    if not (dry_run or conf.current().retention.on):
        raise Invalid(OFF)
    return run_round(actor, RetentionReport(dry_run, limit), retry=True)


def run_round(actor: Actor, report: RetentionReport, *, retry: bool) -> RetentionReport:
    """Trim the stores, then thin the archive, which must still have their rows to compare."""
    settings = conf.current().retention
    sources = {source.name: source for source in Source.objects.all()}
    for name, policy in settings.stores.items():
        if name in sources:
            trim_source(actor, sources[name], report, retry=retry)
        else:
            report.begin(name, policy.action).error = _unknown(name, "stores")
    if settings.preset or not settings.on:
        for source in thinned_sources():
            thin_source(actor, source, report)
        for name in sorted(set(settings.sources) - sources.keys()):
            report.begin(name, "thin").error = _unknown(name, "sources")
    if not report.dry_run:
        _finish(actor, report)
    return report


def last_round() -> Round | None:
    return Round.objects.filter(job=JOB).exclude(finished_at=None).first()


def _unknown(name: str, setting: str) -> str:
    return f"retention.{setting} names {name!r}, but there is no such source."


def thinned_sources() -> QuerySet[Source]:
    """The sources to thin. An upload must be named, since its threads are old from the start."""
    sources = Source.objects.exclude(kind__in=experiment_kinds())
    if names := conf.current().retention.sources:
        return sources.filter(name__in=names)
    return sources.filter(kind__in=kinds_where(lambda kind: kind.live))


@transaction.atomic
def _finish(actor: Actor, report: RetentionReport) -> None:
    tallies = [tally.dump() for tally in report.tallies]
    last = {"finished_at": timezone.now(), "report": {"tallies": tallies, "more": report.more}}
    Round.objects.update_or_create(job=JOB, defaults=last)
    if report.threads:
        details = {"settings": conf.current().retention.model_dump(), "results": tallies}
        record(Event.RETENTION_APPLIED, actor=actor, details=details)
