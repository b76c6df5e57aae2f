"""Starting experiments. Pages and the API both call these."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db import transaction

from timetravel import conf
from timetravel.access.permissions import Permission, require
from timetravel.access.tokens import digest_of
from timetravel.archive.settling import lock_thread
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Invalid
from timetravel.executor.leases import wake_workers
from timetravel.graphs.forks import Fork
from timetravel.models import Run, Source, Thread
from timetravel.models.experiments import Experiment
from timetravel.reviews.checking import check_reason

from .checking import StartingPoint, check_fork
from .queries import experiment_of, masked_fork

MAX_NAME = 200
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
    key = digest_of(idempotency_key) if idempotency_key else ""
    earlier = thread.experiments.filter(actor=actor.key, idempotency_key=key).order_by("pk")
    if key and earlier:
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
        "idempotency_key": key,
        "timeout": timeout,
        "step_limit": step_limit,
    }
    lab, started = _lab_of(root.source), []
    for variant in variants:
        name = _checked_name(variant.name)
        point = StartingPoint.find(thread, checkpoint_id, ns, variant.graph)
        fork = check_fork(point, variant.fork)
        for number in range(1, repeat + 1):
            numbered = f"{name} #{number}" if repeat > 1 else name
            started.append(_create(lab, point, name=numbered, fork=fork.dump(), **shared))
    for experiment in started:
        details = {"fork": masked_fork(experiment.fork, thread.source), "graph": experiment.graph}
        details |= {"reason": reason, "ns": experiment.ns, "checkpoint_id": checkpoint_id}
        audit(Event.EXPERIMENT_STARTED, actor, experiment, details)
    wake_workers()
    return started


def request_preview(
    *, actor: Actor, thread: Thread, checkpoint_id: str, ns: str | None, variant: Variant
) -> Run:
    """Queue a look at what a fork would change, and what would run next. No node runs."""
    require(actor, Permission.EXPERIMENT, thread.source)
    point = StartingPoint.find(thread, checkpoint_id, ns, variant.graph)
    request = {"place": list(point.key), "fork": check_fork(point, variant.fork).dump()}
    run = Run.objects.create(
        kind=Run.Kind.FORK_PREVIEW,
        live=False,
        thread=thread,
        graph=str(point.graph),
        request=request,
    )
    wake_workers()
    return run


def audit(event: Event, actor: Actor, experiment: Experiment, details: dict[str, Any]) -> None:
    """The entry belongs to the real thread, so that it shows there and is erased with it."""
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


def _checked_name(name: str) -> str:
    if not 0 < len(name := " ".join(name.split())) <= MAX_NAME:
        raise Invalid(f"Give the experiment a name of up to {MAX_NAME} characters.", field="name")
    return name


def _require_room(root: Thread, count: int) -> None:
    cap = conf.current().experiments.per_thread
    held = Experiment.objects.filter(root=root, deleted=False).count()
    if held + count > cap:
        raise Conflict(
            f"This thread has {held} of at most {cap} experiments, so there is no room for {count} "
            "more. Delete some, or raise per_thread under [experiments]."
        )


def _lab_of(source: Source) -> Source:
    name = f"{source.name[:70]} (experiments)"
    if Source.objects.filter(name=name).exclude(origin=source).exists():
        name += f" {uuid.uuid4().hex[:8]}"
    defaults = {"name": name, "kind": Source.Kind.EXPERIMENTS}
    return Source.objects.get_or_create(origin=source, defaults=defaults)[0]


def _create(lab: Source, point: StartingPoint, **fields: Any) -> Experiment:
    graph, thread_id = str(point.graph), f"experiment-{uuid.uuid4().hex[:12]}"
    thread = Thread.objects.create(
        source=lab,
        thread_id=thread_id,
        digest=Thread.digest_of(thread_id),
        graph=graph,
        encrypted=point.thread.encrypted,
    )
    run = Run.objects.create(kind=Run.Kind.EXPERIMENT, live=False, thread=thread, graph=graph)
    place = point.key._asdict()
    return Experiment.objects.create(thread=thread, run=run, graph=graph, **place, **fields)
