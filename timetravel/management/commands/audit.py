import json
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from timetravel.audit.verifying import export_lines, read_lines, verify
from timetravel.errors import Invalid
from timetravel.management import base


class Command(base.Command):
    help = "Write the audit trail as JSON Lines, or check it in the database or in such a file."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=["export", "verify"])
        parser.add_argument("file", metavar="FILE", nargs="?", type=Path)

    def needs_archive(self, options: dict[str, Any]) -> bool:
        return not (options["verb"] == "verify" and options["file"])

    def run(self, **options: Any) -> None:
        path = options["file"]
        if options["verb"] == "verify":
            count, last = verify(read_lines(path) if path else export_lines())
            self.stdout.write(f"The trail is intact: {count:,} entries, ending in {last}.")
        elif path is None:
            raise Invalid("Name the file to write: timetravel audit export FILE.")
        else:
            self.stdout.write(f"Wrote {self._export(path):,} entries to {path}.")

    def _export(self, path: Path) -> int:
        count = 0
        try:
            with path.open("w", encoding="utf-8") as file:
                for line in export_lines():
                    file.write(json.dumps(line) + "\n")
                    count += "seq" in line
        except OSError as error:
            raise Invalid(f"{path} cannot be written: {error.strerror}.") from None
        return count
