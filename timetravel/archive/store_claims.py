"""Telling this archive's claims in a store from those of other archives and of the application."""

import datetime as dt
from dataclasses import dataclass

from django.db.models import Q
from django.utils import timezone

from timetravel import conf
from timetravel.errors import Conflict
from timetravel.formats.channels import CLAIM_TAG, RUN_TAG
from timetravel.formats.outline import Outline
from timetravel.formats.store_claims import Claimant, stored_claim, token_of
from timetravel.models import Run

from .history import ArchivedHistory, aware


def claim_token(run: Run) -> str:
    """A run's token in the store, from its first lease: a suspended run gets another lease."""
    return str(run.request.get("claim") or token_of(run.lease))


def claimant_of(run: Run) -> Claimant:
    dashboard = f"the dashboard at {conf.base_url()}" if conf.base_url() else "a dashboard"
    return Claimant(claim_token(run), f"run {run.pk} of {dashboard}")


def author_of(outline: Outline) -> int | None:
    """The ID of the run here that saved a checkpoint. Another archive has runs of the same IDs."""
    key, token = outline.metadata.get(RUN_TAG), outline.metadata.get(CLAIM_TAG)
    if type(key) is not int or not 0 < key < 2**63:
        return None
    if token is None:  # an experiment's checkpoint, or one from before there were claims
        return key
    run = Run.objects.filter(pk=key, live=True).first()
    return key if run and claim_token(run) == token else None


@dataclass(frozen=True, slots=True)
class ForeignClaim:
    """A claim on the live head that was not released, and that no run of this archive took."""

    by: str
    seen_at: dt.datetime  # its holder's last sign of life

    def is_quiet_at(self, moment: dt.datetime) -> bool:
        return self.seen_at < moment - dt.timedelta(seconds=conf.current().quiet_period)

    @property
    def quiet(self) -> bool:
        return self.is_quiet_at(timezone.now())

    @property
    def notice(self) -> str:
        if not self.quiet:
            return f"This step was just started by {self.by}, and has not ended. Look again later."
        return (
            f"This step was started by {self.by}, and this archive has no record of that run or "
            "of its end. It may still be running, or may have been cut off after its effect."
        )


def foreign_claim(history: ArchivedHistory) -> ForeignClaim | None:
    thread = history.thread
    if thread.head is None or (claim := stored_claim(history, thread.head)).released:
        return None
    # Not one that is yet to start: after a restore, it may have gone further than is known here.
    known = thread.runs.filter(
        Q(started_at__isnull=False) | Q(status=Run.Status.REFUSED), live=True
    )
    if any(claim_token(run) == claim.token for run in known):
        return None
    updated = aware(thread.updated_at)
    return ForeignClaim(claim.by, max(claim.at or updated, updated))


def require_unclaimed(history: ArchivedHistory, *, confirmed_at: dt.datetime | None) -> None:
    """Refuse if another party has a store claim on the thread.

    A person may overrule one, but only if it had fallen quiet when they confirmed.
    """
    claim = foreign_claim(history)
    if claim and not (confirmed_at and claim.is_quiet_at(confirmed_at.astimezone(dt.UTC))):
        advice = " Find out which, and then confirm that it may be repeated." if claim.quiet else ""
        raise Conflict(claim.notice + advice)
