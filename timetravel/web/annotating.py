"""The thread page's forms: notes, the complaint mark, and the choice of a graph."""

from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission, require
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.insights.notes import add_note, mark_complaint
from timetravel.reviews.deciding import choose_graph

from .pages import Request, is_local, page, status_of
from .steps import ThreadPage


@page(Permission.ANNOTATE, methods="POST")
def annotate(request: Request, key: int) -> HttpResponse:
    """The query string says which step is selected, as it does on the page itself."""
    view, form = ThreadPage(request, thread_for(request.actor, key)), request.POST
    require(request.actor, Permission.ANNOTATE, view.thread.source)
    action, text, reference = (form.get(name, "") for name in ("action", "text", "reference"))
    # Whichever button was pressed, both the note and a changed reference are kept.
    noting, renamed = action in ("step", "thread"), reference != form.get("was", "")
    try:
        with transaction.atomic():
            if renamed or not noting:
                mark_complaint(
                    actor=request.actor,
                    thread=view.thread,
                    reference=reference if renamed else None,
                    was=form.get("was"),
                    resolved={"resolve": True, "reopen": False}.get(action),
                )
            if noting or text.strip():
                step = view.selected.key if action == "step" else None
                add_note(actor=request.actor, thread=view.thread, text=text, step=step)
    except (Conflict, Invalid) as error:
        return view.render(status_of(error), note_error=str(error), typed=form)
    return redirect(f"{view.thread.get_absolute_url()}{view.url(view.selected.key)}#notes")


@page(Permission.DECIDE, methods="POST")
def set_graph(request: Request, key: int) -> HttpResponse:
    thread, back = thread_for(request.actor, key), request.POST.get("back", "")
    name, was = request.POST.get("graph", ""), request.POST.get("was")
    choose_graph(actor=request.actor, thread=thread, name=name, was=was)
    return redirect(back if is_local(back) else thread)
