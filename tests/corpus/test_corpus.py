import gzip
import json
import random
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from django.db import transaction

from tests.archive.reading import ingest, picture, rows_of
from tests.corpus import check
from tests.support.archives import on_both_archives
from tests.support.dashboards import SCRIPT
from tests.support.servers import program
from timetravel.archive.writer import write_rows
from timetravel.models import Source
from timetravel.threads.reports import thread_report

STORES = Path(__file__).with_name("stores")
EXPECTED = sorted(str(path.relative_to(STORES)) for path in STORES.glob("*/*.expected.json"))


@contextmanager
def store_for(name, request):
    folder = (STORES / name).parent
    if ".sql." not in name:
        with check.sqlite_copy(folder) as (address, _):
            yield address
        return
    with request.getfixturevalue("postgres").database() as url:
        dump = gzip.decompress((folder / "store.sql.gz").read_bytes())
        psql = program("psql", "usr/lib/postgresql/*/bin/psql")
        check.run(psql, "-Xq", "-v", "ON_ERROR_STOP=1", url, input=dump)
        yield url


def histories(source):
    reports = map(thread_report, source.threads.all())
    return {
        found["thread_id"]: json.loads(json.dumps(found | {"source": ""}, default=list))
        for found in reports
    }


def test_the_corpus_is_whole():
    files = [json.loads((STORES / name).read_bytes()) for name in EXPECTED]
    assert sum(len(file["threads"]) for file in files) == 431


@on_both_archives
@pytest.mark.parametrize("name", EXPECTED)
def test_every_thread_reads_as_its_own_langgraph_reads_it(archive, name, request):
    expected = json.loads((STORES / name).read_bytes())
    with store_for(name, request) as address:
        shown = histories(ingest(address))
    assert shown.keys() == {want["thread_id"] for want in expected["threads"]}
    for want in expected["threads"]:
        got = shown[want["thread_id"]]
        check.exempt(want, got, expected["langgraph"], expected["backend"])
        assert list(check.diff(check.shape(want), check.shape(got), want["thread_id"])) == []


@pytest.mark.slow
def test_the_script_passes_the_checker():
    command = [sys.executable, check.__file__, "--command", SCRIPT, STORES / "wal-only"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "name", ["1.3.6/store.expected.json", "0.2.76/store.sql.expected.json", *EXPECTED[:1]]
)
@pytest.mark.slow
def test_rows_that_arrive_singly_in_any_order_end_as_one_batch_does(archive, name, request):
    with store_for(name, request) as address:
        rows = rows_of(address)
    batch, single = (Source.objects.create(name=name, kind="push") for name in "ab")
    write_rows(batch, rows)
    random.Random(name).shuffle(rows)
    with transaction.atomic():  # spares a flush to disk for each row
        for row in rows:
            write_rows(single, [row])
    want, got = picture(batch), picture(single)
    for thread_id in want:
        assert got[thread_id] == want[thread_id], thread_id
    assert histories(single) == histories(batch)
