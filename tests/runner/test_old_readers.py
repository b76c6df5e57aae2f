"""An application on an older LangGraph, in a process of its own, shares a store with claims."""

import asyncio

import pytest

from tests.runner.harness import Postgres, Sqlite, Thread
from tests.versions.graphs import order
from tests.versions.harness import on
from timetravel.client import AlreadyClaimed, claim
from timetravel.formats.channels import CLAIM
from timetravel.formats.store_claims import claim_id

pytestmark = on("0.6", "1.0", "0.6-postgres", "1.0-postgres")


def thread_in(app):
    return Thread((Postgres if app.is_postgres else Sqlite)(app.address), order, "t-1")


async def claim_and_release(graph):
    async with claim(graph, {"configurable": {"thread_id": "t-1"}}):
        pass


def test_an_older_application_reads_past_claims_and_carries_on(old_app):
    old_app.call("run", {"amount": 10})
    thread, before = thread_in(old_app), (old_app.read(), old_app.call("history"))
    asyncio.run(thread.owner(claim_and_release))
    assert (old_app.read(), old_app.call("history")) == before
    thread.decide(answer="yes", edits={"amount": 5})
    assert old_app.read()["questions"] == ["ship"]
    assert old_app.answer("now", durability="exit") == {
        "amount": 5,
        "log": ["pay yes 5", "ship now 5"],
    }
    old_app.call("run", {"amount": 7})
    thread.decide(answer="no")
    thread.decide(answer="never")
    old_app.call("update", {"amount": 8})
    assert old_app.read()["next"] == []
    old_app.call("run", {"amount": 9})
    after = old_app.read()
    assert (after["values"]["log"][2:], after["questions"]) == (
        ["pay no 7", "ship never 7"],
        ["pay"],
    )


def test_an_older_saver_keeps_the_first_claim_too(old_app):
    old_app.call("run", {"amount": 10})
    thread = thread_in(old_app)
    job = thread.job(answer="yes")
    for name in ("the first", "the second"):
        old_app.call("write", claim_id(job.heads[""], 1), CLAIM, {"token": name, "by": name})
    assert "taken first by the first" in thread.refusal(job).error
    with pytest.raises(AlreadyClaimed, match="by the first"):
        asyncio.run(thread.owner(claim_and_release))
