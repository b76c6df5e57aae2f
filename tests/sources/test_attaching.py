import io
from pathlib import Path

import pytest

from tests.archive.reading import ingest, open_reviews
from tests.support.apps import Application, on_both_stores
from timetravel.audit.events import SHELL
from timetravel.errors import Conflict, Invalid
from timetravel.models import Source, Thread
from timetravel.models.kinds import kinds_where
from timetravel.sources import uploads
from timetravel.sources.backends import BACKENDS


def send(app, *, wal, change=bytes):
    database = io.BytesIO(change(Path(app.address).read_bytes()))
    log = io.BytesIO(Path(f"{app.address}-wal").read_bytes()) if wal is True else wal
    return uploads.upload(actor=SHELL, filename="mine.sqlite", database=database, wal=log)


@on_both_stores
def test_a_store_is_one_source_by_whichever_address(archive, app, tmp_path):
    source = ingest(app.address, name="bank")
    (tmp_path / "link").symlink_to(tmp_path)
    other = app.address.replace("postgresql:", "postgres:").replace("/store.", "/link/store.")
    assert ingest(other) == source
    with pytest.raises(Conflict, match="already attached, as 'bank'"):
        ingest(other, name="again")


@on_both_stores
def test_a_name_is_not_given_to_a_second_store(archive, app, tmp_path):
    first = ingest(app.address, name="bank")
    Application(str(tmp_path / "bank.sqlite"), tmp_path).close()
    with pytest.raises(Conflict, match="belongs to another source"):
        ingest(tmp_path / "bank.sqlite")
    assert Source.objects.get().address == first.address


def test_an_upload_is_read_with_its_log(archive, app):
    app.start("form")
    source = send(app, wal=True)
    assert (source.name, source.kind, open_reviews()) == ("mine", "upload", ["Name?"])


def test_a_closed_file_needs_no_log(archive, app):
    app.start("form")
    app.close()
    assert send(app, wal=None).threads.get().status == "interrupted"


@pytest.mark.parametrize(
    ("wal", "change", "message"),
    [
        (None, bytes, r"copy mine\.sqlite-wal with it"),
        (io.BytesIO(b"notes"), bytes, "not a SQLite log"),
        (None, lambda data: b"name,amount\n" * 100, r"^mine\.sqlite is not a SQLite database"),
    ],
)
def test_a_bad_upload_says_why_and_leaves_nothing(archive, app, wal, change, message):
    app.start("form")
    with pytest.raises(Invalid, match=message):
        send(app, wal=wal, change=change)
    assert not Source.objects.exists()


def test_an_upload_that_is_damaged_inside_leaves_nothing(archive, app):
    app.start("form", "a")
    app.start("form", "b", note="spills over several pages " * 2000)
    app.close()

    def damage(data):
        pages = (data[at : at + 4096] for at in range(0, len(data), 4096))
        return b"".join(b"\x7f" * 4096 if page.count(b"spills") > 150 else page for page in pages)

    with pytest.raises(Invalid, match="malformed"):
        send(app, wal=None, change=damage)
    assert (Source.objects.count(), Thread.objects.count()) == (0, 0)


def test_an_upload_past_the_limit_is_refused(archive, app, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 100)
    with pytest.raises(Invalid, match="limited to"):
        send(app, wal=True)


def test_only_the_kinds_that_have_a_backend_are_synced():
    assert kinds_where(lambda kind: kind.synced) == list(BACKENDS)
