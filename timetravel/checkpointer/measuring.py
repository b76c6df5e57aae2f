"""Storing what a Checkpointer measured of itself."""

import weakref
from functools import partial

from timetravel.client.reporting import Reporter
from timetravel.formats.measures import Readings

from .lanes import Lanes

_PATIENCE = 10


def reporter_for(source: str, lanes: Lanes) -> Reporter:
    """It does not keep the lanes alive, so a forgotten saver still gives its connections back."""
    return Reporter(partial(_send, source, weakref.ref(lanes)))


def _send(source: str, borrowed: "weakref.ref[Lanes]", readings: Readings) -> None:
    lanes = borrowed() or Lanes()
    saved = lanes.submit("", partial(_save, source, readings))
    try:
        saved.result(_PATIENCE)
    except TimeoutError:
        if saved.cancel():  # else it is under way, and sending it again would count it twice
            raise


def _save(name: str, readings: Readings) -> None:
    from timetravel.archive.buckets import save_readings  # models need Django to be set up
    from timetravel.models import Source

    if source := Source.objects.filter(name=name, kind=Source.Kind.CHECKPOINTER).first():
        save_readings(source.pk, readings)
