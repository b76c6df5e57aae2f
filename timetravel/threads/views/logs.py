"""Uploading a log file, and undoing an import."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission, may_somewhere
from timetravel.errors import Conflict
from timetravel.formats.english import counted
from timetravel.pages import Request, page, paged, posted, show
from timetravel.threads.forms import LogUploadForm
from timetravel.threads.logs.actions import import_file, imports_for, undo_import
from timetravel.threads.logs.entries import MAX_FILE_BYTES


@page(Permission.PUSH, methods="GET POST")
def upload(request: Request) -> HttpResponse:
    actor, imported = request.actor, None
    form = LogUploadForm(actor, posted(request), request.FILES or None)
    if form.is_valid():
        with form.showing_refusals():
            filename = form.cleaned_data["file"].name
            imported = import_file(actor=actor, filename=filename, **form.cleaned_data)
    may_list = may_somewhere(actor, Permission.VIEW)
    return show(
        request,
        "threads/logs/upload",
        form.status,
        section="sources",
        form=form,
        imported=imported,
        max_bytes=MAX_FILE_BYTES,
        page=paged(request, imports_for(actor)) if may_list else None,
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
