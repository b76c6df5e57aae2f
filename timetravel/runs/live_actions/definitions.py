"""The table of live actions, and a person's request for one.

To add an action, give it a value in `Operation.Action` and a row in `DEFINITIONS`. It is refused
until `preconditions.py`, `approvals.py` and `jobs.py` each say what it does. Then describe it in
`preview.py` and the template `runs/live_actions/operate.html`, and offer it in `offers.py`.
"""

from dataclasses import dataclass, field
from typing import Any

from timetravel.audit.events import Event
from timetravel.errors import Invalid
from timetravel.models import Experiment, Operation, OperationApproval, Review

Action = Operation.Action
ACTIONS = [action for action in Action.values if action not in Operation.ONLY_TO_RECOVER]


@dataclass(frozen=True, slots=True)
class Definition:
    event: Event
    headline: str = ""  # of its run's page, if it runs no node
    edits_a_step: bool = False  # it takes a checkpoint, and edits
    takes_experiment: bool = False


DEFINITIONS = {
    Action.RETRY: Definition(Event.THREAD_RETRIED),
    Action.CONTINUE: Definition(Event.THREAD_CONTINUED),
    Action.EDIT: Definition(Event.THREAD_EDITED, "The edit is saved", edits_a_step=True),
    Action.ROLLBACK: Definition(
        Event.THREAD_ROLLED_BACK, "The thread is rolled back", edits_a_step=True
    ),
    Action.ADOPT: Definition(
        Event.EXPERIMENT_ADOPTED,
        "The experiment's result is the live head",
        takes_experiment=True,
    ),
    Action.RESULT: Definition(Event.RESULT_GIVEN),
    Action.END: Definition(Event.THREAD_ENDED, "The run is ended, and the conversation can go on"),
}


@dataclass(frozen=True, slots=True)
class ActionRequest:
    """What a person asks for. `edits` maps top-level fields to whole values, as JSON data.

    `checkpoint_id` is a rollback's target. `ns` chooses among subgraphs that are paused at once.
    `recovers` is for `recovery.recover`, which alone may give `results` or act for a `review`.
    """

    action: str
    checkpoint_id: str | None = None
    ns: str | None = None
    edits: dict[str, Any] = field(default_factory=dict)
    experiment: Experiment | None = None
    recovers: bool = False
    results: dict[str, Any] = field(default_factory=dict)
    review: Review | None = None

    @classmethod
    def of(cls, stored: Operation | OperationApproval) -> "ActionRequest":
        """The request that a preview or a first approval was made for."""
        action = Action(stored.action)
        if DEFINITIONS[action].takes_experiment:
            return cls(action, experiment=Experiment.objects.get(thread=stored.adopted))
        if DEFINITIONS[action].edits_a_step:
            return cls(action, stored.checkpoint_id, stored.ns, stored.edits)
        return cls(action, recovers=action in Operation.ONLY_TO_RECOVER, results=stored.results)

    def require_sense(self) -> None:
        """Refuse an unknown action, and any part that the action does not take or lacks."""
        if self.action not in ACTIONS and not self.recovers:
            raise Invalid(f"The action must be one of {', '.join(ACTIONS)}.", field="action")
        definition, where = DEFINITIONS[Action(self.action)], "checkpoint_id"
        if self.edits and not definition.edits_a_step:
            raise Invalid("Only an edit or a rollback takes edits.", field="edits")
        if (self.experiment is None) == definition.takes_experiment:
            message = "Adopting needs an experiment, and nothing else takes one."
            raise Invalid(message, field="experiment")
        if self.action == Action.ROLLBACK and not self.checkpoint_id:
            raise Invalid("Name the checkpoint to roll back to.", field=where)
        if (self.checkpoint_id or self.ns) and not definition.edits_a_step:
            raise Invalid("This acts on the live head, so it takes no checkpoint.", field=where)
