"""New threads are worked out before the lock is taken, so the archive may change meanwhile."""

import pytest
from django.db import connection

from tests.archive.reading import picture, rows_of
from tests.archive.test_storage import rebuilt
from tests.support.archives import on_both_archives
from timetravel.archive import fulltext, tombstones, writer
from timetravel.archive.writer import Drafts, Overtaken, write_rows
from timetravel.models import Passage, Source, Tag, Thread
from timetravel.models.audit import Tombstone

pytestmark = on_both_archives


@pytest.fixture
def rows(archive, app):
    app.start("nested", "t-1", note="first parcel")
    app.start("approval", "t-2", note="second parcel")
    return rows_of(app.address)


@pytest.fixture
def meanwhile(monkeypatch):
    """Do something between the drafting and the transaction."""

    def arrange(action):
        def drafts(*arguments, **options):
            made = Drafts(*arguments, **options)
            assert not connection.in_atomic_block
            action()
            return made

        monkeypatch.setattr(writer, "Drafts", drafts)

    return arrange


def source(name, **settings):
    return Source.objects.create(name=name, kind="upload", **settings)


def everything(of):
    tags = Tag.objects.filter(thread__source=of)
    passages = Passage.objects.filter(thread__source=of)
    return (
        picture(of),
        [rebuilt(thread) for thread in of.threads.order_by("thread_id")],
        sorted(tags.values_list("thread__thread_id", "name", "value")),
        sorted((found.thread.thread_id, fulltext.text_of(found)) for found in passages),
    )


def test_drafts_store_what_a_locked_writer_does_beside_threads_that_exist(rows):
    plain, drafted = source("plain"), source("drafted")
    write_rows(plain, rows)
    expected = write_rows(drafted, rows[:1], whole=(), expected={}).generations
    write_rows(drafted, rows[1:], expected=expected)
    assert everything(drafted) == everything(plain)
    found = fulltext.matching(["second", "parcel"]).filter(thread__source=drafted)
    assert {passage.thread.thread_id for passage in found} == {"t-2"}


def test_a_setting_that_changed_meanwhile_holds(rows, meanwhile):
    plain, drafted = source("plain", key_paths=["note"]), source("drafted")
    write_rows(plain, rows)
    meanwhile(lambda: Source.objects.update(key_paths=["note"]))
    write_rows(drafted, rows, expected={})
    assert everything(drafted) == everything(plain)
    assert drafted.threads.get(thread_id="t-2").keys["note"] == "second parcel"


def test_a_thread_that_was_erased_meanwhile_stays_out(rows, meanwhile):
    erased = {Tombstone.digest_of("t-1", *row.key) for row in rows if row.thread_id == "t-1"}
    meanwhile(lambda: tombstones.bury(erased, Tombstone.Kind.ERASED))
    write_rows(source("drafted"), rows, expected={})
    assert [thread.thread_id for thread in Thread.objects.all()] == ["t-2"]
    assert not fulltext.matching(["first", "parcel"]).exists()


def test_a_thread_that_another_writer_made_meanwhile_is_read_again(rows, meanwhile):
    drafted = source("drafted")
    meanwhile(lambda: write_rows(drafted, rows[:1]))
    with pytest.raises(Overtaken):
        write_rows(drafted, rows, expected={})
    assert [thread.thread_id for thread in Thread.objects.all()] == ["t-1"]
