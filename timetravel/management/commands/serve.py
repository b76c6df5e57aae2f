"""`timetravel serve`, and the options and start-up steps that other commands share with it."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from django.core.management.base import CommandParser
from django.urls import reverse

from timetravel import conf, server
from timetravel.accounts.safeguards import own_file
from timetravel.accounts.users import first_admin_link
from timetravel.archive.graph_match import Catalog
from timetravel.archive.leases import with_lease
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid, SourceError
from timetravel.management import base
from timetravel.models import Source
from timetravel.monitoring.notifications.channels import endpoint_problems
from timetravel.reviews.checks import policy_problems, saver_problems, written_by_runners
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs.cluster import broker_url, require_alone
from timetravel.sources.actions import attach, attach_configured, note_on_server
from timetravel.sources.backends import parse_address

from .ingest import check_store, sync_with_progress

NO_GRAPHS = "No graphs are loaded. To resume runs, add --graphs langgraph.json."


def needs_graphs() -> bool:
    """Whether runs may have to be resumed here, and not by their application or their server."""
    sources = Source.objects.filter(origin=None)
    return not sources or not all(s.hand_over or s.server_url or s.owner for s in sources)


def add_address_arguments(parser: CommandParser) -> None:
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")


def _configure(name: str, table: conf.SourceConfig) -> None:
    """Apply a source's table. A known store that is down does not keep the dashboard down."""
    try:
        attach_configured(name, table)
    except SourceError:
        if not Source.objects.filter(name=name).exists():
            raise


def _stores_in(options: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Each store that is named, with its headers. Those are one server's, and go to no other."""
    stores, headers = options.get("stores", ()), base.named_headers(options)
    if options.get("server"):
        if len(stores) != 1:
            raise Invalid("--server is for one store, so name exactly one.")
        return {stores[0]: headers}
    servers = {store for store in stores if parse_address(store).columns()}
    if headers and len(servers) != 1:
        raise Invalid(
            "A key or a header is for one Agent Server, so name exactly one. Attach any other "
            "with `timetravel ingest` first."
        )
    return {store: headers if store in servers else {} for store in stores}


def attach_all(
    stores: Mapping[str, Mapping[str, str]] | None = None, server: str = ""
) -> list[Source]:
    """Apply the tables of `timetravel.toml`, and attach and return the stores that are named."""
    tables = conf.current().sources
    for name, table in tables.items():
        _configure(name, table)
    named = (stores or {}).items()
    attached = [attach(actor=SHELL, address=at, server=server, headers=sent) for at, sent in named]
    sources = list({source.pk: source for source in attached}.values())  # a pair is one source
    for source in sources:
        if source.name in tables:
            _configure(source.name, tables[source.name])
    return sources


class Command(base.Command):
    help = "Serve the pages and the API, keep the stores in sync, and carry out decisions."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "stores",
            metavar="STORE",
            nargs="*",
            help="a SQLite path, or a URL",
        )
        base.add_header_arguments(parser)
        base.add_graph_arguments(parser)
        add_address_arguments(parser)
        parser.add_argument("--read-only", action="store_true", help="never write to a store")

    def check_input(self, options: dict[str, Any]) -> None:
        if "stores" in options:  # the demo is always one process
            broker_url()
        base.named_graphs(options)
        for store, headers in _stores_in(options).items():
            check_store(store, "", {} if options["server"] else headers)

    def run(self, **options: Any) -> None:
        if options["read_only"]:
            os.environ["TIMETRAVEL_READ_ONLY"] = "1"
        specs = base.named_graphs(options)
        with server.listen(options["host"], options["port"]) as listener:
            if broker_url():
                self._serve_pages(listener, options)
                return
            require_alone()
            for source in attach_all(_stores_in(options), options["server"]):
                if not source.paused:
                    self.note(sync_with_progress(source))
                    source.refresh_from_db()
                    for line in filter(None, (source.blind_spots, note_on_server(source))):
                        self.note(line)
            kept = str(conf.home())
            if os.environ.get("TIMETRAVEL_DATABASE_URL"):
                kept = "the database of TIMETRAVEL_DATABASE_URL"
            self.note(f"Decisions are recorded in {kept}. Always use the same one.")
            if path := own_file():
                self.note(f"Settings and policies are from {path}.")
            self.serve(listener, specs)

    def _serve_pages(self, listener: socket.socket, options: dict[str, Any]) -> None:
        from timetravel.worker import web_process  # imports Celery, which one process can skip

        url = server.base_url(listener)

        def ready() -> None:
            note = (
                "TIMETRAVEL_BROKER_URL is set, so this process serves only pages and the API. "
                "`timetravel worker` syncs the stores and carries out decisions"
            )
            named = options["graphs"] or options["graph"]
            self.note(note + (": name the graphs there." if named else "."))
            with with_lease("starting"):
                self._greet(url)

        server.serve_pages(
            listener, web_process(lambda: attach_all(_stores_in(options), options["server"])), ready
        )

    def _greet(self, url: str, *, always_link: bool = False) -> None:
        if secret := first_admin_link(always=always_link):
            link = url + reverse("timetravel:sign-in-link", args=[secret])
            self.stdout.write(f"Sign in with this link, which works once: {link}")
        self.on_ready(url)
        self.stdout.write(f"Serving on {url}/ (Ctrl+C stops it)")
        self.stdout.flush()

    def on_ready(self, url: str) -> None:
        """Called once the graphs are loaded, just before the first request is taken."""

    def serve(
        self, listener: socket.socket, specs: Sequence[GraphSpec], *, always_link: bool = False
    ) -> None:
        url = server.base_url(listener)

        def ready() -> None:
            if not specs and needs_graphs():
                self.note(NO_GRAPHS)
            graphs = Catalog().usable
            interpreters = [*{one.path: one for g in graphs for one in g.interpreters}.values()]
            for one in interpreters:
                names = ", ".join(graph.name for graph in graphs if one in graph.interpreters)
                self.note(base.shown(f"{one.path} runs {names}: {one.versions}."))
            lacking = saver_problems(written_by_runners(), interpreters)
            for problem in (*lacking, *policy_problems(graphs), *endpoint_problems()):
                self.note(base.shown(problem))
            self._greet(url, always_link=always_link)

        server.serve(listener, specs, ready)
