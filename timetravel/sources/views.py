"""Sources and graphs: how they are doing, and, for admins, adding and removing sources."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect
from django.utils import timezone
from django.views.decorators.debug import sensitive_post_parameters

from timetravel.accounts.permissions import Permission, may, require
from timetravel.archive.queries import source_counts
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.english import counted, duration
from timetravel.models import Graph, Source
from timetravel.pages import Request, page, show, status_of
from timetravel.reviews.context import NO_GRAPHS
from timetravel.sources.backends.base import Store

from . import actions, uploads
from .addresses import parse_address, without_password
from .backends import open_address, open_source
from .watcher import SAVE_INTERVAL


class SettingsForm(forms.Form):
    """A source's settings, each sent with the value that the page showed for it.

    Only what the admin changed is saved, so a form that was left open undoes nothing newer.
    """

    graph = forms.CharField(required=False, strip=False)
    read_only = forms.BooleanField(required=False)
    hand_over = forms.BooleanField(required=False)
    follow_deletions = forms.BooleanField(required=False)
    index_encrypted = forms.BooleanField(required=False)

    def __init__(self, data: QueryDict) -> None:
        shown = {name: data.get(f"was_{name}") for name in self.base_fields}
        super().__init__(data, initial=shown)


def _lag(source: Source) -> str:
    """How far behind the archive may be, or nothing if it is as current as can be told."""
    if source.synced_at is None:
        return "not synced yet"
    seconds = (timezone.now() - source.synced_at).total_seconds()
    return f"{duration(seconds, rough=True)} behind" if seconds > SAVE_INTERVAL + 2 else ""


def _show_sources(request: Request, status: int = 200, **context: Any) -> HttpResponse:
    actor = request.actor
    graphs = list(Graph.objects.exclude(state=Graph.State.ABSENT))
    return show(
        request,
        "sources/list",
        status,
        section="sources",
        sources=[
            (source, source_counts(source), _lag(source), may(actor, Permission.ADMINISTER, source))
            for source in actions.sources_of(actor)
        ],
        may_add=may(actor, Permission.ADMINISTER),
        attached=Source.ATTACHED,
        graphs=graphs,
        graph_names={graph.name for graph in graphs},
        no_graphs=NO_GRAPHS,
        max_upload=uploads.MAX_UPLOAD_BYTES,
        **context,
    )


def _describe(store: Store) -> str:
    counts = [count for _, count in store.census()]
    threads, checkpoints = counted(len(counts), "thread"), counted(sum(counts), "checkpoint")
    return f"The store can be read. It has {threads} and {checkpoints}."


@page()
def source_list(request: Request) -> HttpResponse:
    return _show_sources(request)


@sensitive_post_parameters()
@page(Permission.ADMINISTER, methods="POST")
def add(request: Request) -> HttpResponse:
    require(request.actor, Permission.ADMINISTER)
    typed = {name: request.POST.get(name, "").strip() for name in ("address", "name", "schema")}
    # The browser keeps what was typed, so the reply need not carry the password back to it.
    kept = typed | {"address": without_password(typed["address"])}
    try:
        if request.POST.get("action") == "test":
            with open_address(parse_address(typed["address"]), typed["schema"]) as store:
                return _show_sources(request, typed=kept, tested=_describe(store))
        known = set(Source.objects.values_list("pk", flat=True))
        source = actions.attach(actor=request.actor, **typed)
    except TimetravelError as error:
        return _show_sources(request, status_of(error), typed=kept, add_error=str(error))
    again = "was already attached. It now uses the address and credentials that you gave."
    messages.success(request, f"{source} {again if source.pk in known else 'is attached.'}")
    if note := actions.note_on_copy(source):
        messages.warning(request, note)
    return _back(request)


@page(Permission.ADMINISTER, methods="POST")
def upload(request: Request) -> HttpResponse:
    require(request.actor, Permission.ADMINISTER)
    files, name = request.FILES.getlist("files"), request.POST.get("name", "").strip()
    logs = [file for file in files if str(file.name).endswith("-wal")]
    databases = [file for file in files if not str(file.name).endswith(("-wal", "-shm"))]
    try:
        if len(databases) != 1 or len(logs) > 1:
            raise Invalid("Choose one SQLite file, together with its -wal file if it has one.")
        filename = str(databases[0].name)
        if logs and logs[0].name != f"{filename}-wal":
            raise Invalid(f"{logs[0].name} is not the log of {filename}. That is {filename}-wal.")
        source = uploads.upload(
            actor=request.actor,
            filename=filename,
            database=databases[0],
            wal=logs[0] if logs else None,
            name=name,
        )
    except TimetravelError as error:
        return _show_sources(request, status_of(error), upload_name=name, upload_error=str(error))
    threads = counted(source_counts(source).threads, "thread")
    messages.success(request, f"{source} is archived: {threads}.")
    if not logs and uploads.expects_log(databases[0]):
        messages.warning(
            request,
            f"If there is a {filename}-wal beside the original, it holds the newest checkpoints. "
            "Remove this source and upload both files together.",
        )
    return _back(request)


@sensitive_post_parameters()
@page(Permission.ADMINISTER, methods="POST")
def change(request: Request, key: int) -> HttpResponse:
    source, action = actions.sources_of(request.actor).get(pk=key), request.POST.get("action")
    require(request.actor, Permission.ADMINISTER, source)
    try:
        if action == "test" and source.kind in Source.ATTACHED:
            with open_source(source) as store:
                messages.success(request, f"{source}: {_describe(store)}")
        elif action in ("pause", "resume"):
            actions.change_source(actor=request.actor, source=source, paused=action == "pause")
        elif action == "move":
            place = {name: request.POST.get(name, "").strip() for name in ("address", "schema")}
            moved = actions.move_source(actor=request.actor, source=source, **place)
            messages.success(request, f"{source} now reads from {moved.address}.")
        elif action == "remove":
            if request.POST.get("confirm", "").strip() != source.name:
                raise Conflict("Nothing was removed. Type the source's name to confirm.")
            actions.remove_source(actor=request.actor, source=source)
            spared = " The store itself was not touched." if source.kind in Source.ATTACHED else ""
            messages.success(request, f"{source} is removed.{spared}")
        elif action == "settings":
            _save_settings(request, source)
        else:
            raise Invalid("That is not something that can be done to this source.")
    except TimetravelError as error:
        messages.error(request, f"{source}: {error}")
    return _back(request)


def _save_settings(request: Request, source: Source) -> None:
    form = SettingsForm(request.POST)
    if not form.is_valid():
        raise Invalid("That is not the name of a graph.")
    changed = {name: form.cleaned_data[name] for name in form.changed_data}
    was_graph = form.initial["graph"] if "graph" in changed else None
    source = actions.change_source(
        actor=request.actor, source=source, was_graph=was_graph, **changed
    )
    messages.success(request, f"The settings of {source} are saved.")
    if any(getattr(source, name) != value for name, value in form.cleaned_data.items()):
        newer = "A setting that you left alone was changed elsewhere meanwhile, and stays so."
        messages.warning(request, newer)


def _back(request: Request) -> HttpResponse:
    """A form that a script sent is told where to go, and the messages wait for that page."""
    response = redirect("timetravel:sources")
    if "HX-Request" in request.headers:
        return HttpResponse(status=204, headers={"HX-Redirect": response["Location"]})
    return response
