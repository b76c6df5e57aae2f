"""`timetravel suite`: list, run and export regression suites."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from timetravel.accounts.masking import masks_for
from timetravel.audit.events import SHELL
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.suites.files import export_suite, read_suite
from timetravel.experiments.suites.queries import suite_named, suites_for, tally
from timetravel.experiments.suites.reports import details_of, junit, versions_of
from timetravel.experiments.suites.results import Report
from timetravel.experiments.suites.runs import CaseRunner, perform, start_run
from timetravel.formats.english import counted
from timetravel.formats.values import MASK
from timetravel.management import base

_USAGE = {"list": "list", "run": "run NAME, or run FILE.json", "export": "export NAME FILE.json"}


class Command(base.Command):
    help = (
        "Run a regression suite, from the archive or from a file; export one; or list them. "
        "A run exits with 0 if every case passed, 1 if any did not, and 2 if it could not start "
        "or its graph is not set up."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=list(_USAGE))
        parser.add_argument("name", metavar="NAME", nargs="?", help="a suite, or FILE.json to run")
        parser.add_argument("file", metavar="FILE", nargs="?", type=Path, help="where to export")
        base.add_graph_arguments(parser)
        parser.add_argument("--junit", metavar="FILE", type=Path, help="write JUnit XML too")
        parser.add_argument(
            "--allow-class",
            action="append",
            default=[],
            metavar="module:Name",
            help="one more class that a file's values may have; repeatable",
        )
        parser.add_argument("--reveal", metavar="REASON", help="export secrets as well")

    def handle(self, *args: Any, **options: Any) -> None:
        self.passed = True
        try:
            super().handle(*args, **options)
        except SystemExit as error:  # a CI must be able to tell a mistake from a regression
            self.note(str(error.code))
            sys.exit(2)
        if not self.passed:
            sys.exit(1)

    def check_input(self, options: dict[str, Any]) -> None:
        verb, given = options["verb"], [options[name] is not None for name in ("name", "file")]
        if given != [verb != "list", verb == "export"]:
            raise Invalid(f"Use it as: timetravel suite {_USAGE[verb]}.")
        if options["junit"] and verb != "run":
            raise Invalid("--junit goes with run.")
        for path in filter(None, (options["file"], options["junit"])):
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise Invalid(f"{path} cannot be written: name a file in a folder that exists.")
        self.specs = base.named_graphs(options) if verb == "run" else []
        if verb == "run" and not self.specs:
            raise Invalid("Name the code to run: --graphs langgraph.json or --graph module:attr.")

    def needs_archive(self, options: dict[str, Any]) -> bool:
        """False for a file: its name has a dot or a slash, which no suite's has."""
        return options["verb"] != "run" or not {".", "/", os.sep} & set(options["name"])

    def run(self, **options: Any) -> None:
        if options["verb"] == "list":
            for suite in map(vars, suites_for(SHELL)):
                cases, last = counted(suite["case_count"], "case"), suite["last_status"]
                self.stdout.write(f"{suite['name']}\t{cases}\t{last or 'never run'}")
        elif options["verb"] == "export":
            self._export(options["name"], options["file"], options["reveal"])
        else:
            self.reports: list[tuple[str, Report]] = []
            if self.needs_archive(options):
                name = self._run_saved(options["name"])
            else:
                name = self._run_file(Path(options["name"]), options["allow_class"])
            self._conclude(name, options["junit"])

    def _export(self, name: str, path: Path, reason: str | None) -> None:
        suite, unmasked = suite_named(name), reason is not None
        data = export_suite(actor=SHELL, suite=suite, unmasked=unmasked, reason=reason or "")
        _write(path, data, 0o600 if unmasked else 0o666)
        self.stdout.write(f"Wrote {counted(suite.cases.count(), 'case')} to {path}.")
        if not unmasked and MASK.encode() in data:
            self.note(f"Masked values are the text {MASK} in it, and nodes will be given that.")

    def _run_saved(self, name: str) -> str:
        suite = suite_named(name)
        self.masks = masks_for(suite.source)
        run = start_run(actor=SHELL, suite=suite, here=True)
        self.lines_to_add = perform(run, self.specs, progress=self._print_report)
        run.refresh_from_db()
        if run.error or not self.reports:
            raise Conflict(run.error or "Its cases were deleted meanwhile.")
        return suite.name

    def _run_file(self, path: Path, allowed: list[str]) -> str:
        document, self.masks = read_suite(path), masks_for(None)
        graphs = {case["graph"] for case in document["cases"]}
        with closing(CaseRunner(self.specs, graphs)) as runner:
            for case in document["cases"]:
                self._print_report(case["name"], runner.run(case, allowed))
        self.lines_to_add = runner.lines_to_add()
        return str(document["name"])

    def _print_report(self, name: str, report: Report) -> None:
        self.reports.append((name, report))
        passed, lines = report.status == "passed", [report.headline(self.masks)]
        details = [] if passed else details_of(report, self.masks)
        lines += [line for line in details if line.removeprefix("NOT MET: ") not in lines[0]]
        mark = report.status if passed else report.status.upper()
        self.say(f"{mark:<8} {self.masks.text(name)}")
        self.say(*(f"{'':<8}   {line}" for line in lines if line))
        self.stdout.flush()

    def _conclude(self, name: str, path: Path | None) -> None:
        statuses = [report.status for _, report in self.reports]
        self.passed = set(statuses) == {"passed"}
        versions = versions_of(report.code for _, report in self.reports)
        ran = f" Ran {'; '.join(versions)}." if versions else ""
        self.say(f"{name}: {tally(statuses)}.{ran}")
        if path:
            _write(path, junit(name, self.reports, self.masks))
        if self.lines_to_add:
            self.say("", "Add these lines to timetravel.toml, or merge them into it:", "")
            self.say(*self.lines_to_add, "")
        if any(report.needs_setup for _, report in self.reports):
            raise Invalid(
                "Not every case could run, because a graph is not set up. You can also answer on "
                "its set-up page, under Sources. A file that is exported then has the answers."
            )


def _write(path: Path, data: bytes, mode: int = 0o666) -> None:
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}.") from None
