"""Uploading a log file, and undoing an import."""

from typing import IO, Any, cast

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission, may_somewhere
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted
from timetravel.pages import Request, page, paged, show

from .actions import import_file, imports_for, undo_import
from .entries import MAX_FILE_BYTES
from .storage import pushable

_OPTIONS = ("source", "timezone", "date_order", "encoding")


@page(Permission.PUSH, methods="GET POST")
def upload(request: Request) -> HttpResponse:
    typed = {name: request.POST.get(name, "").strip() for name in _OPTIONS}
    outcome: dict[str, Any] = {}
    if request.method == "POST":
        try:
            if len(files := request.FILES.getlist("file")) != 1:
                raise Invalid("Choose one log file.")
            outcome["imported"] = import_file(
                actor=request.actor,
                file=cast(IO[bytes], files[0]),
                filename=str(files[0].name),
                source=typed["source"],
                timezone=typed["timezone"],
                date_order=typed["date_order"],
                encoding=typed["encoding"],
            )
        except Invalid as error:
            outcome["error"] = str(error)
    if may_somewhere(request.actor, Permission.VIEW):
        outcome["page"] = paged(request, imports_for(request.actor))
    return show(
        request,
        "threads/logs/upload",
        400 if "error" in outcome else 200,
        section="sources",
        sources=pushable(request.actor).values_list("name", flat=True),
        max_bytes=MAX_FILE_BYTES,
        typed=typed,
        **outcome,
    )


@page(Permission.PUSH, methods="POST")
def undo(request: Request, key: int) -> HttpResponse:
    try:
        deleted = undo_import(actor=request.actor, key=key)
    except Conflict as error:
        messages.warning(request, str(error))
    else:
        messages.success(request, f"The import is undone: {counted(deleted, 'line')} deleted.")
    return redirect("timetravel:log-upload")
