"""How a node or a tool can tell that it is running in an experiment."""

from timetravel.graphs import presence
from timetravel.graphs.presence import CurrentExperiment

__all__ = ["CurrentExperiment", "current_experiment", "in_experiment"]


def current_experiment() -> CurrentExperiment | None:
    """The replay, fork or suite case that this code is running in. None in a real run."""
    return presence.experiment.get()


def in_experiment() -> bool:
    return current_experiment() is not None
