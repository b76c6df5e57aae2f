"""Taking the masks off one thread's page, in one session, for a few minutes."""

import datetime as dt

from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import path
from django.utils import timezone

from timetravel import conf
from timetravel.access.permissions import Permission, may
from timetravel.access.viewing import allow_reveal
from timetravel.archive.queries import thread_for
from timetravel.models import Thread

from .pages import Request, page

_SESSION_KEY = "timetravel_revealed"


def _running(request: Request) -> dict[str, float]:
    now = timezone.now().timestamp()
    return {key: end for key, end in request.session.get(_SESSION_KEY, {}).items() if end > now}


def revealed_until(request: Request, thread: Thread) -> dt.datetime | None:
    """It also ends as soon as the role is taken away."""
    end = _running(request).get(str(thread.pk))
    if end and may(request.actor, Permission.UNMASK, thread.source):
        return dt.datetime.fromtimestamp(end, dt.UTC)
    return None


@page(Permission.UNMASK, methods="POST")
def reveal(request: Request, key: int) -> HttpResponse:
    """The query string says which step is selected, as it does on the page itself."""
    thread, running = thread_for(request.actor, key), _running(request)
    if "end" in request.POST:
        running.pop(str(key), None)
    else:
        seconds, reason = conf.current().masking.reveal_period, request.POST.get("reason", "")
        allow_reveal(actor=request.actor, thread=thread, reason=reason, via="page", seconds=seconds)
        running[str(key)] = timezone.now().timestamp() + seconds
    request.session[_SESSION_KEY] = running
    return redirect(f"{thread.get_absolute_url()}?{request.GET.urlencode()}")


urlpatterns = [path("threads/<int:key>/reveal/", reveal, name="thread-reveal")]
