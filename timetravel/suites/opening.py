"""A case as an experiment, whose every step can be looked into."""

from dataclasses import replace

from timetravel.archive.history import ArchivedHistory
from timetravel.audit.actors import Actor
from timetravel.experiments.starting import start_experiment
from timetravel.models.experiments import Experiment
from timetravel.models.suites import Case

from .definitions import Definition
from .jobs import fork_of


def open_as_experiment(*, actor: Actor, case: Case) -> Experiment:
    """Unlike a case, an experiment refuses an empty value that does not fit its field's type."""
    definition, values = (
        Definition.read(case.definition),
        ArchivedHistory(case.thread).state(case.key).values,
    )
    fork = fork_of(definition)
    for fault in definition.faults_of("empty"):
        value = values.get(fault["field"])
        fork.edits[fault["field"]] = type(value)() if isinstance(value, str | list | dict) else None
    return start_experiment(
        actor=actor,
        thread=case.thread,
        **case.key._asdict(),
        name=case.name,
        reason=f"A case of the suite {case.suite}.",
        fork=replace(fork, unset=[fault["field"] for fault in definition.faults_of("missing")]),
        graph=case.graph,
        timeout=definition.timeout,
        step_limit=definition.step_limit,
    )
