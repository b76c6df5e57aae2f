"""The Sources page: how sources and graphs are doing, and attaching and removing sources."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone
from django.views.decorators.debug import sensitive_post_parameters

from timetravel.accounts.permissions import Permission, may, require
from timetravel.archive.queries import Counts, listed_sources, source_counts
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted, duration
from timetravel.models import Graph, Source
from timetravel.pages import Request, page, show
from timetravel.reviews.context import NO_GRAPHS

from . import actions, uploads
from .backends import open_source
from .backends.base import Store
from .forms import AttachForm, MoveForm, PairForm, RemoveForm, SettingsForm, UploadForm
from .pairs import is_read_by_api
from .watcher import SAVE_INTERVAL


@dataclass
class SourceCard:
    """One source as the page shows it."""

    source: Source
    may_change: bool
    graphs: list[str]

    @cached_property
    def counts(self) -> Counts:
        return source_counts(self.source)

    @property
    def attached(self) -> bool:
        return self.source.capabilities.synced

    @property
    def on_network(self) -> bool:
        return "://" in self.source.address

    @property
    def may_have_server(self) -> bool:
        return self.source.capabilities.live and not is_read_by_api(self.source)

    @cached_property
    def served(self) -> list[str]:
        graphs = self.source.served_graphs.values_list("name", flat=True)
        return list(graphs) if self.source.server_url else []

    @property
    def status(self) -> tuple[str, str] | None:
        """A style and the words for how its sync is doing."""
        source = self.source
        if source.paused:
            return "paused", "paused"
        if source.error:
            return "failed", "failing"
        if source.progress:
            return "running", "reading"
        if not self.attached:
            return None
        if source.synced_at is None:
            return "paused", "not synced yet"
        seconds = (timezone.now() - source.synced_at).total_seconds()
        if seconds > SAVE_INTERVAL + 2:
            return "paused", f"{duration(seconds, rough=True)} behind"
        return "done", "in sync"

    @cached_property
    def forms(self) -> dict[str, Any]:
        return {
            "settings": SettingsForm.showing(self.source, self.graphs),
            "move": MoveForm(initial={"schema": self.source.schema}, auto_id=False),
            "pair": PairForm(initial={"server": self.source.server_url}, auto_id=False),
            "remove": RemoveForm(auto_id=False),
        }


def _show_sources(request: Request, status: int = 200, **more: Any) -> HttpResponse:
    actor = request.actor
    graphs = list(Graph.objects.exclude(state=Graph.State.ABSENT))
    names = [graph.name for graph in graphs]
    return show(
        request,
        "sources/list",
        status,
        cards=[
            SourceCard(source, may(actor, Permission.ADMINISTER, source), names)
            for source in listed_sources(actor)
        ],
        may_add=may(actor, Permission.ADMINISTER),
        graphs=graphs,
        no_graphs=NO_GRAPHS,
        max_upload=uploads.MAX_UPLOAD_BYTES,
        **{"attach": AttachForm(auto_id=False), "upload": UploadForm(auto_id=False), **more},
    )


def _describe(store: Store) -> str:
    counts = [count for _, count in store.census()]
    threads, checkpoints = counted(len(counts), "thread"), counted(sum(counts), "checkpoint")
    if not store.exact:
        return f"The server can be read. It shows {threads}."
    return f"The store can be read. It has {threads} and {checkpoints}."


@page()
def source_list(request: Request) -> HttpResponse:
    return _show_sources(request)


@sensitive_post_parameters()
@page(Permission.ADMINISTER, methods="POST")
def add(request: Request) -> HttpResponse:
    require(request.actor, Permission.ADMINISTER)
    form = AttachForm(request.POST, auto_id=False)
    if form.is_valid():
        with form.showing_refusals():
            typed = form.cleaned_data
            if typed.pop("action") != "test":
                return _attach(request, typed)
            address = actions.address_given(typed["address"], typed["headers"])
            with address.open(typed["schema"]) as store:
                return _show_sources(request, attach=form, tested=_describe(store))
    return _show_sources(request, form.status, attach=form)


def _attach(request: Request, typed: dict[str, Any]) -> HttpResponse:
    known = set(Source.objects.values_list("pk", flat=True))
    source = actions.attach(actor=request.actor, **typed)
    again = "was already attached. It now uses the address and credentials that you gave."
    if source.server_url and not is_read_by_api(source):
        again = f"is read from {source.address}, and its runs go through {source.server_url}."
    messages.success(request, f"{source} {again if source.pk in known else 'is attached.'}")
    if note := actions.note_on_copy(source):
        messages.warning(request, note)
    return _back(request)


@page(Permission.ADMINISTER, methods="POST")
def upload(request: Request) -> HttpResponse:
    require(request.actor, Permission.ADMINISTER)
    form = UploadForm(request.POST, request.FILES, auto_id=False)
    if form.is_valid():
        with form.showing_refusals():
            return _archive(request, form.cleaned_data["name"], *form.cleaned_data["files"])
    return _show_sources(request, form.status, upload=form)


def _archive(request: Request, name: str, database: Any, wal: Any) -> HttpResponse:
    source = uploads.upload(
        actor=request.actor, filename=database.name, database=database, wal=wal, name=name
    )
    threads = counted(source_counts(source).threads, "thread")
    messages.success(request, f"{source} is archived: {threads}.")
    if not wal and uploads.expects_log(database):
        messages.warning(
            request,
            f"If there is a {database.name}-wal beside the original, it holds the newest "
            "checkpoints. Remove this source and upload both files together.",
        )
    return _back(request)


@sensitive_post_parameters()
@page(Permission.ADMINISTER, methods="POST")
def change(request: Request, key: int) -> HttpResponse:
    source, action = listed_sources(request.actor).get(pk=key), request.POST.get("action")
    require(request.actor, Permission.ADMINISTER, source)
    if action == "test" and source.capabilities.synced:
        with open_source(source) as store:
            messages.success(request, f"{source}: {_describe(store)}")
    elif action in ("pause", "resume"):
        actions.change_source(actor=request.actor, source=source, paused=action == "pause")
    elif action == "move":
        place = MoveForm(request.POST).require_valid()
        moved = actions.move_source(actor=request.actor, source=source, **place)
        messages.success(request, f"{source} now reads from {moved.address}.")
    elif action == "pair":
        server = PairForm(request.POST).require_valid()
        paired = actions.pair(actor=request.actor, source=source, **server)
        messages.success(request, f"The runs of {source} now go through {paired.server_url}.")
    elif action == "remove":
        if RemoveForm(request.POST).require_valid()["confirm"] != source.name:
            raise Conflict("Nothing was removed. Type the source's name to confirm.")
        actions.remove_source(actor=request.actor, source=source)
        spared = " The store itself was not touched." if source.capabilities.synced else ""
        messages.success(request, f"{source} is removed.{spared}")
    elif action == "settings":
        _save_settings(request, source)
    else:
        raise Invalid("That is not something that can be done to this source.")
    return _back(request)


def _save_settings(request: Request, source: Source) -> None:
    form = SettingsForm.sent(request.POST)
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
    """Redirect to the list. A script is only told where to go, so that the messages wait."""
    response = redirect("timetravel:sources")
    if "HX-Request" in request.headers:
        return HttpResponse(status=204, headers={"HX-Redirect": response["Location"]})
    return response
