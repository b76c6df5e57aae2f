"""Decisions that an application carries out itself: offering, taking and confirming them.

Of all its replicas, one ever gets to act on a decision. Its word on how the run ended counts only
once the archive shows that too.
"""

import datetime as dt
import logging
from dataclasses import dataclass
from typing import Any, Literal

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, require, visible
from timetravel.archive import open_reviews
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.status import lock_thread, lock_threads
from timetravel.audit.events import Actor, Event
from timetravel.errors import Conflict
from timetravel.formats.english import duration
from timetravel.formats.rows import Key
from timetravel.models import Decision, FeedEntry, Handover, Review, Run, Source, Thread
from timetravel.monitoring.notifications import feed
from timetravel.monitoring.notifications.messages import notify
from timetravel.reviews.jobs import DecisionKind
from timetravel.runner.protocol.jobs import LiveJob
from timetravel.runs.live_actions.preconditions import why_not_live
from timetravel.sources.backends import open_source
from timetravel.sources.sync import Sync

from .finish import catch_up, end, with_any_repeat
from .queue import record_run

log = logging.getLogger(__name__)

Status = Run.Status
BROKE_OFF = "broke_off"
REPORTED = (Status.SUCCEEDED, Status.FAILED, Status.REFUSED, Status.CANCELLED, BROKE_OFF)


@dataclass(frozen=True, slots=True)
class HandoverOffer:
    """Whether a decision can be taken. `later` passes; `gone` and `refused` are for good."""

    state: Literal["ready", "yours", "later", "gone", "refused"]
    detail: str = ""
    job: LiveJob | None = None


def hand_over(decision: Decision, request: dict[str, object]) -> Run:
    """Put a decision on the feed, in place of queueing it. Call it with the thread's lock."""
    thread = decision.review.thread
    run = Run.objects.create(
        kind=Run.Kind.HANDOVER,
        live=True,
        thread=thread,
        review=decision.review,
        decision=decision,
        graph="",  # workers take only the runs of graphs that they have loaded
        request=request,
    )
    feed.append(FeedEntry.Kind.DECISION, run, thread, {"decision": feed.decision_of(run)})
    return run


def handed_over(actor: Actor) -> QuerySet[Run]:
    runs = Run.objects.filter(kind=Run.Kind.HANDOVER).select_related("thread__source", "decision")
    return visible(actor, runs, "thread__source", Permission.FEED)


def _untaken(run: Run) -> QuerySet[Run]:
    return Run.objects.filter(pk=run.pk, status=Status.QUEUED)


def _offer(run: Run) -> HandoverOffer:
    """Whether the decision can be taken now. Call it with the thread's lock."""
    if run.status != Status.QUEUED:
        what = "was taken already" if run.started_at else f"was {run.get_status_display().lower()}"
        return HandoverOffer("gone", f"This decision {what}.")
    if conf.read_only():
        return HandoverOffer("later", "The dashboard is read-only.")
    others = run.thread.runs.filter(live=True)
    if (
        others.filter(status__in=Run.LOCKING).exists()
        or others.filter(kind=run.kind, status=Status.QUEUED, pk__lt=run.pk).exists()
        or not run.thread.derived_version
    ):
        return HandoverOffer("later", "An earlier run of this thread has to end first.")
    try:
        if run.thread.source.read_only:
            raise Conflict(f"The source {run.thread.source} is read-only.")
        return HandoverOffer("ready", job=DecisionKind.job_for(run))
    except Conflict as error:
        end(run, Status.REFUSED, only=_untaken(run), error=str(error))
        return HandoverOffer("refused", str(error))


def offer(*, actor: Actor, run: Run) -> HandoverOffer:
    """Give the rows as they were reviewed, for the application to rehearse on. It takes nothing."""
    require(actor, Permission.FEED, run.thread.source)
    if run.status == Status.QUEUED:
        catch_up(run)
    with transaction.atomic():
        lock_thread(run.thread_id)
        return _offer(handed_over(actor).get(pk=run.pk))


@transaction.atomic
def take(*, actor: Actor, run: Run, claim: str) -> HandoverOffer:
    """Take a decision. Once this commits nobody else is given it, whatever becomes of the taker.

    `claim` is the taker's token, which may be sent again, in case the reply was lost.
    """
    require(actor, Permission.FEED, run.thread.source)
    lock_thread(run.thread_id)
    run = handed_over(actor).get(pk=run.pk)
    if run.status == Status.RUNNING and run.lease == claim:
        return HandoverOffer("yours")
    if (found := _offer(run)).state != "ready":
        return found
    # With no `lease_until`, the executor's sweep leaves it to `confirm`.
    taken = {"status": Status.RUNNING, "lease": claim, "started_at": timezone.now()}
    if not _untaken(run).update(**taken, result={}):  # drops the warning that nobody took it
        return HandoverOffer("gone", "This decision was taken already.")
    Handover.objects.create(run=run)
    record_run(Event.RUN_STARTED, run, {"handed_over": True}, actor)
    return HandoverOffer("yours")


def refuse(*, actor: Actor, run: Run, error: str, field: str) -> HandoverOffer:
    """Refuse a decision that failed the application's checks, so that its review opens again."""
    require(actor, Permission.FEED, run.thread.source)
    catch_up(run)
    result = {"field": field} if field else {}
    if end(run, Status.REFUSED, only=_untaken(run), actor=actor, error=error, result=result):
        return HandoverOffer("refused", error)
    return HandoverOffer("gone", "This decision was taken already, or withdrawn.")


def hear(*, actor: Actor, run: Run, claim: str, report: dict[str, Any]) -> Run:
    """Note that the taker is alive or, with a report, how it ended. The first report stands."""
    require(actor, Permission.FEED, run.thread.source)
    if not run.started_at or run.lease != claim:
        raise Conflict("This decision was not taken with that claim.")
    Handover.objects.filter(run=run, report={}).update(heard_at=timezone.now(), report=report)
    if report:
        confirm(run)
    return handed_over(actor).get(pk=run.pk)


def confirm_taken() -> None:
    """Confirm each taken run. An unknown one too, since a mirror's rows can come late."""
    reported = Q(status=Status.UNKNOWN) & ~Q(handover__report={})
    runs = Run.objects.filter(Q(status=Status.RUNNING) | reported, kind=Run.Kind.HANDOVER)
    for run in runs.select_related("thread__source", "decision", "review"):
        confirm(run, sync=False)


def confirm(run: Run, *, sync: bool = True) -> None:
    """End a taken run, if the archive shows what was reported or the taker has gone silent."""
    if (heard := Handover.objects.filter(run=run).first()) is None:
        return
    report, this = heard.report, Run.objects.filter(pk=run.pk)
    running = this.filter(status=Status.RUNNING)
    patience = dt.timedelta(seconds=conf.current().delivery.hand_over_timeout)
    silent = run.status == Status.RUNNING and heard.heard_at < timezone.now() - patience
    if not report:
        if silent:
            still = running.filter(handover__heard_at=heard.heard_at)
            cause = "The application took this decision, and then went silent."
            DecisionKind.recover(run, cause, only=still)
    elif report["status"] == BROKE_OFF:
        if run.status == Status.RUNNING:
            cause = "The application broke off in the middle of the run."
            DecisionKind.recover(run, cause, only=running)
    elif _shown(run, report, sync=sync or silent):
        names = "warnings", "field", "ran_twice"
        result = with_any_repeat(run, {name: report[name] for name in names if report.get(name)})
        texts = {name: report.get(name, "") for name in ("error", "traceback")}
        end(run, report["status"], only=this.filter(status__in=Run.LOCKING), result=result, **texts)
    elif silent:
        error = (
            f"The application said that the run {report['status']}, but what it wrote has not "
            "reached the archive. Check that its saver is this source's store, or is mirrored."
        )
        end(run, Status.UNKNOWN, only=running, error=error)


def _shown(run: Run, report: dict[str, Any], *, sync: bool) -> bool:
    """Whether the archive has the last checkpoints and writes that the application made."""
    if sync:
        catch_up(run)
    history = ArchivedHistory(Thread.objects.get(pk=run.thread_id))
    if not history.thread.derived_version:
        return False
    for tip in report.get("written", ()):
        key = Key(tip["ns"], tip["checkpoint_id"])
        stored = {(write.task_id, write.channel) for write in history.writes(key)}
        if history.stored(key) is None or not stored.issuperset(map(tuple, tip["writes"])):
            return False
    if report["status"] != Status.SUCCEEDED or not (run.decision and run.review):
        return True
    if not report.get("written"):
        return False
    saved = run.decision.action == Decision.Action.SAVE
    return saved or not open_reviews.is_pending(run.review, history)


def alert_untaken() -> None:
    """Tell people, once, of each decision that no application has taken. It stays on offer."""
    patience = conf.current().delivery.hand_over_timeout
    since = timezone.now() - dt.timedelta(seconds=patience)
    # Time spent behind an earlier run of the thread is not the application's delay.
    earlier = Run.objects.filter(Q(status__in=Run.LOCKING) | Q(finished_at__gt=since), live=True)
    due = Run.objects.filter(
        kind=Run.Kind.HANDOVER, status=Run.Status.QUEUED, created_at__lt=since, result={}
    ).exclude(thread__in=earlier.values("thread"))
    warning = (
        f"The application has not taken this decision for more than {duration(patience)}, so "
        "nothing has run. Check that it is up and reads this source's decisions, or cancel the run."
    )
    for run in list(due.select_related("review__thread__source")):
        with transaction.atomic():
            lock_thread(run.thread_id)
            if not due.filter(pk=run.pk).update(result={"warnings": [warning]}):
                continue
            log.warning("Run %s: %s", run.pk, warning)
            if (review := run.review) and not review.backlog:
                queue, channels = review.queue_title, review.policy.notify
                notify(review=review, occasion="untaken", queue=queue, channels=channels)


@dataclass(frozen=True, slots=True)
class PendingWork:
    reviews: list[Review]
    runs: list[Run]


def pending_on(*, actor: Actor, source: Source, thread_id: str) -> PendingWork:
    """What new input to a thread would discard. The store is read first, for a recent pause."""
    require(actor, Permission.FEED, source)
    if source.capabilities.synced:
        with open_source(source) as store:
            Sync(source, store).thread(thread_id)
    # Under the lock, or a decision could commit between the two queries and be seen by neither.
    with transaction.atomic():
        threads = lock_threads(source.threads.filter(digest=Thread.digest_of(thread_id)))
        runs = Run.objects.filter(thread__in=threads, live=True, status__in=Run.UNSETTLED)
        # New input would leave a stuck thread's tool calls without replies, and drop its review.
        # Where nothing may be written from here, though, only the application can move it on.
        stuck = not any(map(why_not_live, threads))
        reviews = Review.objects.work(stuck=stuck).filter(thread__in=threads)
        return PendingWork(list(reviews.order_by("asked_at", "pk")), list(runs.order_by("pk")))
