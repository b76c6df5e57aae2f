"""Decisions, live actions and erasure on a MongoDB store, through its own saver."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from decimal import Decimal

import pytest
from django.core.management import CommandError
from langgraph.checkpoint.mongodb import MongoDBSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from tests.archive.reading import archive_bytes, ingest, thread
from tests.audit.retention.support import apply, assert_trail_verifies, erase_thread, in_store
from tests.support.apps import REPOSITORY
from tests.support.dashboards import Dashboard, wait_for
from tests.support.mongodb import LossyProxy, on_both_mongodbs, on_mongodb
from tests.support.reviews import Reviews
from timetravel.audit.events import SHELL
from timetravel.audit.seals.actions import seal
from timetravel.errors import SourceError
from timetravel.experiments.actions import start_experiment
from timetravel.formats import measures
from timetravel.formats.channels import CLAIM
from timetravel.runner.checkpoints import address
from timetravel.runner.savers.stores import open_store
from timetravel.runs.store_jobs import require_writable
from timetravel.sources.actions import attach
from timetravel.sources.sync import sync_source

PASSWORD = "hunter2-planted"


def schema_of(app):
    return f"{app.db.name}/checkpoints/checkpoint_writes"


@on_both_mongodbs
def test_of_many_claims_under_one_task_id_every_party_reads_back_the_same(app):
    app.start("approval")
    head = address("t-1", "", app.state("approval").config["configurable"]["checkpoint_id"])

    async def claim(saver, party, task_id):
        await saver.aput_writes(head, [(CLAIM, party)], task_id)
        writes = (await saver.aget_tuple(head)).pending_writes
        return [value for task, _, value in writes if task == task_id]

    async def race():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
        async with AsyncExitStack() as stack:
            opening = open_store(app.address, schema_of(app))
            savers = [
                await stack.enter_async_context(opening(JsonPlusSerializer())) for _ in range(8)
            ]
            return [
                await asyncio.gather(*(claim(s, n, f"task {turn}") for n, s in enumerate(savers)))
                for turn in range(15)
            ]

    for seen in asyncio.run(race()):
        assert len(seen[0]) == 1
        assert seen == [seen[0]] * 8


@on_both_mongodbs
def test_an_edit_is_used_and_the_application_carries_on(reviews):
    app = reviews.app
    indexes = {name: found[1] for name, found in app.rows().items()}
    run = reviews.carry_out(reviews.pause("transfer"), edits={"amount": "9.5"})
    assert (run.error, measures.load(run.result["measures"])[measures.SAVE].count) == ("", 3)
    review = reviews.pause("nested", "inside")
    assert reviews.carry_out(review, answer=True, edits={"amount": "5"}).error == ""
    first = reviews.pause("form", "form")
    assert reviews.carry_out(first, answer="Ada", edits={"note": "edited"}).error == ""
    assert app.payments() == ["Decimal('9.5')", "Decimal('5')"]

    assert app.invoke("form", "form", Command(resume="36"))["note"] == "edited"
    assert app.state("form", "form").values["log"] == ["Ada", "36"]
    app.start("transfer", amount=Decimal(1))
    assert app.invoke("transfer", "t-1", None)["log"] == ["assessed", "paid", "notified"] * 2
    assert app.state("nested", "inside").metadata["order_id"] == "ORD-7"
    assert {name: found[1] for name, found in app.rows().items()} == indexes
    assert not app.checkpoints.find_one({"created_at": {"$exists": True}})


@on_both_mongodbs
def test_a_stale_answer_is_refused(reviews):
    app = reviews.app
    replaced, answered = reviews.pause("approval"), reviews.pause("form", "form")
    app.start("approval", amount=Decimal(1_000_000))
    app.invoke("form", "form", Command(resume="Ada"))
    before = app.rows()
    assert reviews.carry_out(replaced, answer=True).status == "refused"
    assert reviews.carry_out(answered, answer="Bob").status == "refused"
    assert (app.rows(), app.payments()) == (before, [])


@on_both_mongodbs
def test_replies_that_are_lost_after_the_write_double_nothing(archive, app, host):
    app.start("nested")
    with LossyProxy(app.address) as proxy:
        app.address, flip = proxy.address, iter([True, False] * 100)
        with Reviews(app, host) as reviews:
            reviews.sync()
            proxy.loses = lambda request: next(flip)
            run = reviews.carry_out(reviews.waiting()[0], answer=True, edits={"amount": "5"})
    assert (run.status, run.error, app.payments()) == ("succeeded", "", ["Decimal('5')"])
    assert CLAIM.encode() in proxy.lost[0]
    assert len(proxy.lost) > 8
    assert app.state("nested").values["log"] == [
        "assessed",
        "assessed",
        "assessed",
        "paid",
        "receipt",
        "closed",
    ]


@on_mongodb
def test_a_result_whose_replies_are_all_lost_is_not_run_again(archive, app, host):
    app.start("approval")
    with LossyProxy(app.address) as proxy:
        app.address = proxy.address
        with Reviews(app, host) as reviews:
            reviews.sync()
            proxy.loses = lambda request: b"paid" in request
            run = reviews.carry_out(reviews.waiting()[0], answer=True)
            assert run.status == "failed"
            assert "root-planted" not in run.error + run.traceback
    assert app.invoke("approval", "t-1", None)["log"] == ["assessed", "paid", "receipt"]
    assert len(app.payments()) == 1


@on_mongodb
def test_a_run_writes_as_the_application_does_with_expiry_and_encryption(
    archive, app, host, monkeypatch
):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "0123456789abcdef")
    serde = EncryptedSerializer.from_pycryptodome_aes()
    app.saver = MongoDBSaver(app.saver.client, app.db.name, ttl=3600, serde=serde)
    host.close()  # the next one has the key
    with Reviews(app, host) as reviews:
        reviews.callback(host.close)
        run = reviews.carry_out(reviews.pause("nested"), answer=True, edits={"note": "secret-note"})
        first = thread().checkpoint_set.filter(ns="").earliest("checkpoint_id").checkpoint_id
        replay = start_experiment(actor=SHELL, thread=thread(), checkpoint_id=first, name="again")
        reviews.drain()
    assert replay.thread.checkpoint_set.exists()
    assert b"ORD-7" not in archive_bytes()
    assert (run.status, app.state("nested").values["note"]) == ("succeeded", "secret-note")
    assert "secret-" not in str(app.rows()) and "ORD-7" not in str(app.rows())
    for collection in (app.checkpoints, app.writes):
        assert not collection.find_one({"created_at": None})


@on_mongodb
def test_a_store_that_cannot_be_resumed_safely_says_why_and_is_not_written(reviews):
    app, review = reviews.app, reviews.pause("approval")

    def refusal():
        before, run = app.rows(), reviews.carry_out(review, answer=True)
        assert (run.status, review.status, app.rows()) == ("refused", "open", before)
        return run.error

    attach(actor=SHELL, address=(reader := app.address_as("read", PASSWORD)))
    assert "Give it the role readWrite" in refusal()
    with pytest.raises(SourceError, match="readWrite"):
        require_writable(reader, schema_of(app))
    attach(actor=SHELL, address=app.address_as("readWrite", PASSWORD))
    app.writes.drop_indexes()
    assert "has no unique index" in refusal()
    MongoDBSaver(app.saver.client, app.db.name)
    app.checkpoints.update_many({}, {"$set": {"metadata": {"step": b"1", "source": b'"loop"'}}})
    assert "an older langgraph-checkpoint-mongodb" in refusal()
    assert app.payments() == []


@on_both_mongodbs
def test_seals_are_verified_against_the_store_and_threads_are_deleted_there(
    archive, app, configure
):
    for thread_id in ("erased", "finished", "waiting"):
        app.start("nested", thread_id)
    source = ingest(app.address, name="bank")
    app.invoke("nested", "finished", Command(resume=True))
    wait_for(lambda: sync_source(source) and thread("finished").status == "done")
    seal()
    assert_trail_verifies()

    assert erase_thread("erased", in_store=True).refused == []
    configure(retention=in_store("trim"))
    assert "The saver of MongoDB cannot trim" in apply().error
    configure(retention=in_store("delete"))
    assert apply().threads == 1
    assert app.checkpoints.distinct("thread_id") == app.writes.distinct("thread_id") == ["waiting"]
    assert thread("finished").deleted
    assert_trail_verifies()

    app.writes.update_one({"channel": "amount"}, {"$set": {"value": b"\x01"}})
    with pytest.raises(CommandError, match="changed at the source"):
        assert_trail_verifies()


@pytest.mark.parametrize("app", ["mongodb_set"], indirect=True)
def test_twenty_simultaneous_approvals_in_two_archives_pay_once(app, tmp_path, sqlite_template):
    threads = [f"t-{number}" for number in range(3)]
    for thread_id in threads:
        app.start("approval", thread_id)
    graph = f"{REPOSITORY}/tests/support/bank.py:approval"

    def new_dashboard(name):
        (folder := tmp_path / name).mkdir()
        return Dashboard(f"sqlite:///{shutil.copy(sqlite_template, folder / 'archive')}", folder)

    with new_dashboard("one") as one, new_dashboard("two") as two:

        def serve(dashboard):
            dashboard.serve(app.address, "--graph", graph)
            made = dashboard.run("token", "create", "tester", "--role", "admin")
            dashboard._token = made.stdout.strip()
            return {found["thread_id"]: found["id"] for found in dashboard.open_reviews()}

        with ThreadPoolExecutor(20) as pool:
            ids = dict(zip((one, two), pool.map(serve, (one, two)), strict=True))
            for paid, thread_id in enumerate(threads, 1):
                together = threading.Barrier(20)

                def approve(dashboard, thread_id=thread_id, together=together):
                    together.wait()
                    path = f"reviews/{ids[dashboard][thread_id]}/decision/"
                    status, reply = dashboard.api(path, {"answer": True})
                    return (
                        dashboard.outcome(reply["run"]["id"])["status"] if status == 202 else status
                    )

                outcomes = list(pool.map(approve, [one, two] * 10))
                assert outcomes.count("succeeded") == 1, outcomes
                assert set(outcomes) <= {"succeeded", "refused", 409}
                assert len(app.payments()) == paid
                assert app.state("approval", thread_id).values["outcome"] == "sent"
        assert "root-planted" not in one.log.read_text() + str(one.api("sources/"))
