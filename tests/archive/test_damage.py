import pickle
import random
from pathlib import Path

import pytest
from langgraph.types import Command

from tests.archive.reading import head, ingest, open_reviews, report, thread
from tests.support.apps import on_both_stores
from tests.support.archives import on_both_archives
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.rows import Key
from timetravel.formats.spans import MAX_VALUE_BYTES
from timetravel.models import Thread
from timetravel.sources.sync import sync_source

on_postgres = pytest.mark.parametrize("app", ["postgres"], indirect=True)
SECOND = "checkpoint_id = (SELECT checkpoint_id FROM checkpoints ORDER BY 1 LIMIT 1 OFFSET 1)"
LAST = "checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints)"


class Marker:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(params=["pickled", "corrupt", "unknown"])
def damage(request, tmp_path):
    yield {
        "pickled": ("pickle", pickle.dumps(Marker(tmp_path / "ran")), "pickled"),
        "corrupt": ("msgpack", b"\x87\xa1v\xc1", "corrupt"),
        "unknown": ("avro", b"Obj", "unknown encoding"),
    }[request.param]
    assert not (tmp_path / "ran").exists()


def test_an_unreadable_checkpoint_is_kept_and_labelled_among_the_rest(archive, app, damage):
    codec, data, reason = damage
    app.start("approval")
    app.execute(f"UPDATE checkpoints SET type = ?, checkpoint = ? WHERE {SECOND}", codec, data)
    ingest(app.address)
    first, second, last = report()["checkpoints"]
    assert reason in second["unreadable"]
    assert (first["next"], last["values"]["log"]) == (["__start__"], ["assessed"])
    assert (thread().status, thread().unreadable_count) == ("interrupted", 1)
    assert ArchivedHistory(thread()).row(Key("", second["id"])).body == (codec, data)


def test_an_unreadable_head_is_not_taken_for_the_end(archive, app, damage):
    app.start("transfer")
    app.execute(f"UPDATE checkpoints SET type = ?, checkpoint = ? WHERE {LAST}", *damage[:2])
    ingest(app.address)
    assert thread().status == "unreadable"


@on_postgres
def test_an_unreadable_field_leaves_the_others(archive, app, damage):
    codec, data, reason = damage
    app.start("approval")
    app.execute("UPDATE checkpoint_blobs SET type = ?, blob = ? WHERE channel = 'log'", codec, data)
    ingest(app.address)
    assert reason in head()["values"]["log"]["unreadable"]
    assert (head()["values"]["amount"], thread().status) == ("250.00", "interrupted")


def test_an_unreadable_answer_does_not_reopen_a_question_that_crashed(archive, app, damage):
    app.start("approval")
    with pytest.raises(ValueError, match="no sense"):
        app.invoke("approval", "t-1", Command(resume="crash"))
    app.execute("UPDATE writes SET type = ?, value = ? WHERE channel = '__resume__'", *damage[:2])
    ingest(app.address)
    assert (thread().status, open_reviews()) == ("failed", [])


@on_both_stores
def test_an_oversize_value_is_labelled_and_left_in_the_store(db, app):
    app.start("approval")
    size = MAX_VALUE_BYTES + 1
    if app.is_postgres:
        huge = f"convert_to(repeat('x', {size}), 'UTF8')"
        app.execute(f"UPDATE checkpoint_blobs SET blob = {huge} WHERE channel = '__start__'")
    else:
        app.execute(f"UPDATE checkpoints SET checkpoint = zeroblob({size}) WHERE {SECOND}")
    ingest(app.address)
    flaws = [found["flaw"] for found in report()["checkpoints"] if found["flaw"]]
    assert flaws == ["larger than the limit of 64 MiB"]
    assert thread().status == "interrupted"


@pytest.mark.parametrize("metadata", [b'{"step": 1', b"[1]", pickle.dumps({})])
def test_unreadable_metadata_is_labelled_and_the_state_still_shows(db, app, metadata):
    app.start("approval")
    app.execute(f"UPDATE checkpoints SET metadata = ? WHERE {LAST}", metadata)
    ingest(app.address)
    assert "metadata" in head()["flaw"]
    assert (head()["values"]["log"], head()["step"]) == (["assessed"], None)
    assert (thread().status, thread().unreadable_count) == ("interrupted", 1)


@pytest.mark.parametrize("archive", ["postgres"], indirect=True)
def test_a_thread_that_the_archive_refuses_is_reported_and_blocks_no_other(archive, app):
    for name in ("a", "b", "c"):
        app.start("approval", name)
    too_long_to_index = random.Random(0).randbytes(5000).hex()
    app.execute("UPDATE writes SET checkpoint_ns = ? WHERE thread_id = 'b'", too_long_to_index)
    source = ingest(app.address)
    assert sorted(Thread.objects.values_list("thread_id", flat=True)) == ["a", "c"]
    app.start("approval", "d")
    assert "'b'" in ingest(app.address).error
    assert len(open_reviews()) == 3
    app.execute("UPDATE writes SET checkpoint_ns = ''")
    sync_source(source)
    source.refresh_from_db()
    assert (source.error, len(open_reviews())) == ("", 4)


@on_both_archives
def test_a_damaged_page_of_the_file_blocks_no_other_thread(archive, app):
    app.start("approval", "a", note="spills over several pages " * 2000)
    app.start("approval", "b")
    app.close()
    data = bytearray(Path(app.address).read_bytes())
    for page in range(4096, len(data), 4096):
        if data[page] == 0 and data[page : page + 4096].count(b"spills") > 150:
            data[page : page + 4] = b"\x00\xff\xff\xff"  # the link to the value's next page
    Path(app.address).write_bytes(data)
    error = ingest(app.address).error
    assert "'a'" in error
    assert "malformed" in error
    assert report("b")["status"] == "interrupted"
