"""Ending a handed-over run. The application's word counts only once the archive shows it too."""

import datetime as dt
from typing import Any

from django.db.models import Q
from django.utils import timezone

from timetravel import conf
from timetravel.archive import queue
from timetravel.archive.history import ArchivedHistory
from timetravel.executor.ending import catch_up, end, end_lost
from timetravel.executor.repeats import with_any_repeat
from timetravel.formats.rows import Key
from timetravel.models import Decision, Run, Thread
from timetravel.models.delivery import Handover

Status = Run.Status
BROKE_OFF = "broke_off"
REPORTED = (Status.SUCCEEDED, Status.FAILED, Status.REFUSED, Status.CANCELLED, BROKE_OFF)


def confirm_taken() -> None:
    """An unknown run is looked at too, since a mirror's rows can come late."""
    reported = Q(status=Status.UNKNOWN) & ~Q(handover__report={})
    runs = Run.objects.filter(Q(status=Status.RUNNING) | reported, kind=Run.Kind.HANDOVER)
    for run in runs.select_related("thread__source", "decision", "review"):
        confirm(run, sync=False)


def confirm(run: Run, *, sync: bool = True) -> None:
    if (heard := Handover.objects.filter(run=run).first()) is None:
        return
    report, this = heard.report, Run.objects.filter(pk=run.pk)
    running = this.filter(status=Status.RUNNING)
    patience = dt.timedelta(seconds=conf.current().delivery.hand_over_timeout)
    silent = run.status == Status.RUNNING and heard.heard_at < timezone.now() - patience
    if not report:
        if silent:
            still = running.filter(handover__heard_at=heard.heard_at)
            end_lost(run, "The application took this decision, and then went silent.", only=still)
    elif report["status"] == BROKE_OFF:
        if run.status == Status.RUNNING:
            end_lost(run, "The application broke off in the middle of the run.", only=running)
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
    """Whether the archive holds the last checkpoints and writes that the application made."""
    if sync:
        catch_up(run)
    history = ArchivedHistory(Thread.objects.get(pk=run.thread_id))
    if not history.thread.derived_version:
        return False
    for tip in report.get("written", ()):
        key = Key(tip["ns"], tip["checkpoint_id"])
        held = {(write.task_id, write.channel) for write in history.writes(key)}
        if history.stored(key) is None or not held.issuperset(map(tuple, tip["writes"])):
            return False
    if report["status"] != Status.SUCCEEDED or not (run.decision and run.review):
        return True
    saved = run.decision.action == Decision.Action.SAVE
    return bool(report.get("written")) and (saved or not queue.is_pending(run.review, history))
