"""Readying a process that serves pages from several threads, beside periodic work."""

import ctypes
import gc
from contextlib import suppress

from django.template.loader import get_template
from django.urls import reverse

from .precedence import watch_requests

_M_ARENA_MAX = -8
_FIRST_PAGES = ("base", "threads/list", "threads/thread", "threads/_timeline", "threads/_step")


def tune() -> None:
    """Call it before any thread starts."""
    # glibc gives each thread a heap, which stays as large as the largest page that it served.
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    watch_requests()
    reverse("timetravel:home")  # imports every view
    for name in _FIRST_PAGES:
        get_template(f"timetravel/{name}.html")
    # All that is loaded by now stays, and a collection that walked it would stall a page.
    gc.collect()
    gc.freeze()
    gc.collect()  # the next is due in proportion to what this one keeps
