import tempfile
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from timetravel import conf
from timetravel.audit.actors import SHELL
from timetravel.graphs.specs import spec_from_target
from timetravel.logs.importing import import_file
from timetravel.management.progress import sync_with_progress
from timetravel.models import LogLine
from timetravel.site import server
from timetravel.sources.attaching import attach

from . import serve

GRAPHS = ("support", "transfer", "scoring", "crawl")


class Command(serve.Command):
    help = "Seed a sample store with real graphs and a scripted model, and serve it."

    def add_arguments(self, parser: CommandParser) -> None:
        serve.add_address_arguments(parser)

    def run(self, **options: Any) -> None:
        with server.listen(options["host"], options["port"]) as listener:
            store = conf.home() / "demo-store" / "demo.sqlite"
            if not store.parent.exists():
                self._seed(store)
            source = attach(actor=SHELL, address=str(store))
            self.stderr.write(sync_with_progress(source), style_func=str)
            self._import_logs(store.with_suffix(".jsonl"), source.name)
            self.stdout.write(f"The demo keeps its data in {conf.home()}. Delete that to reset it.")
            self.stdout.write("Try the complaint in ticket-4821, then the review of transfer-7310.")
            specs = [
                spec_from_target(f"{name}=timetravel.demo.{name}:graph", conf.home())
                for name in GRAPHS
            ]
            self.serve(listener, specs, always_link=True)

    def _import_logs(self, path: Path, source: str) -> None:
        if path.exists() and not LogLine.objects.filter(source_name=source).exists():
            with path.open("rb") as file:
                imported = import_file(actor=SHELL, file=file, filename=path.name, source=source)
            self.stderr.write(imported.summary, style_func=str)

    def _seed(self, store: Path) -> None:
        """In another folder first, so that Ctrl+C cannot leave half a demo."""
        from timetravel.demo.seed import seed  # imports LangGraph, which other commands do not need

        folder = Path(tempfile.mkdtemp(dir=conf.home()))
        seed(folder / store.name)
        folder.rename(store.parent)
