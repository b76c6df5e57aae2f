"""An application on an older LangGraph, in a process of its own, shares a store with claims."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from tests.runner import old_application
from tests.runner.harness import Postgres, Sqlite, Thread
from tests.versions.environments import application_python
from timetravel.client import AlreadyClaimed, claim
from timetravel.formats.channels import CLAIM
from timetravel.formats.store_claims import claim_id

pytestmark = pytest.mark.slow


@pytest.fixture(params=["sqlite", "postgres"])
def empty_store(request, tmp_path):
    """Its tables are left for the older version to make."""
    if request.param == "sqlite":
        yield Sqlite(tmp_path / "store.sqlite")
    else:
        with request.getfixturevalue("postgres").database() as url:
            yield Postgres(url)


@pytest.fixture(params=["0.6", "1.0"])
def old(request, empty_store):
    """Sends the application one command, and gives what it then reads."""
    python = application_python(request.param)
    command = [python, "-I", Path(old_application.__file__), empty_store.address, "t-1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as app:

        def ask(verb, value=None):
            print(json.dumps([verb, value]), file=app.stdin, flush=True)
            return json.loads(app.stdout.readline())

        yield ask


async def claim_and_release(graph):
    async with claim(graph, {"configurable": {"thread_id": "t-1"}}):
        pass


def test_an_older_application_reads_past_claims_and_carries_on(empty_store, old):
    thread, before = Thread(empty_store, old_application.graph, "t-1"), old("input", {"amount": 10})
    asyncio.run(thread.owner(claim_and_release))
    assert old("read") == before
    thread.decide(answer="yes", edits={"amount": 5})
    assert old("read")["tasks"] == [["ship", ["ship"]]]
    assert old("answer", "now")["values"] == {"amount": 5, "log": ["pay yes 5", "ship now 5"]}
    old("input", {"amount": 7})
    thread.decide(answer="no")
    thread.decide(answer="never")
    assert old("update", {"amount": 8})["tasks"] == []
    after = old("input", {"amount": 9})
    assert (after["values"]["log"][2:], after["tasks"]) == (
        ["pay no 7", "ship never 7"],
        [["pay", ["pay"]]],
    )


def test_an_older_saver_keeps_the_first_claim_too(empty_store, old):
    old("input", {"amount": 10})
    thread = Thread(empty_store, old_application.graph, "t-1")
    job = thread.job(answer="yes")
    for name in ("the first", "the second"):
        old("write", [claim_id(job.heads[""], 1), CLAIM, {"token": name, "by": name}])
    assert "taken first by the first" in thread.refusal(job).error
    with pytest.raises(AlreadyClaimed, match="by the first"):
        asyncio.run(thread.owner(claim_and_release))
