"""Thinning: removing most checkpoints of finished threads from the archive."""

from dataclasses import dataclass

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.archive import derived, stories, tombstones
from timetravel.archive.erasure import KEY_KINDS
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.archive.removal import Removal, plan_removal, with_required_ancestors
from timetravel.archive.search_index import index_again
from timetravel.archive.status import lock_threads, save_threads
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.verification import open_findings
from timetravel.formats.rows import Key
from timetravel.models import Decision, FormerKey, Source, Tag, Thinning, Thread, Tombstone

from .holds import FROM_THINNING, days_ago, finished, why_spared, without_spared
from .reports import RetentionReport

# What a thread had to keep may since have been let go, as when an experiment is deleted.
_RECHECK_DAYS = 7
ALTERED = "Its seals show a change that nobody has acknowledged."


@dataclass(frozen=True, slots=True)
class ThinningPlan:
    stage: Thinning.Stage
    steps: Steps
    referred: set[Key]
    removal: Removal


def thin_source(actor: Actor, source: Source, report: RetentionReport) -> None:
    tally = report.begin(source.name, "thin")
    if source.capabilities.is_store and (source.read_only or conf.read_only()):
        tally.error = "The archive is this source's store, and it is read-only."
        return
    due = without_spared(_due(source), FROM_THINNING, tally)
    if not report.dry_run:
        seal(due)  # afterwards, only a seal can show that the store's copy of a row changed
    for key in list(due.order_by("updated_at").values_list("pk", flat=True)):
        if not (thread := _due(source).filter(pk=key).first()):
            continue
        if open_findings(thread):  # thinning would take the evidence
            tally.spared[ALTERED] += 1
            continue
        if not report.may_go_on():
            return
        try:
            plan = plan_thinning(thread)
        except KeyError:  # one of its items is gone
            plan = None
        if plan is None or not (report.dry_run or thin(actor, plan)):
            tally.spared["It changed meanwhile, or cannot be rebuilt."] += 1
        elif (removal := plan.removal).checkpoints:
            tally.add(len(removal.checkpoints), removal.writes, removal.size)


def _due(source: Source) -> QuerySet[Thread]:
    settings = conf.current().retention
    old = Q(updated_at__lte=days_ago(settings.final_after_days))
    young = Q(thread__updated_at__gt=days_ago(settings.final_after_days))
    checked = Thinning.objects.filter(
        Q(stage=Thinning.Stage.FINAL) | young,
        thread=OuterRef("pk"),
        generation=OuterRef("generation"),
        checked_at__gt=days_ago(_RECHECK_DAYS),
    )
    threads = finished(source, settings.thin_after_days).exclude(Exists(checked))
    return threads.filter(Q(checkpoint_count__gt=3) | (old & Q(checkpoint_count__gt=1)))


def plan_thinning(thread: Thread) -> ThinningPlan:
    """Work out what would go. This is the slow part, so it takes no lock."""
    old = thread.updated_at <= days_ago(conf.current().retention.final_after_days)
    stage = Thinning.Stage.FINAL if old else Thinning.Stage.KEY
    steps, referred = Steps(thread), _referred_to(thread)
    doomed = steps.keys() - _to_keep(thread, steps, stage, referred)
    return ThinningPlan(stage, steps, referred, plan_removal(thread, doomed))


@transaction.atomic
def thin(actor: Actor, plan: ThinningPlan) -> bool:
    """Carry out a plan. False if the thread is no longer as it was planned."""
    planned, doomed = plan.removal.thread, plan.removal.checkpoints
    locked = lock_threads(Thread.objects.filter(pk=planned.pk, generation=planned.generation))
    if not locked or why_spared(planned, FROM_THINNING) or _referred_to(planned) != plan.referred:
        return False
    thread, now = locked[0], timezone.now()
    thinning, _ = Thinning.objects.get_or_create(thread=thread)
    if doomed:
        _bury(thread, plan.steps, doomed)
        plan.removal.carry_out()
        _refresh(thread, doomed)
        thinning.removed, thinning.removed_at = thinning.removed + len(doomed), now
        if thread.source.capabilities.synced:
            thinning.withheld += sum(1 for key in doomed if not plan.steps[key].gone)
    thinning.stage, thinning.generation, thinning.checked_at = plan.stage, thread.generation, now
    thinning.save()
    if doomed:
        details = {"reason": f"retention keeps {plan.stage.label}", "bytes": plan.removal.size}
        details["checkpoints"] = plan.removal.listed
        record(Event.THREAD_PRUNED, actor=actor, thread=thread, details=details)
    return True


def _bury(thread: Thread, steps: Steps, doomed: frozenset[Key]) -> None:
    """Leave tombstones. The last of each gap gets the gap's length, and what precedes it."""
    tombstones.bury(tombstones.digests_of(thread, doomed), Tombstone.Kind.THINNED)
    for kept in (step for step in steps.values() if step.key not in doomed):
        length, step, passed = kept.gap.length if kept.gap else 0, kept, set()
        while (key := Key(step.ns, step.ancestor_id)) in doomed and key not in passed:
            passed.add(key)
            step = steps[key]
            length += 1 + (step.gap.length if step.gap else 0)
        if passed:
            last = Tombstone.objects.filter(pk=Tombstone.digest_of(thread.thread_id, *kept.parent))
            last.update(length=length, after_id=step.ancestor_id)


def _refresh(thread: Thread, doomed: frozenset[Key]) -> None:
    """Redo the thread's text and counts. What was derived from its whole history stays true."""
    tags = list(thread.tags.exclude(kind=Tag.Kind.ERROR))
    started_at, keys = thread.started_at, thread.keys
    history = ArchivedHistory(thread)
    stories.begin(thread)
    derived.derive_again(history, Q(), columns=stories.story_columns)
    derived.count_stored(thread)
    stories.note_standing(history)
    index_again(history)
    thread.started_at, thread.keys = started_at, keys
    thread.generation += 1
    save_threads([thread])

    indexed = set(thread.tags.values_list("digest", flat=True))
    lost = [tag for tag in tags if tag.digest not in indexed]
    for tag in lost:
        if Key(tag.ns, tag.checkpoint_id) in doomed:
            tag.ns, tag.checkpoint_id = "", thread.head_id
    Tag.objects.bulk_create(lost)
    known = set(thread.former_keys.values_list("digest", flat=True))
    FormerKey.objects.bulk_create(
        FormerKey(thread=thread, name=tag.name, value=tag.value, digest=tag.digest)
        for tag in lost
        if tag.kind in KEY_KINDS and tag.digest not in known
    )


def _to_keep(thread: Thread, steps: Steps, stage: Thinning.Stage, referred: set[Key]) -> set[Key]:
    """The checkpoints that stay at this stage."""
    wanted = _heads(steps) | referred
    if stage == Thinning.Stage.KEY and (line := _live_line(thread, steps)):
        wanted.add(next(key for key in steps if not key.ns))
        if between := [step for step in line if step.key not in wanted - referred]:
            wanted.add(max(between, key=_weight).key)
    return with_required_ancestors(thread, wanted)


def _referred_to(thread: Thread) -> set[Key]:
    """The checkpoints that decisions, experiments and live actions refer to."""
    decisions = Decision.objects.filter(review__thread=thread)
    found = (
        decisions.values_list("review__ns", "checkpoint_id"),
        decisions.values_list("review__ns", "review__checkpoint_id"),
        thread.experiments.values_list(*Key._fields),
        thread.operations.filter(run__live=True).values_list(*Key._fields),
    )
    return {Key(*place) for places in found for place in places}


def _heads(steps: Steps) -> set[Key]:
    """The last checkpoint of the root and of each `checkpointer=True` subgraph."""
    ordered = sorted(steps.values(), key=lambda step: not step.gone)
    return set({step.ns: step.key for step in ordered if ":" not in step.ns}.values())


def _live_line(thread: Thread, steps: Steps) -> list[Step]:
    line: dict[Key, Step] = {}
    key = Key("", thread.head_id)
    while key in steps and key not in line:
        line[key] = steps[key]
        key = Key("", steps[key].ancestor_id)
    return list(line.values())


def _weight(step: Step) -> tuple[bool, bool, bool, int, str]:
    """Rank a step as the key one: an error, a question, an edit, or else most fields changed."""
    raised = bool(step.summary.get("raised") or step.tool_errors)
    asked = bool(step.summary.get("asked"))
    marks = raised, asked and not raised, step.origin == "update" and not (raised or asked)
    ordinary = step.origin == "loop" and step.step != 0 and not any(marks)
    return *marks, len(step.summary.get("changed", ())) if ordinary else 0, step.checkpoint_id
