"""A decision's job as JSON, for an application that carries it out itself."""

from dataclasses import asdict, fields
from typing import Any

from timetravel.errors import Invalid
from timetravel.formats import wire

from .jobs import DecideJob, Pause


def dump_job(job: DecideJob) -> dict[str, Any]:
    parts = {item.name: getattr(job, item.name) for item in fields(job)}
    if not job.context_defaults:  # an application refuses a part that it does not know
        del parts["context_defaults"]
    return parts | {
        "pause": asdict(job.pause),
        "checkpoints": [wire.dump(row, wire.KEEP) for row in job.checkpoints],
        "writes": [wire.dump(row, wire.KEEP) for row in job.writes],
    }


def load_job(record: dict[str, Any]) -> DecideJob:
    """A part that this version does not know is refused, since it may change what was decided."""
    try:
        rows: dict[str, Any] = {
            "pause": Pause(**record["pause"]),
            "checkpoints": [wire.load_checkpoint(row) for row in record["checkpoints"]],
            "writes": [wire.load_write(row)[0] for row in record["writes"]],
        }
        return DecideJob(**(record | rows))
    except (TypeError, KeyError):
        raise Invalid(
            "The application cannot read this decision: give it the dashboard's version of "
            "timetravel."
        ) from None
