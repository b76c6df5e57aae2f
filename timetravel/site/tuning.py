"""Readying a process that serves pages from several threads, beside periodic work."""

import ctypes
import gc
import sys
from contextlib import suppress

from django.template.loader import get_template
from django.urls import reverse

_M_ARENA_MAX = -8
_SWITCH_SECONDS = 0.0005
_FIRST_PAGES = ("base", "threads/list", "threads/thread", "threads/_timeline", "threads/_step")


def tune() -> None:
    """Call it before any thread starts."""
    # glibc gives each thread a heap, which stays as large as the largest page that it served.
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # After every query, a request waits this long for a busy thread to hand the interpreter back.
    sys.setswitchinterval(_SWITCH_SECONDS)
    reverse("timetravel:home")  # imports every view
    for name in _FIRST_PAGES:
        get_template(f"timetravel/{name}.html")
    # All that is loaded by now stays, and a collection that walked it would stall a page.
    gc.collect()
    gc.freeze()
