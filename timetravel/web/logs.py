"""Uploading a log file."""

from typing import IO, Any, cast

from django.http import HttpResponse
from django.urls import path

from timetravel.access.permissions import Permission
from timetravel.errors import Invalid
from timetravel.logs.importing import import_file
from timetravel.logs.limits import MAX_FILE_BYTES
from timetravel.logs.scoping import pushable

from .pages import Request, page, show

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
    return show(
        request,
        "logs/upload",
        400 if "error" in outcome else 200,
        section="sources",
        sources=pushable(request.actor).values_list("name", flat=True),
        max_bytes=MAX_FILE_BYTES,
        typed=typed,
        **outcome,
    )


urlpatterns = [path("logs/upload/", upload, name="log-upload")]
