"""Continuing an experiment: answering its questions, settling its held calls, or stepping on."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from django.db import transaction

from timetravel.access.masking import masked, restore_masked
from timetravel.access.permissions import Permission, require
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.settling import lock_thread
from timetravel.audit.actors import Actor
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Invalid
from timetravel.executor.graph_setup import Answer, GraphSetup, Kind, set_up_graph
from timetravel.executor.leases import wake_workers
from timetravel.formats.standing import Question
from timetravel.graphs.forks import Hold, Verdict
from timetravel.models import Run, Source
from timetravel.models.experiments import Experiment
from timetravel.reviews.checking import check_answer, check_storable

from .checking import StartingPoint
from .queries import holds_of
from .starting import audit


def questions_of(experiment: Experiment) -> dict[str, Question]:
    """What it waits to be told, by interrupt ID. Held calls are settled first."""
    if not experiment.resumable or experiment.ending == "held":
        return {}
    waiting = ArchivedHistory(experiment.thread).standing.waiting
    return {question.interrupt.id: question for question in waiting if question.interrupt.id}


@transaction.atomic
def continue_experiment(
    *,
    actor: Actor,
    experiment: Experiment,
    answers: Mapping[str, Any] | None = None,
    verdicts: Mapping[str, Verdict] | None = None,
    classes: Mapping[str, str] | None = None,
    step: bool = False,
    after_run: int | None = None,
) -> Run:
    """Run on to the next stop, or for one `step`. Of two callers, one gets Conflict.

    One that was refused at its start is started again.
    `classes` says "safe" or "guarded" of held nodes, which holds for the graph from now on.
    `after_run` is the run whose outcome the person was looking at, if the caller knows it.
    """
    require(actor, Permission.EXPERIMENT, experiment.thread.source)
    thread = lock_thread(experiment.thread_id)
    experiment = Experiment.objects.select_related("run", "root").get(pk=experiment.pk)
    experiment.thread = thread
    if experiment.active or after_run not in (None, experiment.run_id):
        raise Conflict("This experiment has been continued already, so nothing more was started.")
    if experiment.never_started:
        return _start_again(actor, experiment)
    if not experiment.resumable:
        why = "has finished" if experiment.ending else "was cut off, or never started"
        raise Conflict(f"This experiment {why}. Fork it from one of its steps.")
    if problem := StartingPoint(thread, experiment.key, experiment.graph).cannot_run:
        raise Invalid(problem)
    holds = {hold.key: hold for hold in holds_of(experiment)}
    if classes:
        set_up_graph(actor=actor, graph=experiment.graph, answers=_as_answers(holds, classes))
    if holds and not (verdicts or classes or answered_since(experiment, holds.values())):
        names = ", ".join(dict.fromkeys(hold.name for hold in holds.values()))
        raise Invalid(f"Say what to do about the call of {names}.", field="calls")
    request = {
        "answers": _checked_answers(experiment, answers or {}),
        "verdicts": _checked_verdicts(holds, verdicts or {}, thread.source),
        "pacing": {"stepwise": step},
    }
    experiment.run = Run.objects.create(
        kind=Run.Kind.EXPERIMENT, live=False, thread=thread, graph=experiment.graph, request=request
    )
    experiment.save(update_fields=["run"])
    settled = [(holds[key], verdict.action) for key, verdict in (verdicts or {}).items()]
    details = {
        "answers": masked(list(request["answers"].values()), thread.source),
        "calls": [{"kind": h.kind, "name": h.name, "action": action} for h, action in settled],
        "step": step,
    }
    audit(Event.EXPERIMENT_CONTINUED, actor, experiment, details)
    for hold in (hold for hold, action in settled if action == "run"):
        arguments = masked(hold.arguments, thread.source)
        audit(
            Event.EXPERIMENT_CONFIRMED,
            actor,
            experiment,
            {hold.kind: hold.name, "arguments": arguments},
        )
    wake_workers()
    return experiment.run


def _start_again(actor: Actor, experiment: Experiment) -> Run:
    if problem := StartingPoint(experiment.origin, experiment.key, experiment.graph).cannot_run:
        raise Invalid(problem)
    experiment.run = Run.objects.create(
        kind=Run.Kind.EXPERIMENT, live=False, thread=experiment.thread, graph=experiment.graph
    )
    experiment.save(update_fields=["run"])
    details = {"answers": [], "calls": [], "step": False}
    audit(Event.EXPERIMENT_CONTINUED, actor, experiment, details)
    wake_workers()
    return experiment.run


def answered_since(experiment: Experiment, holds: Iterable[Hold]) -> dict[str, str]:
    """The held nodes that have been classified in the meantime, by path, with their class."""
    guards = GraphSetup.named(experiment.graph).guards()
    now = {h.name: guards.class_of(h.name) for h in holds if h.reason == "unclassified"}
    return {path: standing for path, standing in now.items() if standing != "unclassified"}


def _as_answers(holds: dict[str, Hold], classes: Mapping[str, str]) -> list[Answer]:
    """Each replaces only what the experiment met, and never an answer that was given since."""
    answers: dict[str, Answer] = {}
    for key, value in classes.items():
        if (hold := holds.get(key)) is None:
            raise Invalid(f"The experiment has no held call {key!r}.", field="calls")
        if hold.kind == "tool":
            raise Invalid(
                f"{hold.name} is a tool, which is guarded unless safe_tools under [experiments] "
                "names it.",
                field="calls",
            )
        seen = "" if hold.reason == "unclassified" else None
        answer = answers.setdefault(hold.name, Answer(Kind.NODE, hold.name, value, seen))
        if answer.value != value:
            raise Invalid(f"{hold.name} cannot be both safe and guarded.", field="calls")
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


def _checked_verdicts(
    holds: dict[str, Hold], verdicts: Mapping[str, Verdict], source: Source
) -> dict[str, Any]:
    checked = {}
    for key, verdict in verdicts.items():
        if (hold := holds.get(key)) is None:
            raise Invalid(f"The experiment has no held call {key!r}.", field="calls")
        if verdict.action not in ("run", "recorded", "result"):
            raise Invalid("A call's action must be run, recorded or result.", field="calls")
        if verdict.action == "recorded" and not hold.has_recording:
            raise Invalid(f"The original run has no result of {hold.name}.", field="calls")
        check_storable(verdict.value, f"The result of {hold.name}", "calls")
        value = restore_masked(verdict.value, hold.result, source)
        checked[key] = asdict(Verdict(verdict.action, value, hold.name * (hold.kind == "node")))
    return checked
