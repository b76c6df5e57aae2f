"""Starting, continuing and deleting experiments. Pages, the API and commands all call these."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from django.db import transaction
from django.db.models import Q

from timetravel import conf
from timetravel.accounts.masking import masked, restore_masked
from timetravel.accounts.permissions import Permission, require
from timetravel.archive.erasure import delete_rows, family_of, require_erasable
from timetravel.archive.status import lock_thread, lock_threads
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import EXPERIMENT_THREADS, record
from timetravel.errors import Conflict, Invalid
from timetravel.models import Experiment, Run, Source, Thread
from timetravel.reviews.validation import check_answer, check_reason, check_storable
from timetravel.runner.protocol.forks import BlockedCall, BlockedCallChoice, Fork
from timetravel.runs.graphs.setup import Answer, Kind, set_up_graph
from timetravel.runs.queue import IdempotencyKey, wake_workers

from .queries import blocked_calls_of, classified_since, experiment_of, masked_fork, questions_of
from .validation import StartingPoint, check_fork, checked_name

MAX_TOGETHER = 20
MAX_STEP_LIMIT = 10_000


@dataclass(frozen=True, slots=True)
class Variant:
    """One experiment to start. `graph` names another registered version of the graph."""

    name: str
    fork: Fork = field(default_factory=Fork)
    graph: str = ""


def start_experiment(
    *,
    actor: Actor,
    thread: Thread,
    checkpoint_id: str,
    name: str,
    fork: Fork | None = None,
    graph: str = "",
    **options: Any,
) -> Experiment:
    """Queue a replay or, with a `fork`, a fork. The options are those of `start_variants`."""
    variants = [Variant(name, fork or Fork(), graph)]
    return start_variants(
        actor=actor, thread=thread, checkpoint_id=checkpoint_id, variants=variants, **options
    )[0]


@transaction.atomic
def start_variants(
    *,
    actor: Actor,
    thread: Thread,
    checkpoint_id: str,
    variants: Sequence[Variant],
    ns: str | None = None,
    reason: str = "",
    repeat: int = 1,
    timeout: float | None = None,
    step_limit: int | None = None,
    idempotency_key: str = "",
) -> list[Experiment]:
    """Queue each variant `repeat` times, all or none. They run in parallel.

    A repeated `idempotency_key` gets those that it started before, since their nodes really ran.
    """
    require(actor, Permission.EXPERIMENT, thread.source)
    config, count = conf.current().experiments, len(variants) * repeat
    timeout = config.timeout if timeout is None else timeout
    step_limit = config.step_limit if step_limit is None else step_limit
    _check_limits(count, reason, timeout, step_limit)
    parent = experiment_of(thread)
    root = lock_thread(parent.real_thread.pk if parent else thread.pk)
    key = IdempotencyKey(actor, idempotency_key)
    if earlier := key.used_in(thread.experiments.order_by("pk")):
        return list(earlier)
    _require_room(root, count)
    shared = {
        "origin": thread,
        "root": root,
        "origin_head": parent.origin_head if parent else root.head_id,
        "reason": reason,
        "actor": actor.key,
        "actor_name": actor.name,
        "batch": uuid.uuid4().hex if count > 1 else "",
        "idempotency_key": key.digest,
        "timeout": timeout,
        "step_limit": step_limit,
    }
    source, started = _experiments_source(root.source), []
    for variant in variants:
        name = checked_name(variant.name, "experiment")
        point = StartingPoint.find(thread, checkpoint_id, ns, variant.graph)
        fork = check_fork(point, variant.fork)
        for number in range(1, repeat + 1):
            numbered = f"{name} #{number}" if repeat > 1 else name
            started.append(_create(source, point, name=numbered, fork=fork.dump(), **shared))
    for experiment in started:
        details = {"fork": masked_fork(experiment.fork, thread.source), "graph": experiment.graph}
        details |= {"reason": reason, "ns": experiment.ns, "checkpoint_id": checkpoint_id}
        _audit(Event.EXPERIMENT_STARTED, actor, experiment, details)
    wake_workers()
    return started


def request_preview(
    *, actor: Actor, thread: Thread, checkpoint_id: str, ns: str | None, variant: Variant
) -> Run:
    """Queue a look at what a fork would change, and what would run next. No node runs."""
    require(actor, Permission.EXPERIMENT, thread.source)
    point = StartingPoint.find(thread, checkpoint_id, ns, variant.graph)
    request = {"place": list(point.key), "fork": check_fork(point, variant.fork).dump()}
    run = thread.runs.create(
        kind=Run.Kind.FORK_PREVIEW, live=False, graph=str(point.graph), request=request
    )
    wake_workers()
    return run


@transaction.atomic
def continue_experiment(
    *,
    actor: Actor,
    experiment: Experiment,
    answers: Mapping[str, Any] | None = None,
    choices: Mapping[str, BlockedCallChoice] | None = None,
    classes: Mapping[str, str] | None = None,
    step: bool = False,
    after_run: int | None = None,
) -> Run:
    """Run on to the next stop, or for one `step`. Of two callers, one gets Conflict.

    One that was refused at its start is started again. `choices` and `classes` are by the key of
    a blocked call. A class, "safe" or "guarded", applies to the node's graph from now on.
    `after_run` is the run whose outcome the person was looking at, if the caller knows it.
    """
    require(actor, Permission.EXPERIMENT, experiment.thread.source)
    thread = lock_thread(experiment.thread_id)
    experiment = Experiment.objects.select_related("run", "root").get(pk=experiment.pk)
    experiment.thread = thread
    if experiment.active or after_run not in (None, experiment.run_id):
        raise Conflict("This experiment has been continued already, so nothing more was started.")
    if experiment.never_started:
        StartingPoint(experiment.origin, experiment.key, experiment.graph).require_runnable()
        return _run_on(actor, experiment, {}, {"answers": [], "calls": [], "step": False})
    if not experiment.resumable:
        why = "has finished" if experiment.ending else "was cut off, or never started"
        raise Conflict(f"This experiment {why}. Fork it from one of its steps.")
    StartingPoint(thread, experiment.key, experiment.graph).require_runnable()
    blocked, choices = {call.key: call for call in blocked_calls_of(experiment)}, choices or {}
    if classes:
        set_up_graph(actor=actor, graph=experiment.graph, answers=_as_answers(blocked, classes))
    if blocked and not (choices or classes or classified_since(experiment, blocked.values())):
        names = ", ".join(dict.fromkeys(call.name for call in blocked.values()))
        raise Invalid(f"Say what to do about the call of {names}.", field="calls")
    request = {
        "answers": _checked_answers(experiment, answers or {}),
        "verdicts": _checked_choices(blocked, choices, thread.source),
        "pacing": {"stepwise": step},
    }
    chosen = [(blocked[key], choice.action) for key, choice in choices.items()]
    details = {
        "answers": masked(list(request["answers"].values()), thread.source),
        "calls": [{"kind": c.kind, "name": c.name, "action": action} for c, action in chosen],
        "step": step,
    }
    run = _run_on(actor, experiment, request, details)
    for call in (call for call, action in chosen if action == "run"):
        details = {call.kind: call.name, "arguments": masked(call.arguments, thread.source)}
        _audit(Event.EXPERIMENT_CONFIRMED, actor, experiment, details)
    return run


@transaction.atomic
def delete_experiment(*, actor: Actor, experiment: Experiment) -> int:
    """Delete an experiment and those that were forked from it, and return how many.

    Cases that were saved from them stay, and with them the steps that they start from. A run that
    is under way is killed when it finds its row gone.
    """
    require(actor, Permission.EXPERIMENT, experiment.thread.source)
    real = lock_thread(experiment.real_thread.pk)
    listed = Thread.objects.filter(pk=experiment.thread_id, experiment__deleted=False)
    if not (threads := lock_threads(listed)):
        raise Conflict("This experiment has already been deleted.")
    family = family_of(threads[0], lock=True)
    require_erasable(family)
    going = Experiment.objects.listed().filter(thread__in=family)
    count = going.update(deleted=True, batch="", idempotency_key="")
    Run.objects.filter(thread__in=family, status__in=Run.ACTIVE).delete()
    drop_unneeded(real)
    details = {"forks": count - 1, EXPERIMENT_THREADS: [member.pk for member in family]}
    _audit(Event.EXPERIMENT_DELETED, actor, experiment, details)
    return count


def drop_unneeded(real: Thread) -> None:
    """Remove the deleted experiments from which no case and no fork starts. Lock `real` first."""
    deleted = Experiment.objects.filter(Q(root=real) | Q(origin=real), deleted=True)
    # A fork is younger than its origin, so it has gone by the time that its origin is looked at.
    for key in list(deleted.order_by("-pk").values_list("thread", flat=True)):
        thread = lock_thread(key)
        if not (thread.cases.exists() or thread.experiments.exists()):
            with suppress(Conflict):  # a legal hold keeps it
                delete_rows(thread)


def _audit(event: Event, actor: Actor, experiment: Experiment, details: dict[str, Any]) -> None:
    """Write an audit entry on the real thread, so that it shows there and is erased with it."""
    details = {"experiment": experiment.pk, "name": experiment.name, **details}
    record(event, actor=actor, thread=experiment.real_thread, run=experiment.run, details=details)


def _check_limits(count: int, reason: str, timeout: float, step_limit: int) -> None:
    longest = conf.current().experiments.max_timeout
    if not 1 <= count <= MAX_TOGETHER:
        raise Invalid(f"Start from 1 to {MAX_TOGETHER} experiments at a time.", field="repeat")
    check_reason(reason)
    if not 0 < timeout <= longest:
        raise Invalid(f"The timeout must be above 0, up to {longest:g} seconds.", field="timeout")
    if not 1 <= step_limit <= MAX_STEP_LIMIT:
        raise Invalid(f"The step limit must be from 1 to {MAX_STEP_LIMIT:,}.", field="step_limit")


def _require_room(root: Thread, count: int) -> None:
    cap = conf.current().experiments.per_thread
    existing = Experiment.objects.listed().filter(root=root).count()
    if existing + count > cap:
        raise Conflict(
            f"This thread has {existing} of at most {cap} experiments, so there is no room for "
            f"{count} more. Delete some, or raise per_thread under [experiments]."
        )


def _experiments_source(source: Source) -> Source:
    """The source that has the threads of this source's experiments. It is made on first use."""
    name = f"{source.name[:70]} (experiments)"
    if Source.objects.filter(name=name).exclude(origin=source).exists():
        name += f" {uuid.uuid4().hex[:8]}"
    defaults = {"name": name, "kind": Source.Kind.EXPERIMENTS}
    return Source.objects.get_or_create(origin=source, defaults=defaults)[0]


def _create(source: Source, point: StartingPoint, **fields: Any) -> Experiment:
    graph, thread_id = str(point.graph), f"experiment-{uuid.uuid4().hex[:12]}"
    thread = Thread.objects.create(
        source=source,
        thread_id=thread_id,
        digest=Thread.digest_of(thread_id),
        graph=graph,
        encrypted=point.thread.encrypted,
    )
    run = Run.objects.create(kind=Run.Kind.EXPERIMENT, live=False, thread=thread, graph=graph)
    place = point.key._asdict()
    return Experiment.objects.create(thread=thread, run=run, graph=graph, **place, **fields)


def _run_on(
    actor: Actor, experiment: Experiment, request: dict[str, Any], details: dict[str, Any]
) -> Run:
    thread, graph = experiment.thread, experiment.graph
    experiment.run = Run.objects.create(
        kind=Run.Kind.EXPERIMENT, live=False, thread=thread, graph=graph, request=request
    )
    experiment.save(update_fields=["run"])
    _audit(Event.EXPERIMENT_CONTINUED, actor, experiment, details)
    wake_workers()
    return experiment.run


def _blocked_call(blocked: dict[str, BlockedCall], key: str) -> BlockedCall:
    if key not in blocked:
        raise Invalid(f"The experiment has no held call {key!r}.", field="calls")
    return blocked[key]


def _as_answers(blocked: dict[str, BlockedCall], classes: Mapping[str, str]) -> list[Answer]:
    """The classes as answers for the graph's set-up. None replaces one that was given since."""
    answers: dict[str, Answer] = {}
    for key, value in classes.items():
        call = _blocked_call(blocked, key)
        if call.kind == "tool":
            raise Invalid(
                f"{call.name} is a tool, which is guarded unless safe_tools under [experiments] "
                "names it.",
                field="calls",
            )
        seen = "" if call.reason == "unclassified" else None
        answer = answers.setdefault(call.name, Answer(Kind.NODE, call.name, value, seen))
        if answer.value != value:
            raise Invalid(f"{call.name} cannot be both safe and guarded.", field="calls")
    return list(answers.values())


def _checked_answers(experiment: Experiment, answers: Mapping[str, Any]) -> dict[str, Any]:
    questions, checked = questions_of(experiment), {}
    if questions and experiment.ending == "question" and not answers:
        raise Invalid("The experiment waits for an answer to its question.", field="answers")
    for key, answer in answers.items():
        if key not in questions:
            raise Invalid(f"The experiment has no open question {key!r}.", field="answers")
        checked[key] = check_answer(questions[key].interrupt, answer, experiment.thread.source)
    return checked


def _checked_choices(
    blocked: dict[str, BlockedCall], choices: Mapping[str, BlockedCallChoice], source: Source
) -> dict[str, Any]:
    checked = {}
    for key, choice in choices.items():
        call = _blocked_call(blocked, key)
        if choice.action not in ("run", "recorded", "result"):
            raise Invalid("A call's action must be run, recorded or result.", field="calls")
        if choice.action == "recorded" and not call.has_recording:
            raise Invalid(f"The original run has no result of {call.name}.", field="calls")
        check_storable(choice.value, f"The result of {call.name}", "calls")
        value = restore_masked(choice.value, call.result, source)
        node = call.name if call.kind == "node" else ""
        checked[key] = asdict(BlockedCallChoice(choice.action, value, node))
    return checked
