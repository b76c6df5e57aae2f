"""Archiving an uploaded SQLite file. The file is not kept, and its threads never run live."""

import shutil
import tempfile
from pathlib import Path
from typing import IO

from django.utils import timezone

from timetravel.accounts.permissions import Permission, require
from timetravel.audit.events import Actor
from timetravel.errors import Invalid, SourceError
from timetravel.models import Source

from .actions import check_name, create_source, name_taken, remove_source
from .backends.sqlite import SqliteStore
from .sync import Progress, Sync

MAX_UPLOAD_BYTES = 2 * 2**30
_WAL_MAGIC = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")


def upload(
    *,
    actor: Actor,
    filename: str,
    database: IO[bytes],
    wal: IO[bytes] | None = None,
    name: str = "",
    progress: Progress | None = None,
) -> Source:
    """All or nothing: a file that turns out to be damaged leaves no source behind."""
    require(actor, Permission.ADMINISTER)
    name = check_name(name or Path(filename).stem[:100])
    if other := Source.objects.filter(name=name).first():
        raise name_taken(other)
    if sum(file.seek(0, 2) for file in (database, wal) if file) > MAX_UPLOAD_BYTES:
        raise Invalid(
            f"An upload is limited to {MAX_UPLOAD_BYTES >> 30} GiB. Copy the file to the server "
            "and attach it by its path."
        )
    if wal and (wal.seek(0) or wal.read(4)) not in (*_WAL_MAGIC, b""):
        raise Invalid(f"The second file is not a SQLite log. It should be {filename}-wal.")
    with tempfile.TemporaryDirectory(prefix="timetravel-") as folder:
        path = Path(folder, "upload.sqlite")
        for file, suffix in ((database, ""), (wal, "-wal")):
            if file:
                file.seek(0)
                with open(f"{path}{suffix}", "wb") as copy:
                    shutil.copyfileobj(file, copy)
        try:
            return _archive(actor, path, name, filename, progress)
        except SourceError as error:
            message = str(error).replace(str(path), filename).replace(path.name, filename)
            raise Invalid(message) from None


def expects_log(database: IO[bytes]) -> bool:
    """Whether the file is in WAL mode, so that a log beside it may hold more."""
    database.seek(18)
    return database.read(1) == b"\x02"


def _archive(actor: Actor, path: Path, name: str, shown: str, progress: Progress | None) -> Source:
    with SqliteStore(path) as store:
        source = create_source(actor=actor, name=name, kind=Source.Kind.UPLOAD, address=shown)
        sync = Sync(source, store, progress)
        try:
            sync.run(census=False)
            if sync.skipped:
                raise SourceError(sync.error)
        except SourceError:
            remove_source(actor=actor, source=source, keep_logs=True)
            raise
    sync.save(timezone.now())
    return source
