"""`timetravel demo`: a sample store with its graphs, served."""

import datetime as dt
import os
import tempfile
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser
from django.db.models import F
from django.urls import reverse

from timetravel import conf, demo, server
from timetravel.accounts.safeguards import pin_file
from timetravel.accounts.users import find_user, issue_link, set_roles
from timetravel.audit.events import SHELL
from timetravel.demo.seed import add_sample_suite
from timetravel.models import LogLine, Review, Role
from timetravel.runner.protocol.specs import spec_from_target
from timetravel.sources.actions import attach
from timetravel.threads.logs.actions import import_file

from . import serve
from .ingest import sync_with_progress

DEMO_CONFIG = Path(demo.__file__).with_name("timetravel.toml")
GRAPHS = ("support", "transfer", "scoring", "crawl", "outreach", "onboarding")
AGENTS = ("goodwill", "payables")


class Command(serve.Command):
    help = "Seed a sample store with real graphs and a scripted model, and serve it."

    def add_arguments(self, parser: CommandParser) -> None:
        serve.add_address_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        demo.require_langgraph()
        os.environ.setdefault("TIMETRAVEL_CONFIG", str(DEMO_CONFIG))
        conf.current.cache_clear()
        super().handle(*args, **options)

    def run(self, **options: Any) -> None:
        with server.listen(options["host"], options["port"]) as listener:
            pin_file(DEMO_CONFIG)
            store = conf.home() / "demo-store" / "demo.sqlite"
            if not store.parent.exists():
                self._seed(store)
            source = attach(actor=SHELL, address=str(store))
            if source.synced_at is None:  # so that only one pause is backlog
                source.attached_at -= dt.timedelta(hours=47)
                source.save(update_fields=["attached_at"])
            self.note(sync_with_progress(source))
            self._import_logs(store.with_suffix(".jsonl"), source.name)
            self.stdout.write(f"The demo keeps its data in {conf.home()}. Delete that to reset it.")
            self.stdout.write("Try the complaint in ticket-4821, then the review of transfer-7310.")
            targets = [f"{name}=timetravel.demo.{name}:graph" for name in GRAPHS]
            if demo.has_agents():
                targets += [f"{name}=timetravel.demo.agents:{name}" for name in AGENTS]
                targets += ["concierge=timetravel.demo.concierge:graph"]
            else:
                self.note("Install langchain to see agents and tool approvals as well.")
            specs = [spec_from_target(target, conf.home()) for target in targets]
            self.serve(listener, specs, always_link=True)

    def on_ready(self, url: str) -> None:
        Review.objects.filter(told=Review.Told.NOTHING).update(queued_at=F("asked_at"))
        add_sample_suite()
        name = "second-reviewer"
        user = find_user(name) or set_roles(actor=SHELL, name=name, roles=[Role.REVIEWER])
        link = url + reverse("timetravel:sign-in-link", args=[issue_link(actor=SHELL, user=user)])
        self.stdout.write(f"To be a second reviewer, open this in a private window: {link}")

    def _import_logs(self, path: Path, source: str) -> None:
        if path.exists() and not LogLine.objects.filter(source_name=source).exists():
            with path.open("rb") as file:
                imported = import_file(actor=SHELL, file=file, filename=path.name, source=source)
            self.note(imported.summary)

    def _seed(self, store: Path) -> None:
        """Fill the store in another folder first, so that Ctrl+C cannot leave half a demo."""
        from timetravel.demo.seed import seed  # imports LangGraph, which other commands do not need

        folder = Path(tempfile.mkdtemp(dir=conf.home()))
        seed(folder / store.name)
        folder.rename(store.parent)
