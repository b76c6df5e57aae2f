"""`timetravel move`: move a SQLite archive into Postgres."""

from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import CommandParser
from tqdm import tqdm

from timetravel import conf
from timetravel.archive.schema import move_archive, require_postgres
from timetravel.management import base


class Command(base.Command):
    help = "Move a SQLite archive into the empty Postgres database of TIMETRAVEL_DATABASE_URL."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "file", metavar="FILE", nargs="?", type=Path, help="default: the data folder's archive"
        )

    def check_input(self, options: dict[str, Any]) -> None:
        require_postgres()

    def run(self, **options: Any) -> None:
        path = options["file"] or conf.home() / "timetravel.sqlite3"
        with tqdm(unit=" rows", delay=2, leave=False) as bar:
            kept = move_archive(path, bar.update)
        self.stdout.write(
            f"Moved, and the audit trail verifies. Keep the same secret key. {kept} is the old "
            "archive: erasure does not reach it, so delete it once you have a backup."
        )
        own = path.with_name("secret_key")
        if own.is_file() and own.read_text().strip() != settings.SECRET_KEY:
            self.note(
                f"The secret key is not the one in {own}. If the old archive used that, set "
                "TIMETRAVEL_SECRET_KEY to it, or its saved store URLs cannot be read."
            )
